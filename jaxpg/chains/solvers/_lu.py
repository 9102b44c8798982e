"""The library's LU in place of GTH's elimination, for chains too large for lanes.

The generator (see `_fundamental`) is dominant by rows, so elimination needs no swaps and subtracts
only in its pivots, whose errors would act as leaks. So each pivot is summed again from its row, as
GTH would have summed it. What is left of its error only scales some moves, and must be small.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxpg._xla.batching import without_deadlock
from jaxpg._xla.chunks import Chunks
from jaxpg._xla.products import iota, matmul
from jaxpg.chains._grounded import Inverse, Vector
from jaxpg.chains._problem import Problem
from jaxpg.chains.solvers._gth import GTH, error_budget


class LU(GTH):
    def chunks(self, problem: Problem) -> Chunks:
        """LAPACK keeps a second core busy only with a second matrix."""
        return super().chunks(problem)._replace(fewest=2)

    @staticmethod
    def factor(moves: Float[Array, "S S"], exits: Vector) -> Inverse:
        row, column, numbers = iota(moves, 0), iota(moves, 1), iota(exits)
        # A pivot can tie with a later entry, and rounding would swap them. So those are shrunk.
        scales = (len(exits) - numbers).astype(exits.dtype)
        transposed = jnp.where(row == column, exits + moves.sum(1), -moves.T) * scales[:, None]
        lu, swaps, _ = without_deadlock(lax.linalg.lu)(transposed)
        # Divided by its pivot, each row's chances of moving on and of leaving should sum to 1.
        leaving = _substitute(lu, exits, lower=False, transposed=True)
        sums = scales * (leaving - matmul(jnp.where(column > row, lu.T, 0), 1 / scales))
        lu = lu * jnp.where(row > column, 1 / sums, sums[:, None])
        limit = error_budget(exits.dtype) * jnp.finfo(exits.dtype).eps
        lower, upper = (partial(_substitute, lu, lower=side) for side in (True, False))
        return Inverse(
            lambda x: scales * lower(upper(x, transposed=True), transposed=True),
            lambda x: upper(lower(x * scales)),
            ((swaps == numbers) & (abs(sums - 1) <= limit)).all(),
        )


def _substitute(lu: Array, right: Array, *, lower: bool, transposed: bool = False) -> Array:
    options = {"lower": lower, "unit_diagonal": lower, "transpose_a": transposed}
    solve = partial(lax.linalg.triangular_solve, left_side=True, **options)
    return without_deadlock(solve)(lu, jnp.atleast_2d(right).T).T.reshape(right.shape)

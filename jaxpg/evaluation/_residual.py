"""One step of the Bellman and flow equations, straight from the model, to check the solvers."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxpg.evaluation._criteria import Average, Criterion
from jaxpg.evaluation._problem import Problem, Solved, by_member
from jaxpg.linalg._products import largest, left_times, mixture, overall, times_and_sums


def relative_residual(kind: type[Criterion], problem: Problem, solved: Solved) -> Array:
    """Rows of the transitions must sum to 1 within rounding."""
    relative, occupancy = solved.relative, solved.occupancy
    onward, _ = by_member(times_and_sums, problem)(problem.transitions, relative)
    payoffs = problem.payoffs(solved.rate[:, None], problem.surprise())
    surplus = payoffs + problem.gamma * jnp.where(problem.mask, onward, 0) - relative[:, None]
    inflow = problem.gamma * by_member(_inflow, problem)(problem, occupancy)
    inflow += 0 if kind is Average else problem.initial
    counted = problem.mask
    if solved.recurrent is not None:
        inflow, counted = (
            jnp.where(solved.recurrent, 0, inflow),
            counted & ~solved.recurrent[:, None],
        )

    # Advantages average to zero under π, so this is the Bellman residual of both Q and V.
    mismatch = jnp.where(counted, abs(surplus - solved.advantages), 0)
    spread = largest(abs(relative))
    # Elimination gathers the rounding of a whole cycle at its reference state; `noise` covers that.
    sizes = (
        abs(payoffs) + (solved.magnitude + abs(solved.rate) + spread + solved.noise / 2)[:, None]
    )
    return jnp.maximum(
        largest(largest(ratio(mismatch, sizes), 1)),
        # Entry by entry, the flow residual would be upset by probabilities that underflow.
        ratio(overall(abs(inflow - occupancy)), overall(occupancy)),
    )


def _inflow(problem: Problem, occupancy: Array) -> Array:
    return left_times(occupancy, mixture(problem.pi, problem.transitions))


def ratio(error: Array, size: Array) -> Array:
    return error / jnp.maximum(size, jnp.finfo(size.dtype).tiny)

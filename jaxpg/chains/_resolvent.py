"""The backward equation of a dense chain (see `_grounded`), with accurate derivatives.

On a nearly split chain, neighbouring states have huge and nearly equal values, and so do the
derivatives of those values. The equation only needs their differences,

    (1 − γ) x[i] + γ Σⱼ P[i, j] (x[i] − x[j]) + gain[i] = rewards[i],

so these are unknowns of their own, which each solve substitutes back directly.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from jaxpg._xla.batching import any_member, in_chunks, redo_where
from jaxpg._xla.calls import jit
from jaxpg._xla.products import matvec
from jaxpg._xla.tangents import nan_unless
from jaxpg.chains._fundamental import UNBLOCKED, fundamental_matrix
from jaxpg.chains._grounded import Grounded, Inverse, Vector
from jaxpg.chains._pivoting import Elimination, eliminate, substitute
from jaxpg.chains._potential import Potential, Unknowns

subtracted = Potential.by_subtraction


class Resolvent(NamedTuple):
    """Solves with a chain, which have the derivatives of a linear solve to any order."""

    potential: Callable[[Vector], Potential]  # a vector in the form that `solve` takes
    solve: Callable[[Unknowns], Unknowns]
    # From a start, for unknowns like these: the occupancy, and for a gain the transient visits.
    solve_transposed: Callable[[Vector, Unknowns], tuple[Vector, ...]]


class _Factors(NamedTuple):
    moves: Float[Array, "S S"]
    fundamental: Float[Array, "S S"]
    reference: Bool[Array, " S"]
    one_minus_gamma: Array
    elimination: Elimination  # only if `is_split`
    is_split: Array
    any_split: Array  # the same for a whole batch


def cancellation_limit(dtype: Any) -> float:
    """How much larger than their differences values may be, for subtracting them to serve."""
    return 160.0 if dtype == jnp.float32 else 1e5


def dense_resolvent(
    moves: Float[Array, "S S"], one_minus_gamma: Array, reference: Bool[Array, " S"]
) -> Resolvent:
    """That for moves γP. With neither `values` nor a `gain`, sums stop at the references."""
    factors = _factor(*lax.stop_gradient((moves, one_minus_gamma)), reference)

    def product(x: Unknowns) -> Unknowns:
        drop = _drop(moves, x.relative)
        if x.gain is not None:
            return Unknowns(subtracted(drop + x.gain.values), subtracted(_drop(moves, x.gain)))
        relative = jax.tree.map(lambda x, y: one_minus_gamma * x + y, x.relative, subtracted(drop))
        return Unknowns(
            relative, values=None if x.values is None else one_minus_gamma * x.values + drop
        )

    def solve(right: Unknowns) -> Unknowns:
        # As one vector, since jax 0.10 cannot transpose a solve whose right side is partly known.
        flat, unravel = ravel_pytree(right)

        def flattened(function: Callable[[Unknowns], Unknowns]) -> Callable[..., Array]:
            return lambda *arguments: ravel_pytree(function(unravel(arguments[-1])))[0]

        solves = (flattened(partial(method, factors)) for method in (_solve, _solve_transposed))
        return unravel(lax.custom_linear_solve(flattened(product), flat, *solves))

    def solve_transposed(start: Vector, like: Unknowns) -> tuple[Vector, ...]:
        def objective(rewards: Vector, gain_errors: Vector) -> Array:
            values = None if like.values is None else rewards
            right = Unknowns(subtracted(rewards), like.gain and subtracted(gain_errors), values)
            return solve(right).from_start(start)

        zeros = jnp.zeros_like(start)
        return jax.grad(objective, (0, 1))(zeros, zeros)[: 1 if like.gain is None else 2]

    return Resolvent(subtracted, solve, solve_transposed)


def _drop(moves: Array, x: Potential) -> Vector:
    """γ(x − P x)."""
    return (moves * x.differences).sum(1)


@jit
def _factor(moves: Array, one_minus_gamma: Array, reference: Array) -> _Factors:
    exits = one_minus_gamma + reference
    fundamental = in_chunks(fundamental_matrix, moves.nbytes, UNBLOCKED**2)(moves, exits)
    # Rounding errors are independent, so they add in squares.
    is_split = ~((fundamental * fundamental).sum(1) <= cancellation_limit(moves.dtype) ** 2).all()
    unused = jax.tree.map(jnp.zeros_like, jax.eval_shape(eliminate, moves, exits))
    elimination = redo_where(is_split, eliminate, (moves, exits), unused, 2 * moves.nbytes)
    fundamental *= nan_unless(
        ~is_split | (elimination.ok & ~elimination.reference.any()), moves.dtype
    )
    return _Factors(
        moves, fundamental, reference, one_minus_gamma, elimination, is_split, any_member(is_split)
    )


@jit
def _solve(factors: _Factors, right: Unknowns) -> Unknowns:
    fundamental, reference = factors.fundamental, factors.reference
    grounded, rewards = Grounded(Inverse.of(fundamental), reference), right.relative.values
    if right.values is not None:
        # Sherman–Morrison takes the reference's exit away again, with no subtraction.
        level = grounded.gain(right.values) / factors.one_minus_gamma
        values = matvec(fundamental, right.values + reference * level)
        centred = right.relative._replace(values=rewards - grounded.gain(rewards))
        return Unknowns(_solve_by_class(factors, centred), values=values)
    if right.gain is None:
        return Unknowns(_grounded_solve(factors, jnp.where(reference, 0, rewards)))

    transient = (reference.sum() > 1) & ~(reference[:, None] & (fundamental > 0)).any(0)
    class_gains = grounded.per_step(matvec(fundamental, rewards))
    gain = _grounded_solve(factors, class_gains + transient * right.gain.values)
    # States that can only end in one and the same class have exactly the same gain.
    destinations = reference & (fundamental > 0)
    sure = destinations.sum(1) == 1
    gain = _level_by(jnp.where(sure, destinations.argmax(1), jnp.arange(len(sure))), gain)
    return Unknowns(_grounded_solve(factors, rewards - gain.values), gain)


@jit
def _solve_transposed(factors: _Factors, right: Unknowns) -> Unknowns:
    return jax.vjp(lambda b: _solve(factors, b), right)[1](right)[0]


def _solve_by_class(factors: _Factors, rewards: Potential) -> Potential:
    """`_grounded_solve`, for rewards that are huge in the closed classes away from the reference.

    Those of a derivative in γ are. So each class's constant c is taken out and summed apart, by
    N c = (c − N γ(c − P c)) / (1 − γ), and only differences are left to the substitution.
    """
    states, one_minus_gamma = len(factors.fundamental), factors.one_minus_gamma
    lasting = factors.is_split & (factors.fundamental * one_minus_gamma >= 0.5 / states)
    apart, homes = lasting.any(1) & ~factors.reference, lasting.argmax(1)
    labels = jnp.where(apart, homes, -1)
    levels = _level_by(labels, subtracted(jnp.where(apart, rewards.values[homes], 0)))
    rest = jnp.where(apart, rewards.differences[jnp.arange(states), homes], rewards.values)
    sums = _grounded_solve(factors, rest - _drop(factors.moves, levels) / one_minus_gamma)
    return jax.tree.map(lambda x, level: x + level / one_minus_gamma, sums, levels)


def _level_by(labels: Array, x: Potential) -> Potential:
    """`x`, which is equal where `labels` are, with those differences 0 in the transpose too."""
    return x._replace(differences=jnp.where(labels[:, None] == labels, 0, x.differences))


def _grounded_solve(factors: _Factors, rewards: Vector) -> Potential:
    plain = subtracted(matvec(factors.fundamental, rewards))

    def substituted() -> Array:
        differences = substitute(factors.elimination, rewards, jnp.zeros_like(rewards)).differences
        return jnp.where(factors.is_split, differences, plain.differences)

    return plain._replace(
        differences=lax.cond(factors.any_split, substituted, lambda: plain.differences)
    )

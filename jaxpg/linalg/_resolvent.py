"""The backward equation of a dense chain (see `_grounded`), with accurate derivatives.

On a nearly split chain, neighbouring states have huge and nearly equal values, and so do the
derivatives of those values. The equation only needs their differences,

    (1 − γ) x[i] + γ Σⱼ P[i, j] (x[i] − x[j]) + rate[i] = rewards[i],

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

from jaxpg.linalg._batching import anywhere, in_chunks, redo_where
from jaxpg.linalg._careful import Elimination, differences, eliminate
from jaxpg.linalg._derivatives import poison
from jaxpg.linalg._grounded import Vector, from_counts
from jaxpg.linalg._inverse import visit_counts
from jaxpg.linalg._products import times


class Potential(NamedTuple):
    """A function of the state and, for a dense chain, its differences x[i] − x[j]."""

    values: Vector
    gaps: Any = None

    def measured_from(self, state: Array | int) -> Vector:
        return self.values - self.values[state] if self.gaps is None else self.gaps[:, state]

    def step_changes(self, transitions: Any) -> Float[Array, "S A"]:
        """P x − x."""
        if self.gaps is None:
            differences = self.measured_from(0)
            return times(transitions, differences) - differences[:, None]
        return -jax.vmap(times)(transitions, self.gaps)


class Unknowns(NamedTuple):
    """A solution, or the right side of the equation for each of its parts.

    Under a discount, `values` solves the equation with no rate, which keeps tiny values accurate,
    and `relative` is the same less a constant. With neither `values` nor `gain`, sums stop at the
    references.
    """

    relative: Potential
    gain: Any = None  # a Potential: the rate at γ = 1, for which P g = g
    values: Any = None


class _Factors(NamedTuple):
    moves: Float[Array, "S S"]
    counts: Float[Array, "S S"]
    reference: Bool[Array, " S"]
    complement: Array
    elimination: Elimination  # only if `is_split`
    is_split: Array
    any_split: Array  # the same for a whole batch


def cancellation_limit(dtype: Any) -> float:
    """How much larger than their differences values may be, for subtracting them to serve."""
    return 160.0 if dtype == jnp.float32 else 1e5


def subtracted(values: Vector, *, sparse: bool = False) -> Potential:
    return Potential(values, None if sparse else values[:, None] - values)


def resolvent(
    moves: Float[Array, "S S"], complement: Array, reference: Bool[Array, " S"]
) -> Callable[[Unknowns], Unknowns]:
    """The solver for moves γP. It has the derivatives of a linear solve, to any order."""
    factors = _factor(*lax.stop_gradient((moves, complement)), reference)

    def product(x: Unknowns) -> Unknowns:
        drop = _drop(moves, x.relative)
        if x.gain is not None:
            return Unknowns(subtracted(drop + x.gain.values), subtracted(_drop(moves, x.gain)))
        relative = jax.tree.map(lambda x, y: complement * x + y, x.relative, subtracted(drop))
        return Unknowns(relative, values=None if x.values is None else complement * x.values + drop)

    def solve(right: Unknowns) -> Unknowns:
        # As one vector, since jax 0.10 cannot transpose a solve whose right side is partly known.
        flat, unravel = ravel_pytree(right)

        def flattened(function: Callable[[Unknowns], Unknowns]) -> Callable[..., Array]:
            return lambda *arguments: ravel_pytree(function(unravel(arguments[-1])))[0]

        solves = (flattened(partial(method, factors)) for method in (_solve, _solve_transposed))
        return unravel(lax.custom_linear_solve(flattened(product), flat, *solves))

    return solve


def _drop(moves: Array, x: Potential) -> Vector:
    """γ(x − P x)."""
    return (moves * x.gaps).sum(1)


@jax.jit
def _factor(moves: Array, complement: Array, reference: Array) -> _Factors:
    exits = complement + reference
    counts = in_chunks(visit_counts, moves.nbytes)(moves, exits)
    # Rounding errors are independent, so they add in squares.
    is_split = ~((counts * counts).sum(1) <= cancellation_limit(moves.dtype) ** 2).all()
    unused = jax.tree.map(jnp.zeros_like, jax.eval_shape(eliminate, moves, exits))
    elimination = redo_where(is_split, eliminate, (moves, exits), unused, 2 * moves.nbytes)
    counts *= poison(~is_split | (elimination.ok & ~elimination.reference.any()), moves.dtype)
    return _Factors(moves, counts, reference, complement, elimination, is_split, anywhere(is_split))


@jax.jit
def _solve(factors: _Factors, right: Unknowns) -> Unknowns:
    counts, reference = factors.counts, factors.reference
    grounded, rewards = from_counts(counts, reference), right.relative.values
    if right.values is not None:
        # Sherman–Morrison takes the reference's exit away again, with no subtraction.
        level = grounded.rate(right.values) / factors.complement
        values = grounded.accumulate(right.values + reference * level)
        surplus = right.relative._replace(values=rewards - grounded.rate(rewards))
        return Unknowns(_accumulate_by_class(factors, surplus), values=values)
    if right.gain is None:
        return Unknowns(_accumulate(factors, jnp.where(reference, 0, rewards)))

    transient = (reference.sum() > 1) & ~(reference[:, None] & (counts > 0)).any(0)
    class_gains = grounded.per_cycle(grounded.accumulate(rewards))
    gain = _accumulate(factors, class_gains + transient * right.gain.values)
    # States that can only end in one and the same class have exactly the same gain.
    destinations = reference & (counts > 0)
    sure = destinations.sum(1) == 1
    gain = _level_by(jnp.where(sure, destinations.argmax(1), jnp.arange(len(sure))), gain)
    return Unknowns(_accumulate(factors, rewards - gain.values), gain)


@jax.jit
def _solve_transposed(factors: _Factors, right: Unknowns) -> Unknowns:
    return jax.vjp(lambda b: _solve(factors, b), right)[1](right)[0]


def _accumulate_by_class(factors: _Factors, rewards: Potential) -> Potential:
    """`_accumulate`, for rewards that are huge in the closed classes away from the reference.

    Those of a derivative in γ are. So each class's constant c is taken out and summed apart, by
    N c = (c − N γ(c − P c)) / (1 − γ), and only differences are left to the substitution.
    """
    states, complement = len(factors.counts), factors.complement
    lasting = factors.is_split & (factors.counts * complement >= 0.5 / states)
    apart, homes = lasting.any(1) & ~factors.reference, lasting.argmax(1)
    labels = jnp.where(apart, homes, -1)
    levels = _level_by(labels, subtracted(jnp.where(apart, rewards.values[homes], 0)))
    rest = jnp.where(apart, rewards.gaps[jnp.arange(states), homes], rewards.values)
    sums = _accumulate(factors, rest - _drop(factors.moves, levels) / complement)
    return jax.tree.map(lambda x, level: x + level / complement, sums, levels)


def _level_by(labels: Array, x: Potential) -> Potential:
    """`x`, which is equal where `labels` are, with those differences 0 in the transpose too."""
    return x._replace(gaps=jnp.where(labels[:, None] == labels, 0, x.gaps))


def _accumulate(factors: _Factors, rewards: Vector) -> Potential:
    plain = subtracted(times(factors.counts, rewards))

    def substituted() -> Array:
        gaps = differences(factors.elimination, rewards, jnp.zeros_like(rewards))[1]
        return jnp.where(factors.is_split, gaps, plain.gaps)

    return plain._replace(gaps=lax.cond(factors.any_split, substituted, lambda: plain.gaps))

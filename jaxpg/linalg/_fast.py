"""The fast solvers of a chain's two equations (see `_grounded`), and the choice between them.

Each estimates its own rounding error, so that the caller can fall back on `_careful`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxpg.linalg._batching import redo_where
from jaxpg.linalg._grounded import Vector, from_counts
from jaxpg.linalg._inverse import UNBLOCKED, visit_counts
from jaxpg.linalg._products import largest, left_times, off_diagonal, one_largest, times, total

# From this size up, iteration beats elimination on chains that mix fast.
ITERATE_FROM = UNBLOCKED + 1
# A chain whose rows share no successor mixes more slowly, so it has to be larger.
SPARSE_ITERATE_FROM = 80


class Estimate(NamedTuple):
    rate: Float[Array, ""]
    relative: Vector
    share: Vector
    noise: Float[Array, ""]  # the error in `relative`, in units of eps; not finite on failure


def error_budget(dtype: Any) -> float:
    """The estimated relative error, in units of eps, up to which a fast result is kept."""
    return 160.0 if dtype == jnp.float32 else 4000.0


def solve_recurring(
    chain: Float[Array, "S S"], gamma: Array, complement: Array, rewards: Vector, start: Vector
) -> Estimate:
    """Solve both equations for a discounted chain, or one with a single closed class."""
    arguments = (chain, gamma, complement, rewards, start)
    if len(chain) < ITERATE_FROM:
        return _eliminate(*arguments)
    estimate = power_iteration(*arguments)
    return redo_where(~jnp.isfinite(estimate.noise), _eliminate, arguments, estimate, chain.nbytes)


def solve_ending(
    chain: Float[Array, "S S"], ended: Bool[Array, " S"], rewards: Vector, start: Vector
) -> Estimate:
    """The same for a chain that stops in `ended`: totals as `relative`, and visits as `share`."""
    counts = visit_counts(chain, ended.astype(chain.dtype))
    visits = jnp.where(ended, 0, left_times(start, counts))
    no_rate = jnp.zeros_like(start[0])
    return Estimate(no_rate, times(counts, rewards), visits, _noise(counts, abs(rewards)))


def _eliminate(
    chain: Array, gamma: Array, complement: Array, rewards: Vector, start: Vector
) -> Estimate:
    moves = gamma * off_diagonal(chain)
    # Errors grow with the time to reach the reference, so guess the most visited state.
    inflow = total(moves) + complement * start
    reference = one_largest(inflow / (total(moves, 1) + complement + jnp.finfo(chain.dtype).eps))
    counts = visit_counts(moves, complement + reference)
    grounded = from_counts(counts, reference)
    rate = grounded.rate(rewards)[0]
    return Estimate(
        rate,
        grounded.accumulate(rewards - rate),
        grounded.share(start, complement),
        _noise(counts, abs(rewards) + abs(rate)),
    )


def _noise(counts: Array, sizes: Vector) -> Array:
    limits = jnp.finfo(counts.dtype)
    # Beyond this many visits, a path that underflowed on the way could matter.
    representable = largest(times(counts, jnp.ones_like(sizes))) < limits.tiny**-0.5
    # Rounding errors are independent, so they add in squares.
    scale = jnp.maximum(largest(sizes), limits.tiny)
    squares = largest(times(counts * counts, (sizes / scale) ** 2))
    return jnp.where(representable, scale * jnp.sqrt(squares), jnp.inf)


def power_iteration(
    chain: Array, gamma: Array, complement: Array, rewards: Vector, start: Vector
) -> Estimate:
    """Power iteration on both equations, with the constant mode removed from the backward one."""
    tolerance = (8 + 2 * len(chain) ** 0.5) * jnp.finfo(chain.dtype).eps
    # A small change proves nothing on a nearly split chain. Doeblin's bound does: each step
    # removes at least this fraction of the error.
    overlap = total(chain.min(0))
    contraction = complement + gamma * overlap
    worth_trying = (contraction * error_budget(chain.dtype) >= 8) & (
        (overlap > 0) | (len(chain) > SPARSE_ITERATE_FROM)
    )

    def advance(relative: Vector, share: Vector) -> tuple[Vector, Vector]:
        backed_up = rewards + gamma * times(chain, relative)
        return backed_up - backed_up[0], complement * start + gamma * left_times(share, chain)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        # Measuring the change costs as much as a product, so it is done every other step.
        relative, share = advance(*state[:2])
        new_relative, new_share = advance(relative, share)
        change = jnp.maximum(
            abs(new_relative - relative) / reward_size,
            abs(new_share - share) / jnp.maximum(new_share, tiny),
        )
        return new_relative, new_share, largest(change), state[3] / 4

    def is_promising(state: tuple[Array, ...]) -> Array:
        *_, change, allowed = state
        # Elimination is cheaper unless the change halves at every step.
        return worth_trying & (change > tolerance) & (change <= allowed)

    tiny = jnp.finfo(chain.dtype).tiny
    reward_size = jnp.maximum(largest(abs(rewards)), tiny)
    # Starting from a step of the chain leaves the share of a rarely entered state small.
    guess = complement * start + gamma * total(chain) / len(chain)
    first = (rewards - rewards[0], guess, *jnp.array([1, 8], chain.dtype))
    relative, share, change, _ = lax.while_loop(is_promising, step, first)
    return Estimate(
        rewards[0] + gamma * total(chain[0] * relative),
        relative,
        share / total(share),
        jnp.where(
            change <= tolerance, reward_size * (1 + 1 / (contraction * len(chain) ** 0.5)), jnp.inf
        ),
    )

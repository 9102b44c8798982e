"""A model, dense or sparse, as tables of what may follow each action."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.products import iota
from jaxpg.chains._sparse import Tails


class Outcomes(NamedTuple):
    """What may follow each action, `[S, A, K]`. Successors and rewards may have axes of size 1."""

    successors: Array
    probabilities: Array
    rewards: Array
    tails: Tails | None = None
    tail_rows: Any = None  # the row and the reward of each entry of the tails
    tail_rewards: Any = None

    def mean(self, function: Callable[[Array, Array], Array], offsets: Array) -> Array:
        """The expectation of function(reward + offset, successor), where offsets are `[S, A]`."""
        states = len(offsets)
        terms = function(
            self.rewards + offsets[..., None], jnp.minimum(self.successors, states - 1)
        )
        if (tails := self.tails) is not None:
            rewards = self.tail_rewards + offsets.ravel()[self.tail_rows]
            in_tails = tails.shares * function(rewards, tails.columns)
            means = tails.sums(in_tails, abs(in_tails).sum())
            terms = jnp.where(
                self.successors < states, terms, look_up(means, self.successors - states)
            )
        return (self.probabilities * terms).sum(-1)

    def reader(self) -> Callable[..., tuple[Array, Array]]:
        """A function that gives the reward and the successor at a place in a row.

        Its last argument is how far into that place's probability the uniform number fell.
        """
        tails, states = self.tails, len(self.probabilities)
        draw_in_tail: Any = tails and _tail_sampler(tails)

        def read(state: Array, action: Array, place: Array, rest: Array) -> tuple[Array, Array]:
            successor, mass, reward = (look_up(table, state, action, place) for table in self[:3])
            if tails is None:  # if all rows share their successors, they list every state
                return reward, place if len(self.successors) < states else successor
            entry = draw_in_tail(rest / mass, jnp.maximum(successor - states, 0))
            in_row, tail_reward = successor < states, self.tail_rewards[entry].astype(reward.dtype)
            reward = jnp.where(in_row, reward, tail_reward)
            return reward, jnp.where(in_row, successor, tails.columns[entry])

        return read


def _tail_sampler(tails: Tails) -> Callable[[Array, Array], Array]:
    """A function from a uniform number and a tail to one of its entries, by bisection."""
    sizes, owners, _, shares = lax.stop_gradient(tails)
    ends = jnp.cumsum(sizes, dtype=sizes.dtype)

    def join(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], right[1] + jnp.where(left[0] == right[0], left[1], 0)

    sums = lax.associative_scan(join, (owners, shares))[1]
    possible = lax.cummax(jnp.where(shares > 0, iota(shares), 0))

    def draw(uniform: Array, tail: Array) -> Array:
        def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + (high - low) // 2
            beyond = (uniform >= sums[middle]) & (middle < high)
            return jnp.where(beyond, middle + 1, low), jnp.where(beyond, high, middle)

        bounds = (ends[tail] - sizes[tail], ends[tail] - 1)
        return possible[lax.fori_loop(0, len(sums).bit_length(), halve, bounds)[0]]

    return draw


def position(shape: tuple[int, ...], index: tuple[Array | int, ...]) -> Array:
    """Where `index` lies in a flattened table. XLA gathers faster with one index than several.

    An axis of size 1 stands for any index, and the last along the first axis for all beyond it.
    """
    flat = jnp.uint32(0)
    for axis, (place, size) in enumerate(zip(index, shape, strict=True)):
        if size > 1:
            flat = flat * size + jnp.uint32(place if axis else jnp.minimum(place, size - 1))
    return flat


def look_up(table: Array, *index: Array | int) -> Array:
    """table[index], by the rules of `position`."""
    shape = table.shape[: len(index)]
    if len(index) > 1 and math.prod(shape) < 2**31:
        table, index = table.reshape(-1, *table.shape[len(index) :]), (position(shape, index),)
    return table.at[index].get(mode="clip", wrap_negative_indices=False)

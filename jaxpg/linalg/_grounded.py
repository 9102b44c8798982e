"""A chain's two equations, solved through the visit counts of a grounded copy.

With discount γ ≤ 1 and a stochastic matrix P, the two equations are

    relative + rate = rewards + γ P relative        (backward)
    share = (1 − γ) start + γ share P               (forward)

Both are singular at γ = 1 and ill-conditioned near it. Grounding gives each reference state an
exit of 1, which removes the trouble; the solution then follows by renewal at those states.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxpg.linalg._products import left_times, times, total

Vector = Float[Array, " S"]


class Grounded(NamedTuple):
    """Products with N, the visit counts of a chain that leaves at its reference states."""

    accumulate: Callable[[Vector], Vector]  # x -> N x
    visits: Callable[[Vector], Vector]  # x -> x N
    reference: Bool[Array, " S"]
    several_classes: bool = False  # one reference for each closed class, rather than one in all

    def rate(self, rewards: Vector) -> Vector:
        """The reward per step in the long run, from each state."""
        per_cycle = self.per_cycle(self.accumulate(rewards))
        if self.several_classes:
            return self.accumulate(per_cycle)
        return jnp.broadcast_to(total(per_cycle), rewards.shape)

    def share(self, start: Vector, complement: Array) -> Vector:
        """The solution of the forward equation, given 1 − γ. Nothing is subtracted."""
        first_passage = self.visits(start)
        return complement * first_passage + self.visits(self.per_cycle(first_passage))

    def per_cycle(self, amounts: Vector) -> Vector:
        cycle_lengths = self.accumulate(jnp.ones_like(amounts))
        return jnp.where(self.reference, amounts / cycle_lengths, 0)


def from_counts(counts: Array, reference: Array, several_classes: bool = False) -> Grounded:
    return Grounded(
        partial(times, counts), lambda x: left_times(x, counts), reference, several_classes
    )

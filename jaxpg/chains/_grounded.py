"""A chain's two equations, solved through the fundamental matrix of a grounded copy.

With discount γ ≤ 1 and a stochastic matrix P, the two equations are

    relative + gain = rewards + γ P relative                  (backward)
    distribution = (1 − γ) start + γ distribution P           (forward)

Both are singular at γ = 1 and ill-conditioned near it. Grounding gives each reference state an
exit of 1, which removes the trouble; the solution then follows by renewal at those states.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxpg._xla.products import matvec, sum_over, vecmat

Vector = Float[Array, " S"]


class Grounded(NamedTuple):
    """Products with N, the fundamental matrix of a chain that leaves at its reference states."""

    solve: Callable[[Vector], Vector]  # x -> N x
    solve_transposed: Callable[[Vector], Vector]  # x -> x N
    reference: Bool[Array, " S"]
    several_classes: bool = False  # one reference for each closed class, rather than one in all

    def gain(self, rewards: Vector) -> Vector:
        """The reward of a cycle over its length, by the renewal-reward theorem."""
        per_step = self.per_step(self.solve(rewards))
        if self.several_classes:
            return self.solve(per_step)
        return jnp.broadcast_to(sum_over(per_step), rewards.shape)

    def distribution(self, start: Vector, one_minus_gamma: Array) -> Vector:
        """The solution of the forward equation. Nothing is subtracted."""
        first_passage = self.solve_transposed(start)
        return one_minus_gamma * first_passage + self.solve_transposed(self.per_step(first_passage))

    def per_step(self, per_cycle: Vector) -> Vector:
        cycle_lengths = self.solve(jnp.ones_like(per_cycle))
        return jnp.where(self.reference, per_cycle / cycle_lengths, 0)


def from_fundamental(matrix: Array, reference: Array, several_classes: bool = False) -> Grounded:
    return Grounded(
        partial(matvec, matrix), lambda x: vecmat(x, matrix), reference, several_classes
    )

"""A chain's two equations, solved through the fundamental matrix of a grounded copy.

With discount γ ≤ 1 and a stochastic matrix P, the two equations are

    relative + gain = rewards + γ P relative                  (backward)
    distribution = (1 − γ) start + γ distribution P           (forward)

Both are singular at γ = 1 and ill-conditioned near it. Grounding gives each reference state an
exit of 1, which removes the trouble; the solution then follows by renewal at those states.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxpg._xla.products import matmul

Vector = Float[Array, " S"]


class Inverse(NamedTuple):
    """Products with N, a chain's fundamental matrix, of a vector or of each row of a matrix."""

    solve: Callable[[Array], Array]  # x -> N x
    solve_transposed: Callable[[Array], Array]  # x -> x N
    ok: Any = True

    @classmethod
    def of(cls, matrix: Float[Array, "S S"]) -> "Inverse":
        return cls(lambda x: matmul(x, matrix.T), lambda x: matmul(x, matrix))


class Grounded(NamedTuple):
    inverse: Inverse  # of a chain that leaves at its reference states
    reference: Bool[Array, " S"]
    several_classes: bool = False  # one reference for each closed class, rather than one in all

    def gain(self, rewards: Vector) -> Vector:
        """The reward of a cycle over its length, by the renewal-reward theorem."""
        per_step = self.per_step(self.inverse.solve(rewards))
        if self.several_classes:
            return self.inverse.solve(per_step)
        return jnp.broadcast_to(per_step.sum(), rewards.shape)

    def distribution(self, start: Vector, one_minus_gamma: Array) -> Vector:
        """The solution of the forward equation. Nothing is subtracted."""
        first_passage = self.inverse.solve_transposed(start)
        cycles = self.inverse.solve_transposed(self.per_step(first_passage))
        return one_minus_gamma * first_passage + cycles

    def per_step(self, per_cycle: Vector) -> Vector:
        cycle_lengths = self.inverse.solve(jnp.ones_like(per_cycle))
        return jnp.where(self.reference, per_cycle / cycle_lengths, 0)

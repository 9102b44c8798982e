"""Each criterion's definition, written a second time so that `verify` can hold the solvers to it.

It reads only the user's model, criterion and policy table, and uses none of the preparation.

    Discounted   V = r_π + γ P_π V                     ρ = μ·V
    Total        V = r_π + P_π V, and 0 once ended     ρ = μ·V
    Average      V + g = r_π + P_π V,  g = P_π g       ρ = μ·g
    Horizon      Vₜ = r_π + γ P_π Vₜ₊₁, and 0 at T     ρ = μ·V₀
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.scatter import add_at
from jaxpg.bellman._criterion import time_steps


class Values(NamedTuple):
    """V = level + relative, kept apart so that a large constant rounds no differences away."""

    level: Array  # [1], or [T, 1] by time. Under `Average` it is g `[S]` instead, and no part of V
    relative: Array


class Definition:
    def __init__(self, mdp: Any, criterion: Any, dtype: Any, eps: float) -> None:
        self.mdp, self.dtype = mdp, dtype
        self.is_continuing = criterion._continuing
        self.is_episodic = criterion._episodic
        self.is_timed = time_steps(criterion) is not None
        self.live = mdp.mask & ~mdp.terminal[:, None]
        self.rewards = jnp.where(self.live, mdp.rewards, 0).astype(dtype)
        self.start = mdp.initial.astype(dtype) / mdp.initial.astype(dtype).sum()
        self.has_entropy = criterion.entropy is not None
        self.temperature = jnp.asarray(criterion.entropy if self.has_entropy else 0, dtype)
        self.one_minus_gamma = jnp.zeros((), dtype)
        self.gamma = 1 - self.one_minus_gamma
        if "gamma" in criterion._leaves:
            self.gamma, stored = jnp.asarray([criterion.gamma, criterion._one_minus_gamma], dtype)
            self.one_minus_gamma = jnp.where(
                abs(1 - self.gamma - stored) <= eps, stored, 1 - self.gamma
            )
        self.row_sums = jnp.where(self.live, self._product(jnp.ones_like(self.start)), 1)

    def expect(self, values: Array) -> Array:
        """P V. Terminal states stay where they are."""
        if values.ndim > 1:
            return jax.vmap(self.expect)(values)
        return jnp.where(self.live, self._product(values) / self.row_sums, values[:, None])

    def policy(self, table: Array) -> Array:
        allowed = jnp.where(self.live, table, self.mdp.mask & self.mdp.terminal[:, None])
        return allowed / allowed.sum(-1, keepdims=True)

    def bonus(self, pi: Array) -> Array:
        """−τ log π. It needs no derivative, since Σ π ∇log π = 0."""
        if not self.has_entropy:
            return jnp.zeros_like(pi)
        logs = jnp.log(jnp.maximum(lax.stop_gradient(pi), jnp.finfo(pi.dtype).tiny))
        return jnp.where(self.live, -self.temperature * logs, 0)

    def later(self, x: Array) -> Array:
        return jnp.concatenate([x[1:], jnp.zeros_like(x[:1])]) if self.is_timed else x

    def gain(self, level: Array) -> Array:
        """The part of the reward that the level accounts for."""
        if not self.is_timed:
            return level if self.is_continuing else self.one_minus_gamma * level
        return level - self.later(level) + self.one_minus_gamma * self.later(level)

    def advantages(self, x: Values) -> Array:
        """R + γ P V − V, less g."""
        onward = self.gamma * self.expect(self.later(x.relative))
        return self.rewards - self.gain(x.level)[..., None] + onward - x.relative[..., None]

    def gain_changes(self, x: Values) -> Array:
        """P g − g."""
        differences = x.level - x.level[0]
        return self.expect(differences) - differences[:, None]

    def objective(self, x: Values) -> Array:
        return self.from_start(x.level if self.is_continuing else x.level + x.relative)

    def from_start(self, values: Array) -> Array:
        return (self.start * (values[0] if self.is_timed else values)).sum()

    def _product(self, values: Array) -> Array:
        if hasattr(self.mdp, "transitions"):
            transitions = self.mdp.transitions.astype(self.dtype)
            return (transitions * values).sum(-1)
        if (tails := self.mdp._tails) is not None:
            # Successor S + h stands for the tail of a long row, whose sum must keep its digits.
            sizes, chances = tails.sizes.astype(jnp.int32), tails.probabilities.astype(self.dtype)
            rows = jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=len(chances))
            terms = chances * values[tails.successors.astype(jnp.int32)]
            sums, masses = (add_at(len(sizes), rows, x, abs(x).sum()) for x in (terms, chances))
            values = jnp.concatenate([values, sums / masses])
        successors = self.mdp._successors.astype(jnp.int32)
        return (self.mdp._probabilities.astype(self.dtype) * values[successors]).sum(-1)

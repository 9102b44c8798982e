"""A model under a policy: the Markov reward process that the solvers work on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxpg._xla.products import materialise, sum_over, take_at_argmax
from jaxpg.chains._grounded import Vector
from jaxpg.chains._transitions import Table, Transitions, normalised_rows


class WarmStart(NamedTuple):
    """What policy iteration knows. It needs no occupancy, so a solver may leave that out."""

    relative: Vector  # a guess
    actions: Array | None  # if the policy is deterministic


class Problem(NamedTuple):
    """A model, a policy and a criterion's numbers, in one dtype."""

    transitions: Transitions
    rewards: Table
    initial: Vector
    mask: Bool[Array, "S A"]
    terminal: Bool[Array, " S"]
    pi: Table  # conditioned on the allowed actions by `prepare`
    gamma: Array
    one_minus_gamma: Array
    temperature: Any  # None without entropy
    valid_criterion: Array
    warm_start: WarmStart | None = None

    @property
    def live(self) -> Bool[Array, "S A"]:
        """The decisions that matter: allowed actions in states that are not terminal."""
        return self.mask & ~self.terminal[:, None]

    def normalised(self) -> tuple["Problem", Array]:
        """The same with rows of P that sum to 1, and whether they were valid."""
        transitions, valid = normalised_rows(self.transitions, self.mask)
        return self._replace(transitions=transitions), valid

    def neg_log_pi(self) -> Table | None:
        """−log π, the entropy that each action earns. It stays finite where π underflows."""
        if self.temperature is None:
            return None
        pi, floor = self.pi, jnp.finfo(self.pi.dtype).tiny
        # A probability near 1 has lost the digits that the others in its row still hold.
        axis = pi.ndim - self.rewards.ndim + 1
        others = jnp.expand_dims(sum_over(jnp.where(pi > 0.75, 0, pi), axis), axis)
        # Taking the logarithm near 1 keeps its second derivative, −1/π², from overflowing.
        positive = jnp.where(pi > floor, pi, 1)
        size, inverse = jax.lax.stop_gradient((jnp.maximum(pi, floor), 1 / positive))
        logs = jnp.log(size) + jnp.log(positive * inverse)
        logs = jnp.where(pi > 0.75, jnp.log1p(-jnp.minimum(others, 0.5)), logs)
        return jnp.where(self.terminal[:, None], 0, -logs)

    def bonus(self) -> Any:
        """−τ log π, or 0 without entropy."""
        return 0 if self.temperature is None else self.temperature * self.neg_log_pi()

    def soft_rewards(self, offset: Any = 0.0, neg_log_pi: Table | None = None) -> Table:
        """R − offset − τ log π.

        The offset comes first: a large common part would otherwise round away what differs.
        """
        if self.temperature is None:
            return self.rewards - offset
        neg_log_pi = self.neg_log_pi() if neg_log_pi is None else neg_log_pi
        return self.rewards - offset + self.temperature * neg_log_pi

    def mean(self, table: Table) -> Vector:
        """Σₐ π(s, a) table(s, a)."""
        return sum_over(self.pi * table, 1)

    def r_pi(self) -> Vector:
        """r_π, with the entropy bonus."""
        return self.mean(self.soft_rewards())

    def centred(self, table: Table) -> Table:
        """`table` less its mean under π, and 0 where forbidden.

        Measuring from the likeliest action keeps that action's entry accurate when it is tiny.
        """
        table = materialise(table)
        table -= take_at_argmax(table, self.pi)[:, None]
        return (table - self.mean(table)[:, None]) * self.mask

"""Power iteration, for dense chains that mix fast, certified by Doeblin's bound.

It gives up after a few steps on a chain that does not, which `LU` then factors.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.batching import redo_where
from jaxpg._xla.products import matvec, max_over, mixture, sum_over, vecmat
from jaxpg.chains._grounded import Vector
from jaxpg.chains._potential import Unknowns
from jaxpg.chains._problem import Problem
from jaxpg.chains.solvers._base import Grounding
from jaxpg.chains.solvers._gth import Estimate, error_budget
from jaxpg.chains.solvers._lu import LU

# A chain whose rows share no successor mixes more slowly, so it has to be larger than this.
DISJOINT_ROWS_FROM = 80


class PowerIteration(LU):
    @classmethod
    def estimate(
        cls, chain: Array, gamma: Array, one_minus_gamma: Array, rewards: Vector, start: Vector
    ) -> Estimate:
        arguments = (chain, gamma, one_minus_gamma, rewards, start)
        found = _iterate(*arguments)
        return redo_where(~jnp.isfinite(found.error), LU.estimate, arguments, found, 0)

    def solve_unchecked(
        self, problem: Problem, grounding: Grounding, right: Unknowns
    ) -> tuple[Vector, Vector]:
        if grounding.stopped is not None:
            return super().solve_unchecked(problem, grounding, right)
        chain, reference = mixture(problem.pi, problem.transitions), grounding.reference
        arguments = (chain, problem.gamma, problem.one_minus_gamma)
        gain, relative, _, error, *_ = _iterate(*arguments, right.relative.values, problem.initial)
        failed = ~jnp.isfinite(error) | (reference.sum() > 1)
        found = (jnp.broadcast_to(gain, relative.shape), relative)
        return redo_where(failed, self.solve_grounded, (*arguments, reference, right), found, 0)


def _iterate(
    chain: Array, gamma: Array, one_minus_gamma: Array, rewards: Vector, start: Vector
) -> Estimate:
    """Both equations, with the constant mode removed from the backward one."""
    tolerance = (8 + 2 * len(chain) ** 0.5) * jnp.finfo(chain.dtype).eps
    # A small change proves nothing on a nearly split chain. Doeblin's bound does: each step
    # removes at least this fraction of the error.
    overlap = sum_over(chain.min(0))
    contraction = one_minus_gamma + gamma * overlap
    worth_trying = (contraction * error_budget(chain.dtype) >= 8) & (
        (overlap > 0) | (len(chain) > DISJOINT_ROWS_FROM)
    )

    def advance(relative: Vector, distribution: Vector) -> tuple[Vector, Vector]:
        backed_up = rewards + gamma * matvec(chain, relative)
        return backed_up - backed_up[0], one_minus_gamma * start + gamma * vecmat(
            distribution, chain
        )

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        # Measuring the change costs as much as a product, so it is done every other step.
        # The last entry of the state is the most that it may be.
        relative, distribution = advance(*state[:2])
        new_relative, new_distribution = advance(relative, distribution)
        change = jnp.maximum(
            abs(new_relative - relative) / reward_size,
            abs(new_distribution - distribution) / jnp.maximum(new_distribution, tiny),
        )
        return new_relative, new_distribution, max_over(change), state[3] / 4

    def is_promising(state: tuple[Array, ...]) -> Array:
        *_, change, allowed = state
        # Elimination is cheaper unless the change halves at every step.
        return worth_trying & (change > tolerance) & (change <= allowed)

    tiny = jnp.finfo(chain.dtype).tiny
    reward_size = jnp.maximum(max_over(abs(rewards)), tiny)
    # Starting from a step of the chain leaves the probability of a rarely entered state small.
    guess = one_minus_gamma * start + gamma * sum_over(chain) / len(chain)
    first = (rewards - rewards[0], guess, *jnp.array([1, 8], chain.dtype))
    relative, distribution, change, _ = lax.while_loop(is_promising, step, first)
    return Estimate(
        rewards[0] + gamma * sum_over(chain[0] * relative),
        relative,
        distribution / sum_over(distribution),
        jnp.where(
            change <= tolerance, reward_size * (1 + 1 / (contraction * len(chain) ** 0.5)), jnp.inf
        ),
        jnp.zeros_like(relative),
        jnp.array(False),
    )

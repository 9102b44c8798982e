"""From a user's model and policy to the problem that is solved."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxpg._xla.batching import Output
from jaxpg._xla.calls import in_float64
from jaxpg._xla.products import screened
from jaxpg.chains._grounded import Vector
from jaxpg.chains._problem import Problem
from jaxpg.chains._transitions import row_tolerance
from jaxpg.models._tables import condition


def prepare(given: Problem) -> tuple[Problem, Vector, Array]:
    """The problem to solve, the mass that π gave to allowed actions, and whether all is valid.

    Transitions are left to the solvers, which check them while they read them anyway.
    """
    pi, mass, valid = condition(given.pi, given.mask, given.terminal)
    rewards = jnp.where(given.live, given.rewards, 0)
    start_mass = screened(given.initial).sum()
    valid &= abs(start_mass - 1) <= row_tolerance(len(given.initial))
    valid &= given.valid_criterion & jnp.isfinite(rewards).all()
    return given._replace(pi=pi, rewards=rewards, initial=given.initial / start_mass), mass, valid


def widened(function: Callable[..., Output], given: Problem, *arrays: Any) -> Output:
    """`function(given, *arrays)` in float64, with results in the dtype of `given`."""
    if given.rewards.dtype == jnp.float64:
        return function(given, *arrays)

    def run(given: Problem, *arrays: Any) -> Output:
        # What summed to 1 in float32 must do so again. Of γ and 1 − γ, the smaller lost less.
        (given, stochastic), near_one = given.normalised(), given.gamma > 0.5
        given = given._replace(
            gamma=jnp.where(near_one, 1 - given.one_minus_gamma, given.gamma),
            one_minus_gamma=jnp.where(near_one, given.one_minus_gamma, 1 - given.gamma),
            valid_criterion=given.valid_criterion & stochastic,
        )
        return function(given, *arrays)

    return in_float64(run, given, *arrays)

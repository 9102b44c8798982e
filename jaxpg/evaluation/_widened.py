"""Work on a float32 problem in float64."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp

from jaxpg.evaluation._problem import Problem
from jaxpg.linalg._precision import in_float64
from jaxpg.models._tables import normalised_rows

Result = TypeVar("Result")


def widened(function: Callable[..., Result], given: Problem, *arrays: Any) -> Result:
    """`function(given, *arrays)` in float64, with results in the dtype of `given`."""
    if given.rewards.dtype == jnp.float64:
        return function(given, *arrays)

    def run(given: Problem, *arrays: Any) -> Result:
        # What summed to 1 in float32 must do so again. Of γ and 1 − γ, the smaller lost less.
        rows, stochastic = normalised_rows(given.transitions, given.mask)
        near_one = given.gamma > 0.5
        given = given._replace(
            transitions=rows,
            gamma=jnp.where(near_one, 1 - given.complement, given.gamma),
            complement=jnp.where(near_one, given.complement, 1 - given.gamma),
            valid_criterion=given.valid_criterion & stochastic,
        )
        return function(given, *arrays)

    return in_float64(run, given, *arrays)

"""How much of a model's variance lies in returns so rare that an audit may never draw them.

Samples that missed a jackpot look biased, and nothing in them shows why. The model does: the
variance of REINFORCE with the exact baseline is known, and a simulation shows how much of it
ordinary episodes carry.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxpg._xla.promotion import jit
from jaxpg.bellman._criterion import Criterion
from jaxpg.models._checks import is_traced
from jaxpg.models._model import Model
from jaxpg.sampling._estimators import reinforce
from jaxpg.sampling._statistics import block_width
from jaxpg.sampling._variance import reinforce_variance
from jaxpg.theorem._gradients import Policy, policy_gradient

PROBES = 32  # a variance summed over more parameters is estimated in this many directions
FEWEST_EPISODES, MOST_EPISODES = 2**12, 2**16
RARE = 10  # what is expected more often than this in an audit is missed once in 20,000 audits
SLACK = 1.1  # for the noise of the simulation, and for tails that are merely ordinary


def unseen_variance(problem: Any, samples: int, rejects: Callable[[Any], Array]) -> Any:
    """The variance that rare returns carry, or 0 wherever it cannot change the verdict.

    Args:
        rejects: whether the samples fail, given this much variance that they do not show.
    """
    if _is_false(doubtful := rejects(0.0)):
        return 0.0
    mdp, policy, params, criterion = problem
    probed = (mdp, *_tangents(policy, params), criterion)
    # A variance that cannot be computed could be of any size.
    whole = jnp.nan_to_num(_whole_variance(*probed), nan=jnp.inf, posinf=jnp.inf)
    if _is_false(doubtful := doubtful & ~rejects(whole)):
        return 0.0
    episodes = min(max(samples, FEWEST_EPISODES), MOST_EPISODES)
    common = jnp.nan_to_num(_common_variance(*probed, episodes, samples))
    return jnp.where(doubtful, jnp.maximum(whole - SLACK * common, 0), 0)


def _is_false(flag: Array) -> bool:
    return not (is_traced(flag) or flag)


def _tangents(policy: Policy, params: Any) -> tuple[Array, Array]:
    """The table, and its derivatives in the directions of Hutchinson's estimator of a trace."""
    flat, unravel = ravel_pytree(params)
    if flat.size <= PROBES:
        directions = np.eye(flat.size)
    else:
        directions = np.random.default_rng(0).choice([-1, 1], (PROBES, flat.size)) / PROBES**0.5
    table, change = jax.linearize(lambda flat: policy(unravel(flat)), flat)
    return table, jax.vmap(change, out_axes=-1)(directions.astype(flat.dtype))


def _linear(mdp: Model, table: Array, tangents: Array, criterion: Criterion) -> Any:
    """The problem whose parameters are steps along `tangents`."""
    steps = jnp.zeros(tangents.shape[-1], tangents.dtype)
    return mdp, lambda steps: table + tangents @ steps, steps, criterion


@jit
def _whole_variance(mdp: Model, table: Array, tangents: Array, criterion: Criterion) -> Array:
    return reinforce_variance(*_linear(mdp, table, tangents, criterion), baseline="exact")


@jit(static_argnames=("episodes", "samples"))
def _common_variance(
    mdp: Model, table: Array, tangents: Array, criterion: Criterion, episodes: int, samples: int
) -> Array:
    """The simulated variance, without the largest errors: those rare among so many `samples`."""
    problem = _linear(mdp, table, tangents, criterion)
    exact, width = policy_gradient(*problem), block_width(episodes, table.size)

    def squared_error(key: Array) -> Array:
        return ((reinforce("exact")(key, *problem) - exact) ** 2).sum()

    keys = jax.random.split(jax.random.key(episodes), (episodes // width, width))
    squares = lax.map(jax.vmap(squared_error), keys).ravel()
    return jnp.sort(squares)[: -max(RARE, RARE * squares.size // samples)].sum() / squares.size

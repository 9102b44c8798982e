"""Auditing sampled gradients against the exact one.

Samples that missed a rare, large return look biased, and nothing in them shows why. The model
does: the variance of REINFORCE with the exact baseline is known, and a simulation shows how much
of it ordinary episodes carry.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxpg._display import readable
from jaxpg._xla.calls import jit
from jaxpg._xla.tracing import bounded_jit
from jaxpg.bellman._criterion import Criterion
from jaxpg.control._optimize import traced_gradient
from jaxpg.models._checks import as_numbers, check_count, float_dtype, is_traced, refuse_entries
from jaxpg.models._model import Model
from jaxpg.sampling._estimators import Estimator, reinforce
from jaxpg.sampling._moments import reinforce_variance
from jaxpg.sampling._statistics import Moments, block_width, compare, gather, unit_vector
from jaxpg.theorem._gradients import Params, Policy, policy_gradient
from jaxpg.theorem._parameters import as_arrays

ALPHA = 1e-3
TOLERANCE = 0.2
PROBES = 32  # a variance summed over more parameters is estimated in this many directions
FEWEST_EPISODES, MOST_EPISODES = 2**12, 2**16
RARE = 10  # what is expected more often than this in an audit is missed once in 20,000 audits
SLACK = 1.1  # for the noise of the simulation, and for tails that are merely ordinary


@readable
class Audit(NamedTuple):
    """The outcome of an audit.

    Attributes:
        exact, mean: the two gradients, like `params`.
        bias: their distance, over the length of `exact`.
        detectable_bias: the bias that these samples would reveal nine times in ten.
        variance: that of one sample, summed over parameters.
        p_value: the chance of so large a distance if there is no bias.
        passed: no bias was found, and one as large as the tolerance would have been.
        conclusive: false if there are too few samples either to pass or to fail.
        scale: the multiple of `exact` that is nearest to `mean`.
    """

    exact: Params
    mean: Params
    bias: Array
    detectable_bias: Array
    variance: Array
    cosine: Array
    p_value: Array
    passed: Array
    conclusive: Array
    scale: Array


def audit(
    key: Array,
    estimator: Estimator,
    mdp: Model,
    policy: Policy,
    params: Params,
    criterion: Criterion,
    *,
    samples: int,
    up_to_scale: bool = False,
    tolerance: float = TOLERANCE,
    alpha: float = ALPHA,
) -> Audit:
    """Test whether the mean of `estimator` is the policy gradient, in bounded memory.

    Args:
        up_to_scale: accept any positive multiple of the gradient.
        tolerance: the largest `detectable_bias` that counts as a pass.
        alpha: the rate of false alarms.
    """
    problem = (mdp, policy, params, criterion)
    exact = policy_gradient(*problem)
    moments = draw_moments(key, estimator, problem, exact, samples, up_to_scale)
    moments = allowing_for_rare_returns(moments, problem, exact, samples, up_to_scale, alpha)
    return judge(moments, exact, up_to_scale, tolerance, alpha)


def audit_samples(
    gradients: Any,
    exact: Params,
    *,
    up_to_scale: bool = False,
    tolerance: float = TOLERANCE,
    alpha: float = ALPHA,
) -> Audit:
    """`audit` for independent samples: a list of them, or `exact`'s arrays with a leading axis."""
    exact = as_arrays(exact)
    return judge(given_moments(gradients, exact, up_to_scale), exact, up_to_scale, tolerance, alpha)


def flat(tree: Params) -> Array:
    vector = ravel_pytree(tree)[0]
    return vector.astype(float_dtype(vector))


def draw_moments(
    key: Array, estimator: Estimator, problem: Any, exact: Params, samples: int, up_to_scale: bool
) -> Moments:
    mdp, policy, params, criterion = problem
    sample = traced_gradient("estimator", estimator, key, *problem)
    samples, ignored = check_count("samples", samples), flat(exact) * int(up_to_scale)
    width = block_width(samples, ignored.size + jnp.size(policy(params)))
    return _draw_moments(key, sample, (mdp, params, criterion), ignored, samples, width)


@bounded_jit(static_argnames=("samples", "width"))
def _draw_moments(
    key: Array, sample: Any, arguments: tuple, ignored: Array, samples: int, width: int
) -> Moments:
    def draw(index: Array) -> Array:
        return flat(sample(jax.random.fold_in(key, index), *arguments)).astype(ignored.dtype)

    return gather(jax.vmap(draw), samples, width, ignored)


def stacked(name: str, gradients: Any, exact: Params) -> list[Any]:
    """Each leaf's samples `[n, size]`, from a list of samples or arrays with a leading axis."""
    import chex  # which would slow the import of the package

    structure: Any = jax.tree.structure(exact)
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(exact)]
    remedy = f"give arrays of the shapes of exact, {shapes}, with a leading axis of samples"
    is_list = isinstance(gradients, list) and structure != jax.tree.structure(gradients)
    try:
        if is_list and gradients:
            columns = list(zip(*map(structure.flatten_up_to, gradients), strict=True))
        else:
            columns = structure.flatten_up_to(gradients)
    except ValueError:
        raise ValueError(f"{name} is not a pytree like exact; {remedy}.") from None
    arrays = [as_numbers(name, column) for column in columns]
    try:
        chex.assert_equal_shape_prefix(arrays, 1)
        for array, shape in zip(arrays, shapes, strict=True):
            chex.assert_shape(array, (None, *([math.prod(shape)] if array.ndim == 2 else shape)))
    except AssertionError:
        raise ValueError(f"{name} has shapes {[x.shape for x in arrays]}; {remedy}.") from None
    if not len(arrays[0]):
        raise ValueError(f"{name} is empty; give at least one sample.")
    return [array.reshape(len(array), -1) for array in arrays]


def given_moments(gradients: Any, exact: Params, up_to_scale: bool) -> Moments:
    arrays, remedy = stacked("gradients", gradients, exact), "correct the code that made it"
    for array in arrays:
        if not is_traced(array):
            refuse_entries("gradients", array, ~np.isfinite(array), ("sample", "entry"), remedy)
    return _given_moments(arrays, flat(exact) * int(up_to_scale))


@jit
def _given_moments(arrays: list[Array], ignored: Array) -> Moments:
    def draw(indices: Array) -> Array:
        return jnp.hstack([array[indices] for array in arrays]).astype(ignored.dtype)

    return gather(draw, len(arrays[0]), block_width(len(arrays[0]), ignored.size), ignored)


def judge(
    moments: Moments, exact: Params, up_to_scale: bool, tolerance: float, alpha: float
) -> Audit:
    if not is_traced(alpha) and not 0 < alpha < 1:
        raise ValueError(f"alpha is {alpha}; give a rate of false alarms between 0 and 1.")
    if not is_traced(tolerance) and not tolerance > 0:
        raise ValueError(f"tolerance is {tolerance}; give a positive share of the gradient.")
    return _judge(moments, exact, up_to_scale, tolerance, alpha)


@jit
def _judge(
    moments: Moments, exact: Params, up_to_scale: bool, tolerance: float, alpha: float
) -> Audit:
    target, mean = flat(exact), moments.mean
    p_value, detectable, _ = compare(moments, target, up_to_scale, alpha)
    scale = (mean * target).sum() / (target**2).sum()
    fitted = jnp.where(up_to_scale & (scale > 0), scale, 1) * target
    passed = (p_value >= alpha) & (detectable <= tolerance)
    raw, unravel = ravel_pytree(exact)
    return Audit(
        exact=exact,
        mean=unravel(mean.astype(raw.dtype)),
        bias=jnp.linalg.norm(mean - fitted) / jnp.linalg.norm(fitted),
        detectable_bias=detectable,
        variance=moments.variance,
        cosine=(unit_vector(mean) * unit_vector(target)).sum(),
        p_value=p_value,
        passed=passed,
        conclusive=passed | (p_value < alpha),
        scale=scale,
    )


def allowing_for_rare_returns(
    moments: Moments, problem: Any, exact: Params, samples: int, up_to_scale: bool, alpha: float
) -> Moments:
    """`moments`, with the variance that rare returns carry if that could change the verdict."""

    def rejects(unseen: Any) -> Array:
        verdict = compare(moments._replace(unseen=unseen), flat(exact), up_to_scale, alpha)
        return verdict.p_value < alpha

    if not (is_traced(doubtful := rejects(0.0)) or doubtful):
        return moments
    mdp, policy, params, criterion = problem
    probed = (mdp, *_tangents(policy, params), criterion)
    # A variance that cannot be computed could be of any size.
    whole = jnp.nan_to_num(_whole_variance(*probed), nan=jnp.inf, posinf=jnp.inf)
    if not (is_traced(doubtful := doubtful & ~rejects(whole)) or doubtful):
        return moments
    episodes = min(max(samples, FEWEST_EPISODES), MOST_EPISODES)
    common = jnp.nan_to_num(_common_variance(*probed, episodes, samples))
    return moments._replace(unseen=jnp.where(doubtful, jnp.maximum(whole - SLACK * common, 0), 0))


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

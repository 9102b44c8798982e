"""Checking a gradient against autodiff."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpg._display import readable
from jaxpg._xla.batching import in_chunks
from jaxpg._xla.calls import in_float64, jit, varying
from jaxpg._xla.tangents import with_tangent_of
from jaxpg.bellman._attempts import with_lazy_fallback
from jaxpg.bellman._criterion import Criterion
from jaxpg.chains._transitions import largest_in_lanes
from jaxpg.evaluation._evaluate import Analysis
from jaxpg.models._model import Model
from jaxpg.theorem._certificate import Certificate, residual_limit
from jaxpg.theorem._gradients import (
    GradientFunction,
    Params,
    Policy,
    differentiate,
    linearised,
    policy_gradient,
    table_weights,
    theorem_weights,
)

ROUNDING = 64  # how many times eps a correct gradient's terms may be off by


@readable
class Verification(NamedTuple):
    """The outcome of `verify`.

    Attributes:
        autodiff, candidate: the two gradients, like `params`.
        error: their largest difference, over the largest entry of `autodiff`.
        tolerance: the error that rounding can explain.
        residual: the worst relative mismatch between the evaluation and the criterion's definition.
        conclusive: false where rounding could hide an error of 1%.
        passed: whether the error is within the tolerance and the residual within rounding.
    """

    autodiff: Params
    candidate: Params
    error: Array
    tolerance: Array
    residual: Array
    conclusive: Array
    passed: Array


def verify(
    mdp: Model,
    policy: Policy,
    params: Params,
    criterion: Criterion,
    *,
    gradient: GradientFunction = policy_gradient,
) -> Verification:
    """Compare autodiff through the objective with the theorem, or with your own `gradient`.

    Autodiff goes through a second statement of the criterion, which shares none of the solvers'
    work. Passing also needs `evaluate` and `autodiff_gradient` to agree with that statement.

    >>> mdp = random_mdp(jax.random.key(0), states=16, actions=4)
    >>> bool(verify(mdp, jax.nn.softmax, jnp.zeros((16, 4)), Discounted(0.99)).passed)
    True
    """
    table, pull_back = linearised(mdp, policy, params, criterion)
    own = gradient is policy_gradient
    # The theorem's side goes through `linearised`, so this side must not.
    output, chain_rule = jax.vjp(policy, varying(params, mdp, criterion))
    # With few parameters, one probe could cancel by chance.
    count = 1 if sum(jnp.size(leaf) for leaf in jax.tree.leaves(params)) >= table.size else 4
    by_autodiff, by_theorem, sizes, probes, residual, resolution = _both_sides(
        mdp, output, table, criterion, own, count
    )
    (autodiff,) = chain_rule(by_autodiff)
    candidate = pull_back(by_theorem) if own else gradient(mdp, policy, params, criterion)
    check_like(candidate, params)
    noise = [pull_back(probe) for probe in probes]
    if not own:
        noise.append(_own_rounding(pull_back, sizes))
    verdict = _judge(autodiff, candidate, noise, residual, resolution, mdp.num_states)
    return Verification(autodiff, candidate, *verdict)


@with_lazy_fallback
@jit(static_argnames=("own", "count"))
def _both_sides(
    mdp: Model, output: Array, table: Array, criterion: Criterion, own: bool, count: int
) -> tuple[tuple[Any, ...], Array]:
    by_autodiff, analysis = differentiate(mdp, table, criterion)
    by_theorem = table_weights(analysis, theorem_weights(analysis.result), table)
    problem = analysis.problem
    check: Any = partial(_by_definition, own, count, float(jnp.finfo(table.dtype).eps))
    if criterion._working_dtype(table.dtype) != table.dtype:
        check = partial(in_float64, check)
    working_set = 2 * problem.transitions.nbytes + 8 * analysis.result.advantages.nbytes
    check = in_chunks(check, working_set, largest_in_lanes(problem.transitions))
    analysis = analysis._replace(problem=problem._replace(transitions=None))
    defined, *findings = check(
        *lax.stop_gradient((mdp, output, table, criterion, analysis, by_autodiff))
    )
    defined = with_tangent_of(defined, by_autodiff).astype(output.dtype)
    return (defined, by_theorem, *findings), analysis.result.status


def _by_definition(
    own: bool,
    count: int,
    eps: float,
    mdp: Model,
    output: Array,
    table: Array,
    criterion: Criterion,
    analysis: Analysis,
    by_autodiff: Array,
) -> tuple[Any, ...]:
    """The gradient in the table, the sizes of its terms, probes of its rounding, and the checks."""
    # A concrete table has had its rows rescaled.
    given = output.astype(table.dtype)
    given *= table.sum(-1, keepdims=True) / given.sum(-1, keepdims=True)
    certificate = Certificate(mdp, given, criterion, analysis, eps)
    sizes = table_weights(analysis, _term_sizes(analysis, own=True), table)
    # Where the solver kept digits that V cannot hold, the definition cannot rebuild them.
    gradient = jnp.where(certificate.sizes <= 16 * sizes, certificate.gradient, by_autodiff)
    sizes = jnp.maximum(
        certificate.sizes, table_weights(analysis, _term_sizes(analysis, own), table)
    )
    # The policy maps fixed random errors, of the size of the terms, to errors in the gradient.
    steps = np.broadcast_to(np.linspace(-2, 2, mdp.num_actions), (count, *table.shape))
    probes = [
        sizes * z.astype(table.dtype) for z in np.random.default_rng(0).permuted(steps, axis=-1)
    ]
    return gradient, sizes, probes, *certificate.judge(by_autodiff)


def _own_rounding(pull_back: Callable[[Array], Params], sizes: Array) -> Params:
    """The rounding of the policy's own derivative on uncentred weights, scaled like a probe."""
    unit = ROUNDING / 8 * jnp.finfo(sizes.dtype).eps
    # It is linear, so these two differ only by rounding.
    return jax.tree.map(lambda x, y: (x / 3 - y) / unit, pull_back(3 * sizes), pull_back(sizes))


def _term_sizes(analysis: Analysis, own: bool) -> Array:
    result = analysis.result
    sizes = result.scale
    if not own:
        # Another formula may work with Q itself, whose constant part is rounded too.
        values = analysis.evaluation.values
        sizes += abs(result.gain) + jnp.where(jnp.isfinite(values), abs(values), 0)
    sizes *= result.occupancy
    for weights, table in result.gradient_terms()[1:]:
        sizes += weights * (abs(table).max(-1) + (0 if own else abs(result.gain)))
    return jnp.broadcast_to(sizes[..., None], result.advantages.shape)


@jit(static_argnames="states")
def _judge(
    autodiff: Params,
    candidate: Params,
    noise: list[Params],
    residual: Array,
    resolution: Array,
    states: int,
) -> tuple[Array, ...]:
    leaves = [residual, *jax.tree.leaves((autodiff, candidate))]
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in leaves if leaf.dtype.kind in "fV")
    size = _largest_entry(autodiff)
    allowed = ROUNDING * eps * jnp.maximum(_largest_entry(noise), size)
    difference = _largest_entry(jax.tree.map(jnp.subtract, autodiff, candidate))
    # A gradient that is zero but for rounding is measured against that rounding.
    scale = jnp.maximum(jnp.maximum(size, allowed), jnp.finfo(size.dtype).tiny)
    residual = _largest_entry(residual)
    sound = residual <= residual_limit(states) * jnp.finfo(residual.dtype).eps
    passed = sound & (difference <= allowed)
    return (
        difference / scale,
        allowed / scale,
        residual,
        (allowed < 0.005 * size) & (resolution < 0.01),
        passed,
    )


def _largest_entry(tree: Any) -> Array:
    """NaN counts as infinite, because a maximum may skip it."""
    sizes = (jnp.where(jnp.isnan(leaf), jnp.inf, abs(leaf)) for leaf in jax.tree.leaves(tree))
    largest = reduce(jnp.maximum, (size.max(initial=0) for size in sizes))
    return jnp.where(largest < jnp.inf, largest, jnp.nan)


def check_like(candidate: Params, params: Params) -> None:
    found, wanted = (jax.tree.map(jnp.shape, tree) for tree in (candidate, params))
    if jax.tree.flatten(found) != jax.tree.flatten(wanted):
        raise ValueError(
            f"gradient returned shapes {found}; return a pytree like params, {wanted}."
        )

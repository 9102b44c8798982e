"""The compatible critic, whose weights are the natural gradient."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jaxtyping import Array

from jaxpg._xla.tracing import bounded_jit
from jaxpg.bellman._criterion import Criterion
from jaxpg.critics._descent import spoilt
from jaxpg.critics._regression import (
    Critic,
    centred,
    decision_weights,
    mean_square,
    reached,
    regression,
    stationarity,
)
from jaxpg.critics._scores import evenly_centred, find_support, fit_scores, log_conditioned
from jaxpg.evaluation._evaluate import Analysis, analyse
from jaxpg.models._model import Model
from jaxpg.theorem._gradients import Params, Policy, current_policy, table_weights


def compatible_critic(mdp: Model, policy: Policy, params: Params, criterion: Criterion) -> Critic:
    """f_w(s, a) = w·∇log π(s, a), with the shortest w that minimises Σ d π (Q − f_w)².

    Its error is orthogonal to the scores, so Σ d ∇π f_w is the exact gradient (Sutton, McAllester,
    Singh and Mansour, 2000, theorem 2). `ok` is false unless that holds. It averages to zero under
    π, so it estimates the advantages, and `error` is measured against them.

    >>> mdp = MDP([[[1.0], [1.0]]], [[0.0, 1.0]])
    >>> compatible_critic(mdp, jax.nn.softmax, jnp.zeros((1, 2)), Discounted(0.75)).values.tolist()
    [[-0.5, 0.5]]
    """
    current, params, table = current_policy(mdp, policy, params, criterion)
    return _compatible(mdp, current, params, criterion, table)


def natural_gradient(mdp: Model, policy: Policy, params: Params, criterion: Criterion) -> Params:
    """F⁺∇ρ, where F = Σ d π ∇log π ∇log πᵀ. It is `compatible_critic(...).weights`.

    F may be singular, and is never formed. If it is nearly singular, so that the dtype cannot give
    the answer, the result is NaN. For a tabular softmax, the result is the advantages less
    their plain mean in each state, even where d or π has underflowed.

    >>> mdp = MDP([[[1.0], [1.0]]], [[0.0, 1.0]])
    >>> natural_gradient(mdp, jax.nn.softmax, jnp.array([[999.0, 0.0]]), Average()).tolist()
    [[-0.5, 0.5]]
    """
    return compatible_critic(mdp, policy, params, criterion).weights


@bounded_jit()
def _compatible(
    mdp: Model, policy: Partial, params: Params, criterion: Criterion, table: Array
) -> Critic:
    return fit_compatible(mdp, policy, params, analyse(mdp, table, criterion))


def fit_compatible(
    mdp: Model, policy: Partial, params: Params, analysis: Analysis, strict: bool = True
) -> Critic:
    table, pull_back = jax.vjp(policy, params)
    live, valid = analysis.problem.live, analysis.has_gradient
    visits, targets = regression(analysis)
    if closed_form := policy.func is jax.nn.softmax:
        possible = live & (params > -jnp.inf)
        used, _, goal = _pose(mdp, analysis, possible, log_conditioned(params, possible))
        weights = evenly_centred(goal, used).astype(params.dtype)
        pi = analysis.problem.pi
        pi = pi[0] if pi.ndim > table.ndim else pi
        values = jnp.where(possible, centred(weights, pi), 0)
    else:
        weights, values = _fit_flat(mdp, policy, params, analysis, table, strict)

    def gradient(by_action: Array) -> Params:
        return pull_back(table_weights(analysis, by_action, table).astype(table.dtype))[0]

    errors = targets - values
    residual = stationarity(gradient, visits[..., None] * errors, visits[..., None] * targets)
    eps = max(jnp.finfo(leaf.dtype).eps for leaf in jax.tree.leaves((params, table, targets)))
    ok = valid if closed_form else valid & (residual <= 8 * eps**0.5)
    error = jnp.sqrt(mean_square(decision_weights(analysis, visits), errors))
    weights, values, residual, error = spoilt((weights, values, residual, error), ok)
    return Critic(weights, values, residual, ok, error)


def _fit_flat(
    mdp: Model, policy: Policy, params: Params, analysis: Analysis, table: Array, strict: bool
) -> tuple[Params, Array]:
    """The fit for any policy, on one vector of parameters in the least precise of their dtypes."""
    flat, unravel = ravel_pytree(params)
    double = all(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves((params, table)))
    point = flat.astype(jnp.float64 if double else jnp.float32)

    def flat_policy(point: Array) -> Array:
        return policy(unravel(point.astype(flat.dtype))).astype(point.dtype)

    support = find_support(flat_policy, point, analysis.problem.live)
    used, *numbers = _pose(mdp, analysis, support.possible, support.log_pi)
    log_visits, goal = (array.astype(point.dtype) for array in numbers)
    weights, values = fit_scores(
        flat_policy, point, support, used, log_visits, goal, analysis.has_gradient, strict
    )
    return unravel(weights.astype(flat.dtype)), values.astype(analysis.result.advantages.dtype)


def _pose(
    mdp: Model, analysis: Analysis, possible: Array, log_pi: Array
) -> tuple[Array, Array, Array]:
    """The decisions that have weight, log d and the targets, in the shape of the policy's table."""
    visits, targets = regression(analysis)
    problem, tiny = analysis.problem, jnp.finfo(visits.dtype).tiny
    if problem.temperature is not None:
        # The advantages hold −τ log π only as far down as π can go.
        targets -= problem.temperature * jnp.where(
            possible & (problem.pi < tiny), log_pi - jnp.log(tiny), 0
        )
    states = reached(mdp, analysis, visits, possible)
    log_visits = jnp.log(jnp.where(visits > tiny, visits, tiny))
    if possible.ndim < targets.ndim:
        # One table serves every time, so it is fitted to their average.
        log_visits = jnp.where(states, log_visits, 4 * jnp.log(tiny))
        targets = (jax.nn.softmax(log_visits, 0)[..., None] * targets).sum(0)
        states, log_visits = states.any(0), jax.nn.logsumexp(log_visits, 0)
    return states[..., None] & possible, log_visits, targets

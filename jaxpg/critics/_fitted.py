"""Critics of any form, and the gradient that a critic gives."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array

from jaxpg._xla.promotion import jit
from jaxpg._xla.tracing import bounded_jit, traced
from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.critics._descent import Descent, Loss, spoilt, start_descent
from jaxpg.critics._regression import (
    Critic,
    centred,
    decision_weights,
    mean_square,
    regression,
    stationarity,
)
from jaxpg.evaluation._evaluate import analyse
from jaxpg.models._alignment import aligned
from jaxpg.models._checks import as_numbers, check_count
from jaxpg.models._model import Model
from jaxpg.theorem._gradients import Params, Policy, linearised, table_weights
from jaxpg.theorem._parameters import as_parameters, check_function


def fit_critic(
    mdp: Model,
    policy: Policy,
    params: Params,
    criterion: Criterion,
    critic: Callable[[Params], Array],
    weights: Params,
    optimizer: Any,
    steps: int,
    *,
    target: Literal["q_values", "advantages"] = "q_values",
) -> Critic:
    """Fit `critic(weights)`, a table `[S, A]`, by minimising its mean squared error under d·π.

    The fit runs for `steps` steps of an optax transformation; `residual` tells if they were enough.
    With entropy, the target includes −τ log π, so that a perfect fit gives the exact gradient.

    >>> import optax
    >>> mdp, theta = MDP([[[1.0], [1.0]]], [[0.0, 1.0]]), jnp.zeros((1, 2))
    >>> flat = lambda w: jnp.full((1, 2), w)
    >>> fit = fit_critic(mdp, jax.nn.softmax, theta, Discounted(0.75), flat, 0.0, optax.sgd(0.5), 1)
    >>> float(fit.weights), float(fit.error)
    (2.0, 0.5)
    """
    table = linearised(mdp, policy, params, criterion)[0]
    if target not in ("q_values", "advantages"):
        raise ValueError(f"target is {target!r}; give 'q_values' or 'advantages'.")
    check_function("critic", critic)
    weights, steps = as_parameters("weights", weights), check_count("steps", steps, least=0)
    _check_shape("critic(weights)", jnp.shape(critic(weights)), mdp, criterion)
    fit = _Fit(traced(critic, weights), *_pose(mdp, table, criterion, target))
    descent, state = start_descent(optimizer, fit.loss, weights)
    return _fit(fit, descent, state, weights, steps)


def critic_gradient(
    mdp: Model, policy: Policy, params: Params, criterion: Criterion, values: Any
) -> Params:
    """Σ d ∇π f: the theorem's sum, with a critic's table of `values` in place of Q.

    Its difference from `policy_gradient` is the bias that the critic causes.

    >>> mdp, theta = MDP([[[1.0], [1.0]]], [[0.0, 1.0]]), jnp.zeros((1, 2))
    >>> critic_gradient(mdp, jax.nn.softmax, theta, Discounted(0.75), [[5.0, 3.0]]).tolist()
    [[2.0, -2.0]]
    """
    table, pull_back = linearised(mdp, policy, params, criterion)
    if isinstance(values, Critic):
        values = values.values
    values = as_numbers("values", aligned("values", values, *mdp._axes()))
    _check_shape("values", values.shape, mdp, criterion)
    return pull_back(_by_critic(mdp, table, criterion, values))


@jit
def _by_critic(mdp: Model, table: Array, criterion: Criterion, values: Array) -> Array:
    analysis = analyse(mdp, table, criterion)
    visits = regression(analysis)[0][..., None]
    # Q may be infinite where it does not count.
    counted = analysis.problem.live & ((visits > 0) | jnp.isfinite(values))
    values = jnp.where(counted, values, 0).astype(table.dtype)
    return table_weights(analysis, visits * centred(values, analysis.problem.pi), table)


class _Fit(NamedTuple):
    """A weighted least-squares problem."""

    critic: Partial
    live: Array
    importance: Array  # d·π
    targets: Array
    valid: Array

    def predict(self, weights: Params) -> Array:
        return jnp.where(self.live, self.critic(weights), 0).astype(self.targets.dtype)

    def error(self, weights: Params) -> Array:
        return mean_square(self.importance, self.targets - self.predict(weights))

    @property
    def loss(self) -> Loss:
        return Loss(Partial(_Fit.error, self))


@jit(static_argnames="target")
def _pose(mdp: Model, table: Array, criterion: Criterion, target: str) -> tuple[Array, ...]:
    analysis = analyse(mdp, table, criterion)
    live, result = analysis.problem.live, analysis.result
    visits, targets = regression(analysis)
    if target == "q_values":
        baseline = analysis.evaluation.values
        for weights, _ in result.gradient_terms()[1:]:
            baseline = jnp.where(weights > 0, result.gain, baseline)
        targets += jnp.where(jnp.isfinite(baseline), baseline, 0)[..., None] * live
    return live, decision_weights(analysis, visits), targets, analysis.has_gradient


@bounded_jit(static_argnames="steps")
def _fit(fit: _Fit, descent: Descent, state: Any, weights: Params, steps: int) -> Critic:
    def step(_: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        weights, state, ok = carry
        value, slope = jax.value_and_grad(fit.error)(weights)
        weights, state, sound = descent.step(fit.loss, state, weights, value, slope, slope)
        return weights, state, ok & sound

    weights, _, ok = lax.fori_loop(0, steps, step, (weights, state, fit.valid))
    values, error = fit.predict(weights), jnp.sqrt(fit.error(weights))
    pull_back = jax.vjp(lambda w: fit.importance * fit.predict(w), weights)[1]
    residual = stationarity(pull_back, fit.targets - values, fit.targets)
    ok &= jnp.isfinite(error)
    weights, values, residual, error = spoilt((weights, values, residual, error), ok)
    return Critic(weights, values, residual, ok, error)


def _check_shape(name: str, shape: tuple[int, ...], mdp: Model, criterion: Criterion) -> None:
    wanted, steps = mdp.rewards.shape, time_steps(criterion)
    if shape not in (wanted, (steps, *wanted)):
        timed = "" if steps is None else f", or {(steps, *wanted)} by time"
        raise ValueError(f"{name} has shape {shape}; give {wanted} by state and action{timed}.")

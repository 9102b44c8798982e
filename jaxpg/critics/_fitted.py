"""Critics of any form: their targets and weights, their fit, and the gradient that they give."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jaxtyping import Array

from jaxpg._display import readable
from jaxpg._xla.batching import any_member
from jaxpg._xla.calls import jit
from jaxpg._xla.products import ratio
from jaxpg._xla.tracing import bounded_jit, traced
from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.critics._descent import Descent, Loss, start_descent, tree_nan_unless
from jaxpg.evaluation._evaluate import Analysis, analyse
from jaxpg.models._alignment import aligned
from jaxpg.models._checks import as_numbers, check_count
from jaxpg.models._model import Model
from jaxpg.theorem._gradients import Params, Policy, linearised, table_weights
from jaxpg.theorem._parameters import as_parameters, check_function


@readable
class Critic(NamedTuple):
    """A function f_w(s, a), fitted by least squares under d·π.

    Attributes:
        weights: w.
        values: f_w `[S, A]`, and 0 at forbidden actions and terminal states. It has a time axis
            if the function that was fitted has one.
        residual: Σ d π (Q − f_w) ∇f_w, which is 0 at the best fit, over the size of its terms.
        ok: false, with NaN results, if the input is invalid or the answer cannot be trusted.
        error: the root mean square, under d·π, of what the critic leaves unexplained.
    """

    weights: Params
    values: Array
    residual: Array
    ok: Array
    error: Array


def regression(analysis: Analysis) -> tuple[Array, Array]:
    """The weight of each state, and targets such that ∇ρ = Σ weight ∇π target.

    These are d and the advantages. Under `Average` with several closed classes, a transient state
    has d = 0 but decides which class is reached: it counts by its expected visits, and its target
    is each action's effect on the gain.
    """
    (visits, targets), *others = analysis.result.gradient_terms()
    for weights, table in others:
        visits = jnp.where(weights > 0, weights, visits)
        targets = jnp.where(weights[:, None] > 0, table, targets)
    return visits, jnp.where(analysis.problem.live, targets, 0)


def centred(table: Array, pi: Array) -> Array:
    """`table` less its average under `pi`, accurate even for an action that is nearly certain."""
    table -= jnp.take_along_axis(table, jnp.argmax(pi, -1, keepdims=True), -1)
    return table - (pi * table).sum(-1, keepdims=True)


def reached(mdp: Model, analysis: Analysis, visits: Array, possible: Array) -> Array:
    """Where `visits` would be positive but for underflow, if just the `possible` actions occur."""
    mdp = lax.stop_gradient(mdp)
    seen = (visits > 0) | mdp.terminal

    def successors(states: Array, actions: Array) -> Array:
        flags, pull_back = jax.vjp(mdp.expectation, jnp.zeros_like(mdp.initial))
        (inflow,) = pull_back((states[:, None] & actions).astype(flags.dtype))
        return (inflow > 0) & (analysis.problem.gamma > 0)

    def advance(entered: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return successors(entered | now[0], now[1]), entered | now[0]

    def widen(state: tuple[Array, Array]) -> tuple[Array, Array]:
        wider = state[0] | successors(state[0], possible)
        return wider, (wider != state[0]).any()

    def search() -> Array:
        if seen.ndim == 1:
            return lax.while_loop(lambda state: state[1], widen, (seen, jnp.array(True)))[0]
        by_time = jnp.broadcast_to(possible, (*seen.shape, mdp.num_actions))
        return lax.scan(advance, seen[0], (seen, by_time))[1]

    return lax.cond(any_member(~seen.all()), search, lambda: seen)


def probe(like: Array, seed: int = 0) -> Array:
    """Fixed Gaussian numbers, to test a linear map on."""
    return jnp.asarray(np.random.default_rng(seed).standard_normal(like.shape), like.dtype)


def stationarity(pull_back: Callable[[Array], Params], errors: Array, targets: Array) -> Array:
    """The gradient that `errors` give, over those of `targets` as they are and with random signs.

    The random signs keep the scale from vanishing where the terms of the gradient cancel.
    """
    errors, targets = lax.stop_gradient((errors, targets))
    tables = jnp.stack([errors, targets, targets * probe(targets), targets * probe(targets, 1)])
    images = jax.vmap(lambda table: ravel_pytree(pull_back(table))[0])(tables)
    sizes = jnp.where(jnp.isnan(images), jnp.inf, abs(images)).max(1, initial=0)
    limits = jnp.finfo(sizes.dtype)
    underflow = abs(targets).max().astype(sizes.dtype) * limits.tiny**0.5 / limits.eps
    return lax.stop_gradient(ratio(sizes[0], sizes[1:].max() + underflow))


def decision_weights(analysis: Analysis, visits: Array) -> Array:
    """d·π, and 0 at forbidden actions and terminal states."""
    return visits[..., None] * analysis.problem.pi * analysis.problem.live


def mean_square(weights: Array, errors: Array) -> Array:
    return ratio((weights * jnp.square(errors)).sum(), weights.sum())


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
    weights, values, residual, error = tree_nan_unless((weights, values, residual, error), ok)
    return Critic(weights, values, residual, ok, error)


def _check_shape(name: str, shape: tuple[int, ...], mdp: Model, criterion: Criterion) -> None:
    wanted, steps = mdp.rewards.shape, time_steps(criterion)
    if shape not in (wanted, (steps, *wanted)):
        timed = "" if steps is None else f", or {(steps, *wanted)} by time"
        raise ValueError(f"{name} has shape {shape}; give {wanted} by state and action{timed}.")

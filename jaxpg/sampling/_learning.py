"""Learning a critic from sampled returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array

from jaxpg._xla.tracing import bounded_jit, traced
from jaxpg.bellman._criterion import Criterion
from jaxpg.critics._descent import Descent, Loss, spoilt, start_descent
from jaxpg.models._checks import check_count
from jaxpg.models._model import Model
from jaxpg.sampling._episodes import episode_sampler
from jaxpg.sampling._setting import Setting
from jaxpg.sampling._update import Update, checked_update
from jaxpg.theorem._gradients import Params, Policy, current_policy
from jaxpg.theorem._parameters import as_parameters, check_function


class LearntCritic(NamedTuple):
    """A critic's weights and its table of values. Both are NaN unless `ok`."""

    weights: Params
    values: Array
    ok: Array


def learn_critic(
    key: Array,
    mdp: Model,
    policy: Policy,
    params: Params,
    criterion: Criterion,
    optimizer: Any,
    steps: int,
    *,
    critic: Callable[[Params], Array] | None = None,
    weights: Params = None,
    episodes: int = 32,
) -> LearntCritic:
    """Stochastic gradient descent on ½ Σₜ γᵗ (Gₜ − f(sₜ, aₜ))², with new episodes at each step.

    Args:
        critic: a function from `weights` to values `[S]` or `[S, A]`. By default it is the
            compatible w·∇log π, and `weights`, like `params`, start at zero.
    """
    problem = (mdp, policy, params, criterion)
    current, params, table = current_policy(*problem)
    counts = check_count("steps", steps), check_count("episodes", episodes)
    if critic is not None and weights is None:
        raise ValueError("weights is missing; give the critic's initial weights.")
    weights = jax.tree.map(jnp.zeros_like, params) if weights is None else weights
    weights = as_parameters("weights", weights)
    if critic is None:
        predict, shape = Partial(_compatible, mdp, current, params, criterion, table), table.shape
    else:
        check_function("critic", critic)
        values = critic(weights)
        checked_update(problem, values, name="critic(weights)")
        predict, shape = traced(critic, weights), jnp.shape(values)
    # A critic with a time axis needs returns by time, even from a stationary policy.
    if len(shape) + _is_by_state(shape, mdp) == 3:
        table = jnp.broadcast_to(table, (shape[0], *mdp.rewards.shape))
    sums = jax.ShapeDtypeStruct((1, *table.shape)[-3:], table.dtype)
    loss = Loss(Partial(_loss, mdp, predict, sums, sums))
    descent, state = start_descent(optimizer, loss, weights)
    start = (weights, state)
    return _learn(key, mdp, table, criterion, predict, descent, start, counts, critic is None)


@bounded_jit(static_argnames=("counts", "compatible"))
def _learn(
    key: Array,
    mdp: Model,
    table: Array,
    criterion: Criterion,
    critic: Partial,
    descent: Descent,
    start: tuple[Params, Any],
    counts: tuple[int, int],
    compatible: bool,
) -> LearntCritic:
    sample, (steps, episodes) = episode_sampler(Setting(mdp, table, criterion, Update())), counts

    def step(carry: tuple[Any, ...], key: Array) -> tuple[tuple[Any, ...], None]:
        weights, state, earned, seen, ok = carry
        credit, visits, sound = sample(key, episodes)
        # Scores average to zero in each state, so removing earlier means removes only noise.
        baseline = earned / jnp.where(seen > 0, seen, 1) * compatible
        loss = Partial(_loss, mdp, critic, visits, credit - visits * baseline[:, None])
        value, slope = jax.value_and_grad(loss)(weights)
        weights, state, finite = descent.step(Loss(loss), state, weights, value, slope, slope)
        earned, seen = earned + credit.sum((0, 2)), seen + visits.sum((0, 2))
        return (weights, state, earned, seen, ok & sound & finite), None

    zeros = jnp.zeros(mdp.num_states, table.dtype)
    carry = (*start, zeros, zeros, jnp.array(True))
    (weights, *_, ok), _ = lax.scan(step, carry, jax.random.split(key, steps))
    return LearntCritic._make((*spoilt((weights, critic(weights)), ok), ok))


def _loss(mdp: Model, critic: Partial, visits: Array, credit: Array, weights: Params) -> Array:
    """½ Σ visits · (f − mean return)², which has the gradient of the loss over single returns."""
    values = critic(weights)
    values = values[..., None] if _is_by_state(values.shape, mdp) else values
    values = jnp.where(mdp.mask & ~mdp.terminal[:, None], values, 0)
    return (visits * jnp.square(values - credit / jnp.where(visits > 0, visits, 1))).sum() / 2


def _compatible(
    mdp: Model, policy: Partial, params: Params, criterion: Criterion, table: Array, weights: Params
) -> Array:
    change = jax.jvp(policy, (params,), (weights,))[1]
    return Setting(mdp, table, criterion, Update()).scores(change).reshape(table.shape)


def _is_by_state(shape: tuple[int, ...], mdp: Model) -> bool:
    return shape[-2:] != mdp.rewards.shape and len(shape) < 3

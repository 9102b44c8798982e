"""Sampled estimates of the policy gradient, and learning a critic from sampled returns."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array

from jaxpg._xla.calls import jit
from jaxpg._xla.tracing import bounded_jit, traced
from jaxpg.bellman._criterion import Criterion
from jaxpg.critics._descent import Loss, start_descent, tree_nan_unless
from jaxpg.models._checks import check_count
from jaxpg.models._model import Model
from jaxpg.sampling._episodes import episode_sampler
from jaxpg.sampling._rollouts import sum_tree
from jaxpg.sampling._setting import Setting, Update, checked_update
from jaxpg.theorem._gradients import Params, Policy, current_policy, linearised
from jaxpg.theorem._parameters import as_parameters, check_function

Estimator = Callable[[Array, Model, Policy, Params, Criterion], Params]


def reinforce(
    baseline: Any = None,
    *,
    episodes: int = 1,
    discount_states: bool = True,
    max_steps: int | None = None,
    window: int | None = None,
) -> Estimator:
    """Σₜ γᵗ ∇log π(sₜ, aₜ) (Gₜ − b(sₜ)), averaged over `episodes`. Unbiased by default.

    Args:
        baseline: a number, values `[S]`, "exact", or a function as for `expected_gradient`.
        max_steps: a time limit, which is treated as an ending.
        window: under `Average`, sum this many differential rewards after one state drawn from d.
            By default the sum runs until the chain renews, which leaves no bias.
    """
    window = None if window is None else check_count("window", window)
    sample = partial(_by_episodes, episodes=check_count("episodes", episodes), window=window)
    return _estimator(sample, baseline, 1.0, discount_states, max_steps, False, "baseline")


def actor_critic(
    critic: Any = "exact",
    lam: Any = 1.0,
    *,
    episodes: int = 1,
    discount_states: bool = True,
    max_steps: int | None = None,
    bootstrap: bool = True,
) -> Estimator:
    """GAE(λ), or a critic of actions. Its mean is `expected_gradient` with the same options."""
    sample = partial(_by_episodes, episodes=check_count("episodes", episodes), window=None)
    return _estimator(sample, critic, lam, discount_states, max_steps, bootstrap)


def all_actions(critic: Any = "exact", *, states: int = 1) -> Estimator:
    """Σₐ ∇π(s, a) Q(s, a) times the mass of d, averaged over `states` states drawn from d."""
    return _estimator(partial(_by_states, states=check_count("states", states)), critic)


def _estimator(sample: Callable[..., Array], *options: Any) -> Estimator:
    """`options` are the arguments of `checked_update`."""

    def estimate(
        key: Array, mdp: Model, policy: Policy, params: Params, criterion: Criterion
    ) -> Params:
        problem = (mdp, policy, params, criterion)
        table, pull_back = linearised(*problem)
        return pull_back(sample(key, (mdp, table, criterion, checked_update(problem, *options))))

    return estimate


@jit(static_argnames=("episodes", "window"))
def _by_episodes(key: Array, given: tuple, episodes: int, window: int | None) -> Array:
    setting = Setting(*given)
    if window and (setting.limit or not setting.average):
        raise ValueError("window needs Average() and no max_steps; leave it out.")
    credit, _, ok = episode_sampler(setting, window)(key, episodes)
    weights = credit / jnp.where(setting.pi > 0, setting.pi, 1) - credit.sum(-1, keepdims=True)
    return setting.in_table(weights + setting.choice_of_class(), ok)


@jit(static_argnames="states")
def _by_states(key: Array, given: tuple, states: int) -> Array:
    setting = Setting(*given)
    if not setting.update.exact and setting.update.action_values is None:
        raise ValueError("critic must value each action; give a table [S, A] or 'exact'.")
    result, critic = setting.analysis.result, setting.action_values
    advantages = result.advantages if critic is None else setting.centred(critic)
    occupancy = jnp.where(setting.mdp.terminal, 0, result.occupancy)
    tree = sum_tree(occupancy.ravel())
    drawn = jax.vmap(tree.draw)(jax.random.uniform(key, (states,), setting.dtype))
    visits = jnp.bincount(drawn, length=occupancy.size) * (tree.total / states)
    weights = visits.reshape(occupancy.shape)[..., None] * advantages + setting.choice_of_class()
    return setting.in_table(weights, setting.analysis.has_gradient)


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
    learner = (predict, descent, weights, state)
    return _learn(key, (mdp, table, criterion, Update()), learner, *counts, critic is None)


@bounded_jit(static_argnames=("steps", "episodes", "compatible"))
def _learn(
    key: Array, given: tuple, learner: tuple, steps: int, episodes: int, compatible: bool
) -> LearntCritic:
    setting, (critic, descent, *start) = Setting(*given), learner
    sample, mdp = episode_sampler(setting), setting.mdp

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

    zeros = jnp.zeros(mdp.num_states, setting.dtype)
    carry = (*start, zeros, zeros, jnp.array(True))
    (weights, *_, ok), _ = lax.scan(step, carry, jax.random.split(key, steps))
    return LearntCritic._make((*tree_nan_unless((weights, critic(weights)), ok), ok))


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

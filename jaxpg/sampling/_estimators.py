"""Sampled estimates of the policy gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpg._xla.promotion import jit
from jaxpg.bellman._criterion import Criterion
from jaxpg.criteria import Average
from jaxpg.models._checks import check_count
from jaxpg.models._model import Model
from jaxpg.sampling._draws import sum_tree
from jaxpg.sampling._episodes import episode_sampler
from jaxpg.sampling._setting import Setting
from jaxpg.sampling._update import Update, checked_update
from jaxpg.theorem._gradients import Params, Policy, linearised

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

    def options(problem: Any) -> Update:
        if window and (max_steps or not isinstance(problem[3], Average)):
            raise ValueError("window needs Average() and no max_steps; leave it out.")
        return checked_update(
            problem, baseline, 1.0, discount_states, max_steps, False, name="baseline"
        )

    return _estimator(sample, options)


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
    return _estimator(
        partial(_by_episodes, episodes=check_count("episodes", episodes), window=None),
        lambda problem: checked_update(problem, critic, lam, discount_states, max_steps, bootstrap),
    )


def all_actions(critic: Any = "exact", *, states: int = 1) -> Estimator:
    """Σₐ ∇π(s, a) Q(s, a) times the mass of d, averaged over `states` states drawn from d."""

    def options(problem: Any) -> Update:
        update = checked_update(problem, critic)
        if not update.exact and update.action_values is None:
            raise ValueError("critic must value each action; give a table [S, A] or 'exact'.")
        return update

    return _estimator(partial(_by_states, states=check_count("states", states)), options)


def _estimator(sample: Callable[..., Array], options: Callable[[Any], Update]) -> Estimator:
    def estimate(
        key: Array, mdp: Model, policy: Policy, params: Params, criterion: Criterion
    ) -> Params:
        problem = (mdp, policy, params, criterion)
        table, pull_back = linearised(*problem)
        return pull_back(sample(key, mdp, table, criterion, options(problem)))

    return estimate


@jit(static_argnames=("episodes", "window"))
def _by_episodes(
    key: Array,
    mdp: Model,
    table: Array,
    criterion: Criterion,
    update: Update,
    episodes: int,
    window: int | None,
) -> Array:
    setting = Setting(mdp, table, criterion, update)
    credit, _, ok = episode_sampler(setting, window)(key, episodes)
    weights = credit / jnp.where(setting.pi > 0, setting.pi, 1) - credit.sum(-1, keepdims=True)
    return setting.in_table(weights + setting.choice_of_class(), ok)


@jit(static_argnames="states")
def _by_states(
    key: Array, mdp: Model, table: Array, criterion: Criterion, update: Update, states: int
) -> Array:
    setting = Setting(mdp, table, criterion, update)
    result, critic = setting.analysis.result, setting.action_values
    advantages = result.advantages if critic is None else setting.centred(critic)
    occupancy = jnp.where(mdp.terminal, 0, result.occupancy)
    tree = sum_tree(occupancy.ravel())
    drawn = jax.vmap(tree.draw)(jax.random.uniform(key, (states,), table.dtype))
    visits = jnp.bincount(drawn, length=occupancy.size) * (tree.total / states)
    weights = visits.reshape(occupancy.shape)[..., None] * advantages + setting.choice_of_class()
    return setting.in_table(weights, setting.analysis.has_gradient)

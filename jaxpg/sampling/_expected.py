"""The exact mean of the update that a practical algorithm makes."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.promotion import jit
from jaxpg.bellman._criterion import Criterion
from jaxpg.criteria import Discounted
from jaxpg.evaluation._evaluate import analyse
from jaxpg.models._model import Model
from jaxpg.sampling._setting import Setting
from jaxpg.sampling._update import Update, checked_update
from jaxpg.theorem._gradients import Params, Policy, linearised


def expected_gradient(
    mdp: Model,
    policy: Policy,
    params: Params,
    criterion: Criterion,
    *,
    discount_states: bool = True,
    critic: Any = None,
    lam: Any = 1.0,
    max_steps: int | None = None,
    bootstrap: bool = True,
) -> Params:
    """The mean of Σₜ γᵗ ∇log π(sₜ, aₜ) Âₜ over episodes. By default it is the policy gradient.

    Args:
        discount_states: false drops γᵗ (Nota and Thomas, 2020). If episodes may then go on for
            ever, the result is the mean update per step.
        critic: values `[S]` for GAE(λ); action values `[S, A]`, which replace the return;
            "exact"; None for zero; or a function of the first four arguments that gives one.
        lam: the λ of GAE. At 1 a critic of states is only a baseline.
        max_steps: a time limit. Under `Average`, the update is divided by it.
        bootstrap: whether the return goes on with the critic's value at the time limit.

    >>> mdp, theta = MDP([[[1.0], [1.0]]], [[0.0, 1.0]]), jnp.zeros((1, 2))
    >>> expected_gradient(mdp, jax.nn.softmax, theta, Discounted(0.5), max_steps=2).tolist()
    [[-0.375, 0.375]]
    """
    problem = (mdp, policy, params, criterion)
    table, pull_back = linearised(*problem)
    update = checked_update(problem, critic, lam, discount_states, max_steps, bootstrap)
    return pull_back(_expected(mdp, table, criterion, update))


@jit
def _expected(mdp: Model, table: Array, criterion: Criterion, update: Update) -> Array:
    setting = Setting(mdp, table, criterion, update)
    weights, ok = _limited(setting, setting.limit) if setting.limit else _unlimited(setting)
    return setting.in_table(weights, ok & setting.course.ok)


def _unlimited(setting: Setting) -> tuple[Array, Array]:
    analysis, mdp, visits = setting.analysis, setting.mdp, setting.course.visits
    advantages, ok = analysis.result.advantages, analysis.has_gradient
    if setting.action_values is not None:
        advantages = setting.centred(setting.action_values)[0]
    elif setting.update.lam is not None and not setting.update.exact:
        # The λ-return is Q + γ(1 − λ) Σₙ (γλ)ⁿ P P_πⁿ e, for a critic whose error is e.
        exact = analysis.evaluation.values
        error = setting.values[0] - jnp.where(jnp.isinf(exact), 0, exact)
        decay = Discounted(jnp.where(setting.lam < 1, setting.gamma * setting.lam, 0))
        errors = mdp.replace(rewards=mdp.expectation(error), terminal_rewards="ignored")
        spread = analyse(errors, setting.table, decay)
        advantages += setting.gamma * (1 - setting.lam) * spread.result.advantages
        ok &= spread.has_gradient
    visits = analysis.result.occupancy if visits is None else visits
    return visits[:, None] * advantages + setting.choice_of_class(), ok


def _limited(setting: Setting, steps: int) -> tuple[Array, Array]:
    mdp, times = setting.mdp, jnp.arange(steps)
    forward = setting.timed_visits(steps)
    offsets, values, returns = setting.offsets, setting.values, setting.action_values

    def at(table: Array, time: Any) -> Array:
        return table[jnp.minimum(time, len(table) - 1)]

    def backward(later: Array, time: Array) -> tuple[Array, Array]:
        future = setting.gamma * mdp.expectation(later)
        now = jnp.where(setting.live, mdp.rewards + at(offsets, time) + future, 0)
        mean = (at(setting.pi, time) * now).sum(-1)
        return setting.lam * mean + (1 - setting.lam) * at(values, time), now

    if returns is None:
        last = at(values, steps) if setting.bootstraps else jnp.zeros_like(values[0])
        returns = lax.scan(backward, last, times, reverse=True)[1]
    returns = at(returns, times)
    returns -= (at(setting.pi, times) * returns).sum(-1, keepdims=True)
    weights = setting.scale * forward.result.occupancy[..., None] * returns
    unreached = max(len(setting.pi) - steps, 0)
    return jnp.pad(weights, ((0, unreached), (0, 0), (0, 0))), forward.has_gradient

"""The exact mean of the update that a practical algorithm makes, and the variance of REINFORCE."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxpg._xla.calls import jit
from jaxpg._xla.products import mixture
from jaxpg._xla.tangents import nan_unless
from jaxpg._xla.tracing import bounded_jit
from jaxpg.bellman._criterion import Criterion
from jaxpg.chains._stopping import accumulator
from jaxpg.chains._transitions import normalised_rows
from jaxpg.criteria import Discounted
from jaxpg.evaluation._evaluate import analyse
from jaxpg.models._model import Model
from jaxpg.models._outcomes import look_up
from jaxpg.sampling._rollouts import simulator
from jaxpg.sampling._setting import Setting, Update, checked_update
from jaxpg.theorem._gradients import Params, Policy, current_policy, linearised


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

    def backward(later: Array, time: Array) -> tuple[Array, Array]:
        future = setting.gamma * mdp.expectation(later)
        now = jnp.where(setting.live, mdp.rewards + look_up(offsets, time) + future, 0)
        mean = (look_up(setting.pi, time) * now).sum(-1)
        return setting.lam * mean + (1 - setting.lam) * look_up(values, time), now

    if returns is None:
        last = look_up(values, steps) if setting.bootstraps else jnp.zeros_like(values[0])
        returns = lax.scan(backward, last, times, reverse=True)[1]
    returns = look_up(returns, times)
    returns -= (look_up(setting.pi, times) * returns).sum(-1, keepdims=True)
    weights = setting.scale * forward.result.occupancy[..., None] * returns
    unreached = max(len(setting.pi) - steps, 0)
    return jnp.pad(weights, ((0, unreached), (0, 0), (0, 0))), forward.has_gradient


def reinforce_variance(
    mdp: Model, policy: Policy, params: Params, criterion: Criterion, *, baseline: Any = None
) -> Array:
    """The variance of one episode of `estimators.reinforce(baseline)`, summed over parameters.

    Under `Discounted` the episode is the textbook's, which only a terminal state ends.

    >>> mdp, theta = MDP([[[1.0], [1.0]]], [[0.0, 1.0]]), jnp.zeros((1, 2))
    >>> float(reinforce_variance(mdp, jax.nn.softmax, theta, Horizon(1)))
    0.125
    """
    problem = (mdp, policy, params, criterion)
    current, params, table = current_policy(*problem)
    update = checked_update(problem, baseline, bootstrap=False, name="baseline")
    return _variance(mdp, table, params, criterion, update, current)


@bounded_jit()
def _variance(
    mdp: Model, table: Array, params: Params, criterion: Criterion, update: Update, policy: Policy
) -> Array:
    """With Â = δ + γÂ' and X = ψÂ + γX', solve in turn for the means of Â, Â², X, ÂX and X²."""
    setting = Setting(mdp, table, criterion, update)
    course, gamma, pi = setting.course, setting.gamma, setting.pi
    offsets, values, steps = setting.offsets, setting.values, jnp.arange(setting.limit or 1)
    tables = mdp._outcomes()
    stops, start = course.ended, mdp.initial
    if course.renewals is not None and course.visits is not None:
        stops, start = stops | course.renewals, course.visits * course.renewals
    expect = jax.vmap(mdp.expectation)

    def with_error(power: int, later: Array) -> Array:
        """The mean of δ^power · later(s'), by time, state and action."""

        def at(time: Array) -> Array:
            onward = look_up(values, time + 1) * (time + 1 != (setting.limit or -1))
            known = look_up(offsets, time) - look_up(values, time)[:, None]
            return tables.mean(
                lambda x, to: (x + gamma * onward[to]) ** power * later[time][to], known
            )

        return jnp.where(setting.live, lax.map(at, steps), 0)

    if not setting.limit:
        rows = normalised_rows(mdp._solver_rows(), mdp.mask)[0]
        chain = mixture(pi[0] * ~course.ended[:, None], rows)
        lost = (setting.one_minus_gamma, setting.one_minus_gamma * (1 + gamma))
        accumulators = [accumulator(chain, stops, gamma ** (i + 1), lost[i]) for i in range(2)]

    def solve(power: int, terms: Array) -> tuple[Array, Array]:
        """The sum of terms discounted by γ^power: from the start, and from each next state."""
        earned = jnp.where(course.ended, 0, (pi * terms).sum(-1))
        if not setting.limit:
            sums = accumulators[power - 1](earned[0])
            return (start * sums).sum(), jnp.where(stops, 0, sums)[None]

        def backward(later: Array, time: Array) -> tuple[Array, Array]:
            future = (look_up(pi, time) * mdp.expectation(later)).sum(-1)
            return earned[time] + gamma**power * future, later

        first, later = lax.scan(backward, jnp.zeros_like(earned[0]), steps, reverse=True)
        return (start * first).sum(), later

    ones = jnp.ones((len(steps), mdp.num_states), table.dtype)
    errors = with_error(1, ones)
    later_means = solve(1, errors)[1]
    means = errors + gamma * expect(later_means)
    squares = with_error(2, ones) + 2 * gamma * with_error(1, later_means)
    squares += gamma**2 * expect(solve(2, squares)[1])
    flat, unravel = ravel_pytree(params)
    change = jax.linearize(lambda flat: policy(unravel(flat)), flat)[1]

    def of_parameter(index: Array) -> Array:
        scores = setting.scores(change(jnp.zeros_like(flat).at[index].set(1)))
        mean, later = solve(1, scores * means)
        crossed = gamma * with_error(1, later)
        crossed += gamma**2 * expect(solve(2, scores * squares + crossed)[1])
        return start.sum() * solve(2, scores * (scores * squares + 2 * crossed))[0] - mean**2

    variance = lax.map(of_parameter, jnp.arange(flat.size), batch_size=16).sum()
    return jnp.maximum(variance, 0) * nan_unless(course.ok & simulator(mdp, pi).ok, table.dtype)

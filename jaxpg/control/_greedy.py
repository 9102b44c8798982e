"""The best response to action values, and backward induction, with and without entropy."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxpg.evaluation._problem import Problem, Solved, Table
from jaxpg.linalg._grounded import Vector
from jaxpg.linalg._products import common_part, first_largest, largest, one_largest, times, total
from jaxpg.models._tables import normalised_rows

Choices = Bool[Array, "S A"]


class _Sweep(NamedTuple):
    returns: Table
    span: Array  # of their change
    is_slow: Array
    done: Array


def best_response(
    returns: Table, choices: Choices, temperature: Array | None
) -> tuple[Table, Vector]:
    """The log of the policy that maximises `returns` plus entropy, and that maximum.

    Without entropy it takes the first of the best actions. Arrays may have lanes.
    """
    returns = jnp.where(choices, returns, -jnp.inf)
    best = largest(returns, 1)[:, None]
    greedy = jnp.where(one_largest(returns, 1), jnp.zeros_like(returns), -jnp.inf)
    if temperature is None:
        return greedy, best[:, 0]
    soft = temperature > 0
    logits = jnp.where(choices, returns - best, 0) / jnp.where(soft, temperature, 1)
    surplus = jnp.log(total(jnp.where(choices, jnp.exp(logits), 0), 1))[:, None]
    log_policy = jnp.where(soft, jnp.where(choices, logits - surplus, -jnp.inf), greedy)
    return log_policy, (best + temperature * surplus)[:, 0]


def induct(problem: Problem, steps: int) -> Array:
    """The log of the best policy at each time, `[steps, S, A]`."""
    # A row that sums to 1 only within rounding would scale the values that follow it.
    problem = problem._replace(transitions=normalised_rows(problem.transitions, problem.mask)[0])
    start = shifted_rewards(problem)
    return lax.scan(lambda x, _: _back_up(problem, x), start, length=steps, reverse=True)[1]


def look_ahead(problem: Problem, sweeps: int, extra: int = 0) -> Table:
    """The log of the policy that is best when `sweeps` more steps follow.

    It looks up to `extra` steps further, while the values settle slowly and the policy changes.
    """

    def sweep(last: _Sweep) -> _Sweep:
        returns = _back_up(problem, last.returns)[0]
        steps = returns - last.returns
        span = steps.max(where=problem.mask, initial=-jnp.inf) - steps.min(
            where=problem.mask, initial=jnp.inf
        )
        changed = (best_actions(returns) != best_actions(last.returns)).any()
        return _Sweep(returns, span, changed & (span > last.span / 2), last.done + 1)

    def best_actions(returns: Table) -> Array:
        return first_largest(jnp.where(problem.mask, returns, -jnp.inf), 1)

    def unfinished(last: _Sweep) -> Array:
        return last.done < sweeps + extra * last.is_slow

    returns = shifted_rewards(problem)
    if extra:
        first = _Sweep(returns, jnp.zeros((), returns.dtype), jnp.array(True), jnp.int32(0))
        returns = lax.while_loop(unfinished, sweep, first).returns
    else:
        returns = lax.fori_loop(0, sweeps, lambda _, x: _back_up(problem, x)[0], returns)
    return _back_up(problem, returns)[1]


def _back_up(problem: Problem, returns: Table) -> tuple[Table, Table]:
    """The returns one step earlier, and the best response to these."""
    log_policy, values = best_response(returns, decisions(problem), problem.temperature)
    onward = times(problem.transitions, values - common_part(values))
    return shifted_rewards(problem) + problem.gamma * onward, log_policy


def shifted_rewards(problem: Problem) -> Table:
    """Only differences between actions matter, and they keep more digits without a common part."""
    return problem.rewards - common_part(
        largest(jnp.where(problem.mask, problem.rewards, -jnp.inf), 1)
    )


def decisions(problem: Problem) -> Choices:
    """The allowed actions, of which a terminal state keeps one, so that it earns no entropy."""
    if problem.temperature is None:
        return problem.mask
    return problem.live | one_largest(problem.mask.astype(problem.rewards.dtype), 1)


def relative_returns(problem: Problem, solved: Solved) -> Table:
    """Q − V."""
    return solved.advantages - problem.bonus()

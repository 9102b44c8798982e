"""The Bellman optimality operator and value iteration, with and without entropy."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxpg._xla.products import argmax, common_part, matvec, max_over, one_hot_argmax, sum_over
from jaxpg.bellman._result import Result
from jaxpg.chains._grounded import Vector
from jaxpg.chains._problem import Problem
from jaxpg.chains._transitions import Table

Choices = Bool[Array, "S A"]

TIE = 8.0  # an advantage within this many times its estimated error is a tie


class _Sweep(NamedTuple):
    returns: Table
    span: Array  # of their change
    is_slow: Array
    done: Array


def best_response(
    returns: Table, choices: Choices, temperature: Array | None
) -> tuple[Table, Vector]:
    """The log of the policy that maximises `returns` plus entropy, and that maximum.

    Without entropy it takes the first of the best actions.
    """
    hard, returns = greedy(returns, choices), jnp.where(choices, returns, -jnp.inf)
    best = max_over(returns, 1)[:, None]
    if temperature is None:
        return hard, best[:, 0]
    soft = temperature > 0
    logits = jnp.where(choices, returns - best, 0) / jnp.where(soft, temperature, 1)
    log_sum = jnp.log(sum_over(jnp.where(choices, jnp.exp(logits), 0), 1))[:, None]
    log_policy = jnp.where(soft, jnp.where(choices, logits - log_sum, -jnp.inf), hard)
    return log_policy, (best + temperature * log_sum)[:, 0]


def greedy(scores: Table, choices: Choices) -> Table:
    """The log of the policy that takes the first of the best choices."""
    best = one_hot_argmax(jnp.where(choices, scores, -jnp.inf), 1)
    return jnp.where(best, jnp.zeros_like(scores), -jnp.inf)


def respond_by_time(returns: Array, choices: Array, temperature: Any) -> tuple[Array, Array]:
    """`best_response` for tables that may have a time axis."""
    rows = (
        jnp.broadcast_to(x, returns.shape).reshape(-1, returns.shape[-1])
        for x in (returns, choices)
    )
    log_policy, values = best_response(next(rows), next(rows), temperature)
    return log_policy.reshape(returns.shape), values.reshape(returns.shape[:-1])


def look_ahead(problem: Problem, sweeps: int, extra: int = 0) -> Table:
    """The log of the policy that is best when `sweeps` more steps follow.

    It looks up to `extra` steps further, while the values settle slowly and the policy changes.
    """

    def sweep(last: _Sweep) -> _Sweep:
        returns = back_up(problem, last.returns)[0]
        steps = returns - last.returns
        span = steps.max(where=problem.mask, initial=-jnp.inf) - steps.min(
            where=problem.mask, initial=jnp.inf
        )
        changed = (best_actions(returns) != best_actions(last.returns)).any()
        return _Sweep(returns, span, changed & (span > last.span / 2), last.done + 1)

    def best_actions(returns: Table) -> Array:
        return argmax(jnp.where(problem.mask, returns, -jnp.inf), 1)

    def unfinished(last: _Sweep) -> Array:
        return last.done < sweeps + extra * last.is_slow

    returns = shifted_rewards(problem)
    if extra:
        first = _Sweep(returns, jnp.zeros((), returns.dtype), jnp.array(True), jnp.int32(0))
        returns = lax.while_loop(unfinished, sweep, first).returns
    else:
        returns = lax.fori_loop(0, sweeps, lambda _, x: back_up(problem, x)[0], returns)
    return back_up(problem, returns)[1]


def back_up(problem: Problem, returns: Table) -> tuple[Table, Table]:
    """The returns one step earlier, and the best response to these."""
    log_policy, values = best_response(returns, decisions(problem), problem.temperature)
    onward = matvec(problem.transitions, values - common_part(values))
    return shifted_rewards(problem) + problem.gamma * onward, log_policy


def shifted_rewards(problem: Problem) -> Table:
    """Only differences between actions matter, and they keep more digits without a common part."""
    return problem.rewards - common_part(
        max_over(jnp.where(problem.mask, problem.rewards, -jnp.inf), 1)
    )


def decisions(problem: Problem) -> Choices:
    """The allowed actions, of which a terminal state keeps one, so that it earns no entropy."""
    if problem.temperature is None:
        return problem.mask
    return problem.live | one_hot_argmax(problem.mask.astype(problem.rewards.dtype), 1)


def relative_returns(problem: Problem, result: Result) -> Table:
    """Q − V."""
    return result.advantages - problem.bonus()

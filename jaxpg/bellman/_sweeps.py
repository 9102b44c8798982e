"""Modified policy iteration, which brings a large sparse model close to its optimum cheaply.

It only supplies a first policy and a guess of its values, so nothing depends on its converging.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.products import argmax, matvec, mixture
from jaxpg.bellman._greedy import best_response, decisions, shifted_rewards
from jaxpg.chains._deflated import Deflation, backward_step
from jaxpg.chains._diagonals import for_iteration
from jaxpg.chains._graph import most_passes
from jaxpg.chains._grounded import Vector
from jaxpg.chains._iteration import TARGET, sweep
from jaxpg.chains._problem import Problem
from jaxpg.chains._transitions import Table

SWEEPS = 48  # the most for one policy


class _Round(NamedTuple):
    values: Vector
    actions: Array
    gains: Vector  # what one step of the best actions adds to `values`, less a constant
    size: Array
    changed: Array  # the share of states whose action changed
    promising: Array
    moves: Array  # how many actions each state has had, up to 2
    rounds: Array


def modified_policy_iteration(problem: Problem) -> tuple[Table, Vector]:
    """A log-policy, and roughly its values up to a constant."""
    rows, choices, rewards = problem.transitions, decisions(problem), shifted_rewards(problem)
    home, eps = jnp.argmax(problem.terminal).astype(jnp.int32), jnp.finfo(rewards.dtype).eps
    rough_rows, deflation = rows.astype(jnp.float32), Deflation(home, problem.gamma)
    rough_rows = rough_rows.with_weights(problem.gamma.astype(jnp.float32) * rough_rows.weights)

    def respond(values: Vector) -> tuple[Table, Vector]:
        returns = rewards + problem.gamma * matvec(rows, values)
        return best_response(returns, choices, problem.temperature)

    def improve(values: Vector, last: _Round) -> _Round:
        log_policy, best = respond(values)
        actions, gains = argmax(log_policy, 1), best - values
        gains -= gains[home]
        moved = actions != last.actions
        size, changed = abs(gains).max(), moved.mean(dtype=values.dtype)
        # Once the policy stands still, slow progress is better left to the exact evaluation.
        promising = (size > TARGET * eps * abs(values).max()) & (
            (changed > 0) | (size < last.size / 2)
        )
        # A far goal's value may spread by one state a round. Such rounds are not counted.
        spreading = (moved & (last.moves == 1)).any()
        moves = jnp.minimum(last.moves + moved, 2)
        return _Round(
            values, actions, gains, size, changed, promising, moves, last.rounds + ~spreading
        )

    def advance(last: _Round) -> _Round:
        if problem.temperature is None:
            chain = rough_rows.chosen(last.actions)
        else:
            chain = mixture(jnp.exp(respond(last.values)[0]).astype(jnp.float32), rough_rows)
        step = backward_step(for_iteration(chain), deflation, jnp.float32)
        # A policy that is still changing in many states is not worth evaluating well.
        wanted = jnp.maximum(last.changed / 10, eps * abs(last.values).max() / last.size)
        change = sweep(step, last.gains / last.size, wanted, SWEEPS, True)[0]
        return improve(last.values + last.size * (change - change[home]), last)

    zeros, nothing = jnp.zeros_like(problem.initial), jnp.array(jnp.inf, rewards.dtype)
    actions, moves = jnp.full_like(zeros, -1, jnp.int32), jnp.zeros_like(zeros, jnp.int8)
    before = _Round(zeros, actions, zeros, nothing, nothing, nothing, moves, jnp.int32(0))
    limit = most_passes(rows) // SWEEPS
    last = lax.while_loop(
        lambda x: x.promising & (x.rounds < limit), advance, improve(zeros, before)
    )
    return respond(last.values)[0], last.values

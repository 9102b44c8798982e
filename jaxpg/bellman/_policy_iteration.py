"""Howard's policy iteration. With entropy it is Newton's method. Not differentiable."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._status import Status
from jaxpg._xla.batching import in_chunks, redo_where
from jaxpg._xla.products import argmax, max_over
from jaxpg.bellman._attempts import attempt, solve_frozen
from jaxpg.bellman._equations import Equations, Start
from jaxpg.bellman._greedy import TIE, Choices, best_response, look_ahead, relative_returns
from jaxpg.bellman._prepare import prepare
from jaxpg.bellman._result import Result
from jaxpg.chains._grounded import Vector
from jaxpg.chains._problem import Problem, WarmStart
from jaxpg.chains._transitions import Table
from jaxpg.chains.solvers import choose_solvers


class Progress(NamedTuple):
    log_policy: Table  # the policy to evaluate next
    shortfall: Vector  # the most that one step could gain on the last policy
    objective: Array
    tie: Array
    slack: Array
    steps: Array
    improvable: Array
    restarted: Array
    guess: Vector | None  # for an iterative solver, the last relative values


class Search(NamedTuple):
    pi: Table  # the last policy evaluated
    result: Any  # of the criterion's own type
    progress: Progress


def policy_iteration(criterion: type[Equations], given: Problem, first: Start) -> Search:
    """Improve the `first` policy until no state can gain.

    An action is only replaced by one that is better beyond rounding, so ties never cycle.
    """
    log_policy, choices, guess, slack = first
    solver, ones = choose_solvers(given)[0], jnp.ones_like(given.initial)
    limit = 1000 + (0 if solver.is_iterative else 4 * given.rewards.size)
    # From a uniform start, the evaluation is accurate in every state.
    given = given._replace(initial=ones / len(ones))
    worst, tie, slack = jnp.array([-jnp.inf, TIE, 0 if slack is None else slack], ones.dtype)
    guess = 0 * ones if solver.is_iterative and guess is None else guess
    start = Progress(
        log_policy, ones, worst, tie, slack, jnp.int32(0), jnp.array(True), jnp.array(False), guess
    )
    step = partial(_step_or_restart, criterion)

    def first_step(given: Problem, choices: Choices, start: Progress) -> Search:
        search = _step(criterion, partial(attempt, criterion, solver), given, choices, start)
        keep = partial(jnp.where, search.result.ok)
        return search._replace(progress=jax.tree.map(keep, search.progress, start))

    def unfinished(search: Search) -> Array:
        return search.progress.improvable & (search.progress.steps < limit)

    def later_step(search: Search) -> Search:
        arguments = (given, choices, search.progress)
        return redo_where(unfinished(search), step, arguments, search, *solver.chunks(given))

    if solver.is_iterative:
        shapes = jax.eval_shape(step, given, choices, start)
        search = jax.tree.map(jnp.zeros_like, shapes)._replace(progress=start)
    else:
        # Under vmap, the whole batch takes the first step, and only those that need it take more.
        search = in_chunks(first_step, *solver.chunks(given))(given, choices, start)
    search = lax.while_loop(unfinished, later_step, search)
    result = search.result.requiring(~search.progress.improvable, Status.NOT_CONVERGED)
    return search._replace(result=result)


def _step_or_restart(
    criterion: type[Equations], given: Problem, choices: Choices, last: Progress
) -> Search:
    if last.guess is not None:
        # A state that is worth -inf keeps a random policy.
        decided = given.temperature is None and not criterion._episodic
        actions = argmax(last.log_policy, 1) if decided else None
        given = given._replace(warm_start=WarmStart(last.guess, actions))
    search = _step(criterion, partial(solve_frozen, criterion), given, choices, last)
    if not criterion._continuing or last.guess is not None:
        return search

    def restart(given: Problem, choices: Choices, last: Progress) -> Progress:
        uniform = choices.astype(last.tie.dtype) / choices.sum(1, last.tie.dtype, keepdims=True)
        problem = prepare(given._replace(pi=uniform, mask=choices))[0]
        log_policy = look_ahead(problem, 1000 + 20 * len(choices))
        return last._replace(log_policy=log_policy, restarted=jnp.array(True))

    # A policy on the way can be too nearly split for the dtype even where the optimum is not.
    stuck = ~search.result.ok & ~last.restarted
    arguments = (given, choices, last)
    progress = redo_where(stuck, restart, arguments, search.progress, given.transitions.nbytes)
    return search._replace(progress=progress)


def _step(
    criterion: type[Equations],
    solve: Callable[[Problem], Result],
    given: Problem,
    choices: Choices,
    last: Progress,
) -> Search:
    """Evaluate, then improve."""
    eps = jnp.finfo(last.tie.dtype).eps
    # Smaller probabilities change no value, but would leave a chain too nearly split to solve.
    pi = jnp.exp(last.log_policy)
    given = given._replace(pi=jnp.where(pi > eps**2, pi, 0))
    result = solve(given)

    choices, outclassed = result.best_choices(given.pi, choices, last.tie * eps)
    returns = relative_returns(prepare(given)[0], result)
    proposal, shortfall = best_response(returns, choices, given.temperature)
    open_to_change = choices.any(1)
    shortfall = jnp.where(open_to_change, shortfall, 0)

    reward_sizes = jnp.minimum(abs(given.rewards), abs(given.rewards - result.gain[:, None]))
    error = result.error + max_over(jnp.where(given.live, jnp.exp(proposal) * reward_sizes, 0), 1)
    soft: Any = False
    if given.temperature is not None:
        soft, error = given.temperature > 0, error + 4 * given.temperature
    tolerance = last.tie * (eps + last.slack) * error
    improvable = outclassed | (shortfall > tolerance)

    # If rounding alone seems to drive the changes, widen what counts as a tie.
    stalled = ~(outclassed | (shortfall > 64 * tolerance)).any()
    stalled |= result.objective < last.objective - max_over(tolerance)
    if criterion._continuing:
        # The bias is measured from its mean under π, so here π itself must settle: one step more.
        improvable |= soft & (last.shortfall > tolerance)
        # Straying ever more rarely from a loop raises the bias without end, but not the gain.
        stalled |= soft & (last.steps > 30)
    progress = Progress(
        jnp.where((improvable | (soft & open_to_change))[:, None], proposal, last.log_policy),
        shortfall,
        result.objective,
        jnp.where(stalled, jnp.minimum(2 * last.tie, eps**-0.5), last.tie),
        last.slack,
        last.steps + 1,
        result.ok & improvable.any(),
        last.restarted,
        None if last.guess is None else result.relative,
    )
    return Search(given.pi, result.replace(error=error), progress)

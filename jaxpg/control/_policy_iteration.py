"""Howard's policy iteration. With entropy it is Newton's method. Not differentiable."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg.control._greedy import Choices, best_response, look_ahead, relative_returns
from jaxpg.evaluation._criteria import Average, Criterion, Total
from jaxpg.evaluation._fast import in_fast_chunks, solve_chunk
from jaxpg.evaluation._iterative import Hint
from jaxpg.evaluation._problem import Problem, Solved, Table, prepare
from jaxpg.evaluation._stationary import solve_frozen
from jaxpg.linalg._batching import redo_where
from jaxpg.linalg._grounded import Vector
from jaxpg.linalg._products import first_largest, largest, overall, total

TIE = 8.0  # an advantage within this many times its estimated error is a tie


class Start(NamedTuple):
    log_policy: Table
    choices: Choices  # the actions open to improvement
    guess: Vector | None = None  # for a sparse model, of the policy's values
    slack: Any = None  # the eps of the model's own numbers, if their rounding must not break a tie


class Progress(NamedTuple):
    log_policy: Table  # the policy to evaluate next
    shortfall: Vector  # the most that one step could gain on the last policy
    objective: Array
    tie: Array
    slack: Array
    steps: Array
    improvable: Array
    restarted: Array
    guess: Vector | None  # for a sparse model, the last relative values


class Search(NamedTuple):
    pi: Table  # the last policy evaluated
    solved: Solved
    progress: Progress


def iterate(kind: type[Criterion], given: Problem, first: Start) -> Search:
    """Improve the `first` policy until no state can gain.

    An action is only replaced by one that is better beyond rounding, so ties never cycle.
    """
    log_policy, choices, guess, slack = first
    ones = jnp.ones_like(given.initial)
    limit = 1000 + (0 if given.is_sparse else 4 * given.rewards.size)
    # From a uniform start, the evaluation is accurate in every state.
    given = given._replace(initial=ones / len(ones))
    worst, tie, slack = jnp.array([-jnp.inf, TIE, 0 if slack is None else slack], ones.dtype)
    guess = 0 * ones if given.is_sparse and guess is None else guess
    start = Progress(
        log_policy, ones, worst, tie, slack, jnp.int32(0), jnp.array(True), jnp.array(False), guess
    )

    def first_step(given: Problem, choices: Choices, start: Progress) -> Search:
        search = _step(lambda problem: solve_chunk(kind, problem)[0], given, choices, start)
        keep = partial(jnp.where, search.solved.ok)
        return search._replace(progress=jax.tree.map(keep, search.progress, start))

    def unfinished(search: Search) -> Array:
        return search.progress.improvable & (search.progress.steps < limit)

    def later_step(search: Search) -> Search:
        step, arguments = partial(_step_or_restart, kind), (given, choices, search.progress)
        return redo_where(
            unfinished(search), step, arguments, search, given.transitions.nbytes // 4
        )

    if given.is_sparse:
        shapes = jax.eval_shape(partial(_step_or_restart, kind), given, choices, start)
        search = jax.tree.map(jnp.zeros_like, shapes)._replace(progress=start)
    else:
        # Under vmap, the whole batch takes the first step, and only those that need it take more.
        search = in_fast_chunks(first_step, given)(given, choices, start)
    return lax.while_loop(unfinished, later_step, search)


def _step_or_restart(
    kind: type[Criterion], given: Problem, choices: Choices, last: Progress
) -> Search:
    hint = None
    if last.guess is not None:
        # Under Total, states worth -inf keep a random policy.
        decided = given.temperature is None and kind is not Total
        hint = Hint(last.guess, first_largest(last.log_policy, 1) if decided else None)
    search = _step(partial(solve_frozen, kind, hint=hint), given, choices, last)
    if kind is not Average or given.is_sparse:
        return search

    def restart(given: Problem, choices: Choices, last: Progress) -> Progress:
        problem = prepare(given._replace(pi=choices / choices.sum(1, keepdims=True), mask=choices))[
            0
        ]
        log_policy = look_ahead(problem, 1000 + 20 * len(choices))
        return last._replace(log_policy=log_policy, restarted=jnp.array(True))

    # A policy on the way can be too nearly split for the dtype even where the optimum is not.
    stuck = ~search.solved.ok & ~last.restarted
    arguments = (given, choices, last)
    progress = redo_where(stuck, restart, arguments, search.progress, given.transitions.nbytes)
    return search._replace(progress=progress)


def _step(
    solve: Callable[[Problem], Solved], given: Problem, choices: Choices, last: Progress
) -> Search:
    """Evaluate, then improve. Arrays may have lanes."""
    eps = jnp.finfo(last.tie.dtype).eps
    # Smaller probabilities change no value, but would leave a chain too nearly split to solve.
    pi = jnp.exp(last.log_policy)
    given = given._replace(pi=jnp.where(pi > eps**2, pi, 0))
    solved = solve(given)

    raises_gain = jnp.zeros_like(given.terminal)
    if solved.gain_advantages is not None:
        choices, raises_gain = _best_for_gain(given.pi, solved, choices, last.tie * eps)
    returns = relative_returns(prepare(given)[0], solved)
    proposal, shortfall = best_response(returns, choices, given.temperature)
    open_to_change = choices.any(1)
    shortfall = jnp.where(open_to_change, shortfall, 0)

    reward_sizes = jnp.minimum(abs(given.rewards), abs(given.rewards - solved.rate[:, None]))
    noise = solved.noise + largest(jnp.where(given.live, jnp.exp(proposal) * reward_sizes, 0), 1)
    soft: Any = False
    if given.temperature is not None:
        soft, noise = given.temperature > 0, noise + 4 * given.temperature
    tolerance = last.tie * (eps + last.slack) * noise
    improvable = raises_gain | (shortfall > tolerance)
    if solved.gain_advantages is not None:
        # The bias is measured from its mean under π, so here π itself must settle: one step more.
        improvable |= soft & (last.shortfall > tolerance)

    # If rounding alone seems to drive the changes, widen what counts as a tie.
    stalled = ~_any(raises_gain | (shortfall > 64 * tolerance))
    stalled |= solved.objective < last.objective - largest(tolerance)
    if solved.gain_advantages is not None:
        # Straying ever more rarely from a loop raises the bias without end, but not the gain.
        stalled |= soft & (last.steps > 30)
    progress = Progress(
        jnp.where((improvable | (soft & open_to_change))[:, None], proposal, last.log_policy),
        shortfall,
        solved.objective,
        jnp.where(stalled, jnp.minimum(2 * last.tie, eps**-0.5), last.tie),
        last.slack,
        last.steps + 1,
        solved.ok & _any(improvable),
        last.restarted,
        None if last.guess is None else solved.relative,
    )
    return Search(given.pi, solved._replace(noise=noise), progress)


def _best_for_gain(
    pi: Table, solved: Solved, choices: Choices, rounding: Array
) -> tuple[Array, Array]:
    """The choices that lead to the best closed classes, and where they beat the present policy."""
    doubt = rounding * (solved.gain_noise + total(pi * solved.gain_noise, 1)[:, None])
    floor = largest(jnp.where(choices, solved.gain_advantages - doubt, -jnp.inf), 1)[:, None]
    choices &= solved.gain_advantages + doubt >= floor
    return choices & ((floor <= 0) | (solved.gain_advantages > doubt)), floor[:, 0] > 0


def _any(flags: Array) -> Array:
    return overall(flags.astype(jnp.float32)) > 0

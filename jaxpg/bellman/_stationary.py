"""The base of criteria without a time axis: evaluation, and the optimum with a check of its ties.

An advantage below rounding counts as a tie, yet it may repeat until it is most of the value. So
the most that ties could hide is bounded. Where that is too much, a float32 search is done again in
float64, and a float64 search is refused.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._status import Status, first_failure, status_unless
from jaxpg._xla.batching import in_chunks, redo_where
from jaxpg.bellman._attempts import solve_frozen
from jaxpg.bellman._criterion import Optimum
from jaxpg.bellman._equations import Equations, Start
from jaxpg.bellman._greedy import TIE, Choices, decisions, look_ahead, relative_returns
from jaxpg.bellman._implicit import with_derivatives
from jaxpg.bellman._policy_iteration import Search, policy_iteration
from jaxpg.bellman._prepare import prepare, widened
from jaxpg.bellman._result import Result
from jaxpg.bellman._sweeps import modified_policy_iteration
from jaxpg.chains._grounded import Vector
from jaxpg.chains._problem import Problem
from jaxpg.chains._transitions import Table
from jaxpg.chains.solvers import choose_solvers

LARGEST_LOSS = 1e-3  # that ties may hide, as a share of the values


class Stationary(Equations, ABC):
    @staticmethod
    def _first_policy(problem: Problem) -> tuple[Start, Array]:
        """Where policy iteration starts, and a status that says whether there is an optimum."""
        solver = choose_solvers(problem)[0]
        sweep = modified_policy_iteration if solver.is_iterative else _look_ahead
        log_policy, guess = in_chunks(sweep, *solver.chunks(problem))(problem)
        return Start(log_policy, decisions(problem), guess), jnp.int32(Status.OK)

    @staticmethod
    @abstractmethod
    def _optimality_gap(
        problem: Problem, search: Search, choices: Choices, allowed: Array
    ) -> tuple[Array, Vector]:
        """A bound on ρ* − ρ, and one on what ties hide from each state. Up to `allowed` is fine."""

    def _evaluate(self, given: Problem) -> tuple[Problem, Result]:
        frozen = solve_frozen(type(self), lax.stop_gradient(given))
        return prepare(given)[0], with_derivatives(type(self), given, frozen)

    def _optimum(self, given: Problem, widen: bool | None) -> Optimum:
        problem, _, valid = prepare(given)
        first, exists = self._first_policy(problem)
        exists = first_failure(status_unless(valid, Status.INVALID_INPUT), exists)
        search = partial(self._search, float(jnp.finfo(given.rewards.dtype).eps))
        best = widened(search, given, first) if widen else search(given, first)
        if widen is None and given.rewards.dtype != jnp.float64:
            again, nbytes = partial(widened, search), 2 * given.transitions.nbytes
            best = redo_where((exists == 0) & ~best.result.ok, again, (given, first), best, nbytes)
        # Invalid input can look like anything else, so it comes first.
        invalid = jnp.where(best.result.status == int(Status.INVALID_INPUT), best.result.status, 0)
        result = best.result.replace(status=first_failure(invalid, exists, best.result.status))
        result = result.requiring(jnp.isfinite(result.values).all(), Status.OVERFLOW)
        return best._replace(result=result)

    @classmethod
    def _search(cls, given_eps: float, given: Problem, first: Start) -> Optimum:
        pi, result, progress = search = policy_iteration(cls, given, first)
        problem = prepare(given._replace(pi=pi))[0]
        worth = jnp.where(problem.terminal, 0, result.worth)
        sizes = abs(worth) + problem.mean(abs(problem.rewards))
        sizes += 0 if problem.temperature is None else problem.temperature
        allowed = LARGEST_LOSS * sizes.max()
        gap, hidden = cls._optimality_gap(problem, search, first.choices, allowed)
        if can_widen(problem):
            # With float64 to fall back on, no state's huge value need excuse a loss in another.
            allowed = jnp.minimum(allowed, LARGEST_LOSS * (sizes + (problem.initial * sizes).sum()))
        result = result.requiring((hidden <= allowed).all(), Status.UNRESOLVED_TIES)
        result = result.replace(objective=(problem.initial * worth).sum())
        # γ and τ were rounded when they were given.
        gap += given_eps * sizes.max()
        return Optimum(result, problem.pi, progress.log_policy, progress.steps, gap)


def can_widen(problem: Problem) -> bool:
    """Whether a second search in float64 is cheap enough to run on any doubt."""
    return problem.rewards.dtype != jnp.float64 and not choose_solvers(problem)[0].is_iterative


def repeated_shortfall(
    problem: Problem, search: Search, steps: Any, rivals: Any = True
) -> tuple[Array, Vector]:
    """`_optimality_gap`, since no policy gains more than the largest shortfall at each step.

    Only actions among `rivals` can tie with those taken.
    """
    result = search.result
    rounding = TIE * jnp.finfo(result.error.dtype).eps * result.error
    gains = steps * (abs(search.progress.shortfall) + rounding)
    close = (problem.pi > 0) | (rivals & (relative_returns(problem, result) >= -rounding[:, None]))
    return gains.max(), jnp.where((problem.live & close).sum(1) > 1, gains, 0)


def _look_ahead(problem: Problem) -> tuple[Table, None]:
    """A few sweeps of value iteration, and more while they help.

    Each costs a fraction of an evaluation, and on models that mix fast they leave most members of a
    batch with nothing to improve. Larger models of that kind mix faster.
    """
    states, actions = problem.rewards.shape
    # An elimination costs about as much as S / 4A sweeps.
    extra = states // (2 * actions) if states > 32 else 0
    return look_ahead(problem, 4 if states <= 8 else 3 if states <= 32 else 2, extra), None

"""Evaluation by each solver in turn, until one certifies its answer. Not differentiable."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jaxtyping import Array

from jaxpg._status import UNCERTIFIED, Status, first_failure, status_unless
from jaxpg._xla.batching import Output, in_chunks, redo_where
from jaxpg._xla.promotion import with_promotion
from jaxpg.bellman._equations import Equations
from jaxpg.bellman._prepare import prepare
from jaxpg.bellman._result import Result
from jaxpg.chains._problem import Problem
from jaxpg.chains.solvers import ChainSolver, choose_solvers
from jaxpg.models._checks import is_traced

_tried = jax.make_user_context((None, None))  # the slice of the solvers that a program holds


def solve_frozen(criterion: type[Equations], given: Problem) -> Result:
    first, *fallbacks = choose_solvers(given)[slice(*_tried.value)]
    is_fallback = first != choose_solvers(given)[0]
    solve = _without_state if is_fallback else attempt
    result = in_chunks(partial(solve, criterion, first), *first.chunks(given))(given)
    for solver in fallbacks:
        again, chunks = partial(_without_state, criterion, solver), solver.chunks(given)
        result = redo_where(result.status == UNCERTIFIED, again, (given,), result, *chunks)
    return result


def with_lazy_fallback(function: Callable[..., tuple[Output, Array]]) -> Callable[..., Output]:
    """For a jitted function of one evaluation, which also returns its status.

    A call without `jit` can look at that, so it compiles the later solvers only if it needs them.
    """

    def call(*arguments: Any) -> Output:
        # An answer that is not certified is NaN, which `jax_debug_nans` would report.
        at_once = is_traced(arguments) or jax.debug_nans.value
        for solvers in () if at_once else ((0, 1), (1, None)):
            with _tried(solvers):
                output, status = function(*arguments)
            if is_traced(status):
                break
            if int(status) != UNCERTIFIED:
                return output
        return function(*arguments)[0]

    return call


@with_promotion
def attempt(criterion: type[Equations], solver: ChainSolver, given: Problem) -> Result:
    problem, mass, valid = prepare(given)
    problem, stochastic = solver.normalised(problem)
    result = criterion._solve(problem, solver)
    status = first_failure(status_unless(valid & stochastic, Status.INVALID_INPUT), result.status)
    return result.replace(mass=mass, status=status)


def _without_state(criterion: type[Equations], solver: ChainSolver, given: Problem) -> Result:
    return attempt(criterion, solver, given).replace(solver_state=None)

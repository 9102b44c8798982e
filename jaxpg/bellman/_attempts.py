"""Evaluation by each solver in turn, until one certifies its answer. Not differentiable."""

from functools import partial

from jaxpg._status import Status, first_failure, status_unless
from jaxpg._xla.batching import redo_where
from jaxpg.bellman._equations import Equations
from jaxpg.bellman._prepare import prepare
from jaxpg.bellman._result import Result
from jaxpg.chains._problem import Problem
from jaxpg.chains.solvers import ChainSolver, choose_solvers


def solve_frozen(criterion: type[Equations], given: Problem) -> Result:
    first, *fallbacks = choose_solvers(given)
    result = first.batched(partial(attempt, criterion, first), given)(given)
    for solver in fallbacks:
        needed = ~result.ok & (result.status != int(Status.INVALID_INPUT))
        again = partial(_without_state, criterion, solver)
        result = redo_where(needed, again, (given,), result, 4 * given.transitions.nbytes)
    return result


def attempt(criterion: type[Equations], solver: ChainSolver, given: Problem) -> Result:
    problem, mass, valid = prepare(given)
    problem, stochastic = solver.normalised(problem)
    result = criterion._solve(problem, solver)
    status = first_failure(status_unless(valid & stochastic, Status.INVALID_INPUT), result.status)
    return result.replace(mass=mass, status=status)


def _without_state(criterion: type[Equations], solver: ChainSolver, given: Problem) -> Result:
    return attempt(criterion, solver, given).replace(solver_state=None)

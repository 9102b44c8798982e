"""Evaluation under `Discounted`, `Average` and `Total`: solve once, then attach derivatives."""

from functools import partial

from jax import lax

from jaxpg.evaluation._careful import solve_carefully
from jaxpg.evaluation._criteria import Criterion
from jaxpg.evaluation._derivatives import with_derivatives
from jaxpg.evaluation._fast import solve_fast
from jaxpg.evaluation._iterative import Hint, solve_iteratively
from jaxpg.evaluation._problem import Problem, Solved
from jaxpg.linalg._batching import in_chunks, redo_where


def solve_stationary(kind: type[Criterion], given: Problem) -> Solved:
    return with_derivatives(kind, given, solve_frozen(kind, lax.stop_gradient(given)))


def solve_frozen(kind: type[Criterion], given: Problem, hint: Hint | None = None) -> Solved:
    """The choice among the solvers. Not differentiable.

    A dense model is solved fast, and carefully again where that was not accurate enough.
    """
    if given.is_sparse:
        return in_chunks(partial(solve_iteratively, kind), given.transitions.nbytes)(given, hint)
    solved, valid = solve_fast(kind, given)

    def careful(given: Problem) -> Solved:
        return solve_carefully(kind, given)._replace(gaps=None, gain_gaps=None)

    return redo_where(valid & ~solved.ok, careful, (given,), solved, 4 * given.transitions.nbytes)

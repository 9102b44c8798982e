"""The solvers of a chain's equations, one a file, and the choice among them."""

from jaxpg.chains._fundamental import UNBLOCKED
from jaxpg.chains._problem import Problem
from jaxpg.chains._transitions import is_sparse
from jaxpg.chains.solvers._base import ChainSolver
from jaxpg.chains.solvers._gth import GTH
from jaxpg.chains.solvers._krylov import Krylov
from jaxpg.chains.solvers._lu import LU
from jaxpg.chains.solvers._pivoted_gth import PivotedGTH
from jaxpg.chains.solvers._power_iteration import PowerIteration

__all__ = ["GTH", "LU", "ChainSolver", "Krylov", "PivotedGTH", "PowerIteration", "choose_solvers"]


def choose_solvers(problem: Problem) -> tuple[ChainSolver, ...]:
    """The solvers to try in turn. Each runs only where the one before could not certify its answer.

    - Sparse transitions, which only large models keep: `Krylov`.
    - Up to 24 states: `GTH`, which eliminates a whole chunk of a batch at once, then `PivotedGTH`.
    - More: `PowerIteration`, which is `LU` if the chain mixes slowly, then `PivotedGTH`.
    """
    if is_sparse(problem.transitions):
        return (Krylov(),)
    return (GTH() if len(problem.initial) <= UNBLOCKED else PowerIteration(), PivotedGTH())

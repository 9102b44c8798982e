"""What a solver is: three equations on the chain P = P_π, each with its transpose.

    discounted   (I − γP) V = r                      d (I − γP) = μ
    poisson      (I − P) h + g = r,  g = P g         d = d P, reached from μ
    transient    (I − P) V = r until a closed class  d (I − P) = μ outside them

A solver is never differentiated. Derivatives come from its `resolvent`. One that has a fallback
may return UNCERTIFIED, and keeps no `state`. The last of several gives, as its `state`, `Unknowns`
whose differences have all their digits.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxpg._status import Status, first_failure, status_unless
from jaxpg._xla.chunks import Chunks
from jaxpg._xla.products import mixture, off_diagonal
from jaxpg.chains._fundamental import fundamental_matrix
from jaxpg.chains._graph import States
from jaxpg.chains._grounded import Grounded, Inverse, Vector
from jaxpg.chains._potential import Unknowns
from jaxpg.chains._problem import Problem
from jaxpg.chains._resolvent import Resolvent, dense_resolvent
from jaxpg.chains._transitions import Table

Certify = Callable[[Table, Array], Array]


class ChainSolution(NamedTuple):
    """The solution of relative + gain = r + γ P relative, and that of the transposed equation."""

    offset: Any  # a constant that was taken from the rewards before anything was rounded, or 0
    gain: Vector  # 0 for the transient equation
    relative: Vector
    values: Vector  # gain / (1 − γ) + relative, h, or V. It may be more accurate than its parts
    next_values: Table  # P relative, give or take a constant in each state
    occupancy: Vector
    scale: Vector  # the size of the terms that are added to give a state's advantages: |r| + P|x|
    error: Vector  # an estimate of the error in those advantages, over eps; at least `scale`
    certify: Certify  # the status, given the advantages and the objective that follow
    state: Any = None  # the solver's own


class RecurrentClasses(NamedTuple):
    """What Poisson's equation adds. With one closed class, all of it may be zero."""

    reference: States  # one state of each closed class
    labels: Int[Array, " S"]  # equal within a closed class; those of transient states mean nothing
    transient_visits: Vector
    gain_advantages: Table  # P g − g
    gain_error: Table  # in units of eps


class ClosedClasses(NamedTuple):
    """What the transient equation adds. A gain that is 0 within rounding has both signs."""

    recurrent: States
    reaches_gain: States  # has a path to a class that pays, with a gain of at least 0
    reaches_loss: States  # the same, with a gain of at most 0
    entered: States  # the start has a path here; needed only where a class has rewards


class Grounding(NamedTuple):
    """Where a solved chain's values are measured from, for further solves on it."""

    reference: States
    stopped: Bool[Array, " S"] | None  # where sums end
    state: Any

    def moves(self, problem: Problem) -> Any:
        """γP_π, with no way out of the states that are `stopped`."""
        kept = problem.gamma if self.stopped is None else ~self.stopped[:, None]
        return mixture(kept * problem.pi, problem.transitions)


@dataclass(frozen=True)
class ChainSolver(ABC):
    """The defaults suit a direct solver of dense chains."""

    is_iterative: ClassVar[bool] = False  # it can use a warm start, and each solve is dear

    @abstractmethod
    def discounted(self, problem: Problem) -> ChainSolution: ...

    @abstractmethod
    def poisson(self, problem: Problem) -> tuple[ChainSolution, RecurrentClasses]:
        """The bias has mean zero in each closed class."""

    @abstractmethod
    def transient(self, problem: Problem) -> tuple[ChainSolution, ClosedClasses]: ...

    def normalised(self, problem: Problem) -> tuple[Problem, Any]:
        """The problem as this solver needs it, and whether its transitions are valid."""
        return problem.normalised()

    def chunks(self, problem: Problem) -> Chunks:
        """How a batch of problems like this one is cut up."""
        return Chunks(4 * problem.transitions.nbytes)

    def resolvent(self, problem: Problem, grounding: Grounding) -> Resolvent:
        """Solves for other right sides, with derivatives. The rows of P sum to 1."""
        moves = grounding.moves(problem)
        return dense_resolvent(moves, problem.one_minus_gamma, grounding.reference)

    def solve_unchecked(
        self, problem: Problem, grounding: Grounding, right: Unknowns
    ) -> tuple[Vector, Vector]:
        """The gain and relative values for another right side, as cheaply as can be."""
        chain = mixture(problem.pi, problem.transitions)
        discount = (problem.gamma, problem.one_minus_gamma)
        return self.solve_grounded(chain, *discount, grounding.reference, right)

    @staticmethod
    def factor(moves: Float[Array, "S S"], exits: Vector) -> Inverse:
        """For a chain as in `_fundamental`, with zeros on the diagonal of `moves`.

        Each entry must be accurate relative to its own size, or else the result not `ok`.
        """
        return Inverse.of(fundamental_matrix(moves, exits))

    @classmethod
    def solve_grounded(
        cls, chain: Array, gamma: Array, one_minus_gamma: Array, reference: States, right: Unknowns
    ) -> tuple[Vector, Vector]:
        inverse = cls.factor(gamma * off_diagonal(chain), one_minus_gamma + reference)
        grounded = Grounded(inverse, reference, several_classes=right.gain is not None)
        rewards = right.relative.values
        gain = jnp.zeros_like(rewards) if right.values is None else grounded.gain(rewards)
        if right.gain is not None:
            gain = grounded.gain(rewards) + inverse.solve(right.gain.values)
        return gain, inverse.solve(rewards - gain)


def if_finite(status: Array, relative: Vector) -> Certify:
    """For a solver that knows its `status` without seeing the advantages."""

    def certify(advantages: Table, objective: Array) -> Array:
        finite = jnp.isfinite(objective + relative[:, None] + advantages).all()
        return first_failure(status, status_unless(finite, Status.OVERFLOW))

    return certify

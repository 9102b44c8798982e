"""What a criterion without a time axis states, for the shared algorithms to work on."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxpg.bellman._criterion import Criterion
from jaxpg.bellman._greedy import Choices
from jaxpg.bellman._result import Result
from jaxpg.chains._grounded import Vector
from jaxpg.chains._potential import Potential, Unknowns
from jaxpg.chains._problem import Problem
from jaxpg.chains._resolvent import Resolvent
from jaxpg.chains._transitions import Table
from jaxpg.chains.solvers._base import ChainSolver, Grounding


class Held(NamedTuple):
    """What the Lagrangian's first derivative takes as constant."""

    result: Result
    x: Unknowns
    pi: Table
    one_minus_gamma: Array
    neg_log_pi: Table | None  # because Σ π ∇log π = 0


class Equations(Criterion, ABC):
    """The methods are static: a criterion's numbers come with the problem."""

    @staticmethod
    @abstractmethod
    def _solve(problem: Problem, solver: ChainSolver) -> Result:
        """The closed form."""

    @staticmethod
    @abstractmethod
    def _grounding(result: Any) -> Grounding:
        """The states that further solves measure from: much visited, and one in each class."""

    @staticmethod
    def _unknowns(relative: Potential, gain: Potential, values: Vector) -> Unknowns:
        """Of these three, the ones that the criterion's equations solve for."""
        return Unknowns(relative)

    @staticmethod
    def _bellman(problem: Problem, x: Unknowns, neg_log_pi: Table | None) -> list[Table]:
        """A table for each equation, whose mean under π is its error, give or take a constant."""
        changes = problem.gamma * x.relative.step_changes(problem.transitions)
        return [jnp.where(problem.live, problem.soft_rewards(0.0, neg_log_pi) + changes, 0)]

    @staticmethod
    @abstractmethod
    def _newton_step(
        resolvent: Resolvent, problem: Problem, x: Unknowns, errors: list[Vector]
    ) -> Unknowns:
        """x + A⁻¹ errors, where the errors are zero but have derivatives."""

    @classmethod
    def _lagrangian_terms(
        cls, problem: Problem, held: Held, home: Array
    ) -> tuple[Array, list[Table]]:
        """The objective and the Bellman errors by action. `home` is the most visited state."""
        return held.x.from_start(problem.initial), cls._bellman(problem, held.x, held.neg_log_pi)


class Start(NamedTuple):
    """Where policy iteration starts."""

    log_policy: Table
    choices: Choices  # the actions open to improvement
    guess: Vector | None = None  # of the policy's values, for an iterative solver
    slack: Any = None  # the eps of the model's own numbers, if their rounding must not break a tie

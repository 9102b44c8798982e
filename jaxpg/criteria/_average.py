"""The average reward, with any number of closed classes (Puterman, 1994, chapters 8 and 9).

With P* the Cesàro limit of P_πⁿ, the gain g and the bias V are

    g = P* r_π        V + g = r_π + P_π V,  P* V = 0        Q = R − g + P V
    d = μ P*          ρ = μ·g = d·r_π

The policy also decides which class is reached. With w the expected visits to transient states,

    ∇ρ = Σ d ∇π Q + Σ w ∇π P g
"""

import operator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.products import max_over, one_hot_argmax, sum_over
from jaxpg._xla.tangents import nan_unless, tangent_only, with_tangent_of
from jaxpg.bellman._criterion import Comparison
from jaxpg.bellman._equations import Held
from jaxpg.bellman._greedy import TIE, Choices
from jaxpg.bellman._policy_iteration import Search
from jaxpg.bellman._prepare import widened
from jaxpg.bellman._public import Evaluation
from jaxpg.bellman._result import Result
from jaxpg.bellman._stationary import Stationary, can_widen, repeated_shortfall
from jaxpg.chains._graph import States
from jaxpg.chains._grounded import Vector
from jaxpg.chains._potential import Potential, Unknowns
from jaxpg.chains._problem import Problem
from jaxpg.chains._resolvent import Resolvent
from jaxpg.chains._transitions import Table
from jaxpg.chains.solvers._base import ChainSolver, Grounding


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class AverageResult(Result):
    """The further fields are those of `RecurrentClasses`."""

    TERMS = (*Result.TERMS, ("transient_visits", "gain_advantages"))
    MOVING = (*Result.MOVING, "gain")

    reference: States
    labels: Array
    transient_visits: Vector
    gain_advantages: Table
    gain_error: Table

    @property
    def worth(self) -> Vector:
        return self.gain

    def best_choices(self, pi: Table, choices: Array, rounding: Array) -> tuple[Array, Array]:
        """The gain comes first: those that lead to the best closed classes."""
        error = rounding * (self.gain_error + sum_over(pi * self.gain_error, 1)[:, None])
        floor = max_over(jnp.where(choices, self.gain_advantages - error, -jnp.inf), 1)[:, None]
        choices &= self.gain_advantages + error >= floor
        return choices & ((floor <= 0) | (self.gain_advantages > error)), floor[:, 0] > 0

    def report(self, problem: Problem) -> Evaluation:
        gain = self.gain * nan_unless(self.ok, self.gain.dtype)
        return super().report(problem)._replace(gain=gain)


class Average(Stationary):
    """The reward per step in the long run, from the start distribution."""

    _continuing = True

    @staticmethod
    def _solve(problem: Problem, solver: ChainSolver) -> AverageResult:
        chain, classes = solver.poisson(problem)
        return AverageResult.from_chain(problem, chain, source=0, **classes._asdict())

    @staticmethod
    def _grounding(result: AverageResult) -> Grounding:
        likeliest = one_hot_argmax(lax.stop_gradient(result.occupancy))
        reference = jnp.where(result.reference.any(), result.reference, likeliest)
        return Grounding(reference, None, result.solver_state)

    @staticmethod
    def _unknowns(relative: Potential, gain: Potential, values: Vector) -> Unknowns:
        return Unknowns(relative, gain)

    @staticmethod
    def _bellman(problem: Problem, x: Unknowns, neg_log_pi: Table | None) -> list[Table]:
        gain_changes = jnp.where(problem.live, x.gain.step_changes(problem.transitions), 0)
        return [*Stationary._bellman(problem, x, neg_log_pi), gain_changes]

    @staticmethod
    def _newton_step(
        resolvent: Resolvent, problem: Problem, x: Unknowns, errors: list[Vector]
    ) -> Unknowns:
        step = resolvent.solve(Unknowns(*map(resolvent.potential, errors)))
        bias, gain, _ = jax.tree.map(with_tangent_of, x, step)
        # P* V = 0, where P* V is the gain of V taken as a reward.
        means = resolvent.solve(Unknowns(bias, resolvent.potential(jnp.zeros_like(errors[0])))).gain
        return Unknowns(jax.tree.map(operator.sub, bias, jax.tree.map(tangent_only, means)), gain)

    @classmethod
    def _lagrangian_terms(
        cls, problem: Problem, held: Held, home: Array
    ) -> tuple[Array, list[Table]]:
        objective, (errors, gain_errors) = super()._lagrangian_terms(problem, held, home)
        return objective, [errors - held.x.gain.values[:, None], gain_errors]

    @staticmethod
    def _optimality_gap(
        problem: Problem, search: Search, choices: Choices, allowed: Array
    ) -> tuple[Array, Vector]:
        changes, error = search.result.gain_advantages, search.result.gain_error
        rounding = TIE * jnp.finfo(error.dtype).eps * error
        gap, hidden = repeated_shortfall(problem, search, steps=1, rivals=changes >= -rounding)
        if can_widen(problem):
            # Rounding must not hide whether another action leads to better closed classes.
            unclear = problem.live & (search.pi < 1) & (abs(changes) < rounding)
            hidden = jnp.where(unclear.any(1), jnp.inf, hidden)
        return gap, hidden

    def _regret(self, comparison: Comparison) -> Array:
        """A decision also answers for the gain g* − P g* that it gives up."""
        # The rounding of that loss would be multiplied by the visits before a class is reached.
        losses = widened(_gain_losses, comparison.problem, comparison.best.gain)
        return super()._regret(comparison) + comparison.weighted(
            comparison.transient_visits(), losses
        )


def _gain_losses(problem: Problem, gain: Vector) -> Table:
    """Exactly 0 if all states share one gain."""
    return -Potential(gain).step_changes(problem.normalised()[0].transitions)

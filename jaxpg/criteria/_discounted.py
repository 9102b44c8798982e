"""The discounted return, for 0 ≤ γ < 1 (Puterman, 1994, chapter 6).

    V = (I − γP_π)⁻¹ r_π        Q = R + γ P V
    d = μ (I − γP_π)⁻¹          ρ = μ·V = d·r_π

V is also kept as gain / (1 − γ) + relative, so that its large constant part never meets the small
differences that gradients are made of.
"""

from typing import Any

import jax
from jax import lax
from jaxtyping import Array

from jaxpg._xla.products import one_hot_argmax
from jaxpg._xla.tangents import tangent_only, with_tangent_of
from jaxpg.bellman._criterion import Discounting, checked_number, checked_temperature
from jaxpg.bellman._equations import Held
from jaxpg.bellman._greedy import Choices
from jaxpg.bellman._policy_iteration import Search
from jaxpg.bellman._result import Result
from jaxpg.bellman._stationary import Stationary, repeated_shortfall
from jaxpg.chains._grounded import Vector
from jaxpg.chains._potential import Potential, Unknowns
from jaxpg.chains._problem import Problem
from jaxpg.chains._resolvent import Resolvent
from jaxpg.chains._transitions import Table
from jaxpg.chains.solvers._base import ChainSolver, Grounding


class Discounted(Discounting, Stationary):
    """The expected sum of γᵗ rₜ, for 0 ≤ γ < 1.

    Give γ as a Python float where possible: 1 − γ is then formed before rounding to float32.
    """

    def __init__(self, gamma: Any, entropy: Any = None) -> None:
        gamma = checked_number(
            "gamma",
            gamma,
            (lambda x: x != 1, "for no discount use Total(), or Average()"),
            (lambda x: (x >= 0) & (x < 1), "give 0 ≤ gamma < 1"),
        )
        self._fill(gamma, 1 - gamma, checked_temperature(entropy))

    def _discount(self, dtype: Any) -> tuple[Array, Array, Array]:
        gamma, one_minus_gamma, valid = super()._discount(dtype)
        return gamma, one_minus_gamma, valid & (one_minus_gamma > 0)

    @staticmethod
    def _solve(problem: Problem, solver: ChainSolver) -> Result:
        return Result.from_chain(problem, solver.discounted(problem), source=problem.initial)

    @staticmethod
    def _grounding(result: Result) -> Grounding:
        return Grounding(
            one_hot_argmax(lax.stop_gradient(result.occupancy)), None, result.solver_state
        )

    @staticmethod
    def _unknowns(relative: Potential, gain: Potential, values: Vector) -> Unknowns:
        return Unknowns(relative, values=values)

    @staticmethod
    def _newton_step(
        resolvent: Resolvent, problem: Problem, x: Unknowns, errors: list[Vector]
    ) -> Unknowns:
        """The Bellman error is r + γ(P V − V) − (1 − γ) V, and `errors` lack the last term."""
        leak, right = tangent_only(problem.one_minus_gamma), resolvent.potential(errors[0])
        right = jax.tree.map(lambda e, x: e - leak * x, Unknowns(right, values=errors[0]), x)
        return jax.tree.map(with_tangent_of, x, resolvent.solve(right))

    @classmethod
    def _lagrangian_terms(
        cls, problem: Problem, held: Held, home: Array
    ) -> tuple[Array, list[Table]]:
        """The large constant in V meets Σ d = 1 / (1 − γ) in closed form, not as a rounded sum."""
        objective, (errors,) = super()._lagrangian_terms(problem, held, home)
        level, relative = held.x.values[home], held.x.relative.measured_from(home)
        errors -= (problem.one_minus_gamma * relative + held.one_minus_gamma * level)[:, None]
        objective += level * (held.one_minus_gamma - problem.one_minus_gamma) / held.one_minus_gamma
        return objective, [errors]

    @staticmethod
    def _optimality_gap(
        problem: Problem, search: Search, choices: Choices, allowed: Array
    ) -> tuple[Array, Vector]:
        return repeated_shortfall(problem, search, steps=1 / problem.one_minus_gamma)

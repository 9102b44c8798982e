"""What evaluating a policy gives under any criterion. One that has more adds it in a subclass."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._status import Status, first_failure, status_unless
from jaxpg._xla.products import matvec_and_row_sums, mixture, ratio, vecmat
from jaxpg._xla.tangents import nan_unless
from jaxpg.bellman._public import Evaluation
from jaxpg.chains._grounded import Vector
from jaxpg.chains._problem import Problem
from jaxpg.chains._transitions import Table
from jaxpg.chains.solvers._base import ChainSolution


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Result:
    """The solution of relative + gain = r_π + γ P_π relative, and all that follows from it.

    All of it is finite if it is `ok`. Arrays may have a time axis.
    """

    # The fields that hold each of `gradient_terms`, and the others that have derivatives.
    TERMS: ClassVar[tuple[tuple[str, str], ...]] = (("occupancy", "advantages"),)
    MOVING: ClassVar[tuple[str, ...]] = ("objective", "values", "mass")

    objective: Array
    values: Vector
    gain: Vector
    relative: Vector
    advantages: Table
    occupancy: Vector
    scale: Vector  # the size of the terms that were added to give a state's advantages
    error: Vector  # a generous estimate of the error in those advantages, in units of eps
    residual: Array
    status: Array
    mass: Vector  # what the given policy put on allowed actions
    # Zero, with Q's derivatives. Taking −τ log π out of the advantages' would cancel their digits.
    q_tangent: Any = None
    solver_state: Any = None

    @classmethod
    def from_chain(
        cls, problem: Problem, chain: ChainSolution, source: Any, stopped: Any = False, **more: Any
    ) -> Self:
        """d is fed by `source`, and the equations do not hold in the states that are `stopped`."""
        q_values = problem.soft_rewards(chain.offset) + problem.gamma * chain.next_values
        advantages = problem.centred(q_values)
        objective = (chain.occupancy * problem.r_pi()).sum()
        return cls(
            objective=objective,
            values=chain.values,
            gain=chain.gain,
            relative=chain.relative,
            advantages=advantages,
            occupancy=chain.occupancy,
            scale=chain.scale,
            error=chain.error,
            residual=_residual(problem, chain, advantages, source, stopped),
            status=chain.certify(advantages, objective),
            mass=jnp.ones_like(chain.values),
            solver_state=chain.state,
            **more,
        )

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def requiring(self, condition: Any, failure: Status) -> Self:
        return self.replace(status=first_failure(self.status, status_unless(condition, failure)))

    @property
    def ok(self) -> Array:
        return self.status == 0

    @property
    def worth(self) -> Vector:
        """What the objective averages over the start."""
        return self.values

    def gradient_terms(self) -> list[tuple[Vector, Table]]:
        """Weights of states and tables, for which ∇ρ is the sum of Σ weight ∇π table."""
        return [(getattr(self, weights), getattr(self, table)) for weights, table in self.TERMS]

    def has_gradient(self, problem: Problem) -> Array:
        return self.ok

    def best_choices(self, pi: Table, choices: Array, rounding: Array) -> tuple[Array, Array]:
        """The choices that advantages may decide among, and the states where `pi` is not one."""
        return choices, jnp.zeros_like(choices[:, 0])

    def report(self, problem: Problem) -> Evaluation:
        values = jnp.where(problem.terminal, 0, self.values)
        advantages = jnp.where(problem.terminal[:, None], 0, self.advantages)
        q_values = lax.stop_gradient(values[..., None] + advantages - problem.bonus())
        if self.q_tangent is not None:
            q_values += jnp.where(problem.live, self.q_tangent, 0)
        spoil = nan_unless(self.ok, values.dtype)
        forbidden = jnp.where(problem.mask, 0, -jnp.inf).astype(values.dtype)
        return Evaluation(
            objective=self.objective * spoil,
            values=values * spoil,
            q_values=jnp.where(problem.mask, q_values, 0) * spoil + forbidden,
            advantages=advantages * spoil + forbidden,
            occupancy=self.occupancy * spoil,
            gain=None,
            residual=self.residual * spoil,
            ok=self.ok,
            status=self.status,
        )


def _residual(
    problem: Problem, chain: ChainSolution, advantages: Table, source: Any, stopped: Any
) -> Array:
    """One step of the Bellman and flow equations, straight from the model."""
    relative, occupancy, transitions = chain.relative, chain.occupancy, problem.transitions
    stopped = jnp.broadcast_to(stopped, relative.shape)
    next_values = jnp.where(problem.mask, matvec_and_row_sums(transitions, relative)[0], 0)
    rewards = problem.soft_rewards(chain.gain[:, None])
    # Advantages average to zero under π, so this is the Bellman error of both Q and V.
    errors = rewards + problem.gamma * next_values - relative[:, None] - advantages
    errors = jnp.where(problem.mask & ~stopped[:, None], abs(errors), 0)
    # Elimination gathers the rounding of a whole cycle at its reference state; `error` covers that.
    sizes = chain.scale + abs(chain.gain) + abs(relative).max() + chain.error / 2
    inflow = vecmat(occupancy, mixture(problem.pi, transitions))
    inflow = jnp.where(stopped, 0, problem.gamma * inflow + source)
    return jnp.maximum(
        ratio(errors, abs(rewards) + sizes[:, None]).max(),
        # Entry by entry, the flow residual would be upset by probabilities that underflow.
        ratio(abs(inflow - occupancy).sum(), occupancy.sum()),
    )

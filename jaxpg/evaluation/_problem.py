"""The arrays that evaluation works on, and what its solvers return."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxpg.evaluation._criteria import Criterion
from jaxpg.linalg._grounded import Vector
from jaxpg.linalg._inverse import UNBLOCKED
from jaxpg.linalg._products import at_largest, overall, screened, stored, total
from jaxpg.linalg._sparse import SparseRows
from jaxpg.models._checks import row_tolerance
from jaxpg.models._model import Model
from jaxpg.models._tables import condition

Table = Float[Array, "S A"]

LANE_ENTRIES = 4096


class Problem(NamedTuple):
    """A model, a policy and a criterion's numbers, in one dtype. Arrays may have lanes."""

    transitions: Any  # an array [S, A, S], or SparseRows
    rewards: Table
    initial: Vector
    mask: Bool[Array, "S A"]
    terminal: Bool[Array, " S"]
    pi: Table  # conditioned on the allowed actions by `prepare`
    gamma: Array
    complement: Array
    temperature: Any  # None without entropy
    valid_criterion: Array

    @property
    def live(self) -> Bool[Array, "S A"]:
        """The decisions that matter: allowed actions in states that are not terminal."""
        return self.mask & ~self.terminal[:, None]

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.transitions, SparseRows)

    @property
    def suits_lanes(self) -> bool:
        """Whether a chunk holds enough such models to copy their transitions into lanes."""
        states, actions = self.rewards.shape[:2]
        return states <= UNBLOCKED and states**2 * actions <= LANE_ENTRIES

    def surprise(self) -> Table | None:
        """−log π, the entropy that each action earns. It stays finite where π underflows."""
        if self.temperature is None:
            return None
        pi, floor = self.pi, jnp.finfo(self.pi.dtype).tiny
        # A probability near 1 has lost the digits that the others in its row still hold.
        axis = pi.ndim - self.rewards.ndim + 1
        others = jnp.expand_dims(total(jnp.where(pi > 0.75, 0, pi), axis), axis)
        # Taking the logarithm near 1 keeps its second derivative, −1/π², from overflowing.
        positive = jnp.where(pi > floor, pi, 1)
        size, inverse = jax.lax.stop_gradient((jnp.maximum(pi, floor), 1 / positive))
        logs = jnp.log(size) + jnp.log(positive * inverse)
        logs = jnp.where(pi > 0.75, jnp.log1p(-jnp.minimum(others, 0.5)), logs)
        return jnp.where(self.terminal[:, None], 0, -logs)

    def bonus(self) -> Any:
        """−τ log π, or 0 without entropy."""
        return 0 if self.temperature is None else self.temperature * self.surprise()

    def payoffs(self, shift: Any, surprise: Table | None) -> Table:
        """Rewards less `shift`, with the entropy bonus.

        The shift comes first: a large common offset would otherwise round away what differs.
        """
        payoffs = self.rewards - shift
        return payoffs if surprise is None else payoffs + self.temperature * surprise

    def average(self, table: Table) -> Vector:
        return total(self.pi * table, 1)

    def earned(self) -> Vector:
        """r_π, with the entropy bonus."""
        return self.average(self.payoffs(0.0, self.surprise()))

    def centred(self, table: Table) -> Table:
        """`table` less its average under π, and 0 where forbidden.

        Measuring from the likeliest action keeps that action's entry accurate when it is tiny.
        """
        table = stored(table)
        table -= at_largest(table, self.pi)[:, None]
        return (table - self.average(table)[:, None]) * self.mask


class Solved(NamedTuple):
    """The solution of relative + rate = r_π + γ P_π relative, and all that follows from it.

    V is rate / (1 − γ) + relative under `Discounted`. Under `Average`, rate is the gain and
    relative the bias. Under `Total`, rate is 0.
    """

    objective: Array
    values: Vector  # V, which may be more accurate than its two parts
    rate: Vector
    relative: Vector
    advantages: Table
    occupancy: Vector
    magnitude: Vector  # the size of the terms that were added to give a state's advantages
    mass: Vector  # what the given policy put on allowed actions
    ok: Array
    noise: Any = None  # a generous estimate of the error in a state's advantages, in eps
    # Zero, with Q's derivatives. Taking −τ log π out of the advantages' would cancel their digits.
    q_changes: Any = None
    residual: Any = None
    # The careful solver's relative[i] − relative[j], and the same for the gain, with all digits.
    gaps: Any = None
    gain_gaps: Any = None
    deflation: Any = None  # how a sparse chain was deflated
    # Average and Total: one state of each closed class, or none if there was no need to find it.
    reference: Any = None
    # Average: visits to transient states, and each action's effect on the gain, P g − g.
    transient_visits: Any = None
    gain_advantages: Any = None
    gain_noise: Any = None  # the error in gain_advantages, in units of eps
    # Total: what closed classes add to values and to visits. Each is 0, ±inf or NaN.
    endless_values: Any = None
    endless_visits: Any = None
    recurrent: Any = None
    smooth: Any = None  # false if the start can reach a closed class whose rewards only cancel


def pose(mdp: Model, table: Array, criterion: Criterion) -> Problem:
    """The problem as it was given: not yet checked, conditioned or normalised."""
    dtype = table.dtype
    transitions, rewards, initial = (
        x.astype(dtype) for x in (mdp._solver_rows(), mdp.rewards, mdp.initial)
    )
    constants = criterion.constants(dtype)
    return Problem(transitions, rewards, initial, mdp.mask, mdp.terminal, table, *constants)


def prepare(given: Problem) -> tuple[Problem, Vector, Array]:
    """The problem to solve, the mass that π gave to allowed actions, and whether all is valid.

    Transitions are left to the solvers, which check them while they read them anyway.
    """
    pi, mass, valid = condition(given.pi, given.mask, given.terminal)
    rewards = jnp.where(given.live, given.rewards, 0)
    start_mass = overall(screened(given.initial))
    valid &= abs(start_mass - 1) <= row_tolerance(len(given.initial))
    valid &= given.valid_criterion & jnp.isfinite(overall(total(0 * rewards, 1)))
    return given._replace(pi=pi, rewards=rewards, initial=given.initial / start_mass), mass, valid


def by_member(function: Callable[..., Any], problem: Problem) -> Callable[..., Any]:
    """For work on the transitions of a large model, turn lanes back into an ordinary `vmap`."""
    if problem.initial.ndim == 1 or problem.suits_lanes:
        return function

    def run(*arguments: Any) -> Any:
        batch_first = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), arguments)
        return jax.vmap(function, out_axes=-1)(*batch_first)

    return run

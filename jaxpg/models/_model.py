"""What dense and sparse models have in common."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxpg._xla.products import matvec, mixture
from jaxpg._xla.promotion import with_promotion
from jaxpg._xla.tangents import nan_unless
from jaxpg.chains._transitions import normalised_rows
from jaxpg.models._alignment import Axis, Names, aligned, axes_of
from jaxpg.models._checks import is_traced
from jaxpg.models._outcomes import Outcomes
from jaxpg.models._pytree import CheckedPytree
from jaxpg.models._tables import check_single, condition, policy_table

if TYPE_CHECKING:
    from jaxpg.models._mdp import MDP
    from jaxpg.models._sparse import SparseMDP

TerminalRewards = Literal["paid", "ignored"] | None
DENSE_STATES, DENSE_ENTRIES = 1024, 2**26


def suits_dense_solvers(states: int, actions: int) -> bool:
    """Whether a sparse model is small enough to be solved as a dense one."""
    return states <= DENSE_STATES and states**2 * actions <= DENSE_ENTRIES


class Edges(NamedTuple):
    """The transitions that can happen, as NumPy vectors ordered by state and action."""

    state: np.ndarray
    action: np.ndarray
    successor: np.ndarray
    probability: np.ndarray
    reward: np.ndarray


class Model(CheckedPytree, ABC):
    """The base of `MDP` and `SparseMDP`. Either is a pytree, to be mapped and differentiated."""

    _leaves: ClassVar[tuple[str, ...]] = (
        "rewards",
        "initial",
        "_mask",
        "_terminal",
        "transition_rewards",
    )
    _static: ClassVar[tuple[str, ...]] = ("state_names", "action_names", "costs")

    rewards: Float[Array, "S A"]
    initial: Float[Array, " S"]
    # Flags are stored as floats, because jax.grad refuses a pytree with Boolean leaves.
    _mask: Float[Array, "S A"]
    _terminal: Float[Array, " S"]
    transition_rewards: Array | None  # None unless rewards depend on the successor
    state_names: Names
    action_names: Names
    costs: bool

    @property
    def mask(self) -> Bool[Array, "S A"]:
        return self._mask > 0

    @property
    def terminal(self) -> Bool[Array, " S"]:
        return self._terminal > 0

    @property
    def num_states(self) -> int:
        return self.rewards.shape[-2]

    @property
    def num_actions(self) -> int:
        return self.rewards.shape[-1]

    @with_promotion
    def chain(self, pi: Any) -> Any:
        """The transition matrix under `pi`: P_π[s, s'] = Σₐ π[s, a] P[s, a, s'].

        That of a sparse model is sparse: it has `@` on either side, and `to_dense()`.
        """
        table, _, valid = condition(policy_table(self, pi), self.mask, self.terminal)
        rows, stochastic = normalised_rows(self._rows(), self.mask)
        return mixture(table * nan_unless(valid & stochastic, table.dtype), rows)

    @with_promotion
    def expectation(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """The expected next value, Σ P[s, a, s'] values[s'], and 0 at forbidden actions."""
        values = aligned("values", values, *self._axes())
        return matvec(normalised_rows(self._rows(), self.mask)[0], values)

    def edges(self) -> Edges:
        """Each transition that has a positive probability."""
        check_single(self)
        if is_traced(self):
            raise ValueError("mdp is traced, but its edges have no fixed number; leave jit first.")
        return self._edges()

    @abstractmethod
    def replace(self, **changes: Any) -> Self:
        """A checked copy with some of the constructor's arguments changed."""

    @abstractmethod
    def to_dense(self) -> "MDP":
        """The same model with transitions `[S, A, S]`."""

    def to_sparse(self) -> "SparseMDP":
        """The same model without its zeros."""
        from jaxpg.models._sparse import SparseMDP

        edges = self.edges()
        rewards = self.rewards if self.transition_rewards is None else edges.reward
        return SparseMDP.from_edges(
            *edges[:4], rewards, shape=(self.num_states, self.num_actions), **self._settings()
        )

    @abstractmethod
    def _rows(self) -> Any:
        """The transitions, as the linear algebra takes them."""

    @abstractmethod
    def _outcomes(self) -> Outcomes:
        """The transitions and their rewards, as sampling takes them."""

    def _is_solved_densely(self) -> bool:
        return True

    def _solver_rows(self) -> Any:
        """`_rows`, as an array if that is small enough, since the dense solvers promise more."""
        return self._rows()

    @abstractmethod
    def _edges(self) -> Edges:
        """`edges`, for one concrete model."""

    def _axes(self) -> tuple[Axis, Axis]:
        return axes_of(self.rewards.shape, vars(self))

    def _settings(self) -> dict[str, Any]:
        """The constructor's optional arguments."""
        arrays = {"initial": self.initial, "mask": self._mask, "terminal": self._terminal}
        return arrays | {name: getattr(self, name) for name in Model._static}

    def _arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments after the transitions, for `replace`."""
        has_rewards = "rewards" in changes or "terminal" in changes
        if changes.get("terminal_rewards") == "paid" and not has_rewards:
            raise ValueError(
                "a model does not keep the rewards of its terminal states; give rewards or "
                "terminal along with terminal_rewards='paid'."
            )
        return {"rewards": self._given_rewards()} | self._settings() | changes

    def _given_rewards(self) -> Array:
        return self.rewards if self.transition_rewards is None else self.transition_rewards

    def __repr__(self) -> str:
        if getattr(self.rewards, "ndim", 0) < 2:
            return object.__repr__(self)
        *batch, states, actions = self.rewards.shape
        parts = [f"batch={tuple(batch)}"] * bool(batch)
        parts += [f"states={states}", f"actions={actions}", f"dtype={self.rewards.dtype}"]
        for name in ("state_names", "action_names"):
            if names := getattr(self, name):
                shown = [*map(repr, names[:4]), *["…"] * (len(names) > 4)]
                parts.append(f"{name}=({', '.join(shown)})")
        return f"{type(self).__name__}({', '.join(parts + ['costs=True'] * self.costs)})"

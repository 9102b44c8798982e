"""The sparse model."""

from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpg.chains._sparse import SparseRows, Tails
from jaxpg.models._alignment import aligned, axes_of
from jaxpg.models._arguments import (
    appended,
    as_rewards,
    check_unpaid,
    stored_arrays,
    terminal_flags,
)
from jaxpg.models._checks import as_numbers, is_traced, namespace
from jaxpg.models._mdp import MDP
from jaxpg.models._model import Edges, Model, TerminalRewards, checked_labels
from jaxpg.models._packing import (
    StoredTails,
    as_floats,
    checked_numbers,
    checked_successors,
    find_bands,
    own_states,
    pack,
    scipy_edges,
)
from jaxpg.models._tables import check_single


class SparseMDP(Model):
    """A model that lists the successors of each action. It is accepted wherever `MDP` is.

    Args:
        successors: state numbers `[S, A, K]`. Repeated successors add.
        probabilities: `[S, A, K]`. Fill short rows with zeros, whatever their successors.
        rewards: `[S]`, `[S, A]`, or `[S, A, K]` by transition.
        initial, mask, terminal, terminal_rewards, labels: as for `MDP`.

    >>> mdp = SparseMDP([[[0, 1]], [[1, 1]]], [[[0.5, 0.5]], [[1.0, 0.0]]], [1.0, 0.0])
    >>> mdp.to_dense().transitions.tolist()
    [[[0.5, 0.5]], [[0.0, 1.0]]]
    """

    _leaves = ("_successors", "_tails", "_probabilities", *Model._leaves)
    _static = ("_bands", *Model._static)

    _successors: Float[Array, "S A K"]
    _tails: StoredTails | None
    _probabilities: Float[Array, "S A K"]
    _bands: tuple[int, ...] | None

    def __init__(
        self,
        successors: Any,
        probabilities: Any,
        rewards: Any,
        initial: Any = None,
        mask: Any = None,
        terminal: Any = None,
        **options: Any,
    ) -> None:
        successors, probabilities = checked_successors(successors, probabilities, batched=False)
        self._build(successors, None, probabilities, rewards, initial, mask, terminal, **options)

    @classmethod
    def batch(
        cls, successors: Any, probabilities: Any, rewards: Any, *rest: Any, **options: Any
    ) -> Self:
        """Models stacked along a leading axis, as by `MDP.batch`."""
        successors, probabilities = checked_successors(successors, probabilities, batched=True)
        return object.__new__(cls)._build(
            successors, None, probabilities, rewards, *rest, **options
        )

    @classmethod
    def from_edges(
        cls,
        state: Any,
        action: Any,
        successor: Any,
        probability: Any,
        reward: Any,
        *,
        shape: tuple[int, int] | None = None,
        mask: Any = None,
        **options: Any,
    ) -> Self:
        """A model from vectors with one entry for each transition. Very long rows are not padded.

        Repeated edges add, and an action with no edge is forbidden. `probability` and `reward` may
        be traced, so results can be differentiated in them.

        Args:
            reward: one for each edge, or a table `[S, A]`.
            shape: the numbers of states and actions, by default the least that hold the edges.
            options: `initial`, `terminal`, `terminal_rewards` and labels, as for `MDP`. An edge
                out of a terminal state needs `terminal_rewards` if no ordinary edge has its reward.

        >>> SparseMDP.from_edges([0, 0], [0, 1], [0, 1], [1.0, 1.0], [0.0, 5.0], terminal=[1])
        SparseMDP(states=2, actions=2, dtype=float64)
        """
        (state, action, successor), shape = checked_numbers(state, action, successor, shape)
        axes = axes_of(shape, options)
        reward = as_rewards("reward", reward, *axes * (getattr(reward, "ndim", 1) == 2))
        *arrays, present = pack(state, action, successor, probability, reward, shape)
        mask = present if mask is None else as_numbers("mask", aligned("mask", mask, *axes))
        mask = mask * present if mask.shape in (present.shape, ()) else mask
        terminal, unchosen = options.get("terminal"), options.get("terminal_rewards") is None
        if unchosen and reward.ndim == 1 and not is_traced(reward, terminal):
            ends = terminal_flags(terminal, (), shape[0], axes[0].given)
            check_unpaid(reward, ends[state], ("edge",))
        return object.__new__(cls)._build(*arrays, **options | {"mask": mask})

    @classmethod
    def from_scipy(
        cls,
        transitions: Any,
        rewards: Any,
        *,
        stacked_by: Literal["state", "action"] | None = None,
        **options: Any,
    ) -> Self:
        """A model from SciPy sparse matrices: one `[S, S]` for each action, or one `[S·A, S]`.

        An empty row forbids the action.

        Args:
            rewards: `[S]` or `[S, A]`.
            stacked_by: needed for a single matrix with several actions. State s and action a are
                row s·A + a if it is "state", and row a·S + s, as from `vstack`, if it is "action".
            options: those of `from_edges`.
        """
        state, action, successor, probability, shape = scipy_edges(transitions, stacked_by)
        rewards = as_rewards("rewards", rewards, *axes_of(shape, options))
        if rewards.shape not in (shape[:1], shape):
            raise ValueError(f"rewards has shape {rewards.shape}; give {shape[:1]} or {shape}.")
        table = rewards.reshape(shape[0], -1) * np.ones(shape, rewards.dtype)
        return cls.from_edges(state, action, successor, probability, table, shape=shape, **options)

    @classmethod
    def _from_chain(cls, chain: SparseRows, initial: Any) -> Self:
        """The model with one action and no rewards."""
        stored = None
        if (tails := chain.tails) is not None:
            sizes, columns = (as_floats(x, chain.width) for x in (tails.sizes, tails.columns))
            stored = StoredTails(sizes, columns, tails.shares, 0 * tails.shares)
        rows = (chain.columns[:, None], stored, chain.weights[:, None])
        return object.__new__(cls)._build(
            *rows, np.zeros(chain.states, chain.weights.dtype), initial
        )

    def _build(
        self,
        successors: Any,
        tails: StoredTails | None,
        probabilities: Any,
        rewards: Any,
        initial: Any = None,
        mask: Any = None,
        terminal: Any = None,
        *,
        terminal_rewards: TerminalRewards = None,
        **labels: Any,
    ) -> Self:
        given = (rewards, initial, mask, terminal, terminal_rewards, labels)
        arrays, shape = stored_arrays(probabilities, *given, sparse=True), successors.shape[:-1]
        lead, states = shape[:-2], arrays[1].shape[-2]
        if terminal is not None:
            ends = terminal_flags(terminal, lead, shape[-2], labels.get("state_names"))
            goals = own_states(states)
            if states > shape[-2]:
                # Tails are numbered after the states, so they move up by one.
                successors = appended(successors + (successors >= shape[-2]), len(lead))
                ends, goals = appended(ends, len(lead), value=True), goals[-1]
            successors = namespace(successors, ends).where(ends[..., None, None], goals, successors)
        bands = None if tails else find_bands(successors)
        static = (bands, *checked_labels(shape, states, **labels))
        columns = states + (0 if tails is None else tails.sizes.shape[-1])
        self._fill(as_floats(successors, columns), tails, *arrays, *static)
        return self

    @property
    def successors(self) -> Int[Array, "S A K"]:
        self._check_padded("successors")
        return self._successors.astype(jnp.int32)

    @property
    def probabilities(self) -> Float[Array, "S A K"]:
        self._check_padded("probabilities")
        return self._probabilities

    def replace(self, **changes: Any) -> Self:
        arguments = self._arguments(changes)
        if changes.keys() & {"successors", "probabilities"}:
            arrays = {"successors": self.successors, "probabilities": self.probabilities}
            return (self.batch if self.rewards.ndim == 3 else type(self))(**arrays | arguments)
        if np.ndim(changes.get("rewards", 0)) > self.rewards.ndim:
            self._check_padded("rewards by transition")
        successors = namespace(self._successors).asarray(self._successors).astype(np.int32)
        same = (successors, self._tails, as_numbers("probabilities", self._probabilities))
        changed = object.__new__(type(self))._build(*same, **arguments)
        if "terminal" not in changes and changed.num_states == self.num_states:
            vars(changed)["_bands"] = self._bands  # tracing would hide them
        return changed

    def to_dense(self) -> MDP:
        check_single(self)
        rows, rewards = self._rows(), self.rewards
        transitions = rows.to_dense()
        if self.transition_rewards is not None:
            rewards = self._mean_rewards(rows, transitions)
        return MDP(transitions, rewards, **self._settings())

    def to_sparse(self) -> Self:
        return self

    def _mean_rewards(self, rows: SparseRows, transitions: Array) -> Array:
        """Rewards `[S, A, S]`. Those of repeated successors are averaged."""
        assert self.transition_rewards is not None
        stored, weights = self._tails, rows.weights * self.transition_rewards
        if stored is None or rows.tails is None:
            earned = rows.with_weights(weights)
        else:
            weights = jnp.where(rows.columns < self.num_states, weights, rows.weights)
            tails = rows.tails._replace(shares=rows.tails.shares * stored.rewards)
            earned = SparseRows(rows.columns, weights, tails)
        return earned.to_dense(signed=True) / jnp.where(transitions > 0, transitions, 1)

    def _rows(self) -> SparseRows:
        stored, tails = self._tails, None
        if stored is not None:
            sizes, columns = (x.astype(jnp.int32) for x in (stored.sizes, stored.successors))
            owners = jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=len(columns))
            shares = stored.probabilities
            tails = Tails(sizes, owners.astype(jnp.int32), columns, shares).normalised()
        rows = SparseRows(
            self._successors.astype(jnp.int32), self._probabilities, tails, self._bands
        )
        return rows.astype(self._probabilities.dtype)

    def _edges(self) -> Edges:
        probabilities, rewards = np.asarray(self._probabilities), np.asarray(self._given_rewards())
        where = np.nonzero(probabilities)
        successors = np.asarray(self._successors)[where].astype(np.int64)
        edges = Edges(
            where[0], where[1], successors, probabilities[where], rewards[where[: rewards.ndim]]
        )
        if self._tails is None:
            return edges
        tails = jax.tree.map(np.asarray, self._tails)
        return Edges(*tails.unfolded(edges, self.num_states, rewards.ndim == 3))

    def _check_padded(self, what: str) -> None:
        if self._tails is not None:
            raise ValueError(
                f"this model has rows too long to pad, so it has no {what} of shape [S, A, K]; "
                "use edges() and SparseMDP.from_edges."
            )

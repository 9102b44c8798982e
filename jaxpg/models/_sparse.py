"""The sparse model."""

from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpg.chains._sparse import SparseRows, Tails
from jaxpg.models._alignment import Axis, aligned, axes_of, chain_states, is_pandas
from jaxpg.models._arguments import as_rewards, check_unpaid, stored_fields, terminal_flags
from jaxpg.models._checks import (
    as_numbers,
    checked_distributions,
    float_dtype,
    is_traced,
    namespace,
)
from jaxpg.models._mdp import MDP
from jaxpg.models._model import Edges, Model, suits_dense_solvers
from jaxpg.models._outcomes import Outcomes
from jaxpg.models._packing import (
    StoredTails,
    as_floats,
    checked_numbers,
    checked_successors,
    find_bands,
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
    _static = (*Model._static, "_bands")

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
        arrays = (probabilities, rewards, initial, mask, terminal)
        vars(self).update(vars(self._make(successors, None, *arrays, **options)))

    @classmethod
    def batch(
        cls, successors: Any, probabilities: Any, rewards: Any, *rest: Any, **options: Any
    ) -> Self:
        """Models stacked along a leading axis, as by `MDP.batch`."""
        successors, probabilities = checked_successors(successors, probabilities, batched=True)
        return cls._make(successors, None, probabilities, rewards, *rest, **options)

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
        return cls._make(*arrays, **options | {"mask": mask})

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
    def _make(cls, successors: Any, tails: StoredTails | None, *rest: Any, **options: Any) -> Self:
        """From checked successors and tails, and then the constructor's other arguments."""
        self = object.__new__(cls)
        successors, *fields = stored_fields(successors, *rest, **options)
        columns = successors.shape[-3] + (0 if tails is None else tails.sizes.shape[-1])
        bands = None if tails else find_bands(successors)
        self._fill(as_floats(successors, columns), tails, *fields, bands)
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
        changed = self._make(*same, **arguments)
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

    def _outcomes(self) -> Outcomes:
        rows, rewards = self._rows(), jnp.atleast_3d(self._given_rewards())
        if self._tails is None:
            return Outcomes(rows.columns, rows.weights, rewards)
        pairs, by_pair = rows.tail_rows(), self.transition_rewards is None
        tail_rewards = self.rewards.ravel()[pairs] if by_pair else self._tails.rewards
        return Outcomes(rows.columns, rows.weights, rewards, rows.tails, pairs, tail_rewards)

    def _is_solved_densely(self) -> bool:
        return suits_dense_solvers(self.num_states, self.num_actions)

    def _solver_rows(self) -> Any:
        return self._rows().to_dense() if self._is_solved_densely() else self._rows()

    def _edges(self) -> Edges:
        probabilities, rewards = np.asarray(self._probabilities), np.asarray(self._given_rewards())
        where = np.nonzero(probabilities)
        successors = np.asarray(self._successors)[where].astype(np.int64)
        rewards = rewards[where[: rewards.ndim]]
        edges = Edges(where[0], where[1], successors, probabilities[where], rewards)
        if self._tails is None:
            return edges
        tails = jax.tree.map(np.asarray, self._tails)
        return Edges(*tails.unfolded(edges, self.num_states, self.transition_rewards is not None))

    def _check_padded(self, what: str) -> None:
        if self._tails is not None:
            raise ValueError(
                f"this model has rows too long to pad, so it has no {what} of shape [S, A, K]; "
                "use edges() and SparseMDP.from_edges."
            )


def chain_model(chain: Any, initial: Any) -> Model:
    """A Markov chain `[S, S]`, dense or sparse, as the model with one action and no rewards."""
    if isinstance(chain, SparseRows):
        stored, rewards = None, np.zeros(chain.states, chain.weights.dtype)
        if (tails := chain.tails) is not None:
            sizes, columns = (as_floats(x, chain.width) for x in (tails.sizes, tails.columns))
            stored = StoredTails(sizes, columns, tails.shares, 0 * tails.shares)
        rows = (chain.columns[:, None], stored, chain.weights[:, None])
        return SparseMDP._make(*rows, rewards, initial)
    if hasattr(chain, "tocoo"):
        rewards = np.zeros(chain.shape[0], float_dtype(chain))
        return SparseMDP.from_scipy([chain], rewards, initial=initial)
    if is_pandas(chain):
        # The model goes without names, since they would be part of what is compiled.
        names = chain_states("chain", chain)
        states = Axis("state", len(names or chain), names)
        chain = aligned("chain", chain, states, states, partial=True)
        initial = aligned("initial", initial, states, partial=True)
    chain = as_numbers("chain", chain)
    if chain.ndim != 2 or not 0 < chain.shape[0] == chain.shape[1]:
        raise ValueError(
            f"chain has shape {chain.shape}; give one square matrix, and use jax.vmap for a batch."
        )
    dtype = float_dtype(chain)
    if not is_traced(chain):
        chain = checked_distributions("chain", chain, ("state", "next state"), dtype)
    return MDP(chain[:, None, :], np.zeros(len(chain), dtype), initial)

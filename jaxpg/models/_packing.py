"""How sparse transitions are laid out: rows of equal length, and the tails of longer ones."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg._xla.promotion import with_promotion
from jaxpg.models._checks import (
    as_numbers,
    check_count,
    float_dtype,
    is_traced,
    namespace,
    refuse_entries,
)
from jaxpg.models._model import DENSE_STATES

# With more diagonals than this, reading them all is slower than gathering.
MOST_BANDS = 12
MOST_ENTRIES = 2**31 - 1
# An entry of a tail costs about as much time and memory as this many in a padded row.
TAIL_COST = 4
# Padding of this size is not worth avoiding.
FREE_ENTRIES = 2**16


class StoredTails(NamedTuple):
    """`Tails` as a model and its file keep them: with their rewards, and all in floats."""

    sizes: Any
    successors: Any
    probabilities: Any
    rewards: Any

    @classmethod
    def of(cls, states: int, sizes: np.ndarray, successors: np.ndarray, *amounts: Any) -> Self:
        numbers = (as_floats(x, max(states, int(sizes.max()))) for x in (sizes, successors))
        return cls(*numbers, *map(jnp.asarray, amounts))

    def unfolded(self, edges: Any, states: int, own_rewards: bool) -> tuple[np.ndarray, ...]:
        """`edges`, with each entry that stands for a tail replaced by that tail."""
        sizes, is_tail = self.sizes.astype(np.int64), edges.successor >= states
        tail = np.where(is_tail, edges.successor - states, 0)
        counts = np.where(is_tail, sizes[tail], 1)
        state, action, successor, probability, reward = (np.repeat(x, counts) for x in edges)
        starts, inside = np.cumsum(sizes) - sizes, np.repeat(is_tail, counts)
        source = np.repeat(starts[tail] - np.cumsum(counts) + counts, counts)
        source = (source + np.arange(len(state)))[inside]
        masses = _tail_sums(self.probabilities, np.repeat(np.arange(len(sizes)), sizes), len(sizes))
        probability[inside] /= masses[successor[inside] - states].astype(probability.dtype)
        probability[inside] *= self.probabilities[source]
        successor[inside] = self.successors[source]
        if own_rewards:
            reward[inside] = self.rewards[source]
        return tuple(x[probability > 0] for x in (state, action, successor, probability, reward))


@with_promotion
def checked_successors(successors: Any, probabilities: Any, *, batched: bool) -> tuple[Any, Any]:
    """Both arrays, with a row's own state in place of any successor that is only padding."""
    successors = as_numbers("successors", successors)
    probabilities = as_numbers("probabilities", probabilities)
    shape = probabilities.shape
    if successors.shape != shape or len(shape) != 3 + batched or 0 in shape:
        hint = "; for stacked models, use SparseMDP.batch" * (len(shape) == 4 and not batched)
        raise ValueError(
            f"successors has shape {successors.shape} and probabilities {shape}; give both as "
            f"[{'B, ' * batched}S, A, K], by state, action and place in the row{hint}."
        )
    _check_whole("successors", successors)
    states = shape[-3]
    outside = (successors < 0) | (successors >= states)
    if not is_traced(successors) and not outside.any():
        return successors, probabilities
    if is_traced(successors, probabilities):
        probabilities = probabilities + jnp.where(outside & (probabilities != 0), jnp.nan, 0)
    else:
        axes = ("member", "state", "action", "place")[-len(shape) :]
        remedy = f"use state numbers from 0 to {states - 1}"
        refuse_entries("successors", successors, outside & (probabilities != 0), axes, remedy)
    return namespace(successors).where(outside, own_states(states), successors), probabilities


def own_states(states: int) -> np.ndarray:
    return np.arange(states, dtype=np.int32)[:, None, None]


def as_floats(numbers: Any, count: int) -> Any:
    """Whole numbers up to `count`, held exactly. jax.grad refuses a pytree with integer leaves."""
    dtype = np.dtype(np.float32 if count <= 2**24 else np.float64)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"the model needs numbers up to {count:,}, but 32 bits hold them up to {2**24:,}; "
            "call jax.config.update('jax_enable_x64', True) first."
        )
    return jnp.asarray(numbers.astype(dtype))


def find_bands(successors: Any) -> tuple[int, ...] | None:
    """The distances from states to their successors, if they are few, as in a grid or a queue."""
    if is_traced(successors) or successors.shape[-3] <= DENSE_STATES:
        return None
    states = successors.shape[-3]
    # A few states are enough to rule most models out.
    for count in (4 * MOST_BANDS, states):
        steps = successors[..., :count, :, :].astype(np.int64) - np.arange(count)[:, None, None]
        (bands,) = np.nonzero(np.bincount(steps.ravel() + states))
        if len(bands) > MOST_BANDS:
            return None
    return tuple((bands - states).tolist())


def _tail_sums(entries: Any, owners: np.ndarray, count: int) -> Any:
    if is_traced(entries):
        return jax.ops.segment_sum(entries, owners, count, indices_are_sorted=True)
    return np.bincount(owners, entries, count)


def _check_whole(name: str, numbers: Any) -> None:
    if numbers.size and not jnp.issubdtype(numbers.dtype, jnp.integer):
        raise ValueError(f"{name} holds {numbers.dtype}; give state or action numbers as integers.")


@with_promotion
def pack(
    state: Any, action: Any, successor: Any, probability: Any, reward: Any, shape: Any
) -> tuple[Any, ...]:
    """Successors, tails, probabilities, rewards, and which actions have an edge.

    The vectors of numbers and the shape are those that `checked_numbers` gives.
    """
    probability, reward = _checked_amounts(probability, reward, len(state), shape)
    rows = state * shape[1] + action
    order = np.argsort(rows, kind="stable")
    counts = np.bincount(rows, minlength=shape[0] * shape[1])
    width, rows = _best_width(counts), rows[order]
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    in_tail = (counts > width)[rows] & (places >= width - 1)
    (long_rows,), tail_edges = np.nonzero(counts > width), order[in_tail]
    sizes = counts[long_rows] - width + 1

    # Each place is filled from the edges, then from one entry for each tail, then from padding.
    source = np.full((len(counts), width), -1)
    source[rows[~in_tail], places[~in_tail]] = order[~in_tail]
    source[long_rows, -1] = len(rows) + np.arange(len(sizes))
    source = source.reshape(*shape, width)

    def laid_out(by_edge: Any, by_tail: Any) -> Any:
        join = namespace(by_edge, by_tail).concatenate
        return join([by_edge, by_tail.astype(by_edge.dtype), np.zeros(1, by_edge.dtype)])[source]

    successors = laid_out(successor, shape[0] + np.arange(len(sizes)))
    successors = np.where(source < 0, own_states(shape[0]), successors)
    owners, shares = np.repeat(np.arange(len(sizes)), sizes), probability[tail_edges]
    masses = _tail_sums(shares, owners, len(sizes))
    tail_rewards = 0 * shares
    if reward.ndim == 1:
        where = namespace(probability, reward).where
        tail_rewards = where(shares > 0, reward[tail_edges], 0)
        means = _tail_sums(shares * tail_rewards, owners, len(sizes)) / (masses + (masses == 0))
        reward = laid_out(reward, means)
        tail_rewards = where(tail_rewards == -np.inf, 0, tail_rewards)
    tails = None
    if len(sizes):
        # A tail that cannot happen still needs shares that sum to 1.
        shares = shares + (masses == 0)[owners]
        tails = StoredTails.of(shape[0], sizes, successor[tail_edges], shares, tail_rewards)
    return successors, tails, laid_out(probability, masses), reward, counts.reshape(shape) > 0


def scipy_edges(transitions: Any, stacked_by: Any) -> tuple[Any, ...]:
    """States, actions, successors, probabilities and the model's shape."""
    from scipy import sparse

    single = sparse.issparse(transitions)
    parts = [transitions] if single or not np.iterable(transitions) else list(transitions)
    shapes = sorted({np.shape(part) for part in parts})
    if not (parts and all(map(sparse.issparse, parts))) or len(shapes) > 1 or len(shapes[0]) != 2:
        raise ValueError(
            "transitions must be one SciPy sparse matrix [S·A, S], or a list of one [S, S] for "
            f"each action, but holds shapes {shapes}; for arrays, use MDP."
        )
    rows, states = shapes[0]
    if not states or rows % states or not (single or rows == states):
        raise ValueError(f"transitions has shape {shapes[0]}; give [S·A, S], or a list of [S, S].")
    entries, actions = sparse.vstack(parts, format="coo"), len(parts) * rows // states
    entries.eliminate_zeros()
    if stacked_by not in ("state", "action", *[None] * (not single or 1 in (states, actions))):
        raise ValueError(
            f"transitions has {rows:,} rows, in an order that it cannot show; pass "
            "stacked_by='state' if row s·A + a is state s and action a, or stacked_by='action' if "
            "row a·S + s is, as after scipy.sparse.vstack."
        )
    by_state = single and stacked_by == "state"
    state, action = divmod(entries.row, actions) if by_state else divmod(entries.row, states)[::-1]
    return state, action, entries.col, entries.data, (states, actions)


def _best_width(counts: np.ndarray) -> int:
    rows_of_length = np.bincount(counts, minlength=2)
    lengths = np.arange(len(rows_of_length))
    longer, entries = (x.sum() - np.cumsum(x) for x in (rows_of_length, rows_of_length * lengths))
    costs = (len(counts) * lengths + TAIL_COST * (entries - longer * (lengths - 1)))[1:]
    return len(costs) if costs[-1] <= 1.5 * costs.min() + FREE_ENTRIES else int(costs.argmin()) + 1


def checked_numbers(
    state: Any, action: Any, successor: Any, shape: Any
) -> tuple[Any, tuple[int, int]]:
    given = {"state": state, "action": action, "successor": successor}
    if is_traced(given):
        raise ValueError("state, action and successor fix array shapes, so they cannot be traced.")
    vectors = {name: as_numbers(name, value) for name, value in given.items()}
    shapes = [vector.shape for vector in vectors.values()]
    if len(set(shapes)) > 1 or len(shapes[0]) != 1:
        raise ValueError(
            f"state, action and successor have shapes {shapes}; give one for each edge."
        )
    for name, vector in vectors.items():
        _check_whole(name, vector)
    least = {name: int(vector.max(initial=0)) + 1 for name, vector in vectors.items()}
    if shape is None:
        shape = (max(least["state"], least["successor"]), least["action"])
    states, actions = (check_count("shape", size) for size in shape)
    if states * actions > MOST_ENTRIES:
        raise ValueError(
            f"{states:,} states and {actions:,} actions make more than {MOST_ENTRIES:,} pairs; "
            "number the states and actions from 0, without gaps."
        )
    for (name, vector), size in zip(vectors.items(), (states, actions, states), strict=True):
        outside = (vector < 0) | (vector >= size)
        refuse_entries(name, vector, outside, ["edge"], f"use numbers from 0 to {size - 1}")
    return [vector.astype(np.int64) for vector in vectors.values()], (states, actions)


def _checked_amounts(probability: Any, reward: Any, edges: int, shape: Any) -> tuple[Any, Any]:
    probability = as_numbers("probability", probability)
    if probability.shape != (edges,) or reward.shape not in ((edges,), shape):
        raise ValueError(
            f"probability has shape {probability.shape} and reward {reward.shape}; give one of "
            f"each for all {edges} edges, or rewards of shape {shape}."
        )
    dtype = float_dtype(probability, reward)
    if is_traced(probability):
        probability = probability + jnp.where(probability < 0, jnp.nan, 0)
    else:
        wrong = ~((probability >= 0) & np.isfinite(probability))
        refuse_entries("probability", probability, wrong, ["edge"], "give numbers from 0 to 1")
        # A probability that underflows would cut the chain.
        probability = np.where(probability > 0, np.maximum(probability, np.finfo(dtype).tiny), 0)
    return probability.astype(dtype), reward.astype(dtype)

"""How sparse transitions are laid out: rows of equal length, and the tails of longer ones."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.models._checks import as_numbers, is_traced, namespace, refuse
from jaxpg.models._model import DENSE_STATES

# With more diagonals than this, reading them all is slower than gathering.
MOST_BANDS = 12


class StoredTails(NamedTuple):
    """`Tails` as a model and its file keep them: with their rewards, and all in floats."""

    sizes: Any
    successors: Any
    probabilities: Any
    rewards: Any

    def unfolded(self, edges: Any, states: int, own_rewards: bool) -> tuple[np.ndarray, ...]:
        """`edges`, with each entry that stands for a tail replaced by that tail."""
        sizes, is_tail = self.sizes.astype(np.int64), edges.successor >= states
        tail = np.where(is_tail, edges.successor - states, 0)
        counts = np.where(is_tail, sizes[tail], 1)
        state, action, successor, probability, reward = (np.repeat(x, counts) for x in edges)
        starts, inside = np.cumsum(sizes) - sizes, np.repeat(is_tail, counts)
        source = np.repeat(starts[tail] - np.cumsum(counts) + counts, counts)
        source = (source + np.arange(len(state)))[inside]
        masses = tail_sums(self.probabilities, np.repeat(np.arange(len(sizes)), sizes), len(sizes))
        probability[inside] /= masses[successor[inside] - states].astype(probability.dtype)
        probability[inside] *= self.probabilities[source]
        successor[inside] = self.successors[source]
        if own_rewards:
            reward[inside] = self.rewards[source]
        return tuple(x[probability > 0] for x in (state, action, successor, probability, reward))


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
    check_whole("successors", successors)
    states = shape[-3]
    outside = (successors < 0) | (successors >= states)
    if not is_traced(successors) and not outside.any():
        return successors, probabilities
    if is_traced(successors, probabilities):
        probabilities = probabilities + jnp.where(outside & (probabilities != 0), jnp.nan, 0)
    else:
        refuse(
            outside & (probabilities != 0),
            ("member", "state", "action", "place")[-len(shape) :],
            lambda i, at: (
                f"successors{at} is {successors[i]}; use state numbers from 0 to {states - 1}."
            ),
        )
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


def tail_sums(entries: Any, owners: np.ndarray, count: int) -> Any:
    if is_traced(entries):
        return jax.ops.segment_sum(entries, owners, count, indices_are_sorted=True)
    return np.bincount(owners, entries, count)


def check_whole(name: str, numbers: Any) -> None:
    if numbers.size and not jnp.issubdtype(numbers.dtype, jnp.integer):
        raise ValueError(f"{name} holds {numbers.dtype}; give state or action numbers as integers.")

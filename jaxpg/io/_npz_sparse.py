"""The arrays that hold a sparse model's transitions in an `.npz` file.

They are `[S, A, K]`. Where rows are too long to pad, successor S + h stands for tail h.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpg.models._packing import StoredTails, as_floats, checked_successors
from jaxpg.models._sparse import SparseMDP

SPARSE = ("successors", "probabilities")
TAILS = ("tail_sizes", "tail_successors", "tail_probabilities", "tail_rewards")


def sparse_arrays(mdp: SparseMDP) -> dict[str, Any]:
    arrays = [np.asarray(mdp._successors, np.int32), mdp._probabilities]
    if (tails := mdp._tails) is not None:
        arrays += [np.asarray(x, np.int32) for x in (tails.sizes, tails.successors)]
        arrays += [tails.probabilities, tails.rewards]
    return dict(zip(SPARSE + TAILS, arrays, strict=False))


def sparse_model(successors: np.ndarray, probabilities: np.ndarray, **arguments: Any) -> SparseMDP:
    if TAILS[0] not in arguments:
        return SparseMDP(successors, probabilities, **arguments)
    sizes, ends, chances, rewards = (arguments.pop(name) for name in TAILS)
    states = len(np.atleast_1d(successors))
    is_tail = (successors >= states) & (successors < states + sizes.size)
    checked, _ = checked_successors(np.where(is_tail, 0, successors), probabilities, batched=False)
    if not _are_sound(sizes, ends, chances, rewards, states):
        raise ValueError("the tails of its long rows are damaged; save the model again.")
    sizes, ends = (as_floats(x, max(states, sizes.max())) for x in (sizes, ends))
    tails = StoredTails(sizes, ends, jnp.asarray(chances), jnp.asarray(rewards))
    successors = np.where(is_tail, successors, checked)
    return object.__new__(SparseMDP)._build(successors, tails, probabilities, **arguments)


def _are_sound(
    sizes: np.ndarray, ends: np.ndarray, chances: np.ndarray, rewards: np.ndarray, states: int
) -> bool:
    kinds = "".join(array.dtype.kind for array in (sizes, ends, chances, rewards))
    if kinds != "iiff" or sizes.ndim != 1 or not sizes.size or sizes.min() < 1:
        return False
    if not ends.shape == chances.shape == rewards.shape == (sum(sizes.tolist()),):
        return False
    masses = np.add.reduceat(chances, np.cumsum(sizes) - sizes)
    possible = (ends >= 0) & (ends < states) & (chances >= 0) & np.isfinite(rewards)
    return bool(possible.all() and ((masses > 0) & np.isfinite(masses)).all())

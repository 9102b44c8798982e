"""Models from the arrays of pymdptoolbox, which put the action first."""

from typing import Any

import numpy as np

from jaxpg.io._assembly import assemble
from jaxpg.io._terminal import with_absorbing_terminal
from jaxpg.models._checks import as_numbers
from jaxpg.models._mdp import MDP
from jaxpg.models._model import Edges, Model


def from_mdptoolbox(P: Any, R: Any, **options: Any) -> Model:
    """The model in the arguments of an `mdptoolbox` solver. It is sparse if `P` is.

    States that absorb and pay nothing are terminal.

    Args:
        P: an array `[A, S, S]`, or a sequence of A matrices `[S, S]`, dense or sparse.
        R: rewards `[S]` or `[S, A]`, or by transition in any form that `P` may take.
        options: `initial`, `terminal`, `terminal_rewards` and labels, as for `MDP`.

    >>> from_mdptoolbox([[[0.5, 0.5], [0.0, 1.0]]], [[1.0], [0.0]]).terminal.tolist()
    [False, True]
    """
    from scipy.sparse import issparse

    matrices, rewards = _by_action("P", P), _by_action("R", R)
    shapes = sorted({matrix.shape for matrix in matrices or ()})
    if matrices is None or len(shapes) > 1 or shapes[0][0] != shapes[0][1]:
        found = f"has shape {np.shape(P)}" if matrices is None else f"holds shapes {shapes}"
        raise ValueError(
            f"P {found}; give one square matrix for each action, [A, S, S]. For [S, A, S], use MDP."
        )
    states, actions = shapes[0][0], len(matrices)
    if rewards is None:
        table = _reward_table(R.toarray() if issparse(R) else R, states, actions)
    elif [matrix.shape for matrix in rewards] != shapes * actions:
        raise ValueError(
            f"R holds {len(rewards)} matrices of shape {rewards[0].shape}; to match P, give "
            f"{actions} of shape {shapes[0]}, or an array of shape {(states, actions)}."
        )
    if any(map(issparse, matrices)):
        paid = [column[:, None] for column in table.T] if rewards is None else rewards
        parts = [
            _edges(action, *pair) for action, pair in enumerate(zip(matrices, paid, strict=True))
        ]
        edges = Edges(*map(np.concatenate, zip(*parts, strict=True)))
        edges = edges._replace(reward=table) if rewards is None else edges
        return with_absorbing_terminal(assemble(edges, (states, actions), sparse=True, **options))
    if rewards is not None:
        table = np.stack([x.toarray() if issparse(x) else x for x in rewards], 1)
    return with_absorbing_terminal(MDP(np.stack(matrices, 1), table, **options))


def _by_action(name: str, value: Any) -> list[Any] | None:
    """The matrices in a sequence of them, or None if `value` is something else."""
    from scipy.sparse import issparse

    if not isinstance(value, list | tuple) and (issparse(value) or not np.ndim(value)):
        return None
    if not len(value) or not (issparse(value[0]) or np.ndim(value[0]) == 2):
        return None
    return [matrix if issparse(matrix) else as_numbers(name, matrix) for matrix in value]


def _reward_table(rewards: Any, states: int, actions: int) -> np.ndarray:
    table = as_numbers("R", rewards)
    if table.shape not in ((states,), (states, actions)):
        raise ValueError(
            f"R has shape {table.shape}; to match P, give {(states,)} by state, "
            f"{(states, actions)} by state and action, or {(actions, states, states)} by "
            "transition."
        )
    return np.broadcast_to(table.reshape(states, -1), (states, actions))


def _edges(action: int, matrix: Any, rewards: Any) -> Edges:
    """The transitions of one action. Dense rewards may be a single column."""
    from scipy.sparse import coo_array, csr_array, issparse

    entries = coo_array(matrix)
    state, successor, probability = (x[entries.data != 0] for x in (*entries.coords, entries.data))
    for empty in np.flatnonzero(np.bincount(state, minlength=entries.shape[0]) == 0):
        raise ValueError(
            f"P at action {action}, state {empty} sums to 0, not 1; give it a next state."
        )
    table = csr_array(rewards) if issparse(rewards) else np.broadcast_to(rewards, entries.shape)
    return Edges(
        state, np.full_like(state, action), successor, probability, table[state, successor]
    )

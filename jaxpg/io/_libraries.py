"""Models from MDPtoolbox and QuantEcon. Only their arrays are read, so neither is needed."""

from typing import Any

import numpy as np

from jaxpg.io._assembly import assemble, with_absorbing_terminal, with_reward_table
from jaxpg.models._alignment import Axis, aligned, axes_of, chain_states, holds_pandas, is_pandas
from jaxpg.models._arguments import as_rewards
from jaxpg.models._checks import as_numbers, sums_to_one
from jaxpg.models._mdp import MDP
from jaxpg.models._model import Edges, Model
from jaxpg.models._packing import scipy_edges


def from_mdptoolbox(P: Any, R: Any, **options: Any) -> Model:
    """The model in the arguments of an `mdptoolbox` solver. It is sparse if `P` is.

    States that absorb and pay nothing are terminal.

    Args:
        P: an array `[A, S, S]`, or a sequence of A matrices `[S, S]`, dense or sparse. An
            array `[S, S, A]`, as in R and MATLAB, is told by its shape, if S and A differ. The
            rows of a first DataFrame name the states.
        R: rewards `[S]` or `[S, A]`, or by transition in any form that `P` may take.
        options: `initial`, `terminal`, `terminal_rewards` and labels, as for `MDP`.

    >>> from_mdptoolbox([[[0.5, 0.5], [0.0, 1.0]]], [[1.0], [0.0]]).terminal.tolist()
    [False, True]
    """
    from scipy.sparse import issparse

    if holds_pandas(P):
        if options.get("state_names") is None:
            options["state_names"] = chain_states("P", P[0])
        axis = Axis("state", len(P[0]), options["state_names"])
        P = aligned("P", P, axis, axis, partial=True)
    matrices = _by_action("P", P)
    if matrices and holds_pandas(R):
        R = aligned("R", R, *[Axis("state", matrices[0].shape[0], options.get("state_names"))] * 2)
    rewards = _by_action("R", R, masked=-np.inf)
    if matrices and _puts_action_last(matrices):
        matrices = list(np.stack(matrices).transpose(2, 0, 1))
        if rewards and _puts_action_last(rewards):
            rewards = list(np.stack(rewards).transpose(2, 0, 1))
    shapes = sorted({matrix.shape for matrix in matrices or ()})
    if matrices is None or len(shapes) > 1 or shapes[0][0] != shapes[0][1]:
        found = f"has shape {np.shape(P)}" if matrices is None else f"holds shapes {shapes}"
        raise ValueError(
            f"P {found}; give one square matrix for each action, [A, S, S]. For [S, A, S], use MDP."
        )
    states, actions = shapes[0][0], len(matrices)
    _check_orientation(matrices)
    if rewards is None:
        table = _reward_table(R, *axes_of((states, actions), options))
    elif [matrix.shape for matrix in rewards] != shapes * actions:
        raise ValueError(
            f"R holds {len(rewards)} matrices of shape {rewards[0].shape}; to match P, give "
            f"{actions} of shape {shapes[0]}, or an array of shape {(states, actions)}."
        )
    if any(map(issparse, matrices)):
        edges = _edges(matrices, rewards or table)
        return with_absorbing_terminal(assemble(edges, (states, actions), sparse=True, **options))
    if rewards is not None:
        table = np.stack([x.toarray() if issparse(x) else x for x in rewards], 1)
    return with_absorbing_terminal(MDP(np.stack(matrices, 1), table, **options))


def _by_action(name: str, value: Any, masked: float | None = None) -> list[Any] | None:
    """The matrices in a sequence of them, or None if `value` is something else."""
    from scipy.sparse import issparse

    if not isinstance(value, list | tuple) and (
        issparse(value) or is_pandas(value) or not np.ndim(value)
    ):
        return None
    if not len(value) or not (issparse(value[0]) or np.ndim(value[0]) == 2):
        return None
    return [x if issparse(x) else as_numbers(name, x, masked=masked) for x in value]


def _puts_action_last(matrices: list[Any]) -> bool:
    """Whether these are the slices of an array `[S, S, A]`, where S and A differ."""
    shapes = {x.shape if isinstance(x, np.ndarray) and x.ndim == 2 else (0, 0) for x in matrices}
    (rows, columns), *others = shapes
    return not others and len(matrices) == rows != columns


def _check_orientation(matrices: list[Any]) -> None:
    """Rescaling the rows, as the constructor would advise, gives a wrong model in these cases."""
    if all(sums_to_one(x, 0) for x in matrices) and not all(sums_to_one(x, 1) for x in matrices):
        remedy = "transpose each matrix"
        if len(matrices) == matrices[0].shape[0]:
            remedy += ", or if P is [S, S, A], as in R and MATLAB, pass np.moveaxis(P, 2, 0)"
        raise ValueError(f"the columns of the matrices in P sum to 1, not the rows; {remedy}.")


def _reward_table(rewards: Any, *axes: Axis) -> np.ndarray:
    rewards = rewards.toarray() if hasattr(rewards, "toarray") else rewards
    table, (states, actions) = as_rewards("R", rewards, *axes), (axis.size for axis in axes)
    if table.shape not in ((states,), (states, actions)):
        raise ValueError(
            f"R has shape {table.shape}; to match P, give {(states,)} by state, "
            f"{(states, actions)} by state and action, or {(actions, states, states)} by "
            "transition."
        )
    return np.broadcast_to(table.reshape(states, -1), (states, actions))


def _edges(matrices: list[Any], rewards: Any) -> Edges:
    """The transitions, with rewards from a table `[S, A]` or from a matrix for each action."""
    from scipy.sparse import coo_array, vstack

    state, action, successor, probability, shape = scipy_edges([*map(coo_array, matrices)], None)
    rows = action.astype(np.int64) * shape[0] + state
    for empty in np.flatnonzero(np.bincount(rows, minlength=shape[0] * shape[1]) == 0):
        raise ValueError(
            f"P at action {empty // shape[0]}, state {empty % shape[0]} sums to 0, not 1; give it "
            "a next state."
        )
    if isinstance(rewards, list):
        rewards = vstack([*map(coo_array, rewards)], format="csr")[rows, successor]
    return Edges(state, action, successor, probability, rewards)


def from_quantecon(ddp: Any, **options: Any) -> Model:
    """The model in a `DiscreteDP`, with its state and action numbers. It is sparse if `ddp.Q` is.

    Pairs that are absent or pay -inf are forbidden, and states that absorb and pay nothing are
    terminal. The discount is not part of a model: use `Discounted(ddp.beta)`. The options are
    `initial`, `terminal`, `terminal_rewards` and labels, as for `MDP`.
    """
    if not all(hasattr(ddp, name) for name in ("R", "Q", "s_indices", "a_indices")):
        raise ValueError(f"ddp is a {type(ddp).__name__}; give a quantecon.markov.DiscreteDP.")
    names: dict[str, Any] = {
        f"{kind}_names": _names(getattr(ddp, f"{kind}_values", None))
        for kind in ("state", "action")
    }
    if ddp.s_indices is None:
        return with_absorbing_terminal(MDP(ddp.Q, ddp.R, **names | options))
    return with_absorbing_terminal(_from_pairs(ddp, names | options))


def _names(values: Any) -> list[str] | None:
    """Text names its states or actions. Numbers, such as a grid of capital, do not."""
    array = np.asarray(values)
    is_text = array.dtype.kind == "U" and array.ndim == 1
    return array.tolist() if is_text and len(set(array)) == len(array) else None


def _from_pairs(ddp: Any, options: dict[str, Any]) -> Model:
    import scipy.sparse

    state, action = np.asarray(ddp.s_indices), np.asarray(ddp.a_indices)
    paid = as_rewards("R", ddp.R)
    entries, values = scipy.sparse.coo_array(ddp.Q), getattr(ddp, "action_values", None)
    shape = entries.shape[1], int(action.max()) + 1 if values is None else len(values)
    allowed = paid != -np.inf
    kept = allowed[entries.row] & (entries.data != 0)
    pair = entries.row[kept]
    for empty in np.flatnonzero(allowed & (np.bincount(pair, minlength=len(paid)) == 0)):
        raise ValueError(
            f"Q at state {state[empty]}, action {action[empty]} sums to 0, not 1; give the pair "
            "a next state, or leave it out."
        )
    edges = Edges(state[pair], action[pair], entries.col[kept], entries.data[kept], paid[pair])
    return assemble(with_reward_table(edges, shape), shape, scipy.sparse.issparse(ddp.Q), **options)

"""Models from QuantEcon's `DiscreteDP`. Only its arrays are read, so the library is not needed."""

from typing import Any

import numpy as np

from jaxpg.io._assembly import assemble, with_reward_table
from jaxpg.io._terminal import with_absorbing_terminal
from jaxpg.models._arguments import as_rewards
from jaxpg.models._mdp import MDP
from jaxpg.models._model import Edges, Model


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

    state, action, paid = (
        np.asarray(ddp.s_indices),
        np.asarray(ddp.a_indices),
        as_rewards("R", ddp.R),
    )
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

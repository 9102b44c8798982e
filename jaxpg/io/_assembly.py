"""From a list of transitions to a dense or a sparse model, and finding its terminal states."""

from typing import Any

import numpy as np

from jaxpg.io._memory import BYTES_PER_ENTRY, check_fits
from jaxpg.models._mdp import MDP
from jaxpg.models._model import DENSE_STATES, Edges, Model
from jaxpg.models._sparse import SparseMDP

# Beyond this, filling and checking a dense array takes longer than reading its edges.
_DENSE_ENTRIES = 2**23
_BYTES_PER_EDGE, _BYTES_PER_PAIR = 160, 96


def check_room(edges: Edges, shape: tuple[int, int]) -> None:
    """Even a sparse model has tables `[S, A]`, however few of the pairs are allowed."""
    states, actions = map(int, shape)
    check_fits(
        f"A model of {states:,} states and {actions:,} actions",
        len(edges.state) * _BYTES_PER_EDGE + states * actions * _BYTES_PER_PAIR,
        "use a smaller one, or let the states share the names or numbers of their actions",
    )


def with_reward_table(edges: Edges, shape: tuple[int, int]) -> Edges:
    """`edges`, with rewards `[S, A]` if none depends on the successor. That keeps them exact."""
    check_room(edges, shape)
    table = np.zeros(shape, edges.reward.dtype)
    table[edges.state, edges.action] = edges.reward
    same = np.array_equal(table[edges.state, edges.action], edges.reward, equal_nan=True)
    return edges._replace(reward=table) if same else edges


def assemble(edges: Edges, shape: tuple[int, int], sparse: bool | None, **arguments: Any) -> Model:
    """The model in which only `edges` are allowed. Both constructors take these `arguments`."""
    states, actions = map(int, shape)
    if sparse is None:
        sparse = states > DENSE_STATES or states * actions * states > _DENSE_ENTRIES
    elif not isinstance(sparse, bool | np.bool_):
        raise ValueError(f"sparse is {sparse!r}; give True, False, or None to choose by size.")
    if sparse:
        check_room(edges, shape)
        return SparseMDP.from_edges(*edges, shape=(states, actions), **arguments)
    needed = 2 * states * actions * states * BYTES_PER_ENTRY
    check_fits(f"A dense model of {states:,} states", needed, "make it sparse")
    dtype = np.result_type(np.float32, edges.probability, edges.reward)
    transitions = np.zeros((states, actions, states), dtype)
    np.add.at(transitions, edges[:3], edges.probability)
    rewards = edges.reward if edges.reward.ndim == 2 else _mean_rewards(edges, transitions)
    return MDP(transitions, rewards, mask=transitions.any(-1), **arguments)


def _mean_rewards(edges: Edges, transitions: np.ndarray) -> np.ndarray:
    """Rewards `[S, A, S]`, with the weighted mean where an edge is repeated."""
    rewards, where = np.zeros_like(transitions), edges[:3]
    # Averaging the differences from one of them leaves equal rewards exactly as they were.
    rewards[where] = edges.reward
    differing = edges.reward != rewards[where]
    differences = np.zeros(len(differing))
    np.subtract(edges.reward, rewards[where], where=differing, out=differences)
    np.add.at(rewards, where, differences * edges.probability / transitions[where])
    return rewards


def with_absorbing_terminal(mdp: Model) -> Model:
    """`mdp`, with a state marked terminal if every allowed action stays there and pays nothing."""
    edges = mdp.edges()
    allowed = np.asarray(mdp.mask)[edges.state, edges.action]
    terminal = absorbing_states(Edges(*(vector[allowed] for vector in edges)), mdp.num_states)
    return mdp if np.array_equal(terminal, mdp.terminal) else mdp.replace(terminal=terminal)


def absorbing_states(edges: Edges, states: int) -> np.ndarray:
    """Where no transition leaves or pays. That includes a state with none at all."""
    active = (edges.successor != edges.state) | (edges.reward != 0)
    return np.bincount(edges.state[active], minlength=states) == 0


def end_episodes(
    edges: Edges, done: np.ndarray, starts: np.ndarray, known: Any = False
) -> tuple[Edges, np.ndarray]:
    """The same edges, with each that is `done` leading to a terminal state, and those states.

    A state that is only ever entered with `done` becomes terminal, so its own edges are never
    played. Any other edge that is `done` leads to an appended state; the flags are then `[S + 1]`.

    Args:
        edges: those of positive probability, in any order, with a reward for each.
        done: a Boolean for each edge.
        starts: Booleans `[S]`, true where an episode is known to be able to start.
        known: Booleans `[S]`, true for states that are terminal in any case.
    """
    state, successor = edges.state, edges.successor

    def among(numbers: np.ndarray) -> np.ndarray:
        return np.bincount(numbers, minlength=len(starts)) > 0

    idle = done & (successor == state) & (edges.reward == 0)
    inert = known | (among(state) & ~among(state[~idle]))
    terminal = inert | (among(successor[done]) & ~starts)
    # The rows of terminal states are never played, so only the others can show a state to be live.
    while (live := terminal & ~inert & among(successor[~done & ~terminal[state]])).any():
        terminal &= ~live
    cut_short = done & ~terminal[state] & ~terminal[successor]
    if not cut_short.any():
        return edges, terminal
    successor = np.where(cut_short, len(starts), successor)
    return edges._replace(successor=successor), np.append(terminal, True)

"""Finding where episodes end, for formats that do not list their terminal states."""

from typing import Any, TypeVar

import numpy as np

from jaxpg.models._model import Edges, Model

Kind = TypeVar("Kind", bound=Model)


def with_absorbing_terminal(mdp: Kind) -> Kind:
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

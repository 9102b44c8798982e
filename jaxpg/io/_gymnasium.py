"""Models from the transition tables of Gymnasium environments."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxpg.io._assembly import assemble
from jaxpg.io._terminated import end_episodes
from jaxpg.models._arguments import start_distribution
from jaxpg.models._model import Edges, Model, TerminalRewards

_OUTCOME = np.dtype(
    [
        ("state", np.int64),
        ("action", np.int64),
        ("probability", np.float64),
        ("successor", np.int64),
        ("reward", np.float64),
        ("done", np.bool_),
    ]
)


def from_gymnasium(
    env: Any,
    *,
    sparse: bool | None = None,
    terminal_rewards: TerminalRewards = "ignored",
    **options: Any,
) -> Model:
    """The model in an environment's table `P`, with its state and action numbers.

    A state that is only ever entered with `done` becomes terminal. If one is entered both with and
    without it, the outcomes that end the episode lead to one appended terminal state instead.
    Repeated outcomes add; if dense, they pay their mean. A time limit is not part of the model.

    Args:
        env: an environment, or the id of one.
        sparse: whether to give a `SparseMDP`. By default, only a large table does.
        terminal_rewards: as for `MDP`. An environment never pays them, since its episode is over.
        options: with an id, the arguments of `gymnasium.make`.

    >>> from_gymnasium("FrozenLake-v1").terminal.nonzero()[0].tolist()
    [5, 7, 11, 12, 15]
    """
    if isinstance(env, str):
        with _make(env, options) as made:
            return from_gymnasium(made, sparse=sparse, terminal_rewards=terminal_rewards)
    if options:
        raise ValueError(f"{', '.join(options)} can only go with an id; pass it to gymnasium.make.")
    source = _with_table(env)
    states, outcomes = len(source.P), _outcomes(source.P)
    start = getattr(source, "initial_state_distrib", None)
    initial = start_distribution(start, (), states, np.dtype(np.float64))
    edges = Edges(*(outcomes[name] for name in Edges._fields))
    edges, terminal = end_episodes(edges, outcomes["done"], (initial > 0) & (start is not None))
    if terminal_rewards != "paid":
        edges = Edges(*(vector[~terminal[edges.state]] for vector in edges))
    actions = max(action for _, row in _numbered(source.P) for action, _ in _numbered(row)) + 1
    return assemble(
        edges,
        (len(terminal), actions),
        sparse,
        initial=np.pad(initial, (0, len(terminal) - states)),
        terminal=terminal,
        terminal_rewards=terminal_rewards,
    )


def _make(name: str, options: dict[str, Any]) -> Any:
    try:
        import gymnasium
    except ImportError:
        raise ImportError(
            f"{name!r} needs Gymnasium; install it with: pip install gymnasium"
        ) from None
    try:
        return gymnasium.make(name, **options)
    except gymnasium.error.Error as error:
        raise ValueError(f"Gymnasium cannot make {name!r}: {error}") from None


def _with_table(env: Any) -> Any:
    """The innermost environment, provided that its table describes `env`."""
    source = getattr(env, "unwrapped", env)
    name = type(source).__name__
    if not isinstance(getattr(source, "P", None), Mapping | Sequence) or not source.P:
        raise ValueError(
            f"{name} has no transition table P; use an environment that has one, such as "
            "FrozenLake, CliffWalking or Taxi."
        )
    if getattr(source, "fickle_passenger", False):
        raise ValueError(f"the table of {name} omits the fickle passenger; make it without one.")
    while env is not source and hasattr(env, "env"):
        if any(word in kind.__name__ for kind in type(env).mro() for word in ("Reward", "Action")):
            raise ValueError(
                f"the table of {name} omits what the wrapper {type(env).__name__} does; "
                "pass env.unwrapped, and change the model with replace."
            )
        env = env.env
    return source


def _numbered(entries: Any) -> Iterable[tuple[Any, Any]]:
    return entries.items() if isinstance(entries, Mapping) else enumerate(entries)


def _outcomes(table: Any) -> np.ndarray:
    """Every outcome that can happen, as a record."""
    whole = operator.index
    try:
        records = [
            (whole(state), whole(action), probability, whole(successor), reward, done)
            for state, row in _numbered(table)
            for action, listed in _numbered(row)
            for probability, successor, reward, done in listed
        ]
        outcomes = np.array(records, _OUTCOME)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "P[state][action] must list tuples (probability, next state, reward, done), with "
            f"states and actions as integers ({error})."
        ) from None
    outcomes = outcomes[outcomes["probability"] != 0]
    if not outcomes.size:
        raise ValueError("P lists no outcomes; give every state at least one action.")
    ends = np.stack([outcomes["state"], outcomes["successor"]])
    wrong = ((ends < 0) | (ends >= len(table))).any(0) | (outcomes["action"] < 0)
    for state, action, probability, successor, *_ in outcomes[
        wrong | ~(outcomes["probability"] > 0)
    ]:
        raise ValueError(
            f"P[{state}][{action}] leads to state {successor} with probability {probability}; use "
            f"states from 0 to {len(table) - 1}, actions from 0 and probabilities from 0 to 1."
        )
    return outcomes

"""Models from the transition tables of Gymnasium environments, and environments from models."""

import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxpg.io._assembly import assemble, end_episodes
from jaxpg.io._labels import Labels, named_start
from jaxpg.models._arguments import start_distribution, with_end_name
from jaxpg.models._checks import check_count
from jaxpg.models._model import Edges, Model, TerminalRewards

_OUTCOME = [*zip((*Edges._fields, "done"), (int, int, int, float, float, bool), strict=True)]
# These pass on actions, rewards and starts as they are. A time limit is no part of a model.
_LIBRARIES = {"gym", "gymnasium", "stable_baselines3"}
_TRANSPARENT = {
    *("Env", "Wrapper", "OrderEnforcing", "PassiveEnvChecker", "TimeLimit", "Autoreset"),
    *("ObservationWrapper", "DelayObservation", "FrameStackObservation", "TimeAwareObservation"),
    *("HumanRendering", "Monitor", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection"),
}


def from_gymnasium(
    env: Any,
    *,
    initial: Any = None,
    sparse: bool | None = None,
    terminal_rewards: TerminalRewards = "ignored",
    **options: Any,
) -> Model:
    """The model in an environment's table `P`, with its state and action numbers.

    A state that is only ever entered with `done` becomes terminal. If one is entered both with and
    without it, the outcomes that end the episode lead to one appended terminal state instead.
    Repeated outcomes add; if dense, they pay their mean. A time limit is not part of the model.
    If a `Discrete` space does not start at 0, its numbers become names.

    Args:
        env: an environment, or the id of one.
        initial: the start, as for `load`, in place of its `initial_state_distrib` or `isd`.
        sparse: whether to give a `SparseMDP`. By default, only a large table does.
        terminal_rewards: as for `MDP`. An environment never pays them, since its episode is over.
        options: with an id, the arguments of `gymnasium.make`.

    Warns:
        UserWarning: if only `reset` knows the start, which is then taken to be uniform.

    >>> from_gymnasium("FrozenLake-v1").terminal.nonzero()[0].tolist()
    [5, 7, 11, 12, 15]
    """
    if isinstance(env, str):
        with _make(env, options) as made:
            return from_gymnasium(
                made, initial=initial, sparse=sparse, terminal_rewards=terminal_rewards
            )
    if options:
        raise ValueError(f"{', '.join(options)} can only go with an id; pass it to gymnasium.make.")
    source = _with_table(env)
    spaces = [getattr(source, f"{kind}_space", None) for kind in ("observation", "action")]
    edges, done, actions = _outcomes(source.P, *spaces)
    names = _names(spaces[0], states := len(source.P))
    given = named_start(initial, Labels("state", names, states))
    own = (getattr(source, name, None) for name in ("initial_state_distrib", "isd"))
    start = next((x for x in (given, *own) if x is not None), None)
    if start is None and hasattr(source, "reset"):
        warnings.warn(
            f"{type(source).__name__} has no initial_state_distrib or isd, so the start is uniform "
            "over all states, whatever reset does; give it with initial.",
            stacklevel=2,
        )
    initial = start_distribution(start, (), states, np.dtype(np.float64))
    edges, terminal = end_episodes(edges, done, (initial > 0) & (start is not None))
    if terminal_rewards != "paid":
        edges = Edges(*(vector[~terminal[edges.state]] for vector in edges))
    return assemble(
        edges,
        (len(terminal), actions),
        sparse,
        initial=np.pad(initial, (0, len(terminal) - states)),
        terminal=terminal,
        terminal_rewards=terminal_rewards,
        state_names=names and with_end_name(names)[: len(terminal)],
        action_names=_names(spaces[1], actions),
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
    """The innermost environment, if no override of `step` or `reset` departs from its table."""
    source = getattr(env, "unwrapped", env)
    name = type(source).__name__
    if not isinstance(getattr(source, "P", None), Mapping | Sequence) or not source.P:
        raise ValueError(
            f"{name} has no transition table P; use an environment that has one, "
            "such as FrozenLake, CliffWalking or Taxi."
        )
    if getattr(source, "fickle_passenger", False):
        raise ValueError(f"the table of {name} omits the fickle passenger; make it without one.")
    for method in ("step", "reset"):
        layer = env
        while layer is not source:
            if _definers(layer, method):
                raise ValueError(
                    f"the wrapper {type(layer).__name__} overrides {method}, which the table of "
                    f"{name} cannot show; pass env.unwrapped, and make any change to the model "
                    "with replace."
                )
            layer = getattr(layer, "env", source)
        # The first definition is taken to be the one that the table was written for.
        if len(definers := _definers(source, method)) > 1:
            raise ValueError(
                f"{definers[0]} overrides the {method} of {definers[-1]}, which its table P cannot "
                "show; if P and the start still hold, pass them alone, as "
                "types.SimpleNamespace(P=..., initial_state_distrib=...)."
            )
    return source


def _definers(layer: Any, method: str) -> list[str]:
    """Who defines `method` and may change what happens, from the last to do so to the first."""
    patched = [f"this {type(layer).__name__}"] * (method in getattr(layer, "__dict__", ()))
    return patched + [
        kind.__name__
        for kind in type(layer).__mro__
        if method in vars(kind)
        and not getattr(vars(kind)[method], "__isabstractmethod__", False)
        and not (kind.__name__ in _TRANSPARENT and kind.__module__.partition(".")[0] in _LIBRARIES)
    ]


def _numbered(entries: Any) -> Iterable[tuple[Any, Any]]:
    return entries.items() if isinstance(entries, Mapping) else enumerate(entries)


def _names(space: Any, count: int) -> list[str] | None:
    """The environment's own numbers, unless they start at 0 as a model's do."""
    start = int(getattr(space, "start", 0)) if hasattr(space, "n") else 0
    return [str(start + number) for number in range(count)] if start else None


def _first(numbers: Any, space: Any) -> int:
    """The start of a `Discrete` space, if the table counts from there, and otherwise 0."""
    start, size = getattr(space, "start", 0), getattr(space, "n", 0)
    return int(start) if size and start <= min(numbers) and max(numbers) < start + size else 0


def _outcomes(table: Any, observations: Any, actions: Any) -> tuple[Edges, np.ndarray, int]:
    """The outcomes that can happen, counted from 0; which are done; and the number of actions."""
    whole = operator.index
    try:
        rows = [
            (whole(state), whole(action), listed)
            for state, row in _numbered(table)
            for action, listed in _numbered(row)
        ]
        records = [
            (state, action, whole(successor), probability, reward, done)
            for state, action, listed in rows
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
    listed_states, listed_actions, _ = zip(*rows, strict=True)
    first, first_action = _first(listed_states, observations), _first(listed_actions, actions)
    ends = np.stack([outcomes["state"], outcomes["successor"]]) - first
    chosen, chances = outcomes["action"] - first_action, outcomes["probability"]
    wrong = ((ends < 0) | (ends >= len(table))).any(0) | (chosen < 0) | ~(chances > 0)
    for state, action, successor, probability, *_ in outcomes[wrong]:
        raise ValueError(
            f"P[{state}][{action}] leads to state {successor} with probability {probability}; use "
            f"states from {first} to {first + len(table) - 1}, actions from {first_action} and "
            "probabilities from 0 to 1."
        )
    edges = Edges(ends[0], chosen, ends[1], chances, outcomes["reward"])
    return edges, outcomes["done"], max(listed_actions) + 1 - first_action


def to_gymnasium(mdp: Model, *, one_hot: bool = False, max_steps: int | None = None) -> Any:
    """An environment that samples `mdp`, so that a training loop runs on a known gradient.

    `info["action_mask"]` marks the allowed actions; any other raises a `ValueError`.

    Args:
        one_hot: observe float32 vectors instead of state numbers.
        max_steps: a time limit, which truncates episodes that have not terminated.
    """
    from jaxpg.io._simulation import ModelEnv

    if mdp.rewards.ndim != 2:
        raise ValueError("mdp is a batch; make one environment for each of its models.")
    limit = None if max_steps is None else check_count("max_steps", max_steps)
    return ModelEnv(mdp, one_hot, limit)

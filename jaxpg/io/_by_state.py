"""Policies, start distributions and sets of states, from tables keyed by a model's names."""

import os
from typing import Any

import numpy as np

from jaxpg.io._archive import Archive
from jaxpg.io._columns import (
    HEADINGS,
    check_sums,
    flags,
    label_numbers,
    probabilities,
    refuse_repeats,
    state_column,
)
from jaxpg.io._delimited import SEPARATORS, SUFFIXES, Row, Score, Sheet, heading
from jaxpg.io._labels import Labels, actions_of, listing, states_of
from jaxpg.io._numbers import numbers
from jaxpg.io._paths import as_path, blaming, check_suffix
from jaxpg.io._policy_tables import PolicyTables
from jaxpg.models._arguments import start_distribution, terminal_flags
from jaxpg.models._model import Model
from jaxpg.models._tables import policy_table

_START = HEADINGS["probability"] | {"initial", "start", "initialprobability", "startprobability"}
_TERMINAL = {"terminal", "isterminal", "terminalstate", "terminalstates", "states"}


def load_policy(path: str | os.PathLike[str], mdp: Model) -> np.ndarray:
    """The policy in a file, as probabilities `[S, A]`, or `[T, S, A]` if it depends on time.

    A table may leave a state out if it is terminal or has only one allowed action.

    Args:
        path: a table (`.csv`, `.tsv` or `.txt`) with the columns state, action and optionally
            probability and time; or with state and a column for each action; or an `.npy` file.
        mdp: the model whose names, or else numbers, the table uses.
    """
    pi, states = read_policy(path, mdp), states_of(mdp)
    is_table = pi.shape[-2:] == mdp.rewards.shape
    if is_table:
        chosen = ((pi != 0) & np.asarray(mdp.mask)).any(-1).reshape(-1, states.count).all(0)
        if (lacking := ~chosen & ~np.asarray(mdp.terminal)).any():
            raise ValueError(
                f"{path} chooses no allowed action in state{'s' * int(lacking.sum() > 1)} "
                f"{states.listed(lacking)}; choose one, or list the state in the model's terminal."
            )
    timed = pi.ndim == 3 or (pi.ndim == 2 and not is_table and pi.dtype.kind in "iu")
    with blaming(path):
        return policy_table(mdp, pi, steps=len(pi) if timed else None, name="the policy")


def read_policy(path: str | os.PathLike[str], mdp: Model) -> np.ndarray:
    """As `load_policy`, but rows that are left out stay empty, and an `.npy` file is unchecked."""
    tables = PolicyTables(states_of(mdp), actions_of(mdp), np.asarray(mdp.terminal))
    if isinstance(source := _open(path, tables.score), np.ndarray):
        return source
    pi, mask = tables.read(source), np.asarray(mdp.mask)
    left_out = without_choice(mdp) & ~pi.any(-1)
    return np.where(left_out[..., None], mask / mask.sum(1, keepdims=True), pi)


def without_choice(mdp: Model) -> np.ndarray:
    """The states that are terminal, have one action, or only pay a terminal state's reward."""
    mask, terminal, rewards = map(np.asarray, (mdp.mask, mdp.terminal, mdp.rewards))
    found = terminal | (mask.sum(1) == 1)
    if terminal[-1] and terminal.sum() == 1:
        state, _, successor, *_ = mdp.edges()
        most = rewards.max(1, where=mask, initial=-np.inf)
        is_last = np.bincount(state, ~terminal[successor], len(found)) == 0
        found |= is_last & ((rewards == most[:, None]) | ~mask).all(1)
    return found


def read_distribution(path: str | os.PathLike[str], states: Labels) -> np.ndarray:
    """Probabilities `[S]`, from the columns state and probability, or one number for each state."""
    source = _open(path, _counting(HEADINGS["state"] | _START, states))
    start = source if isinstance(source, np.ndarray) else _listed_start(source, states)
    with blaming(path):
        return start_distribution(start, (), states.count, np.dtype(float))


def read_states(path: str | os.PathLike[str], states: Labels) -> np.ndarray:
    """State numbers in order, from a list, or from the column state and perhaps flags terminal."""
    source = _open(path, _counting(HEADINGS["state"] | _TERMINAL, states), separators="\t;,")
    if isinstance(source, np.ndarray):
        with blaming(path):
            return np.flatnonzero(terminal_flags(source, (), states.count))
    source.read()
    state, other = state_column(source, HEADINGS["state"]), source.find(_TERMINAL)
    if state is not None:
        _keep_flagged(source, state, other)
    named = [column for column in (state, other) if column is not None]
    columns = named[:1] or range(len(source.columns))
    found = np.concatenate([label_numbers(source, i, states, optional=True) for i in columns])
    listed = np.unique(found[found >= 0])
    if len(found) == states.count > 2 >= len(listed) and min(found) >= 0:
        raise source.header_error("this looks like a flag for each state; list the states instead.")
    return listed


def state_numbers(mdp: Model, names_or_ids: Any) -> np.ndarray:
    """The numbers that index a model's arrays, as a vector, for one state or several.

    A number is a position only if no name is a number: among the names "1" to "9", 1 is the first.

    >>> mdp = MDP([[[0.0, 1.0]], [[1.0, 0.0]]], [0.0, 1.0], state_names=["dry", "wet"])
    >>> state_numbers(mdp, ["wet", "dry"]).tolist()
    [1, 0]
    """
    return states_of(mdp).numbers(names_or_ids)


def _open(path: Any, score: Score, separators: str = SEPARATORS) -> Sheet | np.ndarray:
    path = as_path(path)
    if check_suffix(path, (*SUFFIXES, ".npy")) == ".npy":
        return Archive(path).read(path.stem)[0]
    return Sheet(path, score, separators)


def _counting(headings: set[str], states: Labels) -> Score:
    """Scores a row by its headings, unless each is also the name of a state, as "start" may be."""

    def score(cells: Row, _: list[Row]) -> int:
        if cells == ["", "0"]:  # as pandas heads a Series that has no name
            return 1
        found = [cell for cell in cells if heading(cell) in headings]
        return len(found) * any(states.find(cell) is None for cell in found)

    return score


def _listed_start(sheet: Sheet, states: Labels) -> np.ndarray:
    sheet.read()
    state, column = state_column(sheet, HEADINGS["state"]), sheet.find(_START)
    if state is None and column is not None and len(sheet.columns) > 1:
        state = int(column == 0)  # whatever its heading, the order of the rows must not count
    columns = [*range(len(sheet.columns))] if column is None else [column]
    if state is None and sorted([len(columns), len(sheet.columns[0])]) == [1, states.count]:
        return np.ravel(numbers(sheet, columns))
    if state is None or len(columns := [i for i in columns if i != state]) != 1:
        raise sheet.header_error(
            "expected the columns state and probability, or one number for each of the "
            f"{states.count:,} states, but found {listing(sheet.first_row)}."
        )
    listed, (values,) = label_numbers(sheet, state, states), numbers(sheet, columns)
    refuse_repeats(sheet, listed, lambda row: states[listed[row]])
    values = probabilities(sheet, columns[0], values)
    check_sums(sheet, np.zeros_like(listed), values, states.count, lambda _: "all the states")
    return np.bincount(listed, values, states.count)


def _keep_flagged(sheet: Sheet, state: int, named: int | None) -> None:
    """Keep the rows that a column of flags picks. One with another name is not guessed at."""
    for column in sorted(set(range(len(sheet.columns))) - {state}, key=lambda i: i != named):
        yes, neither = flags(sheet, column)
        if column == named and not neither.any():
            sheet.keep(yes)
            return
        if column == named or (not neither.any() and yes.any() and not yes.all()):
            raise sheet.header_error(
                f"{sheet.title(column)} seems to choose among the states; list only those that "
                "are meant, or name it terminal and fill it with 0 and 1."
            )

"""Policies, start distributions and sets of states, from tables keyed by a model's names."""

import math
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
from jaxpg.io._labels import Labels, actions_of, as_number, listing, lookalike, states_of
from jaxpg.io._memory import BYTES_PER_ENTRY, check_fits
from jaxpg.io._numbers import numbers
from jaxpg.io._paths import as_path, check_suffix, prefix_errors
from jaxpg.models._arguments import start_distribution, terminal_flags
from jaxpg.models._model import Model
from jaxpg.models._tables import policy_table

_START = HEADINGS["probability"] | {"initial", "start", "initialprobability", "startprobability"}
_TERMINAL = {"terminal", "isterminal", "terminalstate", "terminalstates", "states"}
_ACTION = HEADINGS["action"] | {"policy", "bestaction", "optimalaction"}
_TIME = {"time", "step", "timestep"}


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
                f"{path} chooses no allowed action in {states.several(np.flatnonzero(lacking))}; "
                "choose one, or list the state in the model's terminal."
            )
    timed = pi.ndim == 3 or (pi.ndim == 2 and not is_table and pi.dtype.kind in "iu")
    with prefix_errors(path):
        return policy_table(mdp, pi, steps=len(pi) if timed else None, name="the policy")


def read_policy(path: str | os.PathLike[str], mdp: Model) -> np.ndarray:
    """As `load_policy`, but rows that are left out stay empty, and an `.npy` file is unchecked."""
    tables = _PolicyTables(states_of(mdp), actions_of(mdp), np.asarray(mdp.terminal))
    if isinstance(source := _open(path, tables.score), np.ndarray):
        return source
    pi = tables.read(source)
    left_out = without_choice(mdp) & ~pi.any(-1)
    return np.where(left_out[..., None], uniform_policy(mdp), pi)


def uniform_policy(mdp: Model) -> np.ndarray:
    mask = np.asarray(mdp.mask)
    return mask / mask.sum(1, keepdims=True)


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
    with prefix_errors(path):
        return start_distribution(start, (), states.count, np.dtype(float))


def read_states(path: str | os.PathLike[str], states: Labels) -> np.ndarray:
    """State numbers in order, from a list, or from the column state and perhaps flags terminal."""
    source = _open(path, _counting(HEADINGS["state"] | _TERMINAL, states), separators="\t;,")
    if isinstance(source, np.ndarray):
        with prefix_errors(path):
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


class _PolicyTables:
    """Reads policies for one model. A state that a table leaves out gets a row of zeros."""

    def __init__(self, states: Labels, actions: Labels, terminal: np.ndarray) -> None:
        self._states, self._actions, self._live = states, actions, ~terminal
        # A heading such as "s" or "step" may be the name of an action instead.
        self._taken = {heading(name) for name in actions.given or ()} - {"state", "action"}

    def score(self, cells: Row, _: list[Row]) -> int:
        """How much a row looks like the header."""
        words = set(map(heading, cells)) - self._taken
        if cells[:1] != [""] and not words & HEADINGS["state"]:
            return 0
        known = words & (HEADINGS["state"] | _ACTION | HEADINGS["probability"])
        return len(known) + len({self._actions.find(cell) for cell in cells} - {None})

    def read(self, sheet: Sheet) -> np.ndarray:
        if not sheet.header:
            return self._bare(sheet)
        state = state_column(sheet, HEADINGS["state"] - self._taken) or 0
        action, time = (sheet.find(words - self._taken) for words in (_ACTION, _TIME))
        columns = self._action_columns(sheet, {state, time}) if action is None else {}
        sheet.read()
        listed = label_numbers(sheet, state, self._states)
        times = np.zeros_like(listed) if time is None else _times(sheet, time)
        shape = (int(times.max()) + 1, self._states.count, self._actions.count)
        check_fits(f"Reading {sheet.path}", math.prod(shape) * BYTES_PER_ENTRY, "use fewer steps")
        pi, rows = np.zeros(shape), times * self._states.count + listed
        if action is None:
            refuse_repeats(sheet, rows, lambda row: self._states[listed[row]])
            pi[times, listed] = self._wide(sheet, listed, columns)
        else:
            chosen = label_numbers(sheet, action, self._actions, optional=True)
            sheet.keep(made := chosen >= 0)
            if made.any():
                where = times[made], listed[made], chosen[made]
                pi[where] = self._long(sheet, rows[made], chosen[made])
        return pi[0] if time is None else pi

    def _bare(self, sheet: Sheet) -> np.ndarray:
        """A row for each state in order, with one action or with every probability."""
        states, actions, width = self._states.count, self._actions.count, len(sheet.first_row)
        if width in (1, actions):
            sheet.read()
            if len(sheet.columns[0]) == states and width == 1:
                return 1.0 * (label_numbers(sheet, 0, self._actions)[:, None] == np.arange(actions))
            if len(sheet.columns[0]) == states:
                return self._wide(sheet, np.arange(states), {i: i for i in range(actions)})
        raise sheet.header_error(
            "expected the columns state and action, or state and a column for each action, or "
            f"else {states:,} rows without a header, but found {listing(sheet.first_row)}."
        )

    def _action_columns(self, sheet: Sheet, keys: set[int | None]) -> dict[int, int]:
        found = {i: self._actions.find(x) for i, x in enumerate(sheet.header) if i not in keys}
        columns = {column: action for column, action in found.items() if action is not None}
        # Numbering from 1 where the model does so from 0 would otherwise shift every action.
        others = [sheet.header[i] for i in found.keys() - columns]
        absent = [x for i, x in enumerate(self._actions.names) if i not in columns.values()]
        stray = any(as_number(x) is not None or lookalike(x, absent) for x in others)
        if stray or not columns or len(set(columns.values())) < len(columns):
            raise sheet.header_error(
                f"expected a column named action, or one for each of the actions "
                f"{listing(self._actions.names)}, but found {listing(sheet.header)}."
            )
        return columns

    def _wide(self, sheet: Sheet, listed: np.ndarray, columns: dict[int, int]) -> np.ndarray:
        table = np.zeros((len(listed), self._actions.count))
        for column, values in zip(columns, numbers(sheet, [*columns], empty="0"), strict=True):
            table[:, columns[column]] = probabilities(sheet, column, values)
        self._check_sums(sheet, np.arange(len(listed)), listed, table.sum(1))
        return table

    def _long(self, sheet: Sheet, rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """The probability on each line. `rows` numbers the pairs of time and state."""
        states, actions, listed = self._states, self._actions, rows % self._states.count
        if (column := sheet.find(HEADINGS["probability"])) is None:
            remedy = "keep one, or add a column named probability"
            refuse_repeats(sheet, rows, lambda row: states[listed[row]], remedy)
            return np.ones(len(rows))
        pairs = rows * actions.count + chosen
        refuse_repeats(sheet, pairs, lambda row: f"{states[listed[row]]}, {actions[chosen[row]]}")
        values = probabilities(sheet, column, numbers(sheet, [column])[0])
        self._check_sums(sheet, rows, listed, values)
        return values

    def _check_sums(
        self, sheet: Sheet, groups: np.ndarray, listed: np.ndarray, values: np.ndarray
    ) -> None:
        used = values * self._live[listed]
        check_sums(sheet, groups, used, self._actions.count, lambda row: self._states[listed[row]])


def _times(sheet: Sheet, column: int) -> np.ndarray:
    (times,) = numbers(sheet, [column])
    sheet.refuse(
        ~np.isin(times, np.arange(len(np.unique(times)))),
        lambda row: f"the time is {times[row]:g}; count the steps from 0, and leave none out.",
    )
    return times.astype(int)

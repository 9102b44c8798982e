"""The layouts of a policy as a table: a row for each choice, a column for each action, or bare."""

import math

import numpy as np

from jaxpg.io._columns import (
    HEADINGS,
    check_sums,
    label_numbers,
    probabilities,
    refuse_repeats,
    state_column,
)
from jaxpg.io._delimited import Row, Sheet, heading
from jaxpg.io._labels import Labels, as_number, listing, lookalike
from jaxpg.io._memory import BYTES_PER_ENTRY, check_fits
from jaxpg.io._numbers import numbers

_ACTION = HEADINGS["action"] | {"policy", "bestaction", "optimalaction"}
_TIME = {"time", "step", "timestep"}


class PolicyTables:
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

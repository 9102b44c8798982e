"""Mistakes in a model's table: misspelt names, and probabilities that do not sum to 1.

A misspelt next state is never left, and a misspelt state is never entered.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from unicodedata import normalize

import numpy as np

from jaxpg.io._columns import COUNTS, ROUNDING, check_sums, distinct
from jaxpg.io._delimited import Sheet, heading
from jaxpg.io._labels import Labels, lookalike, loosely, shown
from jaxpg.models._model import Edges

_MOST_MISSPELT = 20  # more than these come from a scheme of names, as the boards of a game do
_MOST_GUESSES = 3
_LONGEST = 200
_DIGITS = re.compile(r"\d+")
_PLAIN = re.compile("0|[1-9][0-9]*").fullmatch
NORMALIZE = "use normalize=True (--normalize in a command)"


def check_spelling(
    sheet: Sheet, edges: Edges, states: Labels, starts: np.ndarray, ends: np.ndarray
) -> list[str]:
    """Refuse a state that is only left or only entered, and has nearly the name of another.

    Returns notes on what else may be a mistake. `starts` and `ends` flag the states that are meant.
    """
    left, entered = (
        np.bincount(x, edges.probability, states.count) > 0 for x in (edges.state, edges.successor)
    )
    dead_ends, unreached = ~left & ~ends, left & ~entered & ~starts & ~ends
    notes = []
    if dead_ends.any():
        notes.append(
            "taken as terminal, since no row leads on or pays there: "
            f"{states.listed(dead_ends)}. If that is meant, list them in "
            "terminal (--terminal in a command); if not, look for a misspelling or missing rows"
        )
    if states.given is None or not (dead_ends | unreached).any() or all(map(_PLAIN, states.given)):
        return notes
    keys = [*map(spelling, states.names)]
    in_order = np.argsort(1 * ends + 2 * left + (left & entered), kind="stable").tolist()
    likeliest = {keys[state]: state for state in in_order}
    twins = np.array([likeliest[key] for key in keys])
    twins[~(dead_ends | unreached) | (twins == np.arange(len(twins)))] = -1
    by_numbers: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for state in in_order:
        by_numbers[digits(keys[state])].append(state)
    groups = [group for group in by_numbers.values() if len(group) > 1]
    near = {x: y for group in groups for x, y in _one_letter_apart(keys, group, dead_ends).items()}
    if len(near) <= _MOST_MISSPELT:
        twins[[*near]] = [*near.values()]
    _refuse_twins(sheet, edges, states, twins, left)
    for odd, how in ((dead_ends, "left"), (unreached, "entered")):
        for state in np.flatnonzero(odd)[:_MOST_MISSPELT].tolist():
            group = by_numbers[digits(keys[state])]
            usual = [states.names[i] for i in group if left[i] and entered[i]]
            if guess := lookalike(states.names[state], usual):
                notes.append(
                    f"{states[state]} is never {how}, and may be a misspelling of {shown(guess)}"
                )
    return notes[: 1 + _MOST_GUESSES]


def same_spellings(labels: Labels) -> list[str]:
    """A note on the first two names that differ only in their spelling, as "hold" and "HOLD" do."""
    first: dict[str, int] = {}
    for number, name in enumerate(labels.given or ()):
        if (twin := first.setdefault(spelling(name), number)) != number:
            return [f"{labels[number]} is kept apart from {labels[twin]}, but may be a misspelling"]
    return []


def digits(name: str) -> tuple[str, ...]:
    """Names that differ in these, as "age 1" and "age 2" do, are no misspellings of each other."""
    return tuple(_DIGITS.findall(name))


def spelling(name: str) -> str:
    """`loosely`, and without accents, a full stop, or a "#" that was meant to start a comment."""
    name = name if name.isascii() else re.sub("[\u0300-\u036f]", "", normalize("NFD", name))
    return loosely(name.removeprefix("#").removesuffix("."))


def _one_letter_apart(keys: Sequence[str], group: list[int], odd: np.ndarray) -> dict[int, int]:
    """For each odd state, the last of the group that has one letter more, fewer or different."""
    wanted = defaultdict(list)
    for state in compress(group, odd[group]):
        for pattern in _with_wildcard(keys[state]):
            wanted[pattern].append(state)
    found: dict[int, int] = {}
    for other in group if wanted else ():
        for pattern in wanted.keys() & _with_wildcard(keys[other]):
            found |= {state: other for state in wanted[pattern] if keys[state] != keys[other]}
        if len(found) > _MOST_MISSPELT:
            break
    return found


def _with_wildcard(key: str) -> list[str]:
    """The name with a wildcard added, or in place of a letter, if two characters are left."""
    if not 2 <= len(key) <= _LONGEST:
        return []
    signs = not digits(key)  # -1 and 1.5 are no misspellings of 1 and 15
    letters = [i for i, x in enumerate(key) if len(key) > 2 and (signs or x.isalpha())]
    spans = [(i, i) for i in range(len(key) + 1)] + [(i, i + 1) for i in letters]
    return [f"{key[:start]}\0{key[end:]}" for start, end in spans]


def _refuse_twins(
    sheet: Sheet, edges: Edges, states: Labels, twins: np.ndarray, left: np.ndarray
) -> None:
    def message(row: int) -> str:
        state = edges.state[row] if twins[edges.state[row]] >= 0 else edges.successor[row]
        how, option = ("entered", "initial") if left[state] else ("left", "terminal")
        return (
            f"{states[state]} is never {how}, and looks like {states[twins[state]]}; spell them "
            f"alike, or if they do differ, name the first in {option} (--{option} in a command)."
        )

    sheet.refuse((twins[edges.state] >= 0) | (twins[edges.successor] >= 0), message)


@dataclass
class RowSums:
    """The total weight of each state and action, for a table whose rows are `edges`.

    Attributes:
        checked: which rows count. Those of terminal states and forbidden actions do not.
    """

    sheet: Sheet
    columns: dict[str, int]
    edges: Edges
    states: Labels
    actions: Labels
    checked: np.ndarray

    def __post_init__(self) -> None:
        self._pairs = self.edges.state * self.actions.count + self.edges.action
        self._weights = self.edges.probability * self.checked
        size = self.states.count * self.actions.count
        self._totals = np.bincount(self._pairs, self._weights, size)

    def check(self, normalize: bool) -> tuple[np.ndarray | None, list[str]]:
        """Refuse wrong sums, or what rescaling would hide. Returns any counts, and notes."""
        if not normalize:
            longest = int(np.bincount(self._pairs).max())
            check_sums(self.sheet, self._pairs, self._weights, longest, self._place, self._remedy)
            return None, []
        counts, totals = self._totals.reshape(self.states.count, -1), self._totals[self._pairs]
        if "probability" not in self.columns:
            return counts.astype(int), []
        errors = [abs(totals / one - 1) * (totals > 0) for one in (1, 100)]
        error = min(errors, key=np.mean)
        title = heading(self.sheet.header[self.columns["probability"]])
        are_counts = not (self._weights % 1).any() and (title in COUNTS or error.max() > ROUNDING)
        if (wrong := (error > ROUNDING) | are_counts).any():
            row = int(wrong.argmax())
            if cause := self._unused_column(wrong) or (not are_counts and self._twin(row)):
                raise self.sheet.error(row, f"for {self._place(row)}, {cause}.")
        if are_counts or not wrong.any():
            return counts.astype(int) if are_counts else None, []
        row = int(error.argmax())
        return None, [
            f"the probabilities of {self._place(row)} (line {self.sheet.line(row)}) were rescaled "
            f"from a sum of {totals[row]:.6g}, which is more than rounding explains; look for a "
            "missing or repeated line"
        ] * (title not in COUNTS)

    def _place(self, row: int) -> str:
        action = f", {self.actions[self.edges.action[row]]}" * ("action" in self.columns)
        return self.states[self.edges.state[row]] + action

    def _remedy(self, row: int) -> str:
        cause = self._unused_column(self._pairs == self._pairs[row])
        if "probability" not in self.columns:
            remedy = f"add a column named probability, or if each line is one step, {NORMALIZE}"
            return remedy + f". Otherwise, {cause}" * bool(cause)
        return (
            cause
            or self._twin(row)
            or "look for a missing, repeated or misspelt line, or if they are rounded or are "
            f"counts, {NORMALIZE}"
        )

    def _unused_column(self, rows: np.ndarray) -> str:
        """The column that parts these rows into distributions, or parts their repeated edges."""
        pairs = _ranks(self._pairs[rows])
        edges = _ranks(pairs * self.states.count + self.edges.successor[rows])
        weights, found = self._weights[rows], []
        for column in {*range(len(self.sheet.columns))} - {*self.columns.values()}:
            codes, texts = distinct(self.sheet, column, optional=True)
            parts, repeats = (_ranks(x * len(texts) + codes[rows]) for x in (pairs, edges))
            adds_up = (abs(np.bincount(parts, weights) - 1) <= ROUNDING).all()
            is_split = repeats.max() > edges.max() or (adds_up and parts.max() > pairs.max())
            if is_split and self.sheet.header[column]:
                found.append((not adds_up, len(texts), self.sheet.title(column)))
        return "".join(
            f"{title} is not used, and tells apart rows that would be added together; keep the "
            "rows for one of its values, make it part of the states' names, or to pool the rows, "
            "delete it"
            for *_, title in sorted(found)[:1]
        )

    def _twin(self, row: int) -> str:
        """The lookalike action or state that may have the rest of this row's probability."""
        state, action = self.edges.state[row], self.edges.action[row]
        totals = self._totals.reshape(self.states.count, -1)
        for labels, own, sums in [
            (self.actions, action, totals[state]),
            (self.states, state, totals[:, action]),
        ]:
            short = np.flatnonzero((sums > 0) & (sums < 1 - 1e-6)).tolist()
            fits = [i for i in short if i != own and sums[i] + sums[own] <= 1 + ROUNDING]
            same = [i for i in fits if digits(labels.names[i]) == digits(labels.names[own])]
            others = {spelling(labels.names[i]): i for i in same}
            if twin := lookalike(spelling(labels.names[own]), [*others]):
                pair = (state, others[twin]) if labels is self.actions else (others[twin], action)
                rows = (self.edges.state == pair[0]) & (self.edges.action == pair[1])
                line = self.sheet.line(int(rows.argmax()))
                return (
                    f"{labels[others[twin]]} on line {line} looks like {labels[own]}, and has "
                    f"{sums[others[twin]]:.6g} of the probability; spell them alike"
                )
        return ""


def _ranks(keys: np.ndarray) -> np.ndarray:
    return np.unique(keys, return_inverse=True)[1]

"""Misspelt states. A misspelt next state is never left, and a misspelt state is never entered."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from unicodedata import normalize

import numpy as np

from jaxpg.io._delimited import Sheet
from jaxpg.io._labels import Labels, lookalike, loosely, shown
from jaxpg.models._model import Edges

_MOST_MISSPELT = 20  # more than these come from a scheme of names, as the boards of a game do
_MOST_GUESSES = 3
_LONGEST = 200
_DIGITS = re.compile(r"\d+")
_PLAIN = re.compile("0|[1-9][0-9]*").fullmatch


def check_spelling(
    sheet: Sheet, edges: Edges, states: Labels, starts: np.ndarray, ends: np.ndarray
) -> list[str]:
    """Refuse a state that is only left or only entered, and has nearly the name of another.

    Returns notes on what else may be a mistake. `starts` and `ends` flag the states that are meant.
    """
    left, entered = (
        np.bincount(x, edges.probability, states.count) > 0 for x in (edges.state, edges.successor)
    )
    unleft, unentered = ~left & ~ends, left & ~entered & ~starts & ~ends
    notes = []
    if unleft.any():
        notes.append(
            "taken as terminal, since no row leads on or pays there: "
            f"{states.listed(unleft)}. If that is meant, list them in "
            "terminal (--terminal in a command); if not, look for a misspelling or missing rows"
        )
    if states.given is None or not (unleft | unentered).any() or all(map(_PLAIN, states.given)):
        return notes
    keys = [*map(spelling, states.names)]
    in_order = np.argsort(1 * ends + 2 * left + (left & entered), kind="stable").tolist()
    likeliest = {keys[state]: state for state in in_order}
    twins = np.array([likeliest[key] for key in keys])
    twins[~(unleft | unentered) | (twins == np.arange(len(twins)))] = -1
    by_numbers: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for state in in_order:
        by_numbers[digits(keys[state])].append(state)
    groups = [group for group in by_numbers.values() if len(group) > 1]
    near = {x: y for group in groups for x, y in _one_letter_apart(keys, group, unleft).items()}
    if len(near) <= _MOST_MISSPELT:
        twins[[*near]] = [*near.values()]
    _refuse_twins(sheet, edges, states, twins, left)
    for odd, how in ((unleft, "left"), (unentered, "entered")):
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

"""Columns of states, actions and probabilities: what they are called, and what they may hold."""

import re
from collections.abc import Callable
from unicodedata import normalize

import numpy as np

from jaxpg.chains._transitions import row_tolerance
from jaxpg.io._delimited import Sheet
from jaxpg.io._labels import Labels, as_text, loosely

# As `heading` leaves them: in lower case, without spaces or punctuation.
_WORDS = {
    "state": "state idstatefrom idstate stateid from fromstate statefrom currentstate source s",
    "action": "action idaction actionid actiontaken decision choice a",
    "next_state": "nextstate idstateto to tostate stateto statenext next newstate successor target "
    "destination resultingstate s' sp sprime snext nexts",
    "probability": "probability transitionprobability probabilities prob chance likelihood p",
    "reward": "reward rewards payoff profit r",
    "cost": "cost costs",
    "done": "terminated isterminated termination terminations",
}
HEADINGS = {role: set(words.split()) for role, words in _WORDS.items()}
COUNTS = {"count", "counts", "n", "freq", "frequency", "observations", "weight"}
# Headings that cannot be a role under another name.
REMARKS = re.compile(
    r"|notes?|comments?|remarks?|description|id|idoutcome|index|unnamed\d+|truncated|done"
)
ROUNDING = 0.025  # the most that published probabilities are taken to miss 1 by
_YES = ["1", "true", "t", "yes", "y", "x", "wahr", "vrai", "verdadero"]
_NO = ["0", "false", "f", "no", "n", "", "falsch", "faux", "falso"]


def state_column(sheet: Sheet, headings: set[str]) -> int | None:
    """pandas and R leave the column of row names without a heading."""
    named = sheet.find(headings)
    return 0 if named is None and sheet.header[:1] == [""] else named


def distinct(sheet: Sheet, column: int, *, optional: bool = False) -> tuple[np.ndarray, list[str]]:
    """For each row, its place among the column's texts, which are in order of first appearance."""
    import pandas as pd

    codes, spellings = pd.factorize(sheet.columns[column])
    merged, texts = pd.factorize(
        np.array([normalize("NFC", str(text).strip()) for text in spellings.tolist()], object)
    )
    codes = merged[codes]
    if not optional:
        message = f"{sheet.title(column)} is empty; fill it in, or delete the line."
        sheet.refuse((texts == "")[codes], lambda _: message)
    return codes, texts.tolist()


def label_numbers(
    sheet: Sheet, column: int, labels: Labels, *, optional: bool = False
) -> np.ndarray:
    """The number of the state or action in each row, or -1 for an empty cell if it is optional."""
    codes, texts = distinct(sheet, column, optional=optional)
    if not {*texts} <= {*labels.names, ""}:
        written = {as_text(name): name for name in labels.names}
        texts = [written.get(text, text) for text in texts]
    found = [labels.find(text) if text else -1 for text in texts]
    unknown = np.array([number is None for number in found], bool)
    sheet.refuse(unknown[codes], lambda row: labels.unknown(texts[codes[row]]))
    return np.array(found, int)[codes]


def flags(sheet: Sheet, column: int) -> tuple[np.ndarray, np.ndarray]:
    """Which cells say yes, and which say neither yes nor no."""
    codes, texts = distinct(sheet, column, optional=True)
    words = [loosely(text) for text in texts]
    return np.isin(words, _YES)[codes], ~np.isin(words, _YES + _NO)[codes]


def refuse_repeats(
    sheet: Sheet, keys: np.ndarray, place: Callable[[int], str], remedy: str = "keep one"
) -> None:
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    sheet.refuse(
        first[group] != np.arange(len(keys)),
        lambda row: f"{place(row)} is also on line {sheet.line(first[group[row]])}; {remedy}.",
    )


def probabilities(
    sheet: Sheet, column: int, values: np.ndarray, remedy: str = "", most: float = 1
) -> np.ndarray:
    """A column's numbers, checked. Under a heading with "%", they may run up to 100."""
    one = 1 + row_tolerance(1)
    if re.search("%|per ?cent", sheet.title(column).lower()) and values.max() > one:
        values = values / 100
    sheet.refuse(
        (values < 0) | (values > most * one),
        lambda row: (
            f"{sheet.title(column)} holds {values[row]:.9g}, which is not a probability; "
            f"give a number from 0 to 1, or write % after it{remedy * bool(values[row] > 1)}."
        ),
    )
    return values


def check_sums(
    sheet: Sheet,
    groups: np.ndarray,
    values: np.ndarray,
    length: int,
    place: Callable[[int], str],
    remedy: Callable[[int], str] = lambda _: "correct them, or give more digits (or 1/3)",
) -> None:
    """Check that each group of rows sums to 1 or 0, as if it were an array of this `length`."""
    totals = np.bincount(groups, values)
    wrong = (totals != 0) & (abs(totals - 1) > row_tolerance(length))
    if wrong.any():
        row, others = int(wrong[groups].argmax()), wrong.sum() - 1
        more = f" The same holds in {others:,} more place{'s' * int(others > 1)}." if others else ""
        total = totals[groups[row]]
        raise sheet.error(
            row,
            f"the probabilities of {place(row)} sum to {total:.9g}, not 1; {remedy(row)}.{more}",
        )

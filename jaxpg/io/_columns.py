"""Columns of states, actions and probabilities: what they are called, and what they may hold."""

import re
from collections.abc import Callable
from unicodedata import normalize

import numpy as np

from jaxpg._display import counted
from jaxpg.chains._transitions import row_tolerance
from jaxpg.io._delimited import Sheet
from jaxpg.io._labels import Labels, as_number, as_text, loosely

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
LARGEST_ID = 2**31 - 1
_MISSING = {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "None", "missing", r"\N"}
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}(\.[0-9]{3}){1,9}")  # where commas mark decimals
_FAILED_FORMULA = re.compile(r"#(N/A|N/D|NV|##+|[^a-z]{3,12}[!?])|Err:[0-9]{3}")


def state_column(sheet: Sheet, headings: set[str]) -> int | None:
    """pandas and R leave the column of row names without a heading."""
    named = sheet.find(headings)
    return 0 if named is None and sheet.header[:1] == [""] else named


def distinct(sheet: Sheet, column: int, *, optional: bool = False) -> tuple[np.ndarray, list[str]]:
    """For each row, its place among the column's texts, which are in order of first appearance."""
    import pandas as pd

    codes, spellings = pd.factorize(sheet.columns[column])
    cleaned = [normalize("NFC", str(text).strip()) for text in spellings.tolist()]
    merged, texts = pd.factorize(np.array(cleaned, object))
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
        more = f" The same holds in {counted(others, 'more place')}." if others else ""
        cause = f"the probabilities of {place(row)} sum to {totals[groups[row]]:.9g}, not 1"
        raise sheet.error(row, f"{cause}; {remedy(row)}.{more}")


def new_labels(sheet: Sheet, columns: list[int], kind: str) -> tuple[list[np.ndarray], Labels]:
    """The numbers in each row of these columns, and their labels, with no names for 0 to n - 1.

    Ids that are the same number are one. Whole numbers are put in order, and other names are in
    the order in which they first appear.
    """
    ids = [sheet.columns[column] for column in columns]
    if any(x.dtype == object for x in ids):
        codes, texts = zip(*(distinct(sheet, column) for column in columns), strict=True)
        numbers = {text: as_number(text) for own in texts for text in own}
        dotted = [text for text in numbers if "." in text] if sheet.separator == ";" else []
        if all(map(_THOUSANDS.fullmatch, dotted)):
            numbers |= {text: int(text.replace(".", "")) for text in dotted}
        words = {text for text, number in numbers.items() if number is None}
        _refuse_missing(sheet, columns, words, len(numbers), kind)
        as_written = any(map(_are_numbered_in_parts, texts))
        if as_written or words or not all(type(x) is int for x in numbers.values()):
            # Among words, 1e3 is more likely one of them than 1000.
            keys = {
                text: text if as_written or x is None or (words and text.isalnum()) else str(x)
                for text, x in numbers.items()
            }
            return _by_appearance(kind, keys, codes, texts)
        ids = [np.array([numbers[x] for x in own])[i] for i, own in zip(codes, texts, strict=True)]
    for column, own in zip(columns, ids, strict=True):
        why = (
            f"which is beyond ±{LARGEST_ID:,}; correct it, or make it a name with a letter in front"
        )
        sheet.refuse_cells(column, (own > LARGEST_ID) | (own < -LARGEST_ID), why)
    return _in_order(kind, ids)


def _in_order(kind: str, ids: list[np.ndarray]) -> tuple[list[np.ndarray], Labels]:
    import pandas as pd

    least, count = min(x.min() for x in ids), int(max(x.max() for x in ids)) + 1
    could_be_places = least == 0 and count <= len(ids) * len(ids[0])
    if could_be_places and np.any([np.bincount(x, minlength=count) for x in ids], 0).all():
        return ids, Labels(kind, None, count)
    places, order = pd.factorize(np.concatenate(ids), sort=True)
    return np.split(places, len(ids)), Labels(kind, [*map(str, order.tolist())], len(order))


def _by_appearance(
    kind: str, keys: dict[str, str], codes: tuple[np.ndarray, ...], texts: tuple[list[str], ...]
) -> tuple[list[np.ndarray], Labels]:
    """Texts with the same key are one, and the first is its name."""
    first: dict[str, tuple[int, str]] = {}
    places = [
        np.array([first.setdefault(keys[x], (len(first), x))[0] for x in own])[rows]
        for own, rows in zip(texts, codes, strict=True)
    ]
    return places, Labels(kind, [name for _, name in first.values()], len(first))


def _are_numbered_in_parts(texts: list[str]) -> bool:
    """Whether a column has 1.10 beside 1.9, or 1.000 beside 1. Its points then mark no decimals."""
    pairs = {".10": ".9", ".000": ""}
    others = {x.removesuffix(a) + b for a, b in pairs.items() for x in texts if x.endswith(a)}
    return not others.isdisjoint(texts)


def _refuse_missing(sheet: Sheet, columns: list[int], words: set[str], ids: int, kind: str) -> None:
    """A failed formula is never a name. "NA" may be one, but not where most are numbers."""
    missing = words & _MISSING - {"None"} if kind == "action" else words & _MISSING
    names = [word for word in words - missing if not word.isdigit()]
    wrong = {name for name in names if _FAILED_FORMULA.fullmatch(name)}
    wrong |= missing if 2 * len(names) < ids - len(missing) else set()
    for column in columns if wrong else ():
        is_wrong = [str(cell).strip() in wrong for cell in sheet.columns[column]]
        remedy = f"which stands for a missing value; fill in the {kind}, or delete the line"
        sheet.refuse_cells(column, is_wrong, remedy)

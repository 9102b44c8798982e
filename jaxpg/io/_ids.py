"""The states or actions of a new model, from the ids in a table's columns."""

import re

import numpy as np

from jaxpg.io._columns import distinct
from jaxpg.io._delimited import Sheet
from jaxpg.io._labels import Labels, as_number, shown

LARGEST_ID = 2**31 - 1
_MISSING = {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "None", "missing", r"\N"}
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}(\.[0-9]{3}){1,9}")  # where commas mark decimals
_FAILED_FORMULA = re.compile(r"#(N/A|N/D|NV|##+|[^a-z]{3,12}[!?])|Err:[0-9]{3}")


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
    for own in ids:
        _refuse_large(sheet, kind, own)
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


def _refuse_large(sheet: Sheet, kind: str, ids: np.ndarray) -> None:
    sheet.refuse(
        (ids > LARGEST_ID) | (ids < -LARGEST_ID),
        lambda row: (
            f"{kind} {shown(str(int(ids[row])))} is beyond the largest number, {LARGEST_ID:,}; "
            f"correct it, or make such numbers names by putting a letter in front."
        ),
    )

"""Numbers as spreadsheets show them: decimal commas, thousands, per cent, fractions and money."""

import math
import re

import numpy as np

from jaxpg.io._delimited import Sheet
from jaxpg.io._labels import shown

_OTHER = {".": ",", ",": "."}
# After a mark: not three digits; or before it four digits, none, or a lone zero.
_NOT_THOUSANDS = r"(?:(?!\d{3}(?!\d))|(?<=\d{4}.)|(?<!\d.)|(?<=(?<!\d)0.))"
_LOSS = re.compile(r"^\((.*)\)$|^([\d.,\s]+)-$")  # as accountants write a negative amount
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}\s'’])\d{{3}}(?:\1\d{{3}})*(?!\d)")
    for mark, other in _OTHER.items()
}


def numbers(
    sheet: Sheet, columns: list[int], decimal: str | None = None, *, empty: str = ""
) -> list[np.ndarray]:
    """The numbers in columns that share a decimal mark. `empty` stands in for an empty cell."""
    if all(sheet.columns[column].dtype != object for column in columns):
        return [sheet.columns[column].astype(float, copy=False) for column in columns]
    # One string for each column lets a search or replacement run at the speed of C.
    texts = ["\0".join(sheet.columns[column]) for column in columns]
    mark = decimal or _decimal_mark(sheet, columns, "\0".join(texts))
    return [_column(sheet, i, text, mark, empty) for i, text in zip(columns, texts, strict=True)]


def _decimal_mark(sheet: Sheet, columns: list[int], text: str) -> str:
    """The mark that some number shows to be decimal, as 0,5 does and 1,500 does not."""
    for mark in _OTHER:
        if re.search(re.escape(mark) + _NOT_THOUSANDS, text):
            return mark
    if twice := re.search(r"([.,])\d{3}[.,]", text):
        return _OTHER[twice[1]]
    for mark in ",." if sheet.separator == ";" else ",":
        why = (
            f"in which {mark!r} may mark decimals or thousands; write the number another way, or "
            "give the decimal mark with decimal='MARK' (--decimal MARK in a command)"
        )
        for column in columns if mark in text else ():
            sheet.refuse_cells(column, [mark in cell for cell in sheet.columns[column]], why)
    return "."


def _column(sheet: Sheet, column: int, text: str, mark: str, empty: str) -> np.ndarray:
    cells = sheet.columns[column]
    if _OTHER[mark] not in text:
        try:
            plain = cells if mark == "." else np.array(text.replace(",", ".").split("\0"), object)
            if not np.isnan(values := plain.astype(float)).any():
                return values
        except ValueError:
            pass
    # Only one currency is dropped, so that a column that mixes two is refused.
    currency = found[0] if (found := re.search("[$€£¥₹]", text)) else ""
    known = {x: parse_number(_without(currency, x.strip() or empty), mark) for x in set(cells)}
    sheet.refuse(
        [known[cell] is None for cell in cells],
        lambda row: (
            f"{sheet.title(column)} holds {shown(cells[row])}, which is not a number; "
            f"write it like 0{mark}25, 25% or 1/4."
            if cells[row].strip()
            else f"{sheet.title(column)} is empty; write a number, such as 0, or delete the line."
        ),
    )
    return np.array([known[cell] for cell in cells], float)


def _without(currency: str, cell: str) -> str:
    """The accounting format shows zero as "$ -". A dash alone may mean that nothing is known."""
    amount = cell.replace(currency, "", 1)
    return "0" if amount != cell and amount.strip() == "-" else amount


def parse_number(cell: str, mark: str = ".") -> float | None:
    text = cell.strip().replace("−", "-").replace("．", ".").replace("∞", "inf")
    if text.endswith((")", "-")):
        text = _LOSS.sub(r"-\1\2", text)
    if text.startswith(("-", "+")):
        text = text[0] + text[1:].lstrip()
    if grouped := _GROUPED[mark].match(text):
        text = grouped[0].replace(grouped[1], "") + text[grouped.end() :]
    if _OTHER[mark] in text:
        return None
    if text.endswith("%"):
        text = f"{text[:-1].rstrip()}e-2"
    above, slash, below = text.replace(",", ".").partition("/")
    try:
        value = float(above) / float(below) if slash else float(above)
    except (ValueError, ZeroDivisionError):
        return None
    return None if math.isnan(value) else value

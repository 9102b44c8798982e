"""Delimited text as people save it: where the header is, what separates cells, and which line."""

import codecs
import csv
import io
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from jaxpg._display import counted
from jaxpg.io._labels import listing, shown
from jaxpg.io._memory import check_fits

Row = list[str]
Score = Callable[[Row, list[Row]], int]

SUFFIXES = (".csv", ".tsv", ".txt")
HEADER_LINES = 100
SEPARATORS = "\t;,| "
_THOUSAND = re.compile(rb"\.000(?!\d)")
_BYTES_PER_BYTE, _BYTES_PER_CELL = 8, 64
_LONGEST_LINE, _MOST_SCORED, _BLOCK = 10**6, 1000, 2**17


def heading(cell: str) -> str:
    """A column's name without letter case, spaces, punctuation or a unit in brackets."""
    return re.sub(
        r"\((?!from\)|to\)|next\))[^(]*\)|\[[^[]*\]|[^\w']|_", "", cell.casefold().replace("’", "'")
    )


class Sheet:
    """The cells of a file by column, without its titles, comments and empty rows.

    Args:
        score: how much a row looks like the header, given the rows below it. If none scores,
            `header` is empty.
        separators: those that a file without a header may use.
    """

    def __init__(self, path: Path, score: Score, separators: str = SEPARATORS) -> None:
        self.path, self._data = path, _content(path)
        self._head = [*islice(io.BytesIO(self._data), HEADER_LINES)]
        self._lines = [line[:_LONGEST_LINE].decode(errors="ignore") for line in self._head]
        self.header: Row = []
        self.titles: dict[int, str] = {}  # for messages, of columns that the file does not have
        self.below: list[Row] = []  # the first rows under the header
        if not self.find_header(score):
            self._top = next((i for i, x in enumerate(self._lines) if not _is_comment([x])), 0)
            line = self._lines[self._top].strip()
            self.separator = next((mark for mark in separators if mark in line), ",")
            self.first_row = _cells(self._lines[self._top :], self.separator)
            self._start = self._top

    def find_header(self, score: Score) -> bool:
        """Take the row that scores most, and the first among equals, if any scores at all."""
        best = (False, 0)
        for separator in SEPARATORS:
            tops = [i for i, x in enumerate(self._lines) if separator in x or separator == ","]
            rows = [_cells(self._lines[top:], separator) for top in tops]
            lines = [*zip(tops, rows, strict=True)]
            filled = [(top, row) for top, row in lines if not _is_comment(row)]
            for top, cells in lines:
                below = [row for line, row in filled if line > top and row != cells]
                if self._lines[top].startswith("# "):  # as numpy.savetxt writes it
                    cells = _cells([self._lines[top][2:]], separator)
                quoted = self._lines[min(top + 1, tops[-1])].startswith('"')
                cells = _with_corner(cells, below, quoted, separator)
                points = score(cells[:_MOST_SCORED], below)
                # Spaces come last, since a title may hold the same words as the header.
                if points and (separator != " ", points) > best:
                    best, self._top, self.separator = (separator != " ", points), top, separator
                    self.header = self.first_row = cells
                    self.below = below
        if best[1]:
            reader = _reader(self._lines[self._top :], self.separator)
            next(reader)
            self._start = self._top + reader.line_num
        return bool(best[1])

    def read(
        self, ids: Collection[int] = (), amounts: Collection[int] = (), decimal: str | None = None
    ) -> None:
        """Split the rows into `columns`. It is a step of its own, so that a header fails first.

        Columns hold text. But for speed, those of `ids` hold integers, and all those of `amounts`
        numbers, where that loses nothing.
        """
        if not (width := len(self.first_row)):
            raise self.header_error("this is not the start of a table; give a CSV or TSV file.")
        cells = (self._data.count(b"\n") + 1) * (width + 1)
        check_fits(f"Reading {self.path}", cells * _BYTES_PER_CELL, "use a smaller file")
        typed = {*amounts, *(() if not ids or _has_padded_numbers(self._data) else ids)}
        if decimal == self.separator:
            typed -= {*amounts}
        mark = decimal or ("," if self.separator == ";" else ".")
        # The first lines show most columns of text, which saves parsing the file twice.
        for rows in (HEADER_LINES, None, None)[not typed :]:
            *self._table, beyond = self._parse(typed, mark, rows)
            wrong = {i for i in typed.intersection(ids) if not self._make_whole(i, mark)}
            values = [self._table[i] for i in typed.intersection(amounts)]
            if not _are_plain(values, is_sure=bool(decimal) or mark == "."):
                wrong |= {*amounts}
            if not wrong and rows is None:
                break
            typed -= wrong
        self._rows, self.columns, self._data = np.arange(len(beyond)), [*self._table], b""
        if not typed:
            self.keep(self._are_data(beyond))
        if not self._rows.size:
            raise ValueError(f"{self.path} has no rows of data; it may be cut short.")
        if "".join(map(str, beyond.categories)).strip():
            is_wide = [bool(str(cell).strip()) for cell in beyond[self._rows]]
            self.refuse(is_wide, lambda _: self._too_wide())

    def keep(self, wanted: np.ndarray) -> None:
        self._rows, self.columns = self._rows[wanted], [x[wanted] for x in self.columns]

    def find(self, headings: Collection[str], remedy: str = "rename one") -> int | None:
        """The place of the column that has one of these names."""
        found = [i for i, name in enumerate(self.header) if heading(name) in headings]
        if len(found) > 1:
            names = listing([self.header[i] for i in found])
            raise self.header_error(f"the columns {names} mean the same; {remedy}.")
        return found[0] if found else None

    def title(self, column: int) -> str:
        named = self.header and self.header[column]
        usual = f"column {shown(self.header[column]) if named else column + 1}"
        return self.titles.get(column, usual)

    def line(self, row: int) -> int:
        """The line of the file on which a row starts. A quoted cell may span several."""
        above = self._rows[row]
        breaks = sum("".join(x[:above]).count("\n") for x in self._table if x.dtype == object)
        return int(self._start + 1 + above + breaks)

    def error(self, row: int, message: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.line(row)}: {message}")

    def header_error(self, message: str) -> ValueError:
        return ValueError(f"{self.path}, line {self._top + 1}: {message}")

    def refuse(self, wrong: Sequence[bool] | np.ndarray, message: Callable[[int], str]) -> None:
        """Raise `message(row)` for the first row that is wrong, if there is one."""
        if (rows := np.flatnonzero(wrong)).size:
            others = len(np.unique(self._rows[rows])) - 1
            more = f" The same holds on {counted(others, 'more line')}." if others else ""
            raise self.error(row := int(rows[0]), message(row) + more)

    def refuse_cells(self, column: int, wrong: Sequence[bool] | np.ndarray, why: str) -> None:
        title, cells = self.title(column), self.columns[column]
        self.refuse(wrong, lambda row: f"{title} holds {shown(str(cells[row]).strip())}, {why}.")

    def _parse(self, typed: set[int], mark: str, rows: int | None) -> list:
        """The columns, and one more for any cells beyond them."""
        import pandas as pd

        width, body = len(self.first_row), io.BytesIO(self._data)
        body.seek(sum(map(len, self._head[: self._start])))
        if len(_cells(self._lines[self._start :], self.separator)) > width + 1:
            # pandas would make an index of the surplus.
            raise ValueError(f"{self.path}, line {self._start + 1}: {self._too_wide()}")
        is_exact = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
        try:
            with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
                table = pd.read_csv(
                    body,
                    sep=r"\s+" if self.separator == " " else self.separator,
                    names=range(width + 1),
                    dtype={i: object for i in range(width) if i not in typed} | {width: "category"},
                    decimal=mark if typed and mark != self.separator else ".",
                    nrows=rows,
                    na_filter=False,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    **{} if is_exact else {"float_precision": "round_trip"},
                )
        except pd.errors.ParserError as error:
            found = re.search(r"(line|row) (\d+)", str(error))
            where = f", line {self._start + int(found[2]) + (found[1] == 'row')}" if found else ""
            unclosed = "a quotation mark is never closed; close it, or copy the whole file again."
            cause = unclosed if "EOF" in str(error) else self._too_wide()
            raise ValueError(f"{self.path}{where}: {cause}") from None
        return [*(table[column].to_numpy() for column in range(width)), table[width].array]

    def _make_whole(self, column: int, mark: str) -> bool:
        """Whether a column holds integers, after 7.0 is made 7. But 1.000 may mean 1000."""
        values = self._table[column]
        is_small = values.dtype.kind == "f" and mark == "." and (abs(values) < 2**53).all()
        if is_small and (values == values.round()).all() and not _THOUSAND.search(self._data):
            self._table[column] = values.astype(np.int64)
        return self._table[column].dtype.kind == "i"

    def _are_data(self, beyond: Sequence[str]) -> np.ndarray:
        """Which rows are neither empty, nor comments, nor the header again."""
        named = next((i for i, name in enumerate(self.header) if name), 0)
        first, repeated = self._table[named].tolist(), self.first_row[named]
        kept = np.ones(len(first), bool)
        for row in [i for i, x in enumerate(first) if x < "$" or x == repeated or x.isspace()]:
            cells = [column[row].strip() for column in self._table]
            kept[row] = not _is_comment([*cells, str(beyond[row])]) and cells != self.header
        return kept

    def _too_wide(self) -> str:
        return (
            f"there are more cells than the {len(self.first_row)} on line {self._top + 1}; put "
            f"double quotes around a name or number that contains {self.separator!r}."
        )


def _content(path: Path) -> bytes:
    """UTF-8 with plain line ends. It stays in bytes, which is what the parser takes."""
    check_fits(f"Reading {path}", path.stat().st_size * _BYTES_PER_BYTE, "use a smaller file")
    remedy = 'save it as UTF-8, which spreadsheets call "CSV UTF-8"'
    data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text; {remedy}.") from None
    if b"\0" in data:
        line = data.count(b"\n", 0, data.index(0)) + 1
        raise ValueError(f"{path}, line {line}: a zero byte is not text; {remedy}.")
    if not data or data.isspace():
        raise ValueError(f"{path} is empty; save it again.")
    return data.rstrip(b"\n") if data.endswith(b"\n\n") else data


def _has_padded_numbers(data: bytes) -> bool:
    """Whether a cell may be like +7 or 007, which is a name. A regular expression is too slow."""
    codes, has_plus = np.frombuffer(data, np.uint8), b"+" in data
    for block in (codes[start : start + _BLOCK + 2] for start in range(0, len(codes), _BLOCK)):
        before, first, second = block[:-2], block[1:-1], block[2:]
        found = (first == ord("0")) & (second - ord("0") < 10)
        if has_plus:  # but not in an exponent, after "e" or "E"
            found &= before != ord("+")
            found |= (first == ord("+")) & (before | 32 != ord("e"))
        if (found & (before - ord("-") > ord("9") - ord("-"))).any():
            return True
    return False


def _are_plain(columns: list[np.ndarray], is_sure: bool) -> bool:
    """Whether all are numbers. If the decimal mark was guessed, one like 0,5 must confirm it."""
    if any(x.dtype.kind not in "if" or np.isnan(x).any() for x in columns):
        return False
    floats = [abs(x) for x in columns if x.dtype.kind == "f" and not is_sure]
    return not floats or any(((x > 0) & (x < 1)).any() for x in floats)


def _with_corner(header: Row, below: list[Row], quoted: bool, separator: str) -> Row:
    """The header, with a cell above the names of the rows if it has none, as in R's write.table."""
    width = len(header) - (header[-1:] == [""])  # a spreadsheet fills it up at the wrong end
    is_short = all(any(x[width : width + 1]) and not any(x[width + 1 :]) for x in below)
    if not (header and below and is_short):
        return header
    names = [row[0] for row in below]
    # Between commas, one cell more in each row may come from a decimal comma instead.
    counts = separator != "," and names[0] in ("0", "1")
    counts = counts and names == [str(int(names[0]) + i) for i in range(len(names))]
    is_sure = header[0] in names or (width == len(header) and (quoted or counts))
    return ["", *header[:width]] if is_sure and len({*names}) == len(names) else header


def _reader(lines: list[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _cells(lines: list[str], separator: str) -> Row:
    """The first row in `lines`."""
    try:
        cells: Row = next(_reader(lines, separator), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells if cell or separator != " "]


def _is_comment(cells: Row) -> bool:
    """Whether a row is empty, or its only cell starts with "# "."""
    return not any(cells[1:]) and "".join(cells[:1]).strip()[:2] in ("", "#", "# ")

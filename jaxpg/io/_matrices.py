"""Transition matrices with the names of states on their rows and columns."""

import re
from collections import Counter

import numpy as np

from jaxpg.io._columns import COUNTS, HEADINGS, REMARKS, ROUNDING, distinct, refuse_repeats
from jaxpg.io._delimited import Row, Sheet, heading
from jaxpg.io._labels import listing, loosely, shown
from jaxpg.io._numbers import numbers

_MARGIN = re.compile(r"all|(grand|row|column)?(total|sum)s?")
_AMOUNT = re.compile(r"\W*(\d|$)")


def row_names(header: Row, below: list[Row]) -> tuple[int, int]:
    """How many headings also name a row of numbers, and the column that holds those names."""
    best = (0, 0)
    for column in {*range(len(header))[:3], *range(len(header))[-1:]}:
        corner = heading(header[column])
        if (corner and _AMOUNT.match(header[column])) or corner in HEADINGS["action"]:
            continue
        rows = [row for row in below if len(row) > column and row[column]]
        names = {loosely(row[column]) for row in rows}
        shared = [i for i, x in enumerate(_keys(header, names)) if i != column and x in names]
        cells = [x for row in rows[:3] for i in shared for x in row[i : i + 1]]
        if 2 * sum(bool(_AMOUNT.match(x)) for x in cells) > len(cells) and any(cells):
            best = max(best, (len({header[i] for i in shared}), column))
    return best


def melt(sheet: Sheet, roles: dict[str, int], decimal: str | None) -> dict[str, int]:
    """Make the sheet an edge list, with the same lines for errors, and give its columns."""
    state, header = roles["state"], sheet.header
    others = [i for i, x in enumerate(header) if x and i not in roles.values()]
    # What stands before the names of the rows is no entry, unless they come last.
    entries = [i for i in others if i > state] or others
    paid = [roles[role] for role in ("reward", "cost") if role in roles]
    sheet.read((), entries + paid, decimal)
    for column in [i for i, x in enumerate(header) if i > state and not x]:
        if "".join(sheet.columns[column]).strip():
            raise sheet.header_error(
                f"{sheet.title(column)} has no heading; add one, or delete it."
            )
    texts = distinct(sheet, state, optional=True)[1]
    own = {loosely(text): text for text in texts}
    keys = _keys(header, {*own})
    entries = [i for i in entries if keys[i] in own or not REMARKS.fullmatch(heading(header[i]))]
    sheet.keep(np.any([sheet.columns[i] != "" for i in entries + paid], 0))  # without footnotes
    values = numbers(sheet, entries + paid, decimal, empty="0")
    for column in paid:
        distinct(sheet, column)  # refuses an empty cell
        sheet.columns[column] = values.pop()
    sizes = {i for i in entries if keys[i] in COUNTS - own.keys()}
    matrix, entries = _without_margins(sheet, state, np.stack(values, 1), entries, sizes)
    _check_columns(sheet, matrix, entries, [keys[i] in own for i in entries])
    _check_rows(sheet, roles, matrix, [header[i] for i in others if keys[i] not in own])
    # A heading takes the spelling of its row, unless some rows differ in nothing else.
    spelling = own if len(own) == len(texts) else {}
    names = np.array([spelling.get(keys[i], header[i]) for i in entries], object)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise sheet.header_error(f"state {shown(repeated[0])} heads two columns; rename one.")
    listed = matrix != 0
    listed[0] = listed[:, 0] = True  # so that no state is lost
    rows, places = np.nonzero(listed)
    sheet.columns = [sheet.columns[i] for i in roles.values()]
    sheet.keep(rows)
    sheet.columns += [names[places], matrix[listed]]
    sheet.header = [*(header[i] for i in roles.values()), "next state", "probability"]
    sheet.titles = {len(roles): "the header", len(roles) + 1: "the matrix"}
    return {role: i for i, role in enumerate([*roles, "next_state", "probability"])}


def _keys(header: Row, names: set[str]) -> Row:
    """The headings as `loosely` leaves them, or the names that R made into X1 or out.of.work."""
    keys = [*map(loosely, header)]
    by_r = {_as_in_r(name): name for name in sorted(names - {*keys})}
    return [by_r.get(_as_in_r(x), x) if x[:1].isalpha() and x not in names else x for x in keys]


def _as_in_r(key: str) -> str:
    """What `make.names` keeps of a name. It also has V1 for 1, and X.1 for -1."""
    return re.sub(r"(?<!^x)\.", "", re.sub(r"\W", ".", re.sub(r"^v(?=\d)|^(?=[\W\d])", "x", key)))


def _without_margins(
    sheet: Sheet, state: int, matrix: np.ndarray, entries: list[int], sizes: set[int]
) -> tuple[np.ndarray, list[int]]:
    """A column named "Total" or "All" is a state unless it holds the totals. So is such a row.

    The columns `sizes`, which have no row and are named like "n", may hold totals of counts.
    """
    named = [i for i, x in enumerate(entries) if _MARGIN.fullmatch(heading(sheet.header[x]))]
    counted = [i for i, x in enumerate(entries) if x in sizes and matrix[:, i].max(initial=0) > 1]
    totals = [i for i in named + counted if np.allclose(2 * matrix[:, i], matrix.sum(1), ROUNDING)]
    if {*named} <= {*totals}:
        kept = np.array([not _MARGIN.fullmatch(heading(x)) for x in sheet.columns[state]])
        sheet.keep(kept)
        matrix = matrix[kept]
    return np.delete(matrix, totals, 1), np.delete(entries, totals).tolist()


def _check_columns(sheet: Sheet, matrix: np.ndarray, entries: list[int], have_rows: list) -> None:
    """Rescaling would make a state of a column of sample sizes or utilities beside the matrix."""
    square = matrix[:, have_rows]
    for one in (1, 100) if (square % 1).any() else ():
        if np.allclose(square.sum(1), one, 2e-3) and not np.allclose(matrix.sum(1), one, ROUNDING):
            extra = [sheet.header[i] for i, x in zip(entries, have_rows, strict=True) if not x]
            raise sheet.header_error(
                f"the rows sum to {one} without {listing(extra)}, which no row is named for; "
                "delete such columns, or choose one with reward='NAME' or cost='NAME' (--reward or "
                "--cost NAME)."
            )


def _check_rows(sheet: Sheet, roles: dict[str, int], matrix: np.ndarray, others: Row) -> None:
    """Each state has one row for an action, and the matrix is not transposed."""
    if not matrix.size:
        raise sheet.header_error("this matrix has nothing but totals; add its rows and columns.")
    states, names = distinct(sheet, roles["state"])
    actions = distinct(sheet, roles["action"])[0] if "action" in roles else 0
    remedy = f". If one of {listing(others)} is the action, choose it with action='NAME' (--action)"
    refuse_repeats(
        sheet,
        actions * len(names) + states,
        lambda row: f"the row of state {shown(names[states[row]])}",
        "keep one" + remedy * bool(others),
    )
    by_column, by_row = (np.allclose(matrix.sum(axis), 1, rtol=ROUNDING) for axis in (0, 1))
    if by_column and not by_row and (matrix % 1).any():
        raise sheet.header_error(
            "the columns sum to 1, but the rows do not; transpose the matrix, so that each row "
            "gives the next states of one state."
        )

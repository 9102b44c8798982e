"""The layouts of a model as a table: an edge list, or a matrix, which is turned into one."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxpg.io._columns import COUNTS, HEADINGS, REMARKS, ROUNDING, distinct, refuse_repeats
from jaxpg.io._delimited import HEADER_LINES, Row, Sheet, heading
from jaxpg.io._labels import listing, loosely, shown
from jaxpg.io._numbers import numbers

Columns = dict[str, int]

_SHARES = COUNTS | {"proportion"}
# Headings that have their role only if no usual one does.
_SECOND_CHOICES = {
    "state": {"obs", "observation"},
    "next_state": {"nextobs", "nextobservation", "obsnext", "s2"},
    "probability": _SHARES,
    "done": {"done", "dones", "isdone", "terminal", "terminals", "isterminal", "isfinal"}
    | {"ended", "finished", "gameover", "episodedone", "episodeend", "endofepisode"}
    | {"episodeover", "absorbing"},
}
# Headings that, in a log of steps, cannot be a role under another name.
_LOGGED = re.compile(
    "(ep|episode|trajectory|trial|run|seed|info|user|customer|patient|subject|"
    "t|time|step|timestep|timestamp|date|day|week|month|year|period)(id|s)?"
)
_PAYMENT = re.compile("cost|expense|income|payoff|profit|revenue|reward")
_EITHER = "reward='NAME' to maximise it or cost='NAME' to minimise it (--reward or --cost NAME)"
_MARGIN = re.compile(r"all|(grand|row|column)?(total|sum)s?")
_AMOUNT = re.compile(r"\W*(\d|$)")


def read_layout(
    path: Path, chosen: dict[str, str], decimal: str | None, normalize: bool
) -> tuple[Sheet, Columns, bool]:
    """The cells as an edge list, the column of each role that has one, and whether it was a matrix.

    `chosen` has the headings that options give to some roles.
    """
    if {"reward", "cost"} <= chosen.keys():
        raise ValueError("reward and cost both name a column; choose one.")
    wanted = {role: words | _SECOND_CHOICES.get(role, set()) for role, words in HEADINGS.items()}
    wanted |= {role: {heading(name)} for role, name in chosen.items()}

    def score(cells: Row, _: list[Row]) -> int:
        found = set(map(heading, cells))
        return count if (count := sum(bool(found & x) for x in wanted.values())) > 1 else 0

    sheet = Sheet(path, score)
    is_list = {*chosen} & {"next_state", "probability"} or _heads_list(sheet, wanted["next_state"])
    if not is_list and sheet.find_header(lambda *rows: row_names(*rows)[0]):
        state = row_names(sheet.header, sheet.below)[1]
        names = [row[state] for row in sheet.below if len(row) > state]
        roles = _roles(sheet, chosen, ["action", "reward", "cost"], [*names, "a", "r"])
        return sheet, melt(sheet, roles | {"state": state}, decimal), True
    if not sheet.header:
        raise sheet.header_error(
            f"found {listing(sheet.first_row)}, and no header in the first {HEADER_LINES} lines; "
            "add one like state,action,next_state,probability,reward, or give your columns' "
            "names with the options of those names. A matrix needs the names of its states on "
            "both its rows and its columns."
        )
    columns = _roles(sheet, chosen, HEADINGS)
    _refuse_doubts(sheet, columns, chosen, normalize)
    amounts = {columns[role] for role in ("probability", "reward", "cost") if role in columns}
    sheet.read({*range(len(sheet.header))} - amounts, amounts, decimal)
    return sheet, columns, False


def _heads_list(sheet: Sheet, headings: set[str]) -> bool:
    """Whether a column holds next states. In a matrix, "to" may be a title and "next" a state."""
    found = {x for x in sheet.header if heading(x) in headings} - {row[0] for row in sheet.below}
    width = len(sheet.header) - next((i for i, x in enumerate(sheet.header[::-1]) if x), 0)
    return bool(found and sheet.below) and not any(sheet.below[0][width:])


def _roles(
    sheet: Sheet, chosen: dict[str, str], roles: Iterable[str], taken: Iterable[str] = ()
) -> Columns:
    """The columns that were chosen, and those of `roles` with usual headings, unless `taken`."""
    columns: Columns = {}
    for role, name in chosen.items():
        exact = sheet.header.count(name) == 1
        column = sheet.header.index(name) if exact else sheet.find({heading(name)})
        if column is None or column in columns.values():
            raise _missing(sheet, f"{shown(name)} for {role}", "give each role a column of its own")
        columns[role] = column
    settled = {*chosen, "reward", "cost"} if chosen.keys() & {"reward", "cost"} else {*chosen}
    taken = {heading(name) for name in (*chosen.values(), *taken)}
    for role in [role for role in roles if role not in settled]:
        for words in (HEADINGS[role], _SECOND_CHOICES.get(role, set())):
            column = sheet.find(words - taken, f"choose one with {_option(role)}")
            if column is not None:
                columns[role] = column
                break
    if {"reward", "cost"} <= columns.keys():
        raise _several_payments(sheet, [sheet.header[columns[x]] for x in ("reward", "cost")])
    return columns


def _refuse_doubts(sheet: Sheet, columns: Columns, chosen: dict[str, str], normalize: bool) -> None:
    """A column may be left out only if no other could be that column under another name."""
    others = [x for i, x in enumerate(sheet.header) if i not in columns.values()]
    others = [x for x in others if not REMARKS.fullmatch(heading(x))]
    paid = [sheet.header[columns[role]] for role in ("reward", "cost") if role in columns]
    amounts = paid + [title for title in others if _PAYMENT.search(heading(title))]
    if len(amounts) > 1 and not chosen.keys() & {"reward", "cost"}:
        raise _several_payments(sheet, amounts)
    if "probability" in columns:
        others = [x for x in others if heading(x) not in _SHARES - {"weight"}]
    elif paid or normalize:  # or else a time may be the cost
        others = [x for x in others if not _LOGGED.fullmatch(heading(x))]
    for role in ("state", "next_state", *("reward", "probability", "action") * bool(others)):
        if role not in columns and not (role == "reward" and paid):
            name = "reward or cost" if role == "reward" else role.replace("_", " ")
            remedy = f"add one, or choose one with {_EITHER if role == 'reward' else _option(role)}"
            if role not in ("state", "next_state"):
                remedy += f". To do without it, delete the unused {listing(others)}"
            raise _missing(sheet, f"for the {name}", remedy)


def _missing(sheet: Sheet, name: str, remedy: str) -> ValueError:
    found = listing([title for title in sheet.header if title])
    return sheet.header_error(f"there is no column {name} among {found}; {remedy}.")


def _several_payments(sheet: Sheet, titles: list[str]) -> ValueError:
    return sheet.header_error(
        f"the columns {listing(titles)} may each hold rewards or costs; combine them in one, "
        f"or choose one with {_EITHER}."
    )


def _option(role: str) -> str:
    return f"{role}='NAME' (--{role.replace('_', '-')} NAME in a command)"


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

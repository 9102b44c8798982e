"""The layouts of a model as a table: an edge list, or a matrix, which is turned into one."""

import re
from collections.abc import Iterable
from pathlib import Path

from jaxpg.io._columns import COUNTS, HEADINGS, REMARKS
from jaxpg.io._delimited import HEADER_LINES, Row, Sheet, heading
from jaxpg.io._labels import listing, shown
from jaxpg.io._matrices import melt, row_names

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

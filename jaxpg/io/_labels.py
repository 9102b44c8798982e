"""Finding states and actions by the names or numbers that users write, and quoting them back."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from jaxpg._display import spelt_out
from jaxpg.models._alignment import Axis, aligned, flags_states
from jaxpg.models._arguments import terminal_flags
from jaxpg.models._model import Model
from jaxpg.models._tables import check_single

# 7, 7.0, 7,0 or 7e+00, but not 007.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+|,0+)?([eE][+-]?[0-9]{1,2})?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}(,[0-9]{3}){1,9}")
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# Where a cell starts, or would under another separator, with what a spreadsheet runs as a formula.
_FORMULA = re.compile(
    r"""^(?=')|(?:^|(?<=[,;|]))(?!\s*-[0-9.]+[])]*(?:[,;|]|$))(?=[\s"]*[-=+@＝＋－＠])"""
)
_LISTED, _LONGEST, _COMPARED = 8, 60, 2000


def as_number(text: str) -> int | float | None:
    """The number that an id spells. A whole one is an `int`."""
    if text.isascii() and text.isdigit() and text[0] != "0" and len(text) < 100:
        return int(text)
    if "," in text and _THOUSANDS.fullmatch(text):
        return int(text.replace(",", ""))
    if not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else float(number)


def loosely(name: str) -> str:
    """What is left of a name without letter case, spaces and the spelling of a number."""
    text = "".join(unicodedata.normalize("NFKC", name).casefold().split())
    if text.isascii() and (text[:1].isalpha() or (text.isdigit() and text[0] != "0")):
        return text
    text = re.sub(r"^\+?0*(?=[0-9])|[\u200b-\u200f\ufeff]", "", text)
    if (number := as_number(text)) is None:
        return text
    return f"{number:.12g}" if isinstance(number, float) else str(number)


def as_text(name: str) -> str:
    """A name for a table: with control characters spelt out, and apostrophes against formulas."""
    return _FORMULA.sub("'", _CONTROL.sub(lambda found: spelt_out(found[0]), name))


def shown(name: str) -> str:
    """A user's text for a message: short, and with control characters escaped."""
    if re.fullmatch("0|-?[1-9][0-9]{0,30}", name):
        return name
    return repr(name if len(name) <= _LONGEST else f"{name[:_LONGEST]}…")


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(map(shown, names[:_LISTED])) + more


def lookalike(text: str, names: Sequence[str], likeness: float = 0.75) -> str | None:
    """The name that `text` may be a misspelling of. Numbers that look alike are no sign of one."""
    close = difflib.get_close_matches(text[:_LONGEST], names[:_COMPARED], 1, likeness)
    return close[0] if close and not close[0].isdigit() else None


class Labels:
    """The states or the actions of a model. Without names, their numbers serve as names."""

    def __init__(self, kind: str, names: Sequence[str] | None, count: int) -> None:
        self.kind, self.given, self.count = kind, names, count

    @cached_property
    def names(self) -> Sequence[str]:
        return self.given or [str(number) for number in range(self.count)]

    def __getitem__(self, number: Any) -> str:
        return f"{self.kind} {shown(self.names[number])}"

    def listed(self, flags: np.ndarray) -> str:
        numbers = np.flatnonzero(flags).tolist()
        return listing([self.given[i] if self.given else str(i) for i in numbers])

    def several(self, numbers: np.ndarray) -> str:
        return f"{self.kind}{'s' * (len(numbers) > 1)} {listing([self.names[i] for i in numbers])}"

    def find(self, label: Any) -> int | None:
        text = str(label)
        # An apostrophe is how a table keeps a spreadsheet from running a name as a formula.
        for spelling in (text, text.removeprefix("'"), text.strip()):
            if spelling in self._exact:
                return self._exact[spelling]
        return self._loose.get(loosely(text.removeprefix("'")))

    def unknown(self, label: Any) -> str:
        close = lookalike(str(label), self.names, 0.6)
        guess = close and f"did you mean {shown(close)}?"
        known = listing(self.names) if self.given else f"0 to {self.count - 1}"
        return f"there is no {self.kind} {shown(str(label))}; {guess or f'use one of {known}.'}"

    def numbers(self, labels: Any, argument: str = "") -> np.ndarray:
        """The numbers of one label or several."""
        several = isinstance(labels, Iterable) and getattr(labels, "ndim", None) != 0
        labels = list(labels) if several and not isinstance(labels, str) else [labels]
        found = [self.find(label) for label in labels]
        if None in found:
            message = self.unknown(labels[found.index(None)])
            raise ValueError(f"{argument}: {message}" if argument else message)
        return np.array(found, int)

    @cached_property
    def _exact(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @cached_property
    def _loose(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        for number, key in enumerate(map(loosely, self.names)):
            found[key] = None if key in found else number
        # Where some names are numbers, a number must never stand for a position.
        if not any(isinstance(as_number(key), int) for key in found):
            found |= {str(number): number for number in range(self.count)}
        return found


def states_of(mdp: Model) -> Labels:
    check_single(mdp)
    return Labels("state", mdp.state_names, mdp.num_states)


def actions_of(mdp: Model) -> Labels:
    return Labels("action", mdp.action_names, mdp.num_actions)


def named_start(initial: Any, states: Labels) -> Any:
    """The constructor's `initial`, from a state, probabilities by state, or an array.

    The commands give a function of `states` instead, here and to `named_ends`.
    """
    if callable(initial):
        return initial(states)
    if isinstance(initial, Mapping):
        return np.bincount(states.numbers(initial, "initial"), [*initial.values()], states.count)
    if initial is None or np.ndim(initial):
        return aligned("initial", initial, Axis("state", states.count, states.given), partial=True)
    return int(states.numbers([initial], "initial")[0])


def named_ends(terminal: Any, states: Labels) -> np.ndarray:
    """One flag for each state, from states, or from flags in order or by state."""
    if callable(terminal):
        return np.isin(np.arange(states.count), terminal(states))
    if isinstance(terminal, Mapping):
        if not {*terminal.values()} <= {0, 1}:
            raise ValueError(
                "terminal holds values other than True and False; list the states alone, and to "
                "pay a reward in one, give it a row and pass terminal_rewards='paid'."
            )
        terminal = {state for state, flag in terminal.items() if flag}
    array = np.asarray(terminal)
    flags = array.shape == (states.count,) and array.dtype.kind in "iuf" and set(array) <= {0, 1}
    if terminal is None or array.dtype == bool or flags or flags_states(terminal, states.count):
        return terminal_flags(terminal, (), states.count, states.given)
    return np.isin(np.arange(states.count), states.numbers(terminal, "terminal"))

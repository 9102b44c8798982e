"""Making the probabilities of each state and action sum to 1, or saying why they do not."""

from dataclasses import dataclass

import numpy as np

from jaxpg.io._columns import COUNTS, ROUNDING, check_sums, distinct
from jaxpg.io._delimited import Sheet, heading
from jaxpg.io._labels import Labels, lookalike
from jaxpg.io._misspellings import digits, spelling
from jaxpg.models._model import Edges

NORMALIZE = "use normalize=True (--normalize in a command)"


@dataclass
class RowSums:
    """The total weight of each state and action, for a table whose rows are `edges`.

    Attributes:
        checked: which rows count. Those of terminal states and forbidden actions do not.
    """

    sheet: Sheet
    columns: dict[str, int]
    edges: Edges
    states: Labels
    actions: Labels
    checked: np.ndarray

    def __post_init__(self) -> None:
        self._pairs = self.edges.state * self.actions.count + self.edges.action
        self._weights = self.edges.probability * self.checked
        size = self.states.count * self.actions.count
        self._totals = np.bincount(self._pairs, self._weights, size)

    def check(self, normalize: bool) -> tuple[np.ndarray | None, list[str]]:
        """Refuse wrong sums, or what rescaling would hide. Returns any counts, and notes."""
        if not normalize:
            longest = int(np.bincount(self._pairs).max())
            check_sums(self.sheet, self._pairs, self._weights, longest, self._place, self._remedy)
            return None, []
        counts, totals = self._totals.reshape(self.states.count, -1), self._totals[self._pairs]
        if "probability" not in self.columns:
            return counts.astype(int), []
        errors = [abs(totals / one - 1) * (totals > 0) for one in (1, 100)]
        error = min(errors, key=np.mean)
        title = heading(self.sheet.header[self.columns["probability"]])
        are_counts = not (self._weights % 1).any() and (title in COUNTS or error.max() > ROUNDING)
        if (wrong := (error > ROUNDING) | are_counts).any():
            row = int(wrong.argmax())
            if cause := self._unused_column(wrong) or (not are_counts and self._twin(row)):
                raise self.sheet.error(row, f"for {self._place(row)}, {cause}.")
        if are_counts or not wrong.any():
            return counts.astype(int) if are_counts else None, []
        row = int(error.argmax())
        return None, [
            f"the probabilities of {self._place(row)} (line {self.sheet.line(row)}) were rescaled "
            f"from a sum of {totals[row]:.6g}, which is more than rounding explains; look for a "
            "missing or repeated line"
        ] * (title not in COUNTS)

    def _place(self, row: int) -> str:
        action = f", {self.actions[self.edges.action[row]]}" * ("action" in self.columns)
        return self.states[self.edges.state[row]] + action

    def _remedy(self, row: int) -> str:
        cause = self._unused_column(self._pairs == self._pairs[row])
        if "probability" not in self.columns:
            remedy = f"add a column named probability, or if each line is one step, {NORMALIZE}"
            return remedy + f". Otherwise, {cause}" * bool(cause)
        return (
            cause
            or self._twin(row)
            or "look for a missing, repeated or misspelt line, or if they are rounded or are "
            f"counts, {NORMALIZE}"
        )

    def _unused_column(self, rows: np.ndarray) -> str:
        """The column that parts these rows into distributions, or parts their repeated edges."""
        pairs = _ranks(self._pairs[rows])
        edges = _ranks(pairs * self.states.count + self.edges.successor[rows])
        weights, found = self._weights[rows], []
        for column in {*range(len(self.sheet.columns))} - {*self.columns.values()}:
            codes, texts = distinct(self.sheet, column, optional=True)
            parts, repeats = (_ranks(x * len(texts) + codes[rows]) for x in (pairs, edges))
            adds_up = (abs(np.bincount(parts, weights) - 1) <= ROUNDING).all()
            is_split = repeats.max() > edges.max() or (adds_up and parts.max() > pairs.max())
            if is_split and self.sheet.header[column]:
                found.append((not adds_up, len(texts), self.sheet.title(column)))
        return "".join(
            f"{title} is not used, and tells apart rows that would be added together; keep the "
            "rows for one of its values, make it part of the states' names, or to pool the rows, "
            "delete it"
            for *_, title in sorted(found)[:1]
        )

    def _twin(self, row: int) -> str:
        """The lookalike action or state that may have the rest of this row's probability."""
        state, action = self.edges.state[row], self.edges.action[row]
        totals = self._totals.reshape(self.states.count, -1)
        for labels, own, sums in [
            (self.actions, action, totals[state]),
            (self.states, state, totals[:, action]),
        ]:
            short = np.flatnonzero((sums > 0) & (sums < 1 - 1e-6)).tolist()
            fits = [i for i in short if i != own and sums[i] + sums[own] <= 1 + ROUNDING]
            same = [i for i in fits if digits(labels.names[i]) == digits(labels.names[own])]
            others = {spelling(labels.names[i]): i for i in same}
            if twin := lookalike(spelling(labels.names[own]), [*others]):
                pair = (state, others[twin]) if labels is self.actions else (others[twin], action)
                rows = (self.edges.state == pair[0]) & (self.edges.action == pair[1])
                line = self.sheet.line(int(rows.argmax()))
                return (
                    f"{labels[others[twin]]} on line {line} looks like {labels[own]}, and has "
                    f"{sums[others[twin]]:.6g} of the probability; spell them alike"
                )
        return ""


def _ranks(keys: np.ndarray) -> np.ndarray:
    return np.unique(keys, return_inverse=True)[1]

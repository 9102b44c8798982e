"""The names of states and actions, and putting a DataFrame or Series in their order."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Names = tuple[str, ...] | None


class Axis(NamedTuple):
    """The states or the actions of a model, with the names that were given for them."""

    kind: str
    size: int
    given: Any = None

    def names(self) -> Names:
        kind, size, given = self
        if given is None:
            return None
        if isinstance(given, str | set | frozenset) or not np.iterable(given):
            raise ValueError(
                f"{kind}_names is a {type(given).__name__}; give a list of names, in order."
            )
        names = tuple(map(str, given))
        if len(names) != size:
            raise ValueError(
                f"{kind}_names has {len(names)} names; give one for each of {size} {kind}s."
            )
        if len(set(names)) < size:
            ((repeated, _),) = Counter(names).most_common(1)
            raise ValueError(
                f"{kind}_names holds {repeated!r} more than once; make the names distinct."
            )
        return names

    def is_renumbered(self) -> bool:
        """Whether some name is a number other than its own place, as when ids start at 1."""
        names = enumerate(self.names() or ())
        return any(name.lstrip("-").isdecimal() and name != str(place) for place, name in names)


def axes_of(shape: Sequence[int], labels: Mapping[str, Any]) -> tuple[Axis, Axis]:
    """The states and actions of a model with rewards of this shape, from its keyword arguments."""
    return (
        Axis("state", shape[-2], labels.get("state_names")),
        Axis("action", shape[-1], labels.get("action_names")),
    )


def is_pandas(value: Any) -> bool:
    return _is_pandas_type(type(value))


def holds_pandas(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(map(_is_pandas_type, set(map(type, value))))


def _is_pandas_type(kind: type) -> bool:
    # If nothing has imported pandas, then nothing can have made one.
    pandas = sys.modules.get("pandas")
    return pandas is not None and issubclass(kind, pandas.Series | pandas.DataFrame)


def aligned(name: str, value: Any, *axes: Axis, partial: bool = False) -> Any:
    """`value` as an array in the order of `axes` if it has labels, and otherwise as it is.

    In a list of DataFrames or Series, each is aligned. If `partial`, a missing label stands for 0.
    """
    if holds_pandas(value):
        return [aligned(name, part, *axes, partial=partial) for part in value]
    if not is_pandas(value):
        return value
    array = _numbers(name, value)
    for dimension, (index, axis) in enumerate(zip(value.axes, axes, strict=False)):
        if not _is_default(index):
            given = np.moveaxis(array, dimension, 0)
            array = np.zeros((axis.size, *given.shape[1:]), given.dtype)
            array[_places(name, index, axis, partial)] = given
            array = np.moveaxis(array, 0, dimension)
        elif axis.is_renumbered() and set(axis.names() or ()) == set(_texts(index)):
            raise ValueError(
                f"{name} is labelled 0, 1, …, which could be places or the names of {axis.kind}s; "
                "pass its to_numpy() for places, or make the labels text for names."
            )
    return array


def aligned_policy(name: str, pi: Any, states: Axis, actions: Axis) -> Any:
    """`aligned`, where a DataFrame holds probabilities, and a Series names or numbers actions."""
    if holds_pandas(pi):
        return [aligned_policy(name, part, states, actions) for part in pi]
    if not is_pandas(pi) or pi.ndim == 2:
        return aligned(name, pi, states, actions, partial=True)
    if pi.dtype.kind in "iuf" and actions.is_renumbered():
        raise ValueError(
            f"{name} holds numbers, which could be places or the names of actions; pass its "
            "to_numpy() for places, or its astype(str) for names."
        )
    codes, chosen = pi.factorize()
    # Counting from 1 leaves 0 for a state that has no action.
    counted = np.append(_places(name, chosen, actions, partial=True), -1)[codes] + 1
    counted = aligned(name, type(pi)(counted, pi.index), states, partial=True)
    return counted[:, None] == np.arange(1, actions.size + 1)


def flags_states(value: Any, states: int) -> bool:
    """Whether a Series flags its labels. If it lists states instead, its labels mean nothing."""
    if not is_pandas(value) or value.ndim != 1:
        return is_pandas(value)
    is_by_state = len(value) == states or value.index.dtype.kind not in "iu"
    return value.infer_objects().dtype.kind == "b" or (is_by_state and {*value} <= {0, 1})


def chain_states(name: str, chain: Any) -> list[str] | None:
    """The names that a DataFrame `[S, S]` gives its states, in the order of its rows."""
    if not is_pandas(chain) or chain.ndim != 2:
        return None
    rows, columns = map(_texts, chain.axes)
    names = columns if _is_default(chain.index) and not set(columns) <= set(rows) else rows
    for repeated in [label for label, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{name} names state {repeated!r} more than once; give it one entry.")
    return None if names == [*map(str, range(len(names)))] else names


def _numbers(name: str, value: Any) -> np.ndarray:
    if (array := value.to_numpy()).dtype != object:
        return array
    try:
        return value.astype(float).to_numpy()
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must hold numbers ({error}); if a column names the rows, make it the index."
        ) from None


def _is_default(index: Any) -> bool:
    """Whether these are the labels that pandas gives to what has none."""
    is_range = isinstance(index, sys.modules["pandas"].RangeIndex)
    return is_range and (index.start, index.step, index.name) == (0, 1, None)


def _texts(index: Any) -> list[str]:
    """Labels as names. A CSV file gives the same id as 1 for a row and as "1" for a column."""
    return [str(int(x) if isinstance(x, float) and x.is_integer() else x) for x in index]


def _places(name: str, index: Any, axis: Axis, partial: bool) -> list[int]:
    """Where each label belongs: by name, or by number unless names are other numbers."""
    kind, numbers = axis.kind, tuple(map(str, range(axis.size)))
    names, labels, known = axis.names() or numbers, _texts(index), dict[str, int]()
    for spellings in (() if axis.is_renumbered() else numbers, map(str.strip, names), names):
        known |= {text: place for place, text in enumerate(spellings)}
    places = [known.get(label, known.get(label.strip(), -1)) for label in labels]
    if -1 in places:
        some = ", ".join(map(repr, names[:4])) + ", …" * (axis.size > 4)
        remedy = f"give the model {kind}_names" if names == numbers else f"use {some}"
        raise ValueError(
            f"{name} has the label {labels[places.index(-1)]!r}, which names no {kind}; "
            f"{remedy}, or if it is in order already, pass its to_numpy()."
        )
    counts = np.bincount(np.array(places, int), minlength=axis.size)
    for place in np.flatnonzero((counts > 1) | ((counts == 0) & (not partial))):
        fault = "more than once" if counts[place] else "nowhere"
        raise ValueError(f"{name} names {kind} {names[place]!r} {fault}; give it one entry.")
    return places

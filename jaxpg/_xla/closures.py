"""Comparing Python functions and other values by what they hold."""

import dataclasses
from collections.abc import Hashable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import jax
import numpy as np

# Their functions depend on nothing but their arguments, their closures and JAX's configuration.
LIBRARIES = ("jax", "jaxlib", "jaxpg", "optax")


@dataclasses.dataclass(frozen=True)
class Opaque:
    """A `value` that is compared by its `key` alone. What it holds is unknown, and may change."""

    key: Hashable
    value: Any = dataclasses.field(compare=False)


def contents(value: Any, within: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Hashable parts that are equal for values that can stand for each other."""
    yield type(value)
    parts: Any = ()
    if value is None or isinstance(value, int | float | str | np.number | np.dtype):
        yield repr(value)
    elif isinstance(value, tuple):
        yield len(value)
        parts = value
    elif isinstance(value, partial):
        parts = value.func, value.args, tuple(value.keywords.items())
    elif isinstance(value, FunctionType) and value not in within:
        cells, within = value.__closure__ or (), (*within, value)
        parts = [value.__defaults__, tuple((value.__kwdefaults__ or {}).items())]
        if _in_library(value.__globals__.get("__name__")):
            yield value.__code__
            parts += map(_held, cells)
        else:
            yield Opaque((value.__code__, id(value.__globals__), *map(id, cells)), value)
    elif isinstance(value, type) and _in_library(value.__module__):
        yield value
    elif isinstance(value, jax.stages.Wrapped) and hasattr(value, "__wrapped__"):
        yield value
        parts = [value.__wrapped__]
    elif dataclasses.is_dataclass(value) and _in_library(type(value).__module__):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        try:
            hash(value)
        except TypeError:
            yield Opaque(id(value), value)
        else:
            yield Opaque(value, value)
    for part in parts:
        yield from contents(part, within)


def _in_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in LIBRARIES


def _held(cell: Any) -> Any:
    try:
        value = cell.cell_contents
    except ValueError:  # a variable that was never assigned
        return None
    return tuple(value.items()) if isinstance(value, dict) else value

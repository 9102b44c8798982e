"""Checks of concrete input, in NumPy, with errors that name the place and the remedy."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxpg._display import counted
from jaxpg.chains._transitions import row_tolerance


def is_traced(*trees: Any) -> bool:
    """Whether any value is unknown until the program runs, so that it cannot raise."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*arrays: Any) -> Any:
    """NumPy, which keeps values concrete inside a trace, unless some of `arrays` is traced."""
    return jnp if is_traced(arrays) else np


def as_numbers(name: str, value: Any, *, masked: float | None = None) -> Any:
    """`value` as an array of real numbers: in NumPy, at its own precision, unless it is traced.

    The hidden entries of a masked array become `masked`, or without that are refused.
    """
    kinds = set(map(type, jax.tree.leaves(value)))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        value = jax.tree.map(partial(_unmasked, name, masked), value)
    try:
        is_tracer = any(issubclass(kind, jax.core.Tracer) for kind in kinds)
        array: Any = jnp.asarray(value) if is_tracer else np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} is ragged; give every row the same length.") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        found = type(value).__name__ if array.dtype == object else array.dtype
        raise ValueError(f"{name} must be an array of real numbers, but holds {found}.")
    return array


def _unmasked(name: str, fill: float | None, leaf: Any) -> Any:
    if not np.ma.is_masked(leaf):
        return leaf.data if np.ma.isMaskedArray(leaf) else leaf
    if fill is None:
        raise ValueError(f"{name} has masked entries; say what they are, as in {name}.filled(0).")
    return (leaf if is_float(leaf) else leaf.astype(float)).filled(fill)


def widened(rows: Any) -> Any:
    """Rows of under 32 bits as float32, rescaled if only their rounding keeps their sum from 1."""
    if not is_float(rows) or rows.dtype.itemsize >= 4:
        return rows
    wide, eps = rows.astype(np.float32), float(jnp.finfo(rows.dtype).eps)
    totals = wide.sum(-1, keepdims=True)
    return wide / namespace(rows).where(abs(totals - 1) <= 4 * eps, totals, 1)


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def float_dtype(*arrays: Any) -> np.dtype:
    """The dtype of results: that of the floating inputs as JAX sees them, and at least float32."""
    floats = [array.dtype for array in arrays if is_float(array)]
    return jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *floats) if floats else float)


def refuse(wrong: np.ndarray, axes: Sequence[str], message: Callable[[Any, str], str]) -> None:
    """Raise `message(index, place)` for the first true entry of `wrong`, if there is one."""
    if not wrong.any():
        return
    index = np.unravel_index(wrong.argmax(), wrong.shape)
    place = ", ".join(f"{axis} {i}" for axis, i in zip(axes, index, strict=True))
    others = int(wrong.sum()) - 1
    more = f" The same holds in {counted(others, 'more place')}." if others else ""
    raise ValueError(message(index, f" at {place}" if place else "") + more)


def refuse_entries(name: str, array: Any, wrong: Any, axes: Sequence[str], remedy: str) -> None:
    """`refuse`, with a message that quotes the entry of `array`."""
    form = ".9g" if is_float(array) else ""
    refuse(wrong, axes, lambda i, at: f"{name}{at} is {array[i]:{form}}; {remedy}.")


def checked_distributions(
    name: str,
    rows: np.ndarray,
    axes: Sequence[str],
    dtype: DTypeLike,
    *,
    used: Any = True,
    remedy: str = "",
    empty_remedy: str = "",
) -> np.ndarray:
    """Check that each row along the last axis is a distribution, then rescale and cast it.

    A row that is not `used` may hold anything: it is kept if it is a distribution, else zeroed.
    """
    if (rows := widened(rows)).dtype not in (np.float32, np.float64):
        rows = rows.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        totals = rows.sum(-1, dtype=np.float64)
    proper = (rows.min(-1) >= 0) & (abs(totals - 1) <= row_tolerance(rows.shape[-1]))
    wrong = ~proper & used
    if wrong.any():
        improper = ~((rows >= 0) & np.isfinite(rows)) & wrong[..., None]
        refuse_entries(name, rows, improper, axes, remedy or "give probabilities from 0 to 1")
        if not remedy and (transposed := _transposed(name, rows, axes)):
            remedy = empty_remedy = transposed
        fix = remedy or "correct the entries, or divide them by their sum"
        verb = "sum" if name.endswith("s") else "sums"
        refuse(
            wrong,
            axes[:-1],
            lambda i, at: (
                f"{name}{at} {verb} to {totals[i]:.9g}, not 1; "
                f"{empty_remedy if totals[i] == 0 and empty_remedy else fix}."
            ),
        )
    if not proper.all():
        rows = np.where(proper[..., None], rows, 0)
    # Rows that are already as exact as the dtype allows stay bit for bit, so files round-trip.
    limits = np.finfo(np.dtype(dtype))
    inexact = proper & (abs(totals - 1) > 4 * limits.eps)
    if inexact.any():
        rows = rows / np.where(inexact, totals, 1)[..., None]
    # A probability that underflows would cut the chain; the solver reports if its size matters.
    vanishing = (rows > 0) & (rows < limits.tiny)
    if vanishing.any():
        rows = np.where(vanishing, limits.tiny, rows)
    return rows.astype(dtype, copy=False)


def _transposed(name: str, rows: np.ndarray, axes: Sequence[str]) -> str:
    """The remedy if another axis holds the distributions. Rescaling would give a wrong model."""
    for axis in range(axes.count("member") - rows.ndim, -1):
        if rows.shape[axis] == rows.shape[-1] and sums_to_one(rows, axis):
            if rows.ndim == 2:
                return f"the columns sum to 1, so pass {name}.T"
            toolbox = "; for [S, S, A], as in R's and MATLAB's MDPtoolbox, use swapaxes(-2, -1)"
            return (
                f"axis {rows.ndim + axis} sums to 1, so it holds the next state, which must come "
                f"last, after the state and the action{toolbox * (axis == -2)}"
            )
    return ""


def sums_to_one(rows: np.ndarray, axis: int) -> bool:
    """Roughly, so as to tell one layout from another."""
    return bool((abs(rows.sum(axis, dtype=np.float64) - 1) < 0.01).all())


def check_count(name: str, value: Any, *, least: int = 1) -> int:
    """`value` as a Python integer, for arguments that fix the shape of an array."""
    if is_traced(value):
        raise ValueError(f"{name} fixes array shapes, so it cannot be traced; make it static.")
    if np.ndim(value) or not np.issubdtype(np.asarray(value).dtype, np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but is {value!r}.")
    return int(value)

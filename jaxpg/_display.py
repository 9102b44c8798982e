"""How results print, with a line for each field whatever the model's size, and users' names."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Result = TypeVar("Result", bound=type)

WIDTH = 72
LONGEST_NAME = 40
MOST_LISTED = 24
MOST_READ = 1 << 25  # a larger array is not worth fetching from its device to print it


def spelt_out(text: str) -> str:
    """`text` with its control characters escaped, so that they cannot act."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def counted(count: Any, noun: str) -> str:
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def shortened(name: str, dots: str) -> str:
    """`name`, without its middle if it would stretch a table or a picture."""
    half = LONGEST_NAME // 2
    if len(name) <= LONGEST_NAME:
        return name
    return name[: half - 1] + dots + name[len(dots) - 1 - half :]


def readable(kind: Result) -> Result:
    """Give a `NamedTuple` a repr that lists its small fields and sums up its large ones."""
    kind.__repr__ = _by_field  # type: ignore[assignment, method-assign]
    return kind


def _by_field(result: Any) -> str:
    lines = [f"  {name}={_describe(value)}," for name, value in result._asdict().items()]
    return "\n".join([f"{type(result).__name__}(", *lines, ")"])


def _describe(value: Any) -> str:
    if _is_array(value):
        return _array(value)
    leaves, structure = jax.tree.flatten(value)
    if jax.tree_util.treedef_is_leaf(structure) or not any(map(_is_array, leaves)):
        text = " ".join(repr(value).split())
        return text if len(text) <= WIDTH else f"{text[: WIDTH - 3]}..."
    if isinstance(value, dict):
        listed = ", ".join(f"{key!r}: {_describe(entry)}" for key, entry in value.items())
        if len(listed) <= WIDTH:
            return f"{{{listed}}}"
    arrays = list(filter(_is_array, leaves))
    held = counted(len(arrays), "array")
    return f"<{type(value).__name__} of {held}, size {sum(x.size for x in arrays):,}>"


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _array(array: Any) -> str:
    kind = f"{array.dtype}[{', '.join(map(str, array.shape))}]"
    if isinstance(array, jax.core.Tracer):
        return f"<{kind} traced>"
    if not _can_read(array):
        return f"<{kind}>"
    numbers = np.asarray(array)
    if numbers.size <= MOST_LISTED and len(listed := _listed(numbers)) <= WIDTH:
        return listed
    return f"<{kind} {_summary(numbers)}>"


def _can_read(array: Any) -> bool:
    real = (jnp.floating, jnp.integer, jnp.bool_)
    if not 0 < array.size <= MOST_READ or not any(jnp.issubdtype(array.dtype, x) for x in real):
        return False
    if isinstance(array, jax.Array):
        return not array.is_deleted() and array.is_fully_addressable
    return not isinstance(array, jax.ShapeDtypeStruct)


def _listed(numbers: Any) -> str:
    if numbers.ndim:
        return f"[{', '.join(map(_listed, numbers))}]"
    is_float = jnp.issubdtype(numbers.dtype, jnp.floating)
    return f"{float(numbers) + 0.0:.6g}" if is_float else str(numbers)


def _summary(numbers: np.ndarray) -> str:
    """The range, and a count of whatever lies outside it, since one NaN must not go unseen."""
    if numbers.dtype == bool:
        false = np.count_nonzero(~numbers)
        return "all True" if not false else f"{false:,} False" if numbers.any() else "all False"
    finite = numbers[np.isfinite(numbers)]
    parts = []
    if finite.size:
        low, high = _listed(finite.min()), _listed(finite.max())
        parts.append(f"from {low} to {high}")
    special = {"-inf": numbers == -np.inf, "inf": numbers == np.inf, "nan": np.isnan(numbers)}
    parts += [f"{found.sum():,} {name}" for name, found in special.items() if found.any()]
    return ", ".join(parts)

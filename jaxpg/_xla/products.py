"""Sums and products at full precision, in the forms that XLA runs fastest.

Axes are counted from the front, and any beyond those named are *lanes*: a batch laid out last.
On a CPU, XLA vectorises only the last axis, so lanes make small models several times faster.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxpg._xla import tuned

# XLA does not vectorise a reduction over an inner axis. Up to this length it is written out.
UNROLLED = 24


class Operator(ABC):
    """A matrix that is not an array. The products here leave the work to it. It has no lanes."""

    @abstractmethod
    def __matmul__(self, vector: Array) -> Array: ...

    @abstractmethod
    def __rmatmul__(self, vector: Array) -> Array: ...

    @abstractmethod
    def row_sums(self) -> Array: ...

    @abstractmethod
    def astype(self, dtype: Any) -> Self: ...

    @abstractmethod
    def mixture(self, weights: Array) -> Self: ...


def materialise(array: Array) -> Array:
    """`array`, computed once. XLA would recompute a written-out sum wherever it is broadcast.

    It never duplicates a division. The divisor is a 1 that only the code generator sees through.
    """
    if not (array.ndim and tuned.value):
        return array
    ones = ((iota(array, 0) + iota(array, array.ndim - 1)) | 1) & 1
    return array / ones.astype(array.dtype)


def _slices(array: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(array, i, axis, keepdims=False) for i in range(array.shape[axis])]


def _fold(combine: Callable[[Any, Any], Array], whole: Callable[..., Array]) -> Callable:
    @jax.jit(static_argnames="axis")
    def fold(array: Array, axis: int = 0) -> Array:
        length = array.shape[axis]
        if not tuned.value:
            return whole(array, axis)
        if length > UNROLLED and 0 < axis < array.ndim - 1:
            # Many actions in lanes: combine eighths of the axis, and then what is left.
            *eighths, rest = jnp.split(array, np.arange(1, 9) * (length // 8), axis)
            result = fold(materialise(reduce(combine, eighths)), axis)
            return materialise(reduce(combine, _slices(rest, axis), result))
        if array.ndim == 1 or length > UNROLLED:
            return whole(array, axis)
        return materialise(reduce(combine, _slices(array, axis)))

    return fold


sum_over = _fold(operator.add, jnp.sum)
max_over = _fold(jnp.maximum, jnp.max)


def vector_sum(vector: Float[Array, "n *lanes"]) -> Array:
    """The sum of a vector. In lanes it is a product, which keeps XLA from fusing a long loop."""
    return vector.sum() if vector.ndim == 1 else matmul(jnp.ones(len(vector), vector.dtype), vector)


def any_state(flags: Bool[Array, "n *lanes"]) -> Array:
    return vector_sum(flags.astype(jnp.float32)) > 0


def sum_of_terms(terms: Iterable[Array]) -> Array:
    return materialise(reduce(operator.add, terms))


def _sum_of_products(lefts: Iterable[Array], rights: Iterable[Array]) -> Array:
    return sum_of_terms(map(operator.mul, lefts, rights))


@jax.jit
def matmul(left: Array, right: Array) -> Array:
    """left @ right at full precision, which accelerators give only when asked.

    A CPU always gives it, and asking there selects a slower kernel.
    """
    plain = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    on_cpu = partial(jnp.matmul, precision=lax.Precision.DEFAULT) if tuned.value else plain
    return lax.platform_dependent(left, right, cpu=on_cpu, default=plain)


@jax.jit
def matvec(matrix: Array | Operator, vector: Float[Array, "n *lanes"]) -> Array:
    """matrix @ vector."""
    if isinstance(matrix, Operator):
        return matrix @ vector
    if vector.ndim == 1:
        return matmul(matrix, vector)
    return _sum_of_products(_slices(matrix, matrix.ndim - vector.ndim), _slices(vector, 0))


@jax.jit
def vecmat(vector: Float[Array, "n *lanes"], matrix: Array | Operator) -> Array:
    """vector @ matrix."""
    if isinstance(matrix, Operator):
        return matrix.__rmatmul__(vector)
    if vector.ndim == 1:
        return matmul(vector, matrix)
    return _sum_of_products(_slices(vector, 0), _slices(matrix, 0))


@jax.jit
def mixture(weights: Float[Array, "n k *lanes"], rows: Array | Operator) -> Any:
    """Σₖ weights[n, k] rows[n, k, m]."""
    if isinstance(rows, Operator):
        return rows.mixture(weights)
    if weights.shape[1] > 128 or not tuned.value:
        return sum_over(weights[:, :, None] * rows, 1)
    return _sum_of_products(_slices(weights[:, :, None], 1), _slices(rows, 1))


def screened(probabilities: Array) -> Array:
    """Negative entries and NaN become 2, so that one sum finds them as well as a wrong total."""
    return jnp.where(probabilities >= 0, probabilities, 2)


@jax.jit
def matvec_and_row_sums(
    matrix: Array | Operator, vector: Float[Array, "n *lanes"]
) -> tuple[Array, Array]:
    """matrix @ vector and the `screened` row sums, in one pass. Not differentiable."""
    if isinstance(matrix, Operator):
        return matrix @ vector, matrix.row_sums()
    axis, width = matrix.ndim - vector.ndim, -(-len(vector) // 4)
    if vector.ndim > 1 or not tuned.value:
        return matvec(matrix, vector), sum_of_terms(map(screened, _slices(matrix, axis)))
    # Adding the quarters of each row first lets the additions overlap.
    products: Any = 0
    entries: Any = 0
    for start in range(0, len(vector), width):
        # The last quarter is moved back to fit, and what it repeats gets no weight.
        part = slice(min(start, len(vector) - width), start + width)
        new = (np.arange(len(vector))[part] >= start).astype(matrix.dtype)
        products += matrix[..., part] * (vector[part] * new)
        entries += screened(matrix[..., part]) * new
    zero = np.zeros((), matrix.dtype)
    return lax.reduce(
        (products, entries), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (axis,)
    )


def take_at_argmax(values: Float[Array, "n k *lanes"], keys: Float[Array, "n k *lanes"]) -> Array:
    """In each row, the value where `keys` is largest; of several, the greatest."""
    return max_over(values + jnp.where(keys == max_over(keys, 1)[:, None], 0, -jnp.inf), 1)


def common_part(vector: Float[Array, "n *lanes"]) -> Array:
    """The number nearest to 0 in the range of the entries. Taking it away makes none larger."""
    return jnp.clip(0, -max_over(-vector), max_over(vector))


def iota(array: Array, axis: int = 0) -> Array:
    """Each entry's index along `axis`."""
    return lax.broadcasted_iota(jnp.int32, array.shape, axis)


def off_diagonal(matrix: Float[Array, "n n *lanes"]) -> Float[Array, "n n *lanes"]:
    return jnp.where(iota(matrix, 0) == iota(matrix, 1), 0, matrix)


def argmax(array: Array, axis: int = 0) -> Array:
    """`jnp.argmax`, which XLA does not vectorise."""
    best = array == jnp.expand_dims(max_over(array, axis), axis)
    ranks = jnp.where(best, -iota(array, axis).astype(array.dtype), -array.shape[axis] + 1)
    return (-max_over(ranks, axis)).astype(jnp.int32)


def one_hot_argmax(array: Array, axis: int = 0) -> Array:
    """True at the first of the largest entries."""
    return iota(array, axis) == jnp.expand_dims(argmax(array, axis), axis)


def ratio(error: Array, size: Array) -> Array:
    """error / size, and 0 where both are 0."""
    return error / jnp.maximum(size, jnp.finfo(size.dtype).tiny)


def shifted(vector: Array, bands: Sequence[int]) -> list[Array]:
    """vector[s + band] for each band, and 0 beyond its ends."""
    margin = max(map(abs, bands))
    # XLA turns a fixed offset into padding, whose bounds checks make a product ten times slower.
    offset = lax.optimization_barrier(jnp.int32(margin)) if tuned.value else margin
    padded = jnp.zeros(len(vector) + 2 * margin, vector.dtype)
    padded = lax.dynamic_update_slice(padded, vector, (offset,))
    return [padded[margin + band : margin + band + len(vector)] for band in bands]

"""Sums and products at full precision, in the forms that XLA runs fastest."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from jaxpg._xla import tuned
from jaxpg._xla.promotion import with_promotion

# XLA does not vectorise a reduction over an inner axis. Up to this length it is written out.
UNROLLED = 24
# Beyond this many entries that is done here. Smaller arrays leave it to `lanes`, in a batch.
LANE_ENTRIES = 4096


class Operator(ABC):
    """A matrix that is not an array. The products here leave the work to it."""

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
    """`array`, computed once. XLA would recompute a written-out sum wherever it is broadcast."""
    wanted = array.ndim and array.dtype.kind == "f" and tuned.value
    return _materialise.bind(array) if wanted else array


def _divided_by_one(array: Array) -> Array:
    """XLA never duplicates a division. Only the code generator sees that this divisor is 1."""
    return array / (((array > 0).astype(np.int32) | 1) & 1).astype(array.dtype)


_materialise = Primitive("materialise")
_materialise.def_impl(lambda array: array)
_materialise.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_materialise, mlir.lower_fun(with_promotion(_divided_by_one), False))
batching.defvectorized(_materialise)
ad.deflinear2(_materialise, lambda cotangent, _: [cotangent])


def materialise_index(index: Array, other: Array) -> Array:
    """`materialise` for integers, given any others of their shape."""
    return lax.div(index, (other | 1) & 1) if tuned.value else index


def shares(weights: Array) -> Array:
    """Each row over its sum. With the sums kept apart, XLA divides in place."""
    sums = weights.sum(-1, keepdims=True)
    return weights / (lax.optimization_barrier(sums) if tuned.value else sums)


def in_place_loop(steps: int, step: Callable[[Array, Any], Any], start: Any) -> Any:
    """`lax.fori_loop` for steps that rewrite a whole array, which alone would end with a copy.

    On an accelerator each is a pass through main memory, and only steps in one body can be fused.
    """
    run = partial(lax.fori_loop, 0, steps, step, start)
    if not tuned.value:
        return run()
    return lax.platform_dependent(cpu=partial(run, unroll=2), default=partial(run, unroll=UNROLLED))


def slices(array: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(array, i, axis, keepdims=False) for i in range(array.shape[axis])]


@jax.jit(static_argnums=(0, 2))
def written_out(combine: Callable[..., Array], array: Array, axis: int) -> Array:
    return materialise(reduce(combine, slices(array, axis)))


def _fold(
    combine: Callable[..., Array], whole: Callable[..., Array], array: Array, axis: int = 0
) -> Array:
    if tuned.value and array.size > LANE_ENTRIES and array.shape[axis] <= UNROLLED:
        return written_out(combine, array, axis)
    return whole(array, axis)


sum_over = partial(_fold, lax.add, jnp.sum)
max_over = partial(_fold, lax.max, jnp.max)


def sum_of_terms(terms: Iterable[Array]) -> Array:
    return materialise(reduce(operator.add, terms))


@jax.jit
def matmul(left: Array, right: Array) -> Array:
    """left @ right at full precision, which accelerators give only when asked.

    A CPU always gives it, and asking there selects a slower kernel.
    """
    plain = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    on_cpu = partial(jnp.matmul, precision=lax.Precision.DEFAULT) if tuned.value else plain
    return lax.platform_dependent(left, right, cpu=on_cpu, default=plain)


def matvec(matrix: Array | Operator, vector: Float[Array, " n"]) -> Array:
    """matrix @ vector."""
    if isinstance(matrix, Operator):
        return matrix @ vector
    return matmul(matrix, vector)


def vecmat(vector: Float[Array, " n"], matrix: Array | Operator) -> Array:
    """vector @ matrix."""
    if isinstance(matrix, Operator):
        return matrix.__rmatmul__(vector)
    return matmul(vector, matrix)


@jax.jit
def mixture(weights: Float[Array, "n k"], rows: Array | Operator) -> Any:
    """Σₖ weights[n, k] rows[n, k, m]."""
    if isinstance(rows, Operator):
        return rows.mixture(weights)
    is_small = rows.size <= LANE_ENTRIES and len(rows) <= UNROLLED
    if is_small or weights.shape[1] > 128 or not tuned.value:
        return matmul(weights[:, None], rows)[:, 0]
    return sum_of_terms(map(operator.mul, slices(weights[:, :, None], 1), slices(rows, 1)))


def screened(probabilities: Array) -> Array:
    """Negative entries and NaN become 2, so that one sum finds them as well as a wrong total."""
    return jnp.where(probabilities >= 0, probabilities, 2)


def matvec_and_row_sums(
    matrix: Array | Operator, vector: Float[Array, " n"]
) -> tuple[Array, Array]:
    """matrix @ vector and the `screened` row sums, in one pass. Not differentiable.

    XLA merges two such calls, where a `matvec` beside one would read the matrix again.
    """
    if isinstance(matrix, Operator):
        return matrix @ vector, matrix.row_sums()
    if len(vector) > UNROLLED and tuned.value:
        return _in_one_pass(matrix, vector)
    return matmul(matrix, vector), sum_of_terms(map(screened, slices(matrix, matrix.ndim - 1)))


def _by_quarters(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """Adding the quarters of each row first lets the additions overlap."""
    width = -(-len(vector) // 4)
    products: Any = 0
    entries: Any = 0
    for start in range(0, len(vector), width):
        # The last quarter is moved back to fit, and what it repeats gets no weight.
        part = slice(min(start, len(vector) - width), start + width)
        new = (np.arange(len(vector))[part] >= start).astype(matrix.dtype)
        products += matrix[..., part] * (vector[part] * new)
        entries += screened(matrix[..., part]) * new
    zero, axes = np.zeros((), matrix.dtype), (matrix.ndim - 1,)
    return lax.reduce(
        (products, entries), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), axes
    )


_in_one_pass = custom_vmap(_by_quarters)


@_in_one_pass.def_vmap
@with_promotion
def _(_size: int, batched: Any, matrix: Array, vector: Array) -> tuple[Any, Any]:
    if batched[0]:
        return jax.vmap(_by_quarters, (0, 0 if batched[1] else None))(matrix, vector), (True, True)
    # A matrix that the batch shares is read once for all.
    products = jax.vmap(matmul, (None, 0))(matrix, vector)
    return (products, jnp.where(matrix.min(-1) >= 0, matrix.sum(-1), 2)), (True, False)


def take_at_argmax(values: Float[Array, "n k"], keys: Float[Array, "n k"]) -> Array:
    """In each row, the value where `keys` is largest; of several, the greatest."""
    return max_over(values + jnp.where(keys == max_over(keys, 1)[:, None], 0, -jnp.inf), 1)


def common_part(vector: Float[Array, " n"]) -> Array:
    """The number nearest to 0 in the range of the entries. Taking it away makes none larger."""
    return jnp.clip(0, vector.min(), vector.max())


def iota(array: Array, axis: int = 0) -> Array:
    """Each entry's index along `axis`."""
    return lax.broadcasted_iota(jnp.int32, array.shape, axis)


def off_diagonal(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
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

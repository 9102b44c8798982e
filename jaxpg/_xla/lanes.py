"""`vmap` that keeps the batch last, in *lanes*, through every operation of a traced function.

On a CPU, XLA vectorises only the last axis, and rows of 4 or 8 entries are too short for that.
`jax.vmap` moves the batch to the front at most operations. Here those that matter have rules of
their own, and the others are left to it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal
from jaxtyping import Array

from jaxpg._xla.products import UNROLLED, materialise, matmul, slices, written_out

ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "clamp", "convert_element_type", "copy", "div", "eq", "exp"),
    *("ge", "gt", "integer_pow", "is_finite", "le", "log", "log1p", "lt", "materialise", "max"),
    *("min", "mul", "ne", "neg", "not", "or", "select_n", "sqrt", "stop_gradient", "sub"),
}
FOLDS = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


class Value(NamedTuple):
    array: Any
    axis: int | None  # that of the batch: 0, −1, or None if all members share the array


class Lanes(NamedTuple):
    size: int
    entries: int  # an array that has more for each member keeps its batch first
    on_cpu: bool

    def axis(self, variable: Any) -> int:
        return -1 if 0 < math.prod(variable.aval.shape) <= self.entries else 0

    def moved(self, value: Value, axis: int) -> Array:
        if value.axis == axis:
            return value.array
        if value.axis is not None:
            return jnp.moveaxis(value.array, value.axis, axis)
        shape = jnp.shape(value.array)
        if axis == 0:
            return lax.broadcast(value.array, (self.size,))
        return lax.broadcast_in_dim(value.array, (*shape, self.size), range(len(shape)))

    def batch_first(self, jaxpr: Any, operand: Callable[[int], Value]) -> list[Array]:
        """The results for these operands, which like them have the batch first."""
        axes = [*map(self.axis, jaxpr.outvars)]
        small = {i: operand(i) for i, x in enumerate(jaxpr.invars) if self.axis(x) == -1}
        copies = {i: Value(self.moved(x, -1), -1) for i, x in small.items() if x.axis == 0}

        def compute() -> list[Array]:
            operands = [copies.get(i) or operand(i) for i in range(len(jaxpr.invars))]
            return [*map(self.moved, self.run(jaxpr, operands), axes)]

        def never() -> list[Array]:
            blank = (Value(jnp.zeros(x.aval.shape, x.aval.dtype), None) for x in jaxpr.outvars)
            return [*map(self.moved, blank, axes)]

        # XLA would fuse the copies into every loop that reads them, but cannot fuse into a branch.
        results = lax.cond(lax.optimization_barrier(True), compute, never) if copies else compute()
        return [self.moved(Value(x, axis), 0) for x, axis in zip(results, axes, strict=True)]

    def run(self, program: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(program, "jaxpr", program)
        constants = [Value(x, None) for x in getattr(program, "consts", ())]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [Value(x.val, None) if isinstance(x, Literal) else known[x] for x in atoms]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._apply(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _apply(self, eqn: Any, values: list[Value]) -> list[Value]:
        name, parameters = eqn.primitive.name, eqn.params

        def bind(*arrays: Any) -> list[Array]:
            results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(parameters))
            return results if eqn.primitive.multiple_results else [results]

        if all(x.axis is None for x in values):
            return [Value(x, None) for x in bind(*(x.array for x in values))]
        if name in ("jit", "custom_jvp_call"):
            return self.run(parameters.get("jaxpr") or parameters["call_jaxpr"], values)
        is_whole = name == "chunked" and len(values) == len(parameters["jaxpr"].invars)
        if is_whole and not parameters["levels"]:  # `in_chunks`, which need not cut this one again
            return self.run(parameters["jaxpr"], values)
        if name == "scan":
            return self._scan(eqn, values)
        if platforms := parameters.get("branches_platforms"):
            chosen = platforms.index(("cpu",) if self.on_cpu else None)
            return self.run(parameters["branches"][chosen], values[1:])
        mapped = [x for x, v in zip(eqn.invars, values, strict=True) if v.axis is not None]
        axis = max(map(self.axis, [*mapped, *eqn.outvars]))
        values = [x if x.axis is None else Value(self.moved(x, axis), axis) for x in values]
        if axis == -1 and (result := self._in_lanes(eqn, bind, values)) is not None:
            return [Value(result, -1)]
        shape = eqn.invars[0].aval.shape
        lengths = [shape[i] for i in parameters["axes"]] if name in FOLDS else []
        if len(shape) > len(lengths) == 1 and 0 < lengths[0] <= 8:
            # A short sum, as over actions, is faster written out even with the batch first.
            array, axis = self.moved(values[0], 0), parameters["axes"][0] + 1
            return [Value(written_out(FOLDS[name], array, axis), 0)]
        arrays, axes = zip(*values, strict=True)
        return [Value(x, 0) for x in jax.vmap(bind, axes)(*arrays)]

    def _in_lanes(self, eqn: Any, bind: Callable[..., Any], values: list[Value]) -> Array | None:
        name, parameters, shape = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.shape
        full, rank, laned = (*shape, self.size), len(shape), partial(self.moved, axis=-1)

        def spread(value: Value, axes: Sequence[int]) -> Array:
            if value.axis is not None and value.array.shape == full and list(axes) == sorted(axes):
                return value.array
            return lax.broadcast_in_dim(value.array, full, (*axes, *[rank] * (value.axis == -1)))

        if name in ELEMENTWISE:
            ranks = (len(x.aval.shape) for x in eqn.invars)
            return bind(*map(spread, values, map(range, ranks)))[0]
        if name == "broadcast_in_dim":
            return spread(values[0], parameters["broadcast_dimensions"])
        if name in ("reshape", "squeeze") and (name == "squeeze" or not parameters["dimensions"]):
            return lax.reshape(values[0].array, full)
        if name == "transpose":
            return lax.transpose(values[0].array, (*parameters["permutation"], rank))
        if name in ("concatenate", "stack"):
            return bind(*map(laned, values))[0]
        if name == "slice":
            ends = (parameters["start_indices"], parameters["limit_indices"])
            strides = parameters["strides"] and (*parameters["strides"], 1)
            return lax.slice(values[0].array, (*ends[0], 0), (*ends[1], self.size), strides)
        is_window = name in ("dynamic_slice", "dynamic_update_slice")
        if is_window and rank and all(x.axis is None for x in values[-rank:]):
            operands = [*map(laned, values[:-rank]), *(x.array for x in values[-rank:])]
            sizes = {"slice_sizes": full} if name == "dynamic_slice" else {}
            return eqn.primitive.bind(*operands, jnp.zeros((), eqn.invars[-1].aval.dtype), **sizes)
        if name in FOLDS:
            axes = sorted(parameters["axes"], reverse=True)
            if all(values[0].array.shape[axis] for axis in axes):
                return reduce(partial(_reduce, name), axes, values[0].array)
        if name == "dot_general":
            contracting, batch = parameters["dimension_numbers"]
            if [0 < values[0].array.shape[axis] <= UNROLLED for axis in contracting[0]] == [True]:
                return _product(*map(laned, values), contracting, batch)
        return None

    def _scan(self, eqn: Any, values: list[Value]) -> list[Value]:
        body = eqn.params["jaxpr"]
        inner = getattr(body, "jaxpr", body)
        # What is scanned over, or stacked, has one more axis than in the body.
        scanned, stacked = (
            sum(x.aval.ndim != y.aval.ndim for x, y in zip(*pair, strict=True))
            for pair in ((eqn.invars, inner.invars), (eqn.outvars, inner.outvars))
        )
        carried, end = len(inner.outvars) - stacked, len(values) - scanned
        start, mapped = end - carried, [x.axis is not None for x in values]
        for _ in range(carried + 1):
            results = _dependents(inner, mapped)
            mapped[start:end] = map(operator.or_, mapped[start:end], results)
        axes, out_axes = (
            [self.axis(x) if has else None for x, has in zip(*pair, strict=True)]
            for pair in (
                (inner.invars, mapped),
                (inner.outvars, mapped[start:end] + results[carried:]),
            )
        )

        def laid_out(values: Sequence[Value], axes: Sequence[Any]) -> list[Array]:
            pairs = zip(values, axes, strict=True)
            return [x.array if axis is None else self.moved(x, axis) for x, axis in pairs]

        def step(carry: list[Array], inputs: list[Array]) -> tuple[list[Array], list[Array]]:
            arguments = [*values[:start], *map(Value, [*carry, *inputs], axes[start:])]
            results = laid_out(self.run(body, arguments), out_axes)
            return results[:carried], results[carried:]

        def behind_time(axes: Sequence[Any]) -> list[Any]:
            return [1 if axis == 0 else axis for axis in axes]

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        inputs = laid_out(values[start:], axes[start:end] + behind_time(axes[end:]))
        carry, outputs = lax.scan(step, inputs[:carried], inputs[carried:], **options)
        return [*map(Value, carry, out_axes), *map(Value, outputs, behind_time(out_axes[carried:]))]


def _dependents(jaxpr: Any, mapped: Sequence[bool]) -> list[bool]:
    """Which results may differ between members."""
    reached = {x for x, has in zip(jaxpr.invars, mapped, strict=True) if has}

    def is_reached(atom: Any) -> bool:
        return not isinstance(atom, Literal) and atom in reached

    for eqn in jaxpr.eqns:
        if any(map(is_reached, eqn.invars)):
            reached.update(eqn.outvars)
    return [*map(is_reached, jaxpr.outvars)]


@jax.jit(static_argnums=(0, 2))
def _reduce(name: str, array: Array, axis: int) -> Array:
    # The last sums go as products, or XLA fuses them all into one loop too long to vectorise.
    if array.ndim == 2 and name == "reduce_and":
        return ~_reduce("reduce_or", ~array, axis)
    if array.ndim == 2 and name == "reduce_or":
        return _reduce("reduce_sum", array.astype(jnp.float32), axis) > 0
    if array.ndim == 2 and name == "reduce_sum" and array.dtype.kind == "f":
        return matmul(jnp.ones(len(array), array.dtype), array)
    if array.shape[axis] > UNROLLED:
        return getattr(lax, name)(array, (axis,))
    return written_out(FOLDS[name], array, axis)


@jax.jit(static_argnums=(2, 3))
def _product(left: Array, right: Array, contracting: Any, batch: Any) -> Array:
    """`lax.dot_general`, as a sum of products."""
    (shared, others), (left_axis, right_axis) = batch, (axes[0] for axes in contracting)
    lefts = [i for i in range(left.ndim - 1) if i != left_axis and i not in shared]
    rights = [i for i in range(right.ndim - 1) if i != right_axis and i not in others]
    shape = (
        *(left.shape[i] for i in (*shared, *lefts)),
        *(right.shape[i] for i in rights),
        left.shape[-1],
    )

    def terms(array: Array, summed: int, order: Sequence[int | None]) -> list[Array]:
        places = [order.index(i) for i in range(array.ndim) if i != summed]
        return [lax.broadcast_in_dim(x, shape, places) for x in slices(array, summed)]

    products = map(
        lax.mul,
        terms(left, left_axis, [*shared, *lefts, *[None] * len(rights), left.ndim - 1]),
        terms(right, right_axis, [*others, *[None] * len(lefts), *rights, right.ndim - 1]),
    )
    return materialise(reduce(lax.add, products))

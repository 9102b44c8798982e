"""Mixed precision: float32 in and out, and float64 between, whether or not 64-bit mode is on.

`jax.enable_x64` covers only the trace, and `grad` and `vmap` truncate what they add to it later.
So the call is a primitive, whose rules each turn 64-bit mode on again.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxpg._xla.lazy import Call, jvp_in_some, nonzero, transposed
from jaxpg._xla.products import Operator

Result = TypeVar("Result")


def in_float64(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function` of float32 `arguments` in float64, rounded once. So are its derivatives.

    It must take all its arrays as arguments, not close over them.
    """
    return _call(lambda *xs: _cast(function(*_cast(xs, jnp.float64)), jnp.float32), *arguments)


def _cast(tree: Any, dtype: Any) -> Any:
    def is_operator(node: Any) -> bool:
        return isinstance(node, Operator)

    def cast(x: Any) -> Any:
        return x.astype(dtype) if is_operator(x) or x.dtype.kind == "f" else x

    return jax.tree.map(cast, tree, is_leaf=is_operator)


def _call(function: Callable[..., Result], *arguments: Any) -> Result:
    with jax.enable_x64(True):
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _x64_call.bind(*jax.tree.leaves(arguments), jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(*arguments: Array, jaxpr: ClosedJaxpr) -> list[Array]:
    with jax.enable_x64(True):
        return jaxpr_as_fun(jaxpr)(*arguments)


def _lower(context: Any, *arguments: Any, jaxpr: ClosedJaxpr) -> Any:
    if context.dim_var_values:
        # An export for several platforms passes their index to every function, as the mode's
        # integer. So functions that were lowered outside this call cannot be reused in it.
        int64 = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
        module = context.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
        indices = [stablehlo.convert(int64, x) for x in context.dim_var_values]
        context = context.replace(module_context=module, dim_var_values=indices)
    with jax.enable_x64(True):
        return mlir.lower_fun(_run)(context, *arguments, jaxpr=jaxpr)


def _batch(arguments: Sequence[Array], axes: Sequence[Any], jaxpr: ClosedJaxpr) -> tuple:
    results = _call(jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes)), *arguments)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], jaxpr: ClosedJaxpr) -> tuple:
    def push_forward(primals: Sequence[Array], moving: dict[int, Array]) -> list[Any]:
        changes = jvp_in_some(jaxpr_as_fun(jaxpr), primals, moving)[1]
        return [None if x.dtype == jax.dtypes.float0 else x for x in changes]

    results = _x64_call.bind(*primals, jaxpr=jaxpr)
    changes = _call(push_forward, primals, nonzero(tangents))
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals)
    return results, [zero if x is None else x for zero, x in zip(zeros, changes, strict=True)]


def _transpose(cotangents: Sequence[Any], *arguments: Any, jaxpr: ClosedJaxpr) -> list[Any]:
    return transposed(jaxpr_as_fun(jaxpr), cotangents, arguments, _call)


_x64_call = Call("x64_call")
_x64_call.def_impl(_run)
_x64_call.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_x64_call, _lower)
batching.primitive_batchers[_x64_call] = _batch
ad.primitive_jvps[_x64_call] = _jvp
ad.primitive_transposes[_x64_call] = _transpose

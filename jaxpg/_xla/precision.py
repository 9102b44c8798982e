"""Mixed precision: float32 in and out, and float64 between, whether or not 64-bit mode is on.

`jax.enable_x64` covers only the trace, and `grad` and `vmap` truncate what they add to it later.
So the call is a primitive, whose rules each turn 64-bit mode on again.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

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
        inputs = {i: primals[i] for i in moving}
        changes = jax.jvp(_of_some(jaxpr, primals), (inputs,), (moving,))[1]
        return [None if x.dtype == jax.dtypes.float0 else x for x in changes]

    results = _x64_call.bind(*primals, jaxpr=jaxpr)
    changes = _call(push_forward, primals, _nonzero(tangents))
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals)
    return results, [zero if x is None else x for zero, x in zip(zeros, changes, strict=True)]


def _transpose(cotangents: Sequence[Any], *arguments: Any, jaxpr: ClosedJaxpr) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(arguments) if ad.is_undefined_primal(x)}

    def pull_back(known: list[Any], weights: dict[int, Array]) -> dict[int, Array]:
        def weighted(inputs: dict[int, Array]) -> dict[int, Array]:
            results = _of_some(jaxpr, known)(inputs)
            return {i: results[i] for i in weights}

        return jax.linear_transpose(weighted, linear)(weights)[0]

    known = [None if i in linear else x for i, x in enumerate(arguments)]
    pulled = _call(pull_back, known, _nonzero(cotangents))
    return [pulled.get(i) for i in range(len(arguments))]


def _of_some(jaxpr: ClosedJaxpr, fixed: Sequence[Any]) -> Callable[[dict[int, Array]], list[Array]]:
    """`jaxpr` as a function of the arguments at some positions."""
    return lambda some: jaxpr_as_fun(jaxpr)(*(some.get(i, x) for i, x in enumerate(fixed)))


def _nonzero(tangents: Sequence[Any]) -> dict[int, Array]:
    return {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}


class _X64Call(Primitive):
    multiple_results = True

    def is_high(self, *_avals: Any, **_params: Any) -> bool:
        """JAX must leave the body alone: it is expanded when the call is lowered."""
        return False


_x64_call = _X64Call("x64_call")
_x64_call.def_impl(_run)
_x64_call.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_x64_call, _lower)
batching.primitive_batchers[_x64_call] = _batch
ad.primitive_jvps[_x64_call] = _jvp
ad.primitive_transposes[_x64_call] = _transpose

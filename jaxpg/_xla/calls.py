"""Calls that stay whole under `grad` and `vmap`, as a primitive whose rules each make another.

Three things need that. `jax.enable_x64` covers only the trace, and the transformations truncate
what they add to it later. On a mesh's explicit axes JAX cannot place gathers, so each device must
get the whole call, for its part of the batch. And inside `jax.shard_map` a type says along which
axes an array varies, which refuses every loop that starts from constants.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxpg._xla.lazy import Call, jvp_in_some, nonzero, transposed
from jaxpg._xla.products import Operator
from jaxpg._xla.promotion import with_promotion

Result = TypeVar("Result")


def jit(function: Any = None, *, may_vary: bool = False, **options: Any) -> Any:
    """`jax.jit` for the package's entry points: `with_promotion`, and whole on a mesh.

    A whole call's value and derivative are two calls, which both run the function. With `may_vary`
    it is not kept whole in a `shard_map`, and its loops must start from `varying` arrays.
    """
    if function is None:
        return partial(jit, may_vary=may_vary, **options)

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        structure: Any
        leaves, structure = jax.tree.flatten((arguments, keywords))
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}
        if not _on_explicit_mesh(arrays) and (
            may_vary or not _axes(map(jax.typeof, arrays.values()))
        ):
            return function(*arguments, **keywords)

        def of_arrays(arrays: dict[int, Array]) -> Any:
            given, named = structure.unflatten([arrays.get(i, x) for i, x in enumerate(leaves)])
            return function(*given, **named)

        return _call(jax.enable_x64.value, of_arrays, arrays)

    return jax.jit(with_promotion(call), **options)


def in_float64(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function` of float32 `arguments` in float64, rounded once. So are its derivatives.

    It must take all its arrays as arguments, not close over them.
    """
    return _call(
        True, lambda *xs: _cast(function(*_cast(xs, jnp.float64)), jnp.float32), *arguments
    )


def _cast(tree: Any, dtype: Any) -> Any:
    def is_operator(node: Any) -> bool:
        return isinstance(node, Operator)

    def cast(x: Any) -> Any:
        return x.astype(dtype) if is_operator(x) or x.dtype.kind == "f" else x

    return jax.tree.map(cast, tree, is_leaf=is_operator)


def trace(function: Callable[..., Any], *arguments: Any) -> tuple[ClosedJaxpr, Any]:
    """The jaxpr and the shapes of its results, as if there were no mesh."""

    def unplaced(array: Any) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(array)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)

    mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ()) if mesh.explicit_axes else mesh):
        return jax.make_jaxpr(function, return_shape=True)(*jax.tree.map(unplaced, arguments))


def result_types(operands: Sequence[Any], jaxpr: Any, batch: tuple[int, ...] = ()) -> list[Any]:
    """Those of a `batch` of a jaxpr's results, placed on a mesh as its operands are."""
    mesh = max((x.sharding.mesh for x in operands), key=lambda mesh: len(mesh.axis_names))
    placed: dict[str, Any] = {"sharding": NamedSharding(mesh, PartitionSpec())}
    placed["manual_axis_type"] = ManualAxisType(varying=_axes(operands))
    avals = (x.aval for x in jaxpr.outvars)
    return [jax.core.ShapedArray((*batch, *x.shape), x.dtype, x.weak_type, **placed) for x in avals]


def lower(function: Callable[..., Any], context: Any, *operands: Any, **parameters: Any) -> Any:
    """A lowering rule that runs `function`, as if there were no mesh."""
    avals = [jax.core.ShapedArray(x.shape, x.dtype, x.weak_type) for x in context.avals_in]
    return mlir.lower_fun(function)(context.replace(avals_in=avals), *operands, **parameters)


def _call(x64: bool, function: Callable[..., Result], *arguments: Any) -> Result:
    with jax.enable_x64(x64):
        jaxpr, shapes = trace(function, *arguments)
    results = _whole_call.bind(*jax.tree.leaves(varying(arguments)), jaxpr=jaxpr, x64=x64)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def varying(tree: Any, *like: Any) -> Any:
    """`tree`, said to vary along a `shard_map`'s axes wherever any of it or `like` does."""
    leaves = jax.tree.leaves((tree, like))
    axes = _axes(jax.typeof(x) for x in leaves if isinstance(x, jax.core.Tracer))

    def cast(x: Any) -> Any:
        return jax.lax.pcast(x, tuple(axes - _axes([jax.typeof(x)])), to="varying")

    return jax.tree.map(cast, tree) if axes else tree


def _axes(avals: Iterable[Any]) -> frozenset[Any]:
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def _on_explicit_mesh(arguments: Any) -> bool:
    return any(jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves(arguments))


def _run(*arguments: Array, jaxpr: ClosedJaxpr, x64: bool) -> list[Array]:
    with jax.enable_x64(x64):
        return jaxpr_as_fun(jaxpr)(*arguments)


def _lower(context: Any, *arguments: Any, jaxpr: ClosedJaxpr, x64: bool) -> Any:
    if x64 and context.dim_var_values:
        # An export for several platforms passes their index to every function, as the mode's
        # integer. So functions that were lowered outside this call cannot be reused in it.
        int64 = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
        module = context.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
        indices = [stablehlo.convert(int64, x) for x in context.dim_var_values]
        context = context.replace(module_context=module, dim_var_values=indices)
    with jax.enable_x64(x64):
        return lower(_run, context, *arguments, jaxpr=jaxpr, x64=x64)


def _batch(arguments: Sequence[Array], axes: Sequence[Any], jaxpr: ClosedJaxpr, x64: bool) -> tuple:
    call: Any = partial(_call, x64, jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes)))
    array, axis = next(pair for pair in zip(arguments, axes, strict=True) if pair[1] is not None)
    sharding = jax.typeof(array).sharding
    if names := sharding.spec[axis]:
        specs = tuple(
            PartitionSpec() if i is None else PartitionSpec(*[None] * i, names) for i in axes
        )
        call = jax.shard_map(
            call,
            mesh=sharding.mesh,
            in_specs=specs,
            out_specs=PartitionSpec(names),
            check_vma=False,
        )
    results = call(*arguments)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], jaxpr: ClosedJaxpr, x64: bool) -> tuple:
    def push_forward(primals: Sequence[Array], moving: dict[int, Array]) -> list[Any]:
        changes = jvp_in_some(jaxpr_as_fun(jaxpr), primals, moving)[1]
        return [None if x.dtype == jax.dtypes.float0 else x for x in changes]

    results = _whole_call.bind(*primals, jaxpr=jaxpr, x64=x64)
    changes = _call(x64, push_forward, primals, nonzero(tangents))
    zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
    return results, [zero if x is None else x for zero, x in zip(zeros, changes, strict=True)]


def _transpose(
    cotangents: Sequence[Any], *arguments: Any, jaxpr: ClosedJaxpr, x64: bool
) -> list[Any]:
    pairs = zip(arguments, jaxpr.in_avals, strict=True)
    unplaced = [ad.UndefinedPrimal(aval) if ad.is_undefined_primal(x) else x for x, aval in pairs]
    pulled = transposed(jaxpr_as_fun(jaxpr), cotangents, unplaced, partial(_call, x64))
    return [
        jax.sharding.reshard(y, x.aval.sharding)
        if y is not None and any(x.aval.sharding.spec)
        else y
        for x, y in zip(arguments, pulled, strict=True)
    ]


_whole_call = Call("whole_call")
_whole_call.def_impl(_run)
_whole_call.def_abstract_eval(lambda *avals, jaxpr, x64: result_types(avals, jaxpr.jaxpr))
mlir.register_lowering(_whole_call, _lower)
batching.primitive_batchers[_whole_call] = _batch
ad.primitive_jvps[_whole_call] = _jvp
ad.primitive_transposes[_whole_call] = _transpose

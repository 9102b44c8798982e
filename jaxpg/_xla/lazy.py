"""Derivatives that are traced only if something uses them.

JAX differentiates every output of a jitted function, and leaves it to XLA to remove the unused
ones. Tracing and lowering those would take a third of a gradient's first call.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxpg._xla.promotion import with_promotion

Flat = Callable[..., list[Array]]


def is_zero(tangents: Any) -> bool:
    return all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents))


def lazy_jvp(function: Callable[..., Any], primals: Any, tangents: Any, like: Any) -> Any:
    """The tangents of `function`, which returns floats `like` these. It closes over no array."""
    structure: Any
    leaves, structure = jax.tree.flatten(primals)
    moving = {i: x for i, x in enumerate(structure.flatten_up_to(tangents)) if not is_zero(x)}
    places, count = tuple(moving), len(leaves)

    @with_promotion
    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(*structure.unflatten(leaves)))

    def push_forward(*arrays: Array) -> list[Array]:
        some = dict(zip(places, arrays[count:], strict=True))
        return jvp_in_some(flat, arrays[:count], some)[1]

    avals = tuple(jax.typeof(x) for x in jax.tree.leaves(like))
    changes = _lazy_call.bind(*leaves, *moving.values(), function=push_forward, avals=avals)
    return jax.tree.unflatten(jax.tree.structure(like), changes)


def _of_some(function: Flat, fixed: Sequence[Any]) -> Callable[[dict[int, Array]], list[Array]]:
    """`function` of the arguments at some positions."""
    return lambda some: function(*(some.get(i, x) for i, x in enumerate(fixed)))


def nonzero(tangents: Sequence[Any]) -> dict[int, Array]:
    return {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}


def transposed(
    function: Flat, cotangents: Sequence[Any], arguments: Sequence[Any], call: Callable[..., Any]
) -> list[Any]:
    """A transpose rule for a call of `function`. `call` runs the transposed function."""
    linear = {i: x.aval for i, x in enumerate(arguments) if ad.is_undefined_primal(x)}

    def pull_back(known: list[Any], weights: dict[int, Array]) -> dict[int, Array]:
        def weighted(inputs: dict[int, Array]) -> dict[int, Array]:
            results = _of_some(function, known)(inputs)
            return {i: results[i] for i in weights}

        return jax.linear_transpose(weighted, linear)(weights)[0]

    known = [None if i in linear else x for i, x in enumerate(arguments)]
    weights = nonzero(cotangents)
    pulled = call(pull_back, known, weights) if weights else {}
    return [pulled.get(i) for i in range(len(arguments))]


class Call(Primitive):
    multiple_results = True

    def is_high(self, *_avals: Any, **_params: Any) -> bool:
        """JAX must leave the body alone: it is expanded when the call is lowered."""
        return False


def jvp_in_some(function: Flat, primals: Sequence[Array], moving: dict[int, Array]) -> Any:
    return jax.jvp(_of_some(function, primals), ({i: primals[i] for i in moving},), (moving,))


def _run(*arguments: Array, function: Flat, avals: Any) -> list[Array]:
    return function(*arguments)


def _batch(arguments: Sequence[Array], axes: Sequence[Any], function: Flat, avals: Any) -> tuple:
    size = next(x.shape[i] for x, i in zip(arguments, axes, strict=True) if i is not None)
    function = jax.vmap(function, tuple(axes))
    avals = tuple(unmapped_aval(size, 0, x) for x in avals)
    return _lazy_call.bind(*arguments, function=function, avals=avals), [0] * len(avals)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], function: Flat, avals: Any) -> Any:
    return jvp_in_some(function, primals, nonzero(tangents))


def _transpose(cotangents: Sequence[Any], *arguments: Any, function: Flat, avals: Any) -> list[Any]:
    return transposed(function, cotangents, arguments, operator.call)


_lazy_call = Call("lazy_call")
_lazy_call.def_impl(_run)
_lazy_call.def_abstract_eval(lambda *_, function, avals: avals)
mlir.register_lowering(_lazy_call, mlir.lower_fun(_run))
batching.primitive_batchers[_lazy_call] = _batch
ad.primitive_jvps[_lazy_call] = _jvp
ad.primitive_transposes[_lazy_call] = _transpose

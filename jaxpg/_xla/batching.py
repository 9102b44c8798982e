"""How functions written for one instance run under `vmap`: in chunks, and only where needed.

A function is traced once, for one member. `vmap` only notes which operands it maps, and the loop
(`chunks`) is written when the program is lowered, for its platform and for the results in use.
Nothing here is differentiable. Callers stop gradients first and attach derivatives afterwards.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.interpreters import batching, mlir, partial_eval
from jaxtyping import Array, Bool

from jaxpg._xla import tuned
from jaxpg._xla.calls import lower, result_types, trace
from jaxpg._xla.chunks import Chunks, Levels, batch_shape, run
from jaxpg._xla.lazy import Call
from jaxpg._xla.promotion import with_promotion

Output = TypeVar("Output")


def in_chunks(function: Callable[..., Output], *chunks: int) -> Callable[..., Output]:
    """`function`, except that `vmap` runs it on one of these `Chunks` after another."""
    if not tuned.value:
        return function
    return lambda *arguments: _bind(function, arguments, Chunks(*chunks), [])


def redo_where(
    needed: Bool[Array, ""],
    function: Callable[..., Output],
    arguments: tuple[Any, ...],
    results: Output,
    *chunks: int,
) -> Output:
    """`function(*arguments)` if `needed`, else `results`.

    Under `vmap` a plain `lax.cond` would run `function` on every member. Here the members that
    need it are gathered into `Chunks`, and the others cost nothing.
    """
    if not tuned.value:
        return lax.cond(needed, lambda: function(*arguments), lambda: results)
    return _bind(function, arguments, Chunks(*chunks), [needed, *jax.tree.leaves(results)])


@custom_vmap
def any_member(flag: Array) -> Array:
    """Whether `flag` holds for any member of a batch, so that `lax.cond` runs one side only."""
    return flag


any_member.def_vmap(lambda _size, _batched, flags: (any_member(flags.any(0)), False))


def without_deadlock(function: Callable[..., Output]) -> Callable[..., Output]:
    """For a call of LAPACK. Before jaxlib 0.11.1, two batched ones can wait for each other."""
    return function if jax.__version_info__ >= (0, 11, 1) else sequential_vmap(function)


def _bind(function: Callable[..., Output], arguments: Any, chunks: Chunks, before: Any) -> Output:
    closed, shapes = trace(with_promotion(function), *arguments)
    constants, leaves = closed.consts, jax.tree.leaves(arguments)
    if constants:  # they become the first arguments
        closed = trace(partial(jax.core.eval_jaxpr, closed.jaxpr), constants, *leaves)[0]
    operands = [*constants, *leaves]
    results = _chunked.bind(*operands, *before, jaxpr=closed.jaxpr, chunks=chunks, levels=())
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _result_types(*avals: Any, jaxpr: Any, chunks: Chunks, levels: Levels) -> list[Any]:
    return result_types(avals, jaxpr, batch_shape(avals, levels))


def _batch(operands: Sequence[Array], axes: Sequence[Any], levels: Levels, **rest: Any) -> tuple:
    pairs, level = zip(operands, axes, strict=True), tuple(axis is not None for axis in axes)
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    results = _chunked.bind(*operands, levels=(level, *levels), **rest)
    return results, [0] * len(results)


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Dead code goes before the loop is written."""
    eqn = rest[-1]  # JAX's releases differ in what they pass before it
    if not any(used):
        return [False] * len(eqn.invars), None
    jaxpr, levels = eqn.params["jaxpr"], eqn.params["levels"]
    # Each level keeps an operand that gives its size.
    sizing = [level.index(True) for level in levels]
    count = len(jaxpr.invars)
    jaxpr, read = partial_eval.dce_jaxpr(jaxpr, used, [i in sizing for i in range(count)])
    if len(eqn.invars) > count:  # the flag of `redo_where`, and the results so far
        read = [*read, True, *used]
    levels = tuple(tuple(compress(level, read)) for level in levels)
    if not all(map(any, levels)):
        return [True] * len(read), eqn
    return read, eqn.replace(
        invars=[*compress(eqn.invars, read)],
        outvars=[*compress(eqn.outvars, used)],
        params=eqn.params | {"jaxpr": jaxpr, "levels": levels},
    )


_chunked = Call("chunked")
_chunked.def_impl(lambda *xs, **rest: run(*xs, **rest, on_cpu=jax.default_backend() == "cpu"))
_chunked.def_abstract_eval(_result_types)
mlir.register_lowering(_chunked, partial(lower, partial(run, on_cpu=True)), platform="cpu")
mlir.register_lowering(_chunked, partial(lower, partial(run, on_cpu=False)))
batching.primitive_batchers[_chunked] = _batch
partial_eval.dce_rules[_chunked] = _prune

"""How functions written for one instance run under `vmap`: in chunks, and only where needed.

Nothing here is differentiable. Callers stop gradients first and attach derivatives afterwards.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.export import is_symbolic_dim
from jaxtyping import Array, Bool

from jaxpg._xla import tuned
from jaxpg._xla.promotion import jit, with_promotion

Output = TypeVar("Output")
Cut = Callable[[Array], Array]

# A chunk's working set should stay in the CPU's cache. On an accelerator it only bounds memory.
CPU_CHUNK_BYTES = 5 << 18
ACCELERATOR_CHUNK_BYTES = 1 << 33
FEWEST_LANES = 8  # fewer do not fill a vector register


def in_chunks(
    function: Callable[..., Output], member_bytes: int, *, lane_rank: int | None = None
) -> Callable[..., Output]:
    """`function`, except that `vmap` runs it on one chunk of the batch after another.

    With `lane_rank`, the function takes the chunk itself, as a last axis on every array. Arrays of
    up to that rank are copied into this layout, and the others are read where they lie.
    """
    if not tuned.value:
        return function
    function = jit(function)
    chunked = custom_vmap(function)

    @chunked.def_vmap
    def rule(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        if is_symbolic_dim(size):
            return _unchunked(function, batched, size, arguments)

        def run(chunk: int, *arguments: Any) -> Any:
            def compute(start: Any) -> Any:
                cut = partial(
                    lax.dynamic_slice_in_dim,
                    start_index=start,
                    slice_size=chunk,
                    allow_negative_indices=False,
                )
                if lane_rank is None:
                    return _mapped(function, batched, chunk)(*_select(cut, batched, arguments))
                return _in_lanes(function, lane_rank, chunk, cut, batched, arguments)

            def store(index: Array, results: Any) -> Any:
                # The last chunk overlaps the one before it, since slices are clamped to fit.
                put = partial(lax.dynamic_update_slice_in_dim, start_index=index * chunk, axis=0)
                return jax.tree.map(put, results, compute(index * chunk))

            if chunk >= size:
                return compute(0)
            shapes = jax.eval_shape(compute, 0)
            blank = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), shapes)
            return lax.fori_loop(0, -(-size // chunk), store, blank)

        # An enclosing vmap sees this whole batch as one member.
        results = in_chunks(_per_platform(run, size, member_bytes), member_bytes * size)(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return chunked


def with_lanes(function: Callable[..., Output]) -> Callable[..., Output]:
    """`function`, except that `vmap` hands it the batch as one more last axis on every array."""
    function = with_promotion(function)
    laned = custom_vmap(function)

    @laned.def_vmap
    def rule(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        if is_symbolic_dim(size) or size < FEWEST_LANES:
            return _unchunked(function, batched, size, arguments)
        results = laned(*jax.tree.map(partial(_batch_last, size), tuple(batched), arguments))
        return jax.tree.map(_batch_first, results), jax.tree.map(lambda _: True, results)

    return lambda *arguments: (laned if tuned.value else function)(*arguments)


def redo_where(
    needed: Bool[Array, ""],
    function: Callable[..., Output],
    arguments: tuple[Any, ...],
    results: Output,
    member_bytes: int,
) -> Output:
    """`function(*arguments)` if `needed`, else `results`.

    Under `vmap` a plain `lax.cond` would run `function` on every member. Here the members that
    need it are gathered into groups, and the others cost nothing.
    """
    function = jit(function)

    def plain(needed: Array, arguments: Any, results: Any) -> Any:
        return lax.cond(needed, lambda: function(*arguments), lambda: results)

    redo = custom_vmap(plain)

    @redo.def_vmap
    def rule(size: int, batched: Any, needed: Array, arguments: Any, results: Any) -> Any:
        if is_symbolic_dim(size):
            return _unchunked(plain, batched, size, (needed, arguments, results))

        def run(group: int, needed: Array, arguments: Any, results: Any) -> Any:
            def redo_group(state: Any) -> Any:
                # With few left, the group is filled with an index past the end, which is dropped.
                (members,) = jnp.nonzero(state[0], size=group, fill_value=size)
                gathered = _select(lambda x: x.at[members].get(mode="clip"), batched[1], arguments)
                redone = _mapped(function, batched[1], group)(*gathered)
                return jax.tree.map(
                    lambda whole, part: whole.at[members].set(part, mode="drop"),
                    state,
                    (jnp.zeros(group, bool), redone),
                )

            def redo_all() -> Any:
                return lax.while_loop(lambda state: state[0].any(), redo_group, (needed, results))[
                    1
                ]

            # Without this branch, XLA hoists work out of the loop and does it for nothing.
            return lax.cond(needed.any(), redo_all, lambda: results)

        needed, results = jax.tree.map(
            partial(_with_batch, size), (batched[0], batched[2]), (needed, results)
        )
        if size:
            results = _per_platform(run, size, member_bytes)(needed, arguments, results)
        return results, jax.tree.map(lambda _: True, results)

    return (redo if tuned.value else plain)(needed, arguments, results)


@custom_vmap
def any_member(flag: Array) -> Array:
    """Whether `flag` holds for any member of a batch, so that `lax.cond` runs one side only."""
    return flag


any_member.def_vmap(lambda _size, _batched, flags: (any_member(flags.any(0)), False))


def _per_platform(run: Callable[..., Any], size: int, member_bytes: int) -> Callable[..., Any]:
    """`run` with its first argument, the chunk size, chosen when the program is lowered."""
    on_cpu, elsewhere = (
        _even_chunk(size, budget // max(member_bytes, 1))
        for budget in (CPU_CHUNK_BYTES, ACCELERATOR_CHUNK_BYTES)
    )
    if on_cpu == elsewhere:
        return partial(run, on_cpu)
    return lambda *arguments: lax.platform_dependent(
        cpu=lambda: run(on_cpu, *arguments), default=lambda: run(elsewhere, *arguments)
    )


def _even_chunk(size: int, most: int) -> int:
    chunks = max(1, -(-size // max(most, 1)))
    chunk = -(-size // chunks)
    # Whole vector registers leave no scalar tail in each loop, and two cores get equal shares.
    return (
        1 << max(chunk.bit_length() - 1, 0)
        if chunk < min(8, size)
        else min(size, -(-chunk // 8) * 8)
    )


def _in_lanes(
    function: Callable[..., Any], rank: int, size: int, cut: Cut, batched: Any, arguments: Any
) -> Any:
    def lay_out(has_axis: bool, array: Array) -> Array:
        return _batch_last(size, has_axis, cut(array) if has_axis else array)

    def copy(has_axis: bool, array: Array) -> Array | None:
        return lay_out(has_axis, array) if has_axis and array.ndim <= rank + 1 else None

    def fetch(has_axis: bool, array: Array, copied: Array | None) -> Array:
        return lay_out(has_axis, array) if copied is None else copied

    copies = jax.tree.map(copy, tuple(batched), arguments)

    def compute() -> Any:
        return function(*jax.tree.map(fetch, tuple(batched), arguments, copies))

    # XLA would fuse the copies into every loop that reads them, but cannot fuse into a branch.
    never = partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(compute))
    return jax.tree.map(_batch_first, lax.cond(lax.optimization_barrier(True), compute, never))


def _with_batch(size: int, has_axis: bool, array: Array) -> Array:
    return array if has_axis else lax.broadcast(array, (size,))


def _batch_last(size: int, has_axis: bool, array: Array) -> Array:
    return jnp.moveaxis(_with_batch(size, has_axis, array), 0, -1)


def _batch_first(array: Array) -> Array:
    return jnp.moveaxis(array, -1, 0)


def _select(cut: Cut, batched: Any, arguments: Any) -> Any:
    """Apply `cut` to the arguments that have a batch axis."""
    return jax.tree.map(
        lambda has_axis, array: cut(array) if has_axis else array, tuple(batched), tuple(arguments)
    )


def _unchunked(function: Callable[..., Any], batched: Any, size: Any, arguments: Any) -> Any:
    results = _mapped(function, batched, size)(*arguments)
    return results, jax.tree.map(lambda _: True, results)


def _mapped(function: Callable[..., Any], batched: Any, size: int) -> Any:
    axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(batched))
    return jax.vmap(function, axes, axis_size=size)

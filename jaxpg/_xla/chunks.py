"""The loop over a batch that `batching` puts off until the program is lowered.

Its operands are those of a member's jaxpr and then, for `redo_where`, the flag and the results so
far.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim
from jaxtyping import Array

from jaxpg._xla.lanes import Lanes, Value
from jaxpg._xla.promotion import with_promotion
from jaxpg._xla.scatter import UNCHECKED

# For each enclosing vmap, outermost first, which operands it maps. Their batch axes come first.
Levels = tuple[tuple[bool, ...], ...]
# From the first member of a chunk, or from all their numbers, to their results.
Compute = Callable[[Array], list[Array]]

# A chunk's working set should stay in the CPU's cache. On an accelerator it only bounds memory.
CPU_CHUNK_BYTES = 5 << 18
ACCELERATOR_CHUNK_BYTES = 1 << 33
FEWEST_LANES = 8  # fewer do not fill a vector register
_FORWARD: dict[str, Any] = {"axis": 0, "allow_negative_indices": False}


class Chunks(NamedTuple):
    member_bytes: int  # the working set
    lane_entries: int = 0  # arrays of up to this many entries are laid out with the batch last
    fewest: int = 1  # members in a chunk on a CPU, even if they leave the cache


def batch_shape(operands: Sequence[Any], levels: Levels) -> tuple[int, ...]:
    places = enumerate(level.index(True) for level in levels)
    return tuple(operands[i].shape[sum(level[i] for level in levels[:n])] for n, i in places)


@with_promotion
def run(*operands: Array, jaxpr: Any, chunks: Chunks, levels: Levels, on_cpu: bool) -> list[Array]:
    count, batch = len(jaxpr.invars), batch_shape(operands, levels)
    size = math.prod(batch)
    if not levels or is_symbolic_dim(size) or not size:
        return _unchunked(jaxpr, levels)(*operands)

    most = (CPU_CHUNK_BYTES if on_cpu else ACCELERATOR_CHUNK_BYTES) // max(chunks.member_bytes, 1)
    chunk = _even_chunk(size, max(most, chunks.fewest if on_cpu else 1))
    lanes = Lanes(chunk, chunks.lane_entries if chunk >= FEWEST_LANES else 0, on_cpu)
    mapped = list(zip(*levels, strict=True))

    def take(members: Array, chunk: int, i: int) -> Value:
        array, axes = operands[i], mapped[i]
        if not any(axes):
            return Value(array, None)
        if not members.ndim and all(axes):
            flat = array.reshape(size, *array.shape[len(batch) :])
            return Value(lax.dynamic_slice_in_dim(flat, members, chunk, **_FORWARD), 0)
        members = members if members.ndim else members + jnp.arange(chunk, dtype=members.dtype)
        index = [members] if len(batch) == 1 else jnp.unravel_index(members, batch)
        index = tuple(x for x, has in zip(index, axes, strict=True) if has)
        return Value(array.at[index].get(**UNCHECKED), 0)

    def compute(members: Array) -> list[Array]:
        return lanes.batch_first(jaxpr, partial(take, members, chunk))

    if count == len(operands):
        results = _everywhere(compute, size, chunk, [x.aval for x in jaxpr.outvars])
    else:
        whole = (take(jnp.int32(0), size, i) for i in range(count, len(operands)))
        needed, *before = (lanes._replace(size=size).moved(x, 0) for x in whole)
        # Without this branch, XLA hoists work out of the loop and does it for nothing.
        redo = partial(_where_needed, compute, chunk, needed, before)
        results = lax.cond(needed.any(), redo, lambda: before)
    return [x.reshape(*batch, *x.shape[1:]) for x in results]


def _unchunked(jaxpr: Any, levels: Levels) -> Callable[..., list[Array]]:
    def member(*operands: Array) -> list[Array]:
        count = len(jaxpr.invars)
        compute = partial(jax.core.eval_jaxpr, jaxpr, (), *operands[:count])
        if count == len(operands):
            return compute()
        return lax.cond(operands[count], compute, lambda: [*operands[count + 1 :]])

    for level in reversed(levels):
        member = jax.vmap(member, tuple(0 if mapped else None for mapped in level))
    return member


def _everywhere(compute: Compute, size: int, chunk: int, avals: Sequence[Any]) -> list[Array]:
    def store(index: Array, results: list[Array]) -> list[Array]:
        start = jnp.minimum(index * chunk, size - chunk)  # the last chunk overlaps the one before
        put = partial(lax.dynamic_update_slice_in_dim, start_index=start, **_FORWARD)
        return [*map(put, results, compute(start))]

    if chunk == size:
        return compute(jnp.int32(0))
    blank = [jnp.zeros((size, *x.shape), x.dtype) for x in avals]
    return lax.fori_loop(0, -(-size // chunk), store, blank)


def _where_needed(compute: Compute, chunk: int, needed: Array, before: list[Array]) -> list[Array]:
    if chunk == len(needed):
        return jax.tree.map(partial(jax.vmap(jnp.where), needed), compute(jnp.int32(0)), before)
    numbers = jnp.arange(len(needed), dtype=jnp.int32)
    # Those that need it come first, and the last of them is repeated.
    order = jnp.minimum(jnp.where(needed, numbers, len(needed)).sort(), (needed * numbers).max())

    def redo(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        members = lax.dynamic_slice_in_dim(order, state[0], chunk, **_FORWARD)
        pairs = zip(state[1], compute(members), strict=True)
        following = jnp.where(members[-1] == order[-1], -1, state[0] + chunk)
        return following, [old.at[members].set(new, **UNCHECKED) for old, new in pairs]

    return lax.while_loop(lambda state: state[0] >= 0, redo, (jnp.int32(0), before))[1]


def _even_chunk(size: int, most: int) -> int:
    chunk = -(-size // -(-size // most))
    # Whole vector registers leave no scalar tail in each loop, and two cores get equal shares.
    if chunk < min(FEWEST_LANES, size):
        return 2 ** int(math.log2(chunk))
    return min(size, chunk + -chunk % FEWEST_LANES)

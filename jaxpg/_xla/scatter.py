"""Sums by index that keep their digits, however many terms meet."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpg._xla import tuned
from jaxpg._xla.products import sum_of_terms
from jaxpg._xla.promotion import with_promotion

UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
# On a CPU, the terms of a block of this many entries stay in cache.
BLOCK_ENTRIES = 1 << 17
# XLA runs the operations of a loop's body side by side only if there are enough of them.
SCATTERS_PER_STEP = 8


def add_at(size: int, index: Array, terms: Array, bound: Any) -> Array:
    """The sums of `terms` by `index`. They are accurate if given a `bound` on Σ |terms| in each."""
    unit = _unit(bound, terms.dtype)
    parts = _split(terms, unit)
    return _joined([jnp.zeros(size, x.dtype).at[index].add(x, **UNCHECKED) for x in parts], unit)


@with_promotion
def spread(
    size: int, columns: Int[Array, "S K"], weights: Float[Array, "S K"], vector: Array, bound: Any
) -> Array:
    """The sums of vector[s] · weights[s, k] by column, as accurate as those of `add_at`."""

    def whole() -> Array:
        return add_at(size, columns, weights * vector[:, None], bound)

    if weights.size < BLOCK_ENTRIES * SCATTERS_PER_STEP / 2 or not tuned.value:
        return whole()
    zeros = jnp.zeros(size, jnp.result_type(weights, vector))
    unit, blocks = _unit(bound, zeros.dtype), SCATTERS_PER_STEP // (1 if bound is None else 2)
    steps = -(-weights.size // (BLOCK_ENTRIES * blocks))
    rows = -(-len(vector) // (steps * blocks))

    def add_blocks(step: Array, sums: list[Array]) -> list[Array]:
        for block in range(blocks):
            start = (step * blocks + block) * rows
            cut = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=rows)
            # The last slice is moved back to fit, so it repeats some rows.
            mass = cut(vector) * (jnp.arange(rows) >= start + rows - len(vector))
            for part in _split(cut(weights) * mass[:, None], unit):
                # A scatter runs on one core. Taking turns between two sums lets two run at once.
                sums = [sums[1], sums[0].at[cut(columns)].add(part, **UNCHECKED)]
        return sums

    def by_blocks() -> Array:
        empty = [zeros, zeros] if unit is None else _split(zeros, unit)
        return _joined(lax.fori_loop(0, steps, add_blocks, empty), unit)

    return lax.platform_dependent(cpu=by_blocks, default=whole)


def _unit(bound: Any, dtype: Any) -> Array | None:
    """A power of two in which any sum up to `bound` fits an integer as wide as `dtype`."""
    if bound is None:
        return None
    limits = jnp.finfo(dtype)
    bound = jnp.maximum(lax.stop_gradient(bound), limits.tiny * 2.0**limits.bits).astype(dtype)
    return jnp.ldexp(jnp.ones_like(bound), jnp.frexp(bound)[1] + 2 - limits.bits)


def _split(terms: Array, unit: Array | None) -> list[Array]:
    """Whole units, which add exactly, and small remainders.

    Adding a million floats one by one would lose three digits or more.
    """
    if unit is None:
        return [terms]
    whole = lax.round(lax.stop_gradient(terms) * (1 / unit), lax.RoundingMethod.TO_NEAREST_EVEN)
    return [whole.astype(f"int{jnp.finfo(terms.dtype).bits}"), terms - whole * unit]


def _joined(sums: list[Array], unit: Array | None) -> Array:
    return sum_of_terms(sums) if unit is None else sums[0].astype(unit.dtype) * unit + sums[1]

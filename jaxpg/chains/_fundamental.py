"""The inverse of a chain's generator, by elimination that never subtracts.

A chain is given by `moves[i, j]`, the probability of going from i to j ≠ i, and `exits[i]`, that
of leaving. The diagonal of `moves` is ignored. The inverse of diag(exits + Σⱼ moves) − moves
counts the expected visits to j from i. Following Grassmann, Taksar and Heyman (1985), each pivot
is summed from its row, so that every entry is accurate however small it is.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxpg._xla.products import in_place_loop, materialise, matmul, matvec

# Up to this size, states are eliminated one at a time. Larger chains go by blocks of states.
UNBLOCKED = 24
# More blocks mean more passes over the matrix, and wider ones leave less to the fast products.
BLOCKS, NARROWEST, WIDEST = 8, 8, 64


def fundamental_matrix(moves: Float[Array, "S S"], exits: Float[Array, " S"]) -> Array:
    """Expected visits to each state from each state. Not finite if some state can never leave."""
    return (_by_states if len(exits) <= UNBLOCKED else _by_blocks)(moves, exits)


def _by_states(moves: Array, exits: Array) -> Array:
    """Gauss–Jordan elimination in place: the columns of finished states hold the inverse."""
    numbers = jnp.arange(len(exits))

    def eliminate(state: Array, arrays: tuple[Array, Array]) -> tuple[Array, Array]:
        (work, exits), others = arrays, numbers != state
        take = partial(
            lax.dynamic_index_in_dim, index=state, keepdims=False, allow_negative_indices=False
        )
        row, own_exit = take(work), take(exits)
        pivot = own_exit + (row * (numbers > state)).sum(0)
        inflow = materialise(jnp.where(others, take(work, axis=1), 1))
        row = jnp.where(others, row, 1) / pivot
        work = work * (others[:, None] & others) + inflow[:, None] * row
        return work, exits * others + inflow * (own_exit / pivot)

    return in_place_loop(len(exits), eliminate, (moves, exits))[0]


def _by_blocks(moves: Array, exits: Array) -> Array:
    """The same, a block of states at a time, so that matrix products do most of the work."""
    states = len(exits)
    blocks = min(-(-states // NARROWEST), BLOCKS)
    width = -(-states // blocks)
    spare = (0, blocks * width - states)
    columns = jnp.arange(blocks * width)

    invert = _by_states if width <= WIDEST else _by_blocks

    def eliminate_block(block: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (work, exits), start = state, block * width
        rows = lax.dynamic_slice_in_dim(work, start, width, 0)
        own_exits = lax.dynamic_slice_in_dim(exits, start, width)
        leaving = own_exits + matvec(rows, (columns >= start + width).astype(rows.dtype))
        inside = invert(lax.dynamic_slice_in_dim(rows, start, width, 1), leaving)
        rows = lax.dynamic_update_slice_in_dim(matmul(inside, rows), inside, start, 1)
        inflow = lax.dynamic_slice_in_dim(work, start, width, 1)
        kept = (columns < start) | (columns >= start + width)
        work = work * kept.astype(work.dtype) + matmul(inflow, rows)
        exits += matvec(inflow, matvec(inside, own_exits))
        return lax.dynamic_update_slice_in_dim(work, rows, start, 0), exits

    padded = (jnp.pad(moves, spare), jnp.pad(exits, spare, constant_values=1))
    return lax.fori_loop(0, blocks, eliminate_block, padded)[0][:states, :states]

"""Chunks and lanes give what `jax.vmap` gives."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxpg._xla.batching import in_chunks, redo_where

CONSTANT = np.arange(5.0)


def medley(matrix, vector):
    """Each rule of `lanes`, and some operations that have none."""
    index = vector.argmax()

    def step(carry, row):
        count, total, work = carry
        work = lax.dynamic_update_index_in_dim(work, row * total, count, 0)
        work = lax.dynamic_update_index_in_dim(work, work[count], index, 0)
        return (count + 1, total + work[index] @ vector, work), (row.max(), count)

    return (
        lax.scan(step, (0, 1.0, jnp.ones((5, 5))), matrix, reverse=True),
        jnp.einsum("ij,ij->j", matrix, matrix.T) + jnp.stack([vector, CONSTANT]).min(0),
        jnp.concatenate([matrix[::2, 1:].ravel(), vector]).sum(),
        ((matrix > 0.1).all(), (matrix > 0.9).any(0), (vector > 0.5).sum(), jnp.sort(vector)),
        (jnp.einsum("ij,kl->lijk", matrix, matrix).sum((0, 2)), matrix[index, index], CONSTANT),
    )


@pytest.mark.parametrize("entries", [0, 5, 25])
@pytest.mark.parametrize("outer", [(0, 0), (None, 0)], ids=str)
def test_in_chunks_is_vmap(entries, outer):
    """Two levels, whose 39 members make ragged chunks of 16."""
    rng = np.random.default_rng(0)
    matrix = rng.random((3,) * (outer[0] == 0) + (13, 5, 5))
    found, expected = (
        jax.jit(jax.vmap(jax.vmap(f, (0, None)), outer))(matrix, vector)
        for vector in [rng.random((3, 5))]
        for f in (in_chunks(medley, 80_000, entries), medley)
    )
    chex.assert_trees_all_close(found, expected, rtol=1e-12)


def test_only_the_members_that_need_it_are_redone():
    def member(needed, x, shared):
        return redo_where(needed, lambda x: (x + shared, -x), (x,), (0 * x, x), 160_000, 3)

    run, x = jax.jit(jax.vmap(member, (0, 0, None))), np.arange(90.0).reshape(30, 3)
    for members in ([], [0], [29], range(8), range(3, 12), range(30)):
        needed = np.isin(np.arange(30), members)
        expected = np.where(needed[:, None], [x + 0.5, -x], [0 * x, x])
        np.testing.assert_array_equal(run(needed, x, 0.5), expected)

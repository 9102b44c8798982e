"""Sums along a chain until it enters a set of states, for dense and sparse chains alike."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxpg._xla.products import matvec
from jaxpg._xla.tangents import nan_unless
from jaxpg.chains._deflated import error_limit, linear_solves, longest_stay
from jaxpg.chains._diagonals import for_iteration
from jaxpg.chains._fundamental import fundamental_matrix
from jaxpg.chains._grounded import Vector
from jaxpg.chains._sparse import SparseRows


def accumulator(
    chain: Array | SparseRows, stops: Bool[Array, " S"], gamma: Array, one_minus_gamma: Array
) -> Callable[[Vector], Vector]:
    """From rewards to their discounted sums before `stops`. Rows of `chain` sum to 1, or are 0."""
    if not isinstance(chain, SparseRows):
        leaving = (chain * stops).sum(1) + (chain == 0).all(1)
        return partial(
            matvec, fundamental_matrix(gamma * chain * ~stops, one_minus_gamma + gamma * leaving)
        )
    moves = chain.with_weights(gamma * chain.weights).scaled_columns(~stops)
    stay = longest_stay(for_iteration(lax.stop_gradient(moves)), jnp.zeros(len(stops), gamma.dtype))
    spoil = nan_unless(4 * jnp.finfo(stay.dtype).eps * stay <= error_limit(stay.dtype), stay.dtype)
    return lambda rewards: linear_solves(moves, None)[0](rewards) * spoil

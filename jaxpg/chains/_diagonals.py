"""Chains that move by a few fixed distances, such as grids and queues, held as diagonals.

Their products only shift vectors, which is several times faster than gathering and scattering.
"""

import operator
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpg._xla.products import iota, shifted, sum_of_terms, sum_over
from jaxpg.chains._sparse import SparseRows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Diagonals:
    diagonals: list[Float[Array, " S"]]  # the weight of going from s to s + band
    arriving: list[Float[Array, " S"]]  # the weight of coming to s from s − band
    bands: tuple[int, ...] = field(metadata={"static": True})

    @property
    def states(self) -> int:
        return len(self.diagonals[0])

    def __matmul__(self, vector: Array) -> Array:
        return sum_of_terms(weights * values for weights, values in self.onward(vector))

    def __rmatmul__(self, vector: Array) -> Array:
        backward = [-band for band in self.bands]
        return sum_of_terms(map(operator.mul, self.arriving, shifted(vector, backward)))

    def onward(self, vector: Array) -> list[tuple[Array, Array]]:
        """For each diagonal, its weights and the entries of `vector` that they lead to."""
        return list(zip(self.diagonals, shifted(vector, self.bands), strict=True))

    def least_onward(self, labels: Array) -> Array:
        least = labels
        for weights, values in self.onward(labels):
            least = jnp.minimum(least, jnp.where(weights > 0, values, labels))
        return least

    def rough(self) -> Self:
        return self

    def astype(self, dtype: Any) -> Self:
        return jax.tree.map(lambda weights: weights.astype(dtype), self)


SparseChain = SparseRows | Diagonals


def for_iteration(chain: SparseRows) -> SparseChain:
    """`chain` in the form whose products are fastest."""
    if chain.bands is None:
        return chain
    steps = chain.columns - iota(chain.columns)
    diagonals = [sum_over(jnp.where(steps == band, chain.weights, 0), 1) for band in chain.bands]
    arriving = [jnp.roll(x, band) for x, band in zip(diagonals, chain.bands, strict=True)]
    return Diagonals(diagonals, arriving, chain.bands)

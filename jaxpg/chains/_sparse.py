"""Sparse matrices whose rows are distributions over states."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxpg._xla.products import Operator, iota, screened, sum_of_terms, sum_over
from jaxpg._xla.scatter import UNCHECKED, add_at, spread

# Up to this many, a loop over the entries of a row is twice as fast as a reduction.
UNROLLED = 32


class Tails(NamedTuple):
    """The rest of each row that is too long to pad. Column S + h stands for tail h."""

    sizes: Int[Array, " H"]
    owners: Int[Array, " N"]  # the tail of each entry, in order
    columns: Int[Array, " N"]
    shares: Float[Array, " N"]  # they sum to 1 in each tail

    def sums(self, terms: Array, bound: Any) -> Array:
        return add_at(len(self.sizes), self.owners, terms, bound)

    def astype(self, dtype: Any) -> "Tails":
        tails = self._replace(shares=self.shares.astype(dtype))
        # A wider dtype would show the rounding of the sums as a leak.
        return tails.normalised() if tails.shares.itemsize > self.shares.itemsize else tails

    def normalised(self) -> "Tails":
        totals = self.sums(self.shares, self.shares.sum())
        return self._replace(shares=self.shares / totals[self.owners])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseRows(Operator):
    """A matrix `[S, S]` or `[S, A, S]` with K entries in each row. Repeated columns add.

    It multiplies vectors on either side with `@`.
    """

    columns: Int[Array, "S ... K"]
    weights: Float[Array, "S ... K"]
    tails: Tails | None = None
    # Every column less its row's state is one of these, if they are known and few.
    bands: tuple[int, ...] | None = field(default=None, metadata={"static": True})
    accurate: bool = field(default=True, metadata={"static": True})

    __array_ufunc__ = None  # so that NumPy leaves `vector @ self` to this class

    @property
    def states(self) -> int:
        return len(self.weights)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.weights.shape[:-1], self.states)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    def astype(self, dtype: Any) -> Self:
        tails = self.tails and self.tails.astype(dtype)
        return replace(self, weights=self.weights.astype(dtype), tails=tails)

    def with_weights(self, weights: Array) -> Self:
        return replace(self, weights=weights)

    def scaled_columns(self, factors: Array) -> Self:
        tails = self.tails and self.tails.astype(self.weights.dtype)
        tails = tails and tails._replace(shares=tails.shares * factors[tails.columns])
        padded = factors.at[self.columns].get(mode="fill", fill_value=1)
        return replace(self, weights=self.weights * padded, tails=tails)

    def rough(self) -> Self:
        """The same matrix with faster products, whose long sums lose digits."""
        return replace(self, accurate=False)

    def __matmul__(self, vector: Any) -> Array:
        vector = self._checked(vector)
        if self.tails is not None:
            terms = self.tails.shares * vector.at[self.tails.columns].get(**UNCHECKED)
            bound = abs(vector).max() if self.accurate else None
            vector = jnp.concatenate([vector, self.tails.sums(terms, bound)])
        return sum_of_terms((weights * values).sum(-1) for weights, values in self._onward(vector))

    def __rmatmul__(self, vector: Any) -> Array:
        """For a chain `[S, S]`."""
        vector = self._checked(vector)
        bound = abs(vector).sum() if self.accurate else None
        arrived = spread(self.width, self.columns, self.weights, vector, bound)
        if self.tails is None:
            return arrived
        flows = self.tails.shares * arrived[self.states + self.tails.owners]
        return arrived[: self.states] + add_at(self.states, self.tails.columns, flows, bound)

    def least_onward(self, labels: Array) -> Array:
        """For each row, the least of the labels of its own state and of the states it leads to."""
        own = labels.reshape(-1, *[1] * (self.weights.ndim - 1))
        if (tails := self.tails) is not None:
            onward = jnp.where(tails.shares > 0, labels[tails.columns], labels.max())
            labels = jnp.concatenate(
                [labels, jax.ops.segment_min(onward, tails.owners, len(tails.sizes))]
            )
        reached = (jnp.where(weights > 0, x, own).min(-1) for weights, x in self._onward(labels))
        return reduce(jnp.minimum, reached, own[..., 0])

    def _onward(self, vector: Array) -> list[tuple[Array, Array]]:
        """Weights, and the entries of `vector` that they lead to: a place at a time, if few."""
        count = self.weights.shape[-1] if self.weights.shape[-1] <= UNROLLED else 1
        places = zip(*(jnp.split(x, count, -1) for x in (self.weights, self.columns)), strict=True)
        return [(weights, vector.at[columns].get(**UNCHECKED)) for weights, columns in places]

    def tail_rows(self) -> Array:
        """For each entry of a tail, the number of the row that the tail belongs to."""
        assert self.tails is not None
        columns = self.columns.reshape(-1, self.columns.shape[-1])
        rows = jnp.zeros(self.width, jnp.int32).at[columns].max(iota(columns))
        return rows[self.states + self.tails.owners]

    @property
    def width(self) -> int:
        """The number of columns, tails included."""
        return self.states + (0 if self.tails is None else len(self.tails.sizes))

    def row_sums(self) -> Array:
        """The sums of the `screened` entries."""
        return sum_over(screened(self.weights), self.weights.ndim - 1)

    def mixture(self, weights: Float[Array, "S A"]) -> Self:
        flat = (len(weights), -1)
        mixed = (weights[..., None] * self.weights).reshape(flat)
        return replace(self, columns=self.columns.reshape(flat), weights=mixed)

    def chosen(self, actions: Int[Array, " S"]) -> Self:
        """The chain of one action in each state, which is A times narrower than a mixture."""
        index = (jnp.arange(len(actions), dtype=actions.dtype), actions)
        columns, weights = (x.at[index].get(**UNCHECKED) for x in (self.columns, self.weights))
        return replace(self, columns=columns, weights=weights)

    def to_dense(self, *, signed: bool = False) -> Array:
        """The same matrix as an array. Unless `signed`, a negative entry makes its place NaN."""
        states, rows = self.states, jnp.indices(self.columns.shape, sparse=True)[:-1]
        weights = self.weights + (0 if signed else jnp.where(self.weights < 0, jnp.nan, 0))
        dense = jnp.zeros((*self.shape[:-1], self.width), weights.dtype)
        dense = dense.at[(*rows, self.columns)].add(weights)
        if self.tails is None:
            return dense
        flat, homes = dense.reshape(-1, self.width), self.tail_rows()
        entries = flat[homes, states + self.tails.owners] * self.tails.shares
        return flat[:, :states].at[homes, self.tails.columns].add(entries).reshape(self.shape)

    def _checked(self, vector: Any) -> Array:
        vector = jnp.asarray(vector)
        if vector.shape != (self.states,):
            raise ValueError(
                f"the vector has shape {vector.shape}; give one entry for each of the "
                f"{self.states} states, and use jax.vmap for several."
            )
        return vector

    def __repr__(self) -> str:
        return f"SparseRows(shape={self.shape}, dtype={self.weights.dtype})"

"""Functions of the state whose differences matter more than their size."""

from typing import Any, NamedTuple

import jax
from jax import lax
from jaxtyping import Array

from jaxpg._xla.products import matvec, sum_over
from jaxpg._xla.tangents import tangent_only
from jaxpg.chains._grounded import Vector
from jaxpg.chains._transitions import Table, Transitions


class Potential(NamedTuple):
    """A function x of the state and, if a solver kept their digits, the differences x[i] − x[j]."""

    values: Vector
    differences: Any = None

    @classmethod
    def by_subtraction(cls, values: Vector) -> "Potential":
        return cls(values, values[:, None] - values)

    def measured_from(self, state: Array | int) -> Vector:
        if self.differences is None:
            return self.values - self.values[state]
        return self.differences[:, state]

    def step_changes(self, transitions: Transitions) -> Table:
        """P x − x."""
        if self.differences is None:
            relative = self.measured_from(0)
            return matvec(transitions, relative) - relative[:, None]
        return -jax.vmap(matvec)(transitions, self.differences)

    def step_sizes(self, transitions: Transitions) -> Table:
        """Σⱼ P[i, a, j] |x[j] − x[i]|."""
        return jax.vmap(matvec)(transitions, abs(self.differences))


class Unknowns(NamedTuple):
    """The solution of one of a chain's equations, or a right side for each of its parts.

    `relative` is always there. The discounted equation adds `values`, which keep tiny values
    accurate where `relative`, the same less a constant, would not. Poisson's adds the `gain`.
    """

    relative: Potential
    gain: Any = None  # a Potential
    values: Any = None

    @property
    def state_values(self) -> Vector:
        return self.relative.values if self.values is None else self.values

    def from_start(self, start: Vector) -> Array:
        """μ·V or μ·g. The start keeps its sum, so a change in it meets only differences."""
        worth, fixed = self.gain or self.relative, lax.stop_gradient(start)
        level = worth.values if self.values is None else self.values
        return sum_over(fixed * level + tangent_only(start) * worth.measured_from(fixed.argmax()))

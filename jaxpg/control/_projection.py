"""The projection that keeps a direct policy a table of probabilities."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxpg._xla.promotion import with_promotion


@with_promotion
def project_simplex(table: Any, mask: Any = True) -> Array:
    """The nearest table whose rows are distributions, with zeros where `mask` is false.

    This is the `project` of projected gradient ascent. optax's `projection_simplex` would make the
    whole table sum to 1, and loses that sum to rounding after a long step.

    >>> project_simplex(jnp.array([[1.0, 0.5, -1.0], [7.0, 9.0, 0.0]])).tolist()
    [[0.75, 0.25, 0.0], [0.0, 1.0, 0.0]]
    """
    from optax.projections import projection_simplex

    table = jnp.where(mask, jnp.asarray(table), -jnp.inf)
    # A shift changes nothing, and an entry more than 1 below the largest gets nothing.
    table = jnp.maximum(table - table.max(-1, keepdims=True), -2.0)
    return jnp.vectorize(projection_simplex, signature="(a)->(a)")(table)

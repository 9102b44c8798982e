"""Attaching derivatives to numbers that were computed without them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import zero_from_primal
from jaxtyping import Array, Bool

# Under vmap, a custom rule's value must have a batch axis whenever its derivative has one.
_zeros_like = custom_vmap(lambda x: jnp.zeros_like(x))
_zeros_like.def_vmap(lambda _size, _batched, x: (_zeros_like(x), True))


@jax.custom_jvp
def tangent_only(x: Array) -> Array:
    """Zero, with the derivatives of `x`. The value of `x` is dead code, which XLA removes."""
    return _zeros_like(x)


tangent_only.defjvp(lambda primals, tangents: (tangent_only(primals[0]), tangents[0]))


def with_tangent_of(value: Array, expression: Array) -> Array:
    """An accurate `value`, with the derivatives of a less accurate `expression` for it."""
    return value + tangent_only(expression)


@jax.custom_jvp
def adjoint_constant(inputs: Any, solution: Any) -> tuple[Any, Any]:
    """Both arguments, with `solution` held constant in the innermost derivative only.

    This is the adjoint rule of a linear solve. If A x = b and Aᵀy = c, then c·x equals
    c·x + y·(b − A x), which is stationary in x and y. So its first derivative needs no further
    solve, while higher ones still see x and y move.
    """
    return inputs, solution


def _adjoint_jvp(primals: Any, tangents: Any) -> Any:
    return primals, (tangents[0], zero_from_primal(primals[1], symbolic_zeros=True))


adjoint_constant.defjvp(_adjoint_jvp, symbolic_zeros=True)


def nan_unless(ok: Bool[Array, "..."], dtype: Any) -> Array:
    """1 if `ok`, else NaN. Unlike `where`, multiplying by this spoils derivatives too."""
    flag = ok.astype(dtype)
    return flag / flag

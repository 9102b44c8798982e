"""Checks of the functions and the parameters that users give."""

from typing import Any

import jax
import jax.numpy as jnp

REMEDY = (
    "keep only the floats that are learnt there, and let the function close over the rest. Split "
    "an Equinox module with eqx.partition(module, eqx.is_inexact_array), and a Flax module with "
    "nnx.split(module, nnx.Param, ...)"
)


def check_function(name: str, function: Any, kind: str = "") -> None:
    if not callable(function):
        raise ValueError(f"{name} is {function!r}, but must be a function{kind}.")


def check_parameters(name: str, tree: Any) -> None:
    """Refuse a leaf that has no gradient. Signed integers are most often floats typed in short."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        is_number = isinstance(leaf, int | float) or hasattr(leaf, "dtype")
        dtype = jnp.result_type(leaf) if is_number else None
        if dtype is not None and jnp.issubdtype(dtype, jnp.floating):
            continue
        found = f"a {type(leaf).__name__}" if dtype is None else dtype
        remedy = REMEDY
        if dtype is not None and jnp.issubdtype(dtype, jnp.signedinteger):
            remedy = "convert it to floats" + f". If it is not learnt, {REMEDY}" * bool(path)
        raise ValueError(
            f"{name}{jax.tree_util.keystr(path)} holds {found}, which has no gradient; {remedy}."
        )


def as_parameters(name: str, tree: Any) -> Any:
    check_parameters(name, tree)
    return as_arrays(tree)


def as_arrays(tree: Any) -> Any:
    """Python numbers have no fixed dtype, which a loop's state needs."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)

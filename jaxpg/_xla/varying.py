"""Inside `jax.shard_map`, an array's type says along which of the mesh's axes it varies."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import ManualAxisType

Tree = TypeVar("Tree")


def varying(tree: Tree, *like: Any) -> Tree:
    """`tree`, said to vary wherever any of it or `like` does, as the start of a loop must."""
    axes = _axes([*map(jax.typeof, jax.tree.leaves((tree, like)))])

    def cast(array: Any) -> Any:
        return lax.pcast(array, tuple(axes - _axes([jax.typeof(array)])), to="varying")

    return jax.tree.map(cast, tree) if axes else tree


def unplaced(array: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def placed_like(operands: Sequence[Any], aval: Any, batch: tuple[int, ...] = ()) -> Any:
    """The type of a `batch` of results like `aval`, from operands of these types."""
    placement = ManualAxisType(varying=_axes(operands))
    shape = (*batch, *aval.shape)
    return jax.core.ShapedArray(shape, aval.dtype, aval.weak_type, manual_axis_type=placement)


def _axes(avals: Sequence[Any]) -> frozenset[Any]:
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))

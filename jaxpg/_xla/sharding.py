"""Spreading a batch over devices."""

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

from jaxpg._xla.tracing import bounded_jit, traced


def sharded_vmap(
    function: Callable[..., Any], in_axes: Any = 0, *, devices: Sequence[Any] | None = None
) -> Callable[..., Any]:
    """`jax.vmap(function, in_axes)`, compiled, with each device taking its own part of the batch.

    The devices exchange nothing while they work. A batch may have any size, and its results have
    it as their first axis.

    Args:
        in_axes: as for `jax.vmap`. Each device gets a copy of an argument whose axis is None.
        devices: by default those that the arguments are already sharded over, or else all.

    >>> shifted = sharded_vmap(jnp.add, in_axes=(0, None))
    >>> shifted(jnp.arange(5), 10).tolist()
    [10, 11, 12, 13, 14]
    """
    if devices is not None and not len(devices):
        raise ValueError("devices is empty; give at least one, or None for all.")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @wraps(function)
    def mapped(*arguments: Any, **keywords: Any) -> Any:
        leaves, structure = jax.tree.flatten((arguments, keywords))
        axes = _leaf_axes(in_axes, arguments, keywords)
        size = _batch_size(leaves, axes)
        mesh, names = _layout(leaves, axes, devices)
        padded = size + -size % math.prod(mesh.shape[name] for name in names)
        # What is not an array, such as a policy or a number of steps, is part of the program.
        fixed = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
        arrays = [
            _placed(_padded(leaf, axis, padded), mesh, _spec(axis, names))
            if _is_array(leaf)
            else None
            for leaf, axis in zip(leaves, axes, strict=True)
        ]
        members = list(map(_member, arrays, axes))
        manual = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.shape, AxisType.Manual))
        with jax.sharding.use_abstract_mesh(manual):
            member = traced(partial(_call, function, structure, fixed), *members)
        member = jax.tree.map(lambda leaf: _placed(leaf, mesh, PartitionSpec()), member)
        results = _run(member, arrays, axes, mesh, names)
        return results if padded == size else _cut(results, size)

    return mapped


def _member(array: Any, axis: int | None) -> jax.ShapeDtypeStruct | None:
    if array is None:
        return None
    aval = jax.typeof(array)
    shape = tuple(size for i, size in enumerate(aval.shape) if i != axis)
    return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)


def _call(
    function: Callable[..., Any], structure: Any, fixed: tuple[Any, ...], *arrays: Any
) -> Any:
    leaves = [leaf if x is None else x for leaf, x in zip(fixed, arrays, strict=True)]
    arguments, keywords = jax.tree.unflatten(structure, leaves)
    return function(*arguments, **keywords)


@bounded_jit(jax.jit, static_argnames=("axes", "mesh", "names"))
def _run(
    member: Partial,
    arrays: list[Any],
    axes: tuple[int | None, ...],
    mesh: Mesh | AbstractMesh,
    names: tuple[str, ...],
) -> Any:
    return jax.shard_map(
        lambda member, *arrays: jax.vmap(partial(member), axes)(*arrays),
        mesh=mesh,
        in_specs=(PartitionSpec(), *(_spec(axis, names) for axis in axes)),
        out_specs=PartitionSpec(names),
        check_vma=False,
    )(member, *arrays)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | float)


def _leaf_axes(in_axes: Any, arguments: Any, keywords: Any) -> tuple[int | None, ...]:
    def is_shared(axis: Any) -> bool:
        return axis is None

    axes: list[int | None] = []

    def extend(axis: int | None, part: Any) -> None:
        for leaf in jax.tree.leaves(part):
            rank = np.ndim(leaf)
            if axis is not None and not -rank <= axis < rank:
                raise ValueError(
                    f"in_axes asks for axis {axis} of an argument of shape {np.shape(leaf)}; "
                    "give None for an argument that the batch shares."
                )
            axes.append(None if axis is None else axis % rank)

    if isinstance(in_axes, tuple) and len(in_axes) != len(arguments):
        raise ValueError(
            f"in_axes has {len(in_axes)} entries for {len(arguments)} arguments; give one for each."
        )
    jax.tree.map(extend, (in_axes, 0), (arguments, keywords), is_leaf=is_shared)
    return tuple(axes)


def _batch_size(leaves: list[Any], axes: tuple[int | None, ...]) -> int:
    sizes = {leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None}
    if len(sizes) != 1:
        found = f"the sizes {sorted(sizes)}" if sizes else "no array"
        raise ValueError(
            f"in_axes selects {found}; map over axes of one size, and give None for an argument "
            "that the batch shares."
        )
    return sizes.pop()


def _layout(
    leaves: list[Any], axes: tuple[int | None, ...], devices: Sequence[Any] | None
) -> tuple[Mesh | AbstractMesh, tuple[str, ...]]:
    """A mesh, and its axes that divide the batch. A batch that is sharded stays where it is."""
    meshes: list[Any] = []
    for leaf, axis in zip(leaves, axes, strict=True):
        if devices is None and isinstance(leaf, jax.Array):
            sharding = (jax.typeof(leaf) if _is_traced(leaf) else leaf).sharding
            if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
                meshes.append(sharding.mesh)
                if axis is not None and axis < len(sharding.spec) and sharding.spec[axis]:
                    return sharding.mesh, tuple(jax.tree.leaves(sharding.spec[axis]))
    if devices is None and not jax.sharding.get_abstract_mesh().empty:
        meshes.append(jax.sharding.get_abstract_mesh())
    mesh = meshes[0] if meshes else Mesh(jax.devices() if devices is None else devices, "batch")
    return mesh, mesh.axis_names


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _spec(axis: int | None, names: tuple[str, ...]) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, names)


def _padded(leaf: Any, axis: int | None, size: int) -> Any:
    """Copies of the last member fill the gap, since zeros would be neither a model nor a policy."""
    if axis is None or leaf.shape[axis] == size:
        return leaf
    return leaf[(*[slice(None)] * axis, np.minimum(np.arange(size), leaf.shape[axis] - 1))]


def _placed(leaf: Any, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> Any:
    if isinstance(mesh, Mesh) and not _is_traced(leaf):
        return jax.device_put(leaf, NamedSharding(mesh, spec))
    if AxisType.Explicit in mesh.axis_types:
        return jax.sharding.reshard(leaf, NamedSharding(mesh, spec))
    return leaf


@jax.jit(static_argnames="size")
def _cut(results: Any, size: int) -> Any:
    def cut(result: Any) -> Any:
        mesh = jax.typeof(result).sharding.mesh
        if AxisType.Explicit in mesh.axis_types:
            result = jax.sharding.reshard(result, NamedSharding(mesh, PartitionSpec()))
        return result[:size]

    return jax.tree.map(cut, results)

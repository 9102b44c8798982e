"""`lax`'s loops and branches, fit for a user's `jax.shard_map`.

There an array's type says along which of the mesh's axes it varies. A loop that starts from
constants, or a branch that returns them, must first say that they vary as the rest do.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax


def scan(step: Callable[[Any, Any], Any], start: Any, inputs: Any = None, **options: Any) -> Any:
    vary = _varying_as(lambda: step(start, jax.tree.map(lambda x: x[0], inputs))[0], start)

    def body(carry: Any, now: Any) -> tuple[Any, Any]:
        carry, outputs = step(carry, now)
        return vary(carry), outputs

    return lax.scan(body, vary(start), inputs, **options)


def fori_loop(
    first: Any, end: Any, step: Callable[[Any, Any], Any], start: Any, **options: Any
) -> Any:
    vary = _varying_as(lambda: step(jax.numpy.asarray(first), start), start)
    return lax.fori_loop(first, end, lambda *state: vary(step(*state)), vary(start), **options)


def while_loop(going: Callable[[Any], Any], step: Callable[[Any], Any], start: Any) -> Any:
    vary = _varying_as(lambda: (going(start), step(start)), start)
    return lax.while_loop(going, lambda state: vary(step(state)), vary(start))


def cond(flag: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    vary = _varying_as(lambda: (if_true(), if_false()), flag)
    return lax.cond(flag, lambda: vary(if_true()), lambda: vary(if_false()))


def varying(tree: Any, *like: Any) -> Any:
    """`tree`, said to vary wherever any of it or `like` does."""
    traced = (x for x in jax.tree.leaves((tree, like)) if isinstance(x, jax.core.Tracer))
    return vary_along(varying_axes([*map(jax.typeof, traced)]), tree)


def varying_axes(avals: Sequence[Any]) -> frozenset[Any]:
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def _varying_as(results: Callable[[], Any], given: Any) -> Callable[[Any], Any]:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    # With `check_vma=False`, not even a device's own index varies.
    if not manual or not varying_axes([jax.typeof(lax.axis_index(manual[0]))]):
        return lambda tree: tree
    axes = varying_axes(jax.make_jaxpr(lambda: (results(), given))().out_avals)
    return partial(vary_along, axes)


def vary_along(axes: frozenset[Any], tree: Any) -> Any:
    def cast(x: Any) -> Any:
        return lax.pcast(x, tuple(axes - varying_axes([jax.typeof(x)])), to="varying")

    return jax.tree.map(cast, tree) if axes else tree

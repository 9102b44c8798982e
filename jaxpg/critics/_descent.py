"""Calling an optax transformation, and what a compiled loop around it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from jaxpg._xla.closures import contents
from jaxpg._xla.promotion import with_promotion
from jaxpg._xla.tangents import nan_unless
from jaxpg._xla.tracing import reads, traced
from jaxpg.theorem._gradients import Params

# What an `update` may take beyond the gradient. Some refuse the rest, so each set is tried in turn.
EXTRA_ARGUMENTS = (
    ("value", "grad", "value_fn", "obj_fn", "grad_fn"),
    ("value", "grad", "value_fn"),
    ("grad_fn",),
    (),
)


class Loss(NamedTuple):
    """Functions of the parameters, for the optimisers that try other points than the current."""

    value: Partial
    direction: Partial | None = None  # what stands for the gradient, given a trial's number too


class Lookahead(NamedTuple):
    """The state of `optax.lookahead`, with the slow parameters that it leaves to its caller."""

    state: Any
    slow: Params


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Descent:
    """An optimiser's update as it is now, traced for one kind of loss and parameters."""

    update: Partial
    reads_loss: bool = field(metadata={"static": True})  # a constant added to the loss matters

    def step(
        self, loss: Loss, state: Any, params: Params, value: Array, slope: Params, direction: Params
    ) -> tuple[Params, Any, Array]:
        """New parameters and state after a step against `direction`, and whether all is finite.

        `value` and `slope` are the loss and its gradient at `params`.
        """
        value, direction = value.astype(_dtype(params)), cast_like(direction, params)
        moved, state = self.update(value, loss, state, params, slope, direction)
        # A logit of -inf that stays so has not overflowed.
        sound = jax.tree.map(lambda new, old: jnp.isfinite(new) | (new == old), moved, params)
        ok = jax.tree.reduce(lambda ok, flags: ok & flags.all(), sound, jnp.isfinite(value))
        return moved, state, ok


def start_descent(
    optimizer: Any, loss: Loss, params: Params, state: Any = None
) -> tuple[Descent, Any]:
    """The traced optimiser, and its first state unless one is given."""
    import optax

    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise ValueError(
            f"optimizer is {optimizer!r}; give an optax transformation, like optax.adam(0.1)."
        )
    state = optimizer.init(params) if state is None else state
    if not isinstance(state, Lookahead) and _holds(state, optax.LookaheadState):
        state = Lookahead(state, params)
    value = jax.ShapeDtypeStruct((), _dtype(params))
    update = traced(partial(_update, optimizer.update), value, loss, state, params, params, params)
    # Leaf 0 is `value`, and leaf 1 belongs to `value_fn`. A line search only compares the two.
    only_searches = reads(update, 1) and not any(map(_takes_value, contents(optimizer.update)))
    return Descent(update, reads(update, 0) and not only_searches), state


def _takes_value(part: Any) -> bool:
    if not isinstance(part, CodeType):
        return False
    keywords = part.co_varnames[part.co_argcount :][: part.co_kwonlyargcount]
    return "value" in keywords and "value_fn" not in keywords


@with_promotion
def _update(
    update: Callable[..., Any],
    value: Array,
    loss: Loss,
    state: Any,
    params: Params,
    slope: Params,
    direction: Params,
) -> tuple[Params, Any]:
    import optax

    # A line search refuses any extra argument that this function does not name.
    def value_fn(trial: Params, obj_fn: Any = None, grad_fn: Any = None) -> Array:
        return loss.value(cast_like(trial, params)).astype(value.dtype)

    def grad_fn(trial: Params, number: int) -> Params:
        if loss.direction is None:
            return jax.grad(value_fn)(trial)
        return cast_like(loss.direction(cast_like(trial, params), number), params)

    extras = dict(zip(EXTRA_ARGUMENTS[0], (value, slope, value_fn, value_fn, grad_fn), strict=True))
    if _holds(state, optax.contrib.DifferentiallyPrivateAggregateState):
        direction = jax.tree.map(lambda leaf: leaf[None], direction)  # a batch of one example
    if isinstance(state, Lookahead):
        both = optax.LookaheadParams(params, state.slow)
        updates, inner = _with_extras(partial(update, direction, state.state, both), extras)
        moved, slow = optax.apply_updates(both, updates)
        return moved, cast_like(Lookahead(inner, slow), state)
    updates, new_state = _with_extras(partial(update, direction, state, params), extras)
    return optax.apply_updates(params, updates), cast_like(new_state, state)


def _with_extras(update: Callable[..., Any], extras: dict[str, Any]) -> Any:
    errors = []
    for names in EXTRA_ARGUMENTS:
        try:
            return update(**{name: extras[name] for name in names})
        except TypeError as error:
            errors.append(error)
    cause = next((x for x in errors if "unexpected keyword" not in str(x)), errors[0])
    if "missing" not in str(cause):
        raise cause
    raise ValueError(
        f"optimizer lacks an argument: {cause}. It is offered {', '.join(extras)}, but optax's "
        "lookahead and sam pass none of them on, and sam takes only grad_fn; combine those with "
        "transformations that need only the gradient."
    ) from cause


def _holds(state: Any, kind: type) -> bool:
    def is_kind(node: Any) -> bool:
        return isinstance(node, kind)

    return any(map(is_kind, jax.tree.leaves(state, is_kind)))


def _dtype(params: Params) -> Any:
    return jnp.result_type(float, *jax.tree.leaves(params))


def tree_nan_unless(tree: Any, ok: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf * nan_unless(ok, leaf.dtype), tree)


def cast_like(tree: Any, model: Any) -> Any:
    """Undo promotions, as when a float64 step size or model meets float32 parameters."""

    def cast(leaf: Any, old: Any) -> Any:
        floating = jnp.issubdtype(jnp.result_type(old), jnp.floating)
        return jnp.asarray(leaf, jnp.result_type(old)) if floating else leaf

    return jax.tree.map(cast, tree, model)

"""Common policies: functions from parameters to a table of probabilities `[S, A]`.

`direct` and `escort` are such functions, like `jax.nn.softmax`. `log_linear`, `aliased` and `mlp`
build one from a description of the states.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxpg._xla.products import matmul
from jaxpg.models._alignment import Axis, aligned, is_pandas
from jaxpg.models._checks import as_numbers, check_count, float_dtype, is_traced, refuse_entries

__all__ = ["aliased", "direct", "escort", "log_linear", "mlp", "mlp_params"]

Table = Float[Array, "S A"]
Layers = list[dict[str, Array]]


def direct(params: Table) -> Table:
    """π(a|s) = θ[s, a]: the parameters are the probabilities.

    Every row must stay a distribution, so give `optimize` a `project` function.
    """
    return jnp.asarray(params)


def escort(params: Table, power: float = 2) -> Table:
    """π(a|s) ∝ |θ[s, a]|ᵖ, after Mei et al. (2020), "Escaping the gravitational pull of softmax".

    Start from ones. Zeros have finite gradients, and a row of zeros is uniform. For another
    `power` p ≥ 1, use `functools.partial(escort, power=p)`.

    >>> escort(jnp.array([[0.0, -1.0, 2.0]])).round(2).tolist()
    [[0.0, 0.2, 0.8]]
    """
    known = not is_traced(power)
    if known and not 1 <= power < np.inf:
        raise ValueError(f"power is {power}; give a finite number of at least 1.")
    params = jnp.asarray(params)
    # The policy ignores the scale of a row, and removing it keeps the power in range.
    scale = jax.lax.stop_gradient(abs(params).max(-1, keepdims=True))
    ratios = jnp.where(scale == 0, 1, params / jnp.where(scale == 0, 1, scale))
    if known and power % 2 == 0:
        weights = ratios ** int(power)  # smooth at zero, so higher derivatives hold there too
    else:
        weights = jnp.where(ratios == 0, 0, abs(jnp.where(ratios == 0, 1, ratios)) ** power)
    return weights / weights.sum(-1, keepdims=True)


def log_linear(features: Any) -> Callable[[Array], Table]:
    """The softmax of scores that are linear in the parameters.

    Args:
        features: `[S, A, D]` by state and action, for parameters `[D]`; or `[S, D]` by state,
            for parameters `[D, A]`. Parameters of zero give the uniform policy.

    >>> log_linear(jnp.ones((5, 3)))(jnp.zeros((3, 2))).shape
    (5, 2)
    """
    features = _checked_features(features, {2: "[S, D]", 3: "[S, A, D]"})
    width, rank = features.shape[-1], 4 - features.ndim

    def policy(params: Array) -> Table:
        params = jnp.asarray(params)
        if params.ndim != rank or len(params) != width:
            raise ValueError(
                f"params has shape {params.shape}, but features has shape {features.shape}; "
                f"give shape ({width},{' actions' if rank == 2 else ''})."
            )
        return jax.nn.softmax(matmul(features.astype(float_dtype(params)), params))

    return policy


def aliased(
    observations: Any, policy: Callable[[Any], Array] = jax.nn.softmax
) -> Callable[[Any], Table]:
    """A policy that sees only an observation, so states that share one share a row.

    Args:
        observations: integers `[S]`, from 0 to O − 1.
        policy: gives the table `[O, A]`. By default the parameters are logits of that shape.

    >>> aliased([0, 1, 0])(jnp.array([[0.0, 0.0], [0.0, -jnp.inf]])).tolist()
    [[0.5, 0.5], [1.0, 0.0], [0.5, 0.5]]
    """
    observations = _by_state("observations", observations)
    if observations.ndim != 1 or not jnp.issubdtype(observations.dtype, jnp.integer):
        raise ValueError(
            f"observations has shape {observations.shape} and dtype {observations.dtype}; "
            "give one integer for each state."
        )

    def by_state(params: Any) -> Table:
        table = jnp.asarray(policy(params))
        if table.ndim < 2:
            raise ValueError(f"the table has shape {table.shape}; give a row per observation.")
        rows = table.shape[-2]
        if not is_traced(observations):
            outside = (observations < 0) | (observations >= rows)
            remedy = f"params gives rows 0 to {rows - 1}, so count from 0 and give a row for each"
            refuse_entries("observations", observations, outside, ("state",), remedy)
        # Plain indexing would clamp a traced observation that is out of range; this gives NaN.
        return table.at[..., observations, :].get(mode="fill", wrap_negative_indices=False)

    return by_state


def mlp(
    features: Any, activation: Callable[[Array], Array] = jnp.tanh
) -> Callable[[Layers], Table]:
    """A multilayer perceptron from the features `[S, D]` of a state to the logits of its actions.

    `mlp_params` draws its parameters, which set the number and width of the layers.

    >>> params = mlp_params(jax.random.key(0), inputs=5, actions=2, hidden=(8, 8))
    >>> mlp(jnp.eye(5))(params).shape
    (5, 2)
    """
    features = _checked_features(features, {2: "[S, D]"})

    def policy(params: Layers) -> Table:
        first = params[0]["weights"]
        if len(first) != features.shape[1]:
            raise ValueError(
                f"params takes {len(first)} inputs, but features has shape {features.shape}; "
                f"draw them with mlp_params(key, {features.shape[1]}, actions)."
            )
        units = features.astype(first.dtype)
        for depth, layer in enumerate(params):
            inputs = activation(units) if depth else units
            units = matmul(inputs, layer["weights"]) + layer["bias"][None]
        return jax.nn.softmax(units)

    return policy


def mlp_params(
    key: Array,
    inputs: int,
    actions: int,
    hidden: int | Sequence[int] = (32,),
    dtype: DTypeLike = float,
) -> Layers:
    """Parameters for `mlp`: in each layer, `weights` of variance 1 / fan-in and a zero `bias`."""
    widths = [
        check_count("inputs", inputs),
        *(check_count("hidden", width) for width in np.atleast_1d(hidden).tolist()),
        check_count("actions", actions),
    ]
    shapes = list(pairwise(widths))
    return [
        {
            "weights": jax.random.normal(layer_key, shape, dtype) / shape[0] ** 0.5,
            "bias": jnp.zeros(shape[1], dtype),
        }
        for layer_key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]


def _by_state(name: str, value: Any) -> Any:
    """A policy does not see its model, so it can follow labels only if they are state numbers."""
    if is_pandas(value):
        try:
            value = aligned(name, value, Axis("state", len(value)))
        except ValueError as error:
            raise ValueError(
                f"{name} must hold numbers, in rows labelled by state number; for named states, "
                f"pass {name}.loc[list(mdp.state_names)].to_numpy()."
            ) from error
    return as_numbers(name, value)


def _checked_features(features: Any, layouts: dict[int, str]) -> Array:
    features = _by_state("features", features)
    if features.ndim not in layouts:
        wanted = " or ".join(layouts.values())
        raise ValueError(f"features has shape {features.shape}; give an array {wanted}.")
    if not is_traced(features):
        axes = (*("state", "action")[: features.ndim - 1], "feature")
        refuse_entries("features", features, ~np.isfinite(features), axes, "give finite numbers")
    return jnp.asarray(features)

"""The package's own code broadcasts and promotes as NumPy does, even under JAX's strict modes.

It has to, since the same lines serve arrays with and without a time axis.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import jax

Function = TypeVar("Function", bound=Callable[..., Any])


def with_promotion(function: Function) -> Function:
    """For whatever JAX may trace later, such as the rule of a derivative."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*arguments, **keywords)

    return call  # type: ignore[return-value]

"""What a policy is judged by."""

from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpg.linalg._derivatives import anchored
from jaxpg.models._checks import as_numbers, check_count, is_traced, refuse
from jaxpg.models._pytree import CheckedPytree


class Constants(NamedTuple):
    """A criterion's numbers in the dtype of the computation."""

    gamma: Array
    complement: Array  # 1 − γ, more precise than subtracting from `gamma` would be
    temperature: Array | None
    valid: Array


class Criterion(CheckedPytree):
    """The base of `Discounted`, `Average`, `Total` and `Horizon`.

    Each takes `entropy`, a temperature τ ≥ 0 that adds τ·H(π(·|s)) to the reward of every step.
    Criteria are pytrees, so γ and τ can be mapped over and differentiated.
    """

    _leaves: ClassVar[tuple[str, ...]] = ("entropy",)
    entropy: Any

    def __init__(self, entropy: Any = None) -> None:
        self._fill(_checked_temperature(entropy))

    def __new__(cls, *_arguments: Any, **_keywords: Any) -> Self:
        if not issubclass(cls, KINDS):
            raise TypeError(
                f"{cls.__name__} is abstract; use Discounted, Average, Total or Horizon, or a "
                "subclass of one."
            )
        return super().__new__(cls)

    @property
    def kind(self) -> type["Criterion"]:
        """Which of the four this is, also for an instance of a subclass."""
        return next(kind for kind in KINDS if isinstance(self, kind))

    def constants(self, dtype: Any) -> Constants:
        gamma, complement, valid = self._discount(dtype)
        if self.entropy is None:
            return Constants(gamma, complement, None, valid)
        temperature = _scalar("entropy", self.entropy, dtype)
        valid &= (temperature >= 0) & (temperature < jnp.inf)
        return Constants(gamma, complement, temperature, valid)

    def _discount(self, dtype: Any) -> tuple[Array, Array, Array]:
        return jnp.ones((), dtype), jnp.zeros((), dtype), jnp.array(True)

    def __repr__(self) -> str:
        shown = (name for name in self._static + self._leaves if not name.startswith("_"))
        values = ((name, getattr(self, name)) for name in shown)
        arguments = ", ".join(f"{name}={value}" for name, value in values if value is not None)
        return f"{type(self).__name__}({arguments})"


class Average(Criterion):
    """The reward per step in the long run, from the start distribution."""


class Total(Criterion):
    """The expected sum of all rewards, without discount."""


class Discounted(Criterion):
    """The expected sum of γᵗ rₜ, for 0 ≤ γ < 1.

    Give γ as a Python float where possible: 1 − γ is then formed before rounding to float32.
    """

    _leaves = ("gamma", "_complement", "entropy")
    gamma: Any
    _complement: Any

    def __init__(self, gamma: Any, entropy: Any = None) -> None:
        gamma = _checked_number("gamma", gamma)
        if not is_traced(gamma):
            _refuse("gamma", gamma, gamma == 1, "for no discount use Total(), or Average()")
            _refuse("gamma", gamma, ~np.logical_and(gamma >= 0, gamma < 1), "give 0 ≤ gamma < 1")
        self._fill(gamma, 1 - gamma, _checked_temperature(entropy))

    def _discount(self, dtype: Any) -> tuple[Array, Array, Array]:
        gamma, complement = _with_complement(self.gamma, self._complement, dtype)
        return gamma, complement, (gamma >= 0) & (complement > 0)


class Horizon(Criterion):
    """The expected sum of γᵗ rₜ over times 0 … steps − 1, for 0 ≤ γ ≤ 1.

    Results have a leading time axis, and a policy may have one.
    """

    _leaves = ("gamma", "_complement", "entropy")
    _static = ("steps",)
    gamma: Any
    _complement: Any
    steps: int

    def __init__(self, steps: int, gamma: Any = 1.0, entropy: Any = None) -> None:
        gamma = _checked_number("gamma", gamma)
        if not is_traced(gamma):
            _refuse("gamma", gamma, ~np.logical_and(gamma >= 0, gamma <= 1), "give 0 ≤ gamma ≤ 1")
        self._fill(gamma, 1 - gamma, _checked_temperature(entropy), check_count("steps", steps))

    def _discount(self, dtype: Any) -> tuple[Array, Array, Array]:
        gamma, complement = _with_complement(self.gamma, self._complement, dtype)
        return gamma, complement, (gamma >= 0) & (gamma <= 1)


KINDS = (Discounted, Average, Total, Horizon)


def time_steps(criterion: Criterion) -> int | None:
    """The length of the time axis of results, if they have one."""
    if not isinstance(criterion, Criterion):
        raise ValueError(
            f"criterion is {criterion!r}; give Discounted(gamma), Average(), Total() or "
            "Horizon(steps)."
        )
    return criterion.steps if isinstance(criterion, Horizon) else None


def _with_complement(gamma: Any, complement: Any, dtype: Any) -> tuple[Array, Array]:
    """γ and 1 − γ, each rounded to `dtype` on its own."""
    gamma = _scalar("gamma", gamma, dtype)
    stored, rounded = lax.stop_gradient((jnp.asarray(complement, dtype), 1 - gamma))
    # Tree operations, such as a gradient step, change gamma and leave the other leaf stale.
    complement = jnp.where(abs(stored - rounded) <= jnp.finfo(dtype).eps, stored, rounded)
    return gamma, anchored(complement, -gamma)


def _checked_number(name: str, value: Any) -> Any:
    array = as_numbers(name, value)
    if is_traced(array):
        return array * 1.0
    return array.astype(float) if array.ndim else float(array)


def _checked_temperature(entropy: Any) -> Any:
    if entropy is None:
        return None
    entropy = _checked_number("entropy", entropy)
    if not is_traced(entropy):
        wrong = ~np.logical_and(entropy >= 0, entropy < np.inf)
        _refuse("entropy", entropy, wrong, "give a finite temperature of at least 0, or None")
    return entropy


def _refuse(name: str, value: Any, wrong: Any, remedy: str) -> None:
    value = np.asarray(value)
    axes = ("member",) * value.ndim
    refuse(np.asarray(wrong), axes, lambda i, at: f"{name}{at} is {value[i]}; {remedy}.")


def _scalar(name: str, value: Any, dtype: Any) -> Array:
    if jnp.ndim(value):
        raise ValueError(
            f"{name} has shape {jnp.shape(value)}, but must be one number; "
            "to try several, map over the criterion with jax.vmap."
        )
    return jnp.asarray(value, dtype)

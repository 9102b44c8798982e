"""What every criterion must provide, and the checks of its numbers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpg._xla.calls import varying
from jaxpg._xla.tangents import with_tangent_of
from jaxpg.bellman._public import Evaluation, Solution
from jaxpg.bellman._result import Result
from jaxpg.chains._problem import Problem
from jaxpg.models._checks import as_numbers, is_traced, refuse
from jaxpg.models._model import Model
from jaxpg.models._pytree import CheckedPytree


class Constants(NamedTuple):
    """A criterion's numbers in the dtype of the computation."""

    gamma: Array
    one_minus_gamma: Array  # more precise than subtracting from `gamma` would be
    temperature: Array | None
    valid: Array


class Optimum(NamedTuple):
    result: Result
    pi: Array  # the policy that was evaluated, conditioned
    log_policy: Array
    steps: Array
    gap: Array


class Comparison(NamedTuple):
    """A policy beside the optimum. The two functions each solve the policy's chain again."""

    problem: Problem
    evaluation: Evaluation
    best: Solution
    transient_visits: Callable[[], Array]
    limiting_distribution: Callable[[], Array]

    def weighted(self, states: Array, losses: Array) -> Array:
        """states·π·losses. A decision that is never taken loses nothing, not even infinity."""
        weights = jnp.where(jnp.isinf(states), 0, states)[..., None] * self.problem.pi
        counted = ((weights > 0) | jnp.isfinite(losses)) & (losses != 0)  # and no −0 is returned
        return weights * jnp.where(counted, losses, 0)

    @property
    def losses(self) -> Array:
        """V* − Q* + τ log π."""
        return -self.best.advantages - self.problem.bonus()


class Criterion(CheckedPytree, ABC):
    """The base of `Discounted`, `Average`, `Total` and `Horizon`.

    Each takes `entropy`, a temperature τ ≥ 0 that adds τ·H(π(·|s)) to the reward of every step.
    Criteria are pytrees, so γ and τ can be mapped over and differentiated.
    """

    _leaves: ClassVar[tuple[str, ...]] = ("entropy",)
    # The objective is a reward per step, and values are measured from their mean under π.
    _continuing: ClassVar[bool] = False
    # Rewards are summed until the chain enters a closed class, so a value may be infinite.
    _episodic: ClassVar[bool] = False
    entropy: Any

    def __init__(self, entropy: Any = None) -> None:
        self._fill(checked_temperature(entropy))

    @abstractmethod
    def _evaluate(self, given: Problem) -> tuple[Problem, Result]:
        """The prepared problem and its solution, with derivatives."""

    @abstractmethod
    def _optimum(self, given: Problem, widen: bool | None) -> Optimum:
        """Not differentiable. `widen` says whether to search in float64; None means if needed."""

    def _regret(self, comparison: Comparison) -> Array:
        """Each decision's share of ρ* − ρ, by the performance difference lemma."""
        return comparison.weighted(comparison.evaluation.occupancy, comparison.losses)

    def _pose(self, mdp: Model, table: Array) -> Problem:
        """The problem as it was given: not yet checked, conditioned or normalised."""
        arrays = (mdp._solver_rows(), mdp.rewards, mdp.initial)
        transitions, rewards, initial = (x.astype(table.dtype) for x in arrays)
        constants = self._constants(table.dtype)
        given = Problem(transitions, rewards, initial, mdp.mask, mdp.terminal, table, *constants)
        return varying(given)

    def _time_steps(self) -> int | None:
        return None

    def _working_dtype(self, dtype: Any) -> Any:
        """That in which results of this dtype are computed."""
        return dtype

    def _constants(self, dtype: Any) -> Constants:
        gamma, one_minus_gamma, valid = self._discount(dtype)
        if self.entropy is None:
            return Constants(gamma, one_minus_gamma, None, valid)
        temperature = _scalar("entropy", self.entropy, dtype)
        valid &= (temperature >= 0) & (temperature < jnp.inf)
        return Constants(gamma, one_minus_gamma, temperature, valid)

    def _discount(self, dtype: Any) -> tuple[Array, Array, Array]:
        """γ, 1 − γ, and whether they are valid."""
        return jnp.ones((), dtype), jnp.zeros((), dtype), jnp.array(True)

    def __repr__(self) -> str:
        shown = (name for name in self._static + self._leaves if not name.startswith("_"))
        values = ((name, getattr(self, name)) for name in shown)
        arguments = ", ".join(f"{name}={value}" for name, value in values if value is not None)
        return f"{type(self).__name__}({arguments})"


class Discounting(Criterion, ABC):
    """A criterion with a γ. It keeps 1 − γ too, so that each is rounded on its own."""

    _leaves = ("gamma", "_one_minus_gamma", "entropy")
    gamma: Any
    _one_minus_gamma: Any

    def _discount(self, dtype: Any) -> tuple[Array, Array, Array]:
        gamma = _scalar("gamma", self.gamma, dtype)
        stored, rounded = lax.stop_gradient((jnp.asarray(self._one_minus_gamma, dtype), 1 - gamma))
        # Tree operations, such as a gradient step, change gamma and leave the other leaf stale.
        one_minus_gamma = jnp.where(abs(stored - rounded) <= jnp.finfo(dtype).eps, stored, rounded)
        valid = (gamma >= 0) & ((one_minus_gamma > 0) | (gamma == 1))
        return gamma, with_tangent_of(one_minus_gamma, -gamma), valid


def time_steps(criterion: Criterion) -> int | None:
    """The length of the time axis of results, if they have one."""
    if not isinstance(criterion, Criterion):
        raise ValueError(
            f"criterion is {criterion!r}; give Discounted(gamma), Average(), Total() or "
            "Horizon(steps)."
        )
    return criterion._time_steps()


def checked_number(name: str, value: Any, *rules: tuple[Callable[[Any], Any], str]) -> Any:
    """`value` as floats. Each rule is a condition that they must meet, and the remedy if not."""
    array = as_numbers(name, value)
    if is_traced(array):
        return array * 1.0
    array = array.astype(float)
    for holds, remedy in rules:
        refuse(
            ~np.asarray(holds(array)),
            ("member",) * array.ndim,
            lambda i, at: f"{name}{at} is {array[i]}; {remedy}.",  # noqa: B023
        )
    return array if array.ndim else float(array)


def checked_temperature(entropy: Any) -> Any:
    rule = (lambda x: (x >= 0) & (x < np.inf), "give a finite temperature of at least 0, or None")
    return None if entropy is None else checked_number("entropy", entropy, rule)


def _scalar(name: str, value: Any, dtype: Any) -> Array:
    if jnp.ndim(value):
        raise ValueError(
            f"{name} has shape {jnp.shape(value)}, but must be one number; "
            "to try several, map over the criterion with jax.vmap."
        )
    return jnp.asarray(value, dtype)

"""The options of a practical policy-gradient update, shared by its samples and its exact mean."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.critics._regression import Critic
from jaxpg.models._alignment import aligned
from jaxpg.models._checks import as_numbers, check_count, is_traced, refuse
from jaxpg.models._model import Model
from jaxpg.theorem._gradients import Params, Policy

STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Update:
    """Checked options. A critic has a time axis, of length 1 if it is stationary."""

    values: Any = None  # a critic of states, [T, S]
    action_values: Any = None  # a critic of actions, [T, S, A]
    lam: Any = None  # None stands for exactly 1
    exact: bool = field(default=False, metadata=STATIC)
    discount_states: bool = field(default=True, metadata=STATIC)
    max_steps: int | None = field(default=None, metadata=STATIC)
    bootstrap: bool = field(default=True, metadata=STATIC)


def checked_update(
    problem: tuple[Model, Policy, Params, Criterion],
    critic: Any = None,
    lam: Any = 1.0,
    discount_states: bool = True,
    max_steps: int | None = None,
    bootstrap: bool = True,
    *,
    name: str = "critic",
) -> Update:
    lam = as_numbers("lam", lam)
    if lam.ndim or not (is_traced(lam) or 0 <= lam <= 1):
        raise ValueError(f"lam is {lam}; give one number from 0 to 1.")
    if callable(critic):
        critic = critic(*problem)
    if isinstance(critic, Critic):
        critic = critic.values
    if (exact := isinstance(critic, str)) and critic != "exact":
        raise ValueError(f"{name} is {critic!r}; give a table, a function, 'exact' or None.")
    table = None if exact or critic is None else _timed(name, critic, problem[0], problem[3])
    by_action = table is not None and table.ndim == 3
    if by_action and name == "baseline":
        raise ValueError("baseline depends on the action, which adds bias; give a value per state.")
    if by_action and not is_traced(lam) and 0 < lam < 1:
        raise ValueError(f"lam is {lam}, but GAE needs a critic of states; give values [S].")
    return Update(
        None if by_action else table,
        table if by_action else None,
        None if not is_traced(lam) and lam == 1 else lam * 1.0,
        exact,
        bool(discount_states),
        None if max_steps is None else check_count("max_steps", max_steps),
        bool(bootstrap),
    )


def _timed(name: str, critic: Any, mdp: Model, criterion: Criterion) -> Any:
    critic, steps = as_numbers(name, aligned(name, critic, *mdp._axes())), time_steps(criterion)
    states, actions = mdp.rewards.shape
    if critic.ndim == 0:
        critic = critic * np.ones(states, critic.dtype)
    if critic.shape == (states, actions) == (steps, states):
        raise ValueError(
            f"{name} has shape {critic.shape}, which could be by time and state or by state and "
            f"action; give shape {(steps, states, 1)} or {(steps, states, actions)}."
        )
    if critic.shape in ((states,), (states, actions)):
        critic = critic[None]
    elif critic.shape == (steps, states, 1):
        critic = critic[..., 0]
    elif critic.shape not in ((steps, states), (steps, states, actions)):
        timed = "" if steps is None else f", with or without a leading axis of {steps} steps"
        raise ValueError(
            f"{name} has shape {critic.shape}; give values of shape {(states,)} or action values "
            f"of shape {(states, actions)}{timed}."
        )
    if not is_traced(critic):
        refuse(
            np.isnan(critic),
            ("time", "state", "action")[: critic.ndim],
            lambda _, at: f"{name}{at} is nan; give a number.",
        )
    return jnp.asarray(critic)

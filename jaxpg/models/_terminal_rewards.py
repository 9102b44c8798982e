"""The option `terminal_rewards`: whether a terminal state's own reward is paid.

To pay it, each terminal state becomes an ordinary one whose actions all lead to an appended
terminal state. The result is a plain model, so every criterion, sampler and file agrees on it.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpg.models._checks import is_traced, namespace, refuse

CHOOSE = (
    "pass terminal_rewards='paid' to pay it once, as a step taken there, or 'ignored' to discard "
    "it (--terminal-rewards in a command)"
)


def is_paid(choice: Any, ends: Any) -> bool:
    """Whether the model gains a state."""
    if choice not in (None, "paid", "ignored"):
        raise ValueError(f"terminal_rewards is {choice!r}; give 'paid' or 'ignored'.")
    return choice == "paid" and bool(is_traced(ends) or ends.any())


def unclear_rewards(rewards: Any, ends: Any) -> Any:
    """Which rewards are in a terminal state, not 0, and unlike all those of ordinary states.

    The last axis of both arrays runs over states, or over the rows of a table.
    """
    xp = namespace(rewards, ends)
    rewards = xp.where(xp.isfinite(rewards), rewards, 0)
    ordinary = xp.where(ends, 0, rewards)
    if xp is jnp:
        among = jnp.vectorize(lambda x, y: jnp.isin(x, y, method="sort"), signature="(n),(n)->(n)")
        return ~among(rewards, ordinary)
    if not (unclear := rewards != ordinary).any():
        return unclear
    # An imaginary part keeps the members of a batch apart.
    member = 1j * np.arange(rewards[..., 0].size).reshape(*rewards.shape[:-1], 1)
    return unclear & ~np.isin(rewards + member, ordinary + member)


def check_unpaid(rewards: np.ndarray, ends: np.ndarray, axes: tuple[str, ...]) -> None:
    refuse(
        unclear_rewards(rewards, ends),
        axes,
        lambda i, at: (
            f"the reward{at} is {rewards[i]:.9g}, which no ordinary state has, but the state is "
            f"terminal; {CHOOSE}."
        ),
    )


def check_unpaid_by_state(rewards: Any, counted: Any, ends: Any, axes: tuple[str, ...]) -> None:
    """`check_unpaid`, if in each state the `counted` rewards are all the same."""
    if is_traced(rewards, counted, ends) or not rewards[ends].any():
        return
    within = tuple(range(ends.ndim, rewards.ndim))
    most = rewards.max(within, where=counted, initial=-np.inf)
    if (most <= rewards.min(within, where=counted, initial=np.inf)).all():
        check_unpaid(most, ends, axes[: ends.ndim])


def with_last_step(transitions: Any, rewards: Any, ends: Any, *, sparse: bool) -> tuple[Any, Any]:
    """Transitions and rewards with a state appended, to which the states in `ends` lead.

    If `sparse`, that state is taken to be their first successor.
    """
    xp, axis, states = namespace(transitions, rewards, ends), ends.ndim - 1, ends.shape[-1]
    axes = (axis,) if sparse else (axis, axis + 2)
    transitions, rewards = appended(transitions, *axes), appended(rewards, *axes)
    places, in_end = transitions.shape[-1], appended(ends, axis)[..., None, None]
    if rewards.ndim < transitions.ndim:
        rewards = xp.where(in_end[..., 0] & (rewards == -np.inf), 0, rewards)
    else:
        # The step pays the mean of its row, or if that is empty, the reward for staying.
        weights = xp.where(in_end & (transitions > 0), transitions, 0)
        stay = np.eye(1 if sparse else states + 1, places, dtype=bool)[:, None]
        weights = xp.where(weights.any(-1, keepdims=True), weights, stay)
        earned = weights * xp.where(in_end & (weights > 0) & (rewards != -np.inf), rewards, 0)
        rewards = xp.where(in_end, (earned.sum(-1) / weights.sum(-1))[..., None], rewards)
    leave = np.arange(places) == (0 if sparse else states)
    return namespace(in_end, transitions).where(in_end, leave, transitions), rewards


def appended(array: Any, *axes: int, value: Any = 0) -> Any:
    """`array`, one longer along those of `axes` that it has."""
    widths = [(0, int(axis in axes)) for axis in range(array.ndim)]
    return namespace(array).pad(array, widths, constant_values=value)

"""The constructor's arguments, from every form that users write to the one that is stored.

Each function works on NumPy arrays, which it checks, and on traced arrays, which it cannot.
`lead` is the shape of the batch, and is empty for one model.

To pay `terminal_rewards`, each terminal state becomes an ordinary one whose actions all lead to an
appended terminal state. The result is a plain model, so every criterion, sampler and file agrees.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpg._xla.promotion import with_promotion
from jaxpg.models._alignment import Axis, aligned, flags_states
from jaxpg.models._checks import (
    as_numbers,
    checked_distributions,
    float_dtype,
    is_float,
    is_traced,
    namespace,
    refuse,
    refuse_entries,
)
from jaxpg.models._packing import own_states

Shape = tuple[int, ...]
CHOOSE = (
    "pass terminal_rewards='paid' to pay it once, as a step taken there, or 'ignored' to discard "
    "it (--terminal-rewards in a command)"
)


@with_promotion
def stored_fields(
    successors: Any,
    transitions: Any,
    rewards: Any,
    initial: Any = None,
    mask: Any = None,
    terminal: Any = None,
    *,
    terminal_rewards: Any = None,
    state_names: Any = None,
    action_names: Any = None,
    costs: Any = False,
) -> tuple[Any, ...]:
    """Successors, transitions, and then the leaves and the static fields of `Model`.

    `successors` is None for a dense model. For a sparse one, `transitions` has their probabilities.
    """
    lead, (states, actions) = transitions.shape[:-3], transitions.shape[-3:-1]
    named = Axis("state", states, state_names), Axis("action", actions, action_names)
    rewards, mask = as_rewards("rewards", rewards, *named), aligned("mask", mask, *named)
    sparse, names = successors is not None, named[0].names()
    name, entry = ("probabilities", "place") if sparse else ("transitions", "next state")
    axes = _axes(lead, "state", "action", entry)
    dtype = float_dtype(transitions, rewards)

    ends = terminal_flags(terminal, lead, states, names)
    initial = start_distribution(initial, lead, states, dtype, names)
    by_state = rewards.shape == ends.shape
    rewards = _reward_table(rewards, transitions.shape, lead)
    per_transition = rewards.ndim == transitions.ndim
    allowed = _allowed_actions(mask, _forbidden_by(rewards, transitions), ends, lead)
    if terminal_rewards not in (None, "paid", "ignored"):
        raise ValueError(f"terminal_rewards is {terminal_rewards!r}; give 'paid' or 'ignored'.")
    has_ends = is_traced(ends) or ends.any()
    if terminal_rewards == "paid" and has_ends:
        transitions, rewards = _with_last_step(transitions, rewards, ends, sparse=sparse)
        if sparse:  # tails are numbered after the states, so they move up by one
            successors = _where(ends[..., None, None], states, successors + (successors >= states))
            successors = _appended(successors, len(lead))
        initial, allowed = _appended(initial, len(lead)), _appended(allowed, len(lead), value=True)
        ends, states = _appended(np.zeros(ends.shape, bool), len(lead), value=True), states + 1
        names = names and with_end_name(names)
    elif terminal_rewards is None and has_ends:
        if by_state and is_traced(rewards, ends):
            unclear = unclear_rewards(rewards[..., 0], ends).any(-1)
            rewards = rewards + jnp.where(unclear, jnp.nan, 0)[..., None, None]
        counted = allowed[..., None] & (transitions > 0) if per_transition else allowed
        _check_unpaid_by_state(rewards, by_state or counted, ends, axes)
    used = allowed & ~ends[..., None]

    if not is_traced(transitions):
        transitions = checked_distributions(
            name,
            transitions,
            axes,
            dtype,
            used=(transitions != 0).any(-1) if is_traced(used) else used,
            empty_remedy="forbid the action with mask, or list the state in terminal",
        )
    elif mask is not None:
        transitions = jnp.where(used[..., None] | jnp.isfinite(transitions), transitions, 0)
    transitions = transitions.astype(dtype, copy=False)
    if has_ends:
        stay = np.eye(1 if sparse else states, transitions.shape[-1], dtype=dtype)[:, None, :]
        transitions = _where(ends[..., None, None], stay, transitions)
        if sparse:
            successors = _where(ends[..., None, None], own_states(states), successors)

    if per_transition:
        counted = used[..., None] & (transitions > 0)
        transition_rewards = _finite_rewards(rewards, counted, ends[..., None, None], axes, dtype)
        totals = transitions.sum(-1)
        rewards = (transitions * transition_rewards).sum(-1) / (totals + (totals == 0))
    else:
        transition_rewards = None
        rewards = _finite_rewards(rewards, used, ends[..., None], axes, dtype)

    arrays = (transitions, rewards, initial, allowed, ends, transition_rewards)
    leaves = (None if array is None else jnp.array(array, dtype) for array in arrays)
    return successors, *leaves, names, named[1].names(), bool(costs)


def as_rewards(name: str, rewards: Any, *axes: Axis) -> Any:
    """Rewards as an array. A masked one is -inf, so it forbids its action."""
    return as_numbers(name, aligned(name, rewards, *axes), masked=-np.inf)


def start_distribution(
    initial: Any, lead: Shape, states: int, dtype: np.dtype, names: Any = None
) -> Any:
    """A distribution over states, from a distribution, a state, or None for uniform."""
    if initial is None:
        return np.full((*lead, states), 1 / states, dtype)
    initial = aligned("initial", initial, Axis("state", states, names), partial=True)
    initial = as_numbers("initial", initial)
    if initial.shape in ((), lead) and jnp.issubdtype(initial.dtype, jnp.integer):
        _check_states("initial", initial, states)
        initial = initial[..., None] == np.arange(states)
    initial = _broadcast("initial", initial, lead, (states,), "a state number, or probabilities")
    if is_traced(initial):
        return initial.astype(dtype)
    return checked_distributions("initial", initial, _axes(lead, "state"), dtype)


@with_promotion
def terminal_flags(terminal: Any, lead: Shape, states: int, names: Any = None) -> Any:
    if flags_states(terminal, states):
        terminal = aligned("terminal", terminal, Axis("state", states, names), partial=True)
    if isinstance(terminal, set | frozenset):
        terminal = np.array(sorted(terminal))
        _check_states("terminal", terminal, states)
        terminal = np.isin(np.arange(states), terminal)
    terminal = as_numbers("terminal", [] if terminal is None else terminal)
    one_per_state = terminal.shape[-1:] == (states,) and (
        is_traced(terminal) or np.isin(terminal, (0, 1)).all()
    )
    numbered = terminal.size == 0 or jnp.issubdtype(terminal.dtype, jnp.integer)
    listed = numbered and terminal.ndim == 1 and not is_traced(terminal)
    if listed and one_per_state and sorted(terminal) == list(range(states)):
        raise ValueError(
            f"terminal is {terminal.tolist()}, which could be state numbers or one flag per state; "
            "give a set of state numbers, or Booleans."
        )
    if numbered and terminal.ndim <= 1 and not one_per_state:
        _check_states("terminal", terminal, states)
        terminal = (terminal.reshape(-1, 1) == np.arange(states)).any(0)
    terminal = _broadcast("terminal", terminal, lead, (states,), "state numbers, or Booleans")
    return _flags("terminal", terminal, _axes(lead, "state"))


def _reward_table(rewards: Any, shape: Shape, lead: Shape) -> Any:
    """Rewards as [S, A] or [S, A, S]."""
    if rewards.shape not in (shape[:-2], shape[:-1], shape):
        swapped = (*lead, shape[-2], shape[-3])
        hint = "swap its first two axes" if rewards.shape[: len(swapped)] == swapped else None
        raise ValueError(
            f"rewards has shape {rewards.shape}, but transitions has shape {shape}; "
            f"{hint or 'reshape it'} to give {shape[:-2]} by state, {shape[:-1]} by state and "
            f"action, or {shape} by transition."
        )
    if rewards.shape == shape[:-2]:
        rewards = namespace(rewards).broadcast_to(rewards[..., None], shape[:-1])
    return rewards if is_float(rewards) else rewards.astype(float)


def _forbidden_by(rewards: Any, transitions: Any) -> Any:
    """Where a reward of -inf forbids the action."""
    forbidden = rewards == -np.inf
    if rewards.ndim < transitions.ndim:
        return forbidden
    possible = transitions > 0
    return (forbidden & possible).any(-1) | (forbidden.any(-1) & ~possible.any(-1))


def _allowed_actions(mask: Any, forbidden: Any, ends: Any, lead: Shape) -> Any:
    allowed = ~forbidden
    if mask is not None:
        mask = _broadcast("mask", as_numbers("mask", mask), lead, allowed.shape[-2:], "Booleans")
        allowed = allowed & _flags("mask", mask, _axes(lead, "state", "action"))
    stuck = ~allowed.any(-1)
    if not is_traced(stuck, ends):
        cause = "mask and rewards of -inf leave no allowed action"
        remedy = "allow an action, or list the state in terminal"
        refuse(stuck & ~ends, _axes(lead, "state"), lambda _, at: f"{cause}{at}; {remedy}.")
    return allowed | (stuck & ends)[..., None]


def _finite_rewards(
    rewards: Any, counted: Any, ends: Any, axes: tuple[str, ...], dtype: np.dtype
) -> Any:
    """Rewards, with 0 in terminal states and for any infinity or NaN that is never earned."""
    finite = abs(rewards) <= np.finfo(dtype).max
    if not is_traced(rewards, counted):
        remedy = f"give a number that is finite in {dtype}, or -inf to forbid the action"
        refuse_entries("rewards", rewards, counted & ~finite, axes[: rewards.ndim], remedy)
    return _where((finite | counted) & ~ends, rewards, 0).astype(dtype)


def _check_states(name: str, numbers: Any, states: int) -> None:
    if not is_traced(numbers):
        outside = numbers[(numbers < 0) | (numbers >= states)]
        if outside.size:
            raise ValueError(
                f"{name} names state {outside[0]}; use state numbers from 0 to {states - 1}."
            )


def _flags(name: str, array: Any, axes: tuple[str, ...]) -> Any:
    if not is_traced(array):
        refuse_entries(name, array, (array != 0) & (array != 1), axes, "give True or False")
    return array != 0


def _broadcast(name: str, array: Any, lead: Shape, shape: Shape, forms: str) -> Any:
    """Share an argument among the members of a batch, unless each has its own."""
    if array.shape not in (shape, lead + shape):
        raise ValueError(
            f"{name} has shape {array.shape} and dtype {array.dtype}; "
            f"to match transitions, give {forms} of shape {lead + shape}."
        )
    return namespace(array).broadcast_to(array, lead + shape)


def _where(*arrays: Any) -> Any:
    return namespace(arrays).where(*arrays)


def _axes(lead: Shape, *names: str) -> tuple[str, ...]:
    return ("member",) * len(lead) + names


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


def _check_unpaid_by_state(rewards: Any, counted: Any, ends: Any, axes: tuple[str, ...]) -> None:
    """`check_unpaid`, if in each state the `counted` rewards are all the same."""
    if is_traced(rewards, counted, ends) or not rewards[ends].any():
        return
    within = tuple(range(ends.ndim, rewards.ndim))
    most = rewards.max(within, where=counted, initial=-np.inf)
    if (most <= rewards.min(within, where=counted, initial=np.inf)).all():
        check_unpaid(most, ends, axes[: ends.ndim])


def _with_last_step(transitions: Any, rewards: Any, ends: Any, *, sparse: bool) -> tuple[Any, Any]:
    """Transitions and rewards with a state appended, to which the states in `ends` lead.

    If `sparse`, that state is taken to be their first successor.
    """
    xp, axis, states = namespace(transitions, rewards, ends), ends.ndim - 1, ends.shape[-1]
    axes = (axis,) if sparse else (axis, axis + 2)
    transitions, rewards = _appended(transitions, *axes), _appended(rewards, *axes)
    places, in_end = transitions.shape[-1], _appended(ends, axis)[..., None, None]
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
    return _where(in_end, leave, transitions), rewards


def _appended(array: Any, *axes: int, value: Any = 0) -> Any:
    """`array`, one longer along those of `axes` that it has."""
    widths = [(0, int(axis in axes)) for axis in range(array.ndim)]
    return namespace(array).pad(array, widths, constant_values=value)


def with_end_name(names: Sequence[str]) -> tuple[str, ...]:
    """`names`, and one more for an appended terminal state."""
    name = "end"
    while name in names:
        name = f"({name})"
    return (*names, name)

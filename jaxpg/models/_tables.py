"""Policy tables: the forms that users give, and conditioning on the allowed actions."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpg._xla.products import one_hot_argmax, screened, sum_over
from jaxpg._xla.promotion import with_promotion
from jaxpg.chains._transitions import row_tolerance
from jaxpg.models._alignment import aligned_policy
from jaxpg.models._checks import (
    as_numbers,
    checked_distributions,
    float_dtype,
    is_traced,
    refuse,
    widened,
)

if TYPE_CHECKING:
    from jaxpg.models._model import Model


def check_single(mdp: "Model") -> None:
    if not hasattr(mdp, "num_states"):
        raise ValueError(
            f"mdp is a {type(mdp).__name__}; build one with MDP(transitions, rewards)."
        )
    if mdp.rewards.ndim != 2:
        raise ValueError(
            f"mdp is a batch of shape {mdp.rewards.shape[:-2]}, but this function takes one "
            "model; map it over the batch with jax.vmap."
        )


@with_promotion
def policy_table(mdp: "Model", pi: Any, *, steps: int | None = None, name: str = "pi") -> Any:
    """Probabilities `[S, A]`, or `[steps, S, A]`, from probabilities or integer actions."""
    check_single(mdp)
    if callable(pi):
        raise ValueError(f"{name} is a function, but must be a table; pass policy(params).")
    pi = widened(as_numbers(name, aligned_policy(name, pi, *mdp._axes())))
    states, actions = mdp.rewards.shape
    leads = [()] if steps is None else [(), (steps,)]
    if pi.shape not in [(*lead, states, actions) for lead in leads]:
        numbered = jnp.issubdtype(pi.dtype, jnp.integer)
        if not numbered or pi.shape not in [(*lead, states) for lead in leads]:
            timed = "" if steps is None else f", with or without a leading axis of {steps} steps"
            raise ValueError(
                f"{name} has shape {pi.shape} and dtype {pi.dtype}; give probabilities of shape "
                f"{(states, actions)} or integer actions of shape {(states,)}{timed}."
            )
        _check_actions(name, pi, mdp)
        pi = pi[..., None] == np.arange(actions)
    dtype = float_dtype(mdp.rewards, pi)
    if not is_traced(pi):
        pi = _checked_probabilities(name, pi, mdp, dtype)
    return pi.astype(dtype)


def condition(pi: Array, mask: Array, terminal: Array) -> tuple[Array, Array, Array]:
    """`pi` given that the action is allowed, the allowed mass of each row, and whether it is valid.

    Terminal states get the uniform row.
    """
    pi = jnp.where(terminal[:, None], 1 / pi.shape[1], pi)
    kept = jnp.where(mask, pi, 0)
    mass = sum_over(kept, 1)
    valid = (abs(sum_over(screened(pi), 1) - 1) <= row_tolerance(pi.shape[1])) & (mass > 0)
    return _shares(kept, mass), mass, valid.all()


def condition_by_time(table: Array, mask: Array, terminal: Array) -> tuple[Array, Array, Array]:
    """`condition`, with a time axis that has length 1 for a stationary policy."""
    tables = table.reshape(-1, *mask.shape)
    pi, mass, valid = jax.vmap(condition, (0, None, None))(tables, mask, terminal)
    return pi, mass, valid.all()


@jax.custom_jvp
def _shares(weights: Array, mass: Array) -> Array:
    return weights / mass[:, None]


@_shares.defjvp
@with_promotion
def _shares_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The likeliest action loses what the others gain, which is accurate however small they are."""
    pi, (change, growth) = _shares(*primals), tangents
    likeliest = one_hot_argmax(lax.stop_gradient(pi), 1)
    others = jnp.where(likeliest, 0, (change - pi * growth[:, None]) / primals[1][:, None])
    return pi, others - likeliest * sum_over(others, 1)[:, None]


def _live_states(mdp: "Model") -> Any:
    """Where the policy matters. False stands for unknown."""
    return False if is_traced(mdp._terminal) else np.asarray(mdp._terminal) <= 0


def _check_actions(name: str, actions: Any, mdp: "Model") -> None:
    if not is_traced(actions):
        refuse(
            ((actions < 0) | (actions >= mdp.num_actions)) & _live_states(mdp),
            ("time", "state")[-actions.ndim :],
            lambda i, at: (
                f"{name}{at} is action {actions[i]}; use actions from 0 to {mdp.num_actions - 1}."
            ),
        )


def _checked_probabilities(name: str, pi: np.ndarray, mdp: "Model", dtype: np.dtype) -> np.ndarray:
    axes = ("time", "state", "action")[-pi.ndim :]
    live = _live_states(mdp)
    pi = checked_distributions(
        name,
        pi,
        axes,
        dtype,
        used=live,
        remedy="give a distribution over actions, or apply jax.nn.softmax if these are logits",
        empty_remedy="give a distribution over actions, or list the state in the model's terminal",
    )
    if not is_traced(mdp._mask):
        refuse(
            ~((pi > 0) & (np.asarray(mdp._mask) > 0)).any(-1) & live,
            axes[:-1],
            lambda _, at: (
                f"{name}{at} chooses only actions that the mask forbids; "
                "give an allowed action some probability."
            ),
        )
    return pi

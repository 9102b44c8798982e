"""Trajectories of a fixed length."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._display import readable
from jaxpg._xla.promotion import jit
from jaxpg._xla.tangents import nan_unless
from jaxpg.models._checks import check_count
from jaxpg.models._model import Model
from jaxpg.models._tables import condition_by_time, policy_table
from jaxpg.sampling._draws import simulator
from jaxpg.sampling._outcomes import look_up


@readable
class Rollout(NamedTuple):
    """A trajectory. Each field but `ok` has one entry per step.

    Attributes:
        rewards: those of the transitions that were drawn.
        terminated: the step led to a terminal state, so nothing more could be earned.
        truncated: the step was the last of an episode that had not terminated.
        valid: false for the padding after an episode, which earns nothing.
        ok: false, with NaN rewards, if traced input was invalid.
    """

    states: Array
    actions: Array
    rewards: Array
    next_states: Array
    terminated: Array
    truncated: Array
    valid: Array
    ok: Array


def rollout(
    key: Array,
    mdp: Model,
    pi: Any,
    steps: int,
    *,
    max_steps: int | None = None,
    restart: bool = False,
) -> Rollout:
    """Follow `pi` for `steps` steps. For many trajectories, map over keys.

    Args:
        pi: as for `evaluate`. It may have a time axis as long as the longest episode.
        max_steps: the time limit of an episode.
        restart: begin a new episode when one ends, instead of padding.

    >>> mdp = MDP([[[0.0, 1.0]], [[0.0, 1.0]]], [3.0, 0.0], initial=0, terminal=[1])
    >>> rollout(jax.random.key(0), mdp, [0, 0], 2).rewards.tolist()
    [3.0, 0.0]
    """
    steps = check_count("steps", steps)
    limit = steps if max_steps is None else check_count("max_steps", max_steps)
    return _rollout(key, mdp, policy_table(mdp, pi, steps=limit), steps, limit, bool(restart))


@jit(static_argnames=("steps", "limit", "restart"))
def _rollout(
    key: Array, mdp: Model, table: Array, steps: int, limit: int, restart: bool
) -> Rollout:
    pi, _, valid_policy = condition_by_time(table, mdp.mask, mdp.terminal)
    model, terminal = simulator(mdp, pi), mdp.terminal
    ok = model.ok & valid_policy
    uniforms = jax.random.uniform(key, (steps + 1, 2 + restart), table.dtype)

    def step(carry: tuple[Array, ...], inputs: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (state, time, valid), (last, *uniforms) = carry, inputs
        action, reward, successor = model.step(uniforms, time, state)
        successor, reward = jnp.where(valid, successor, state), jnp.where(valid, reward, 0)
        terminated = valid & look_up(terminal, successor)
        truncated = valid & ~terminated & (last | (time + 1 == limit))
        over = terminated | truncated
        carry = (successor, time + 1, valid & ~over)
        if restart:
            start = model.start.draw(uniforms[2])
            carry = (jnp.where(over, start, successor), jnp.where(over, 0, time + 1), valid)
        reward *= nan_unless(ok, reward.dtype)
        return carry, (state, action, reward, successor, terminated, truncated, valid)

    first = (model.start.draw(uniforms[0, 0]), jnp.int32(0), jnp.array(True))
    _, fields = lax.scan(step, first, (jnp.arange(steps) == steps - 1, *uniforms[1:].T))
    return Rollout._make((*fields, ok))

"""Trajectories: drawing starts, actions and outcomes, with one random number each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._display import readable
from jaxpg._xla.calls import jit
from jaxpg._xla.products import materialise_index, screened, sum_of_terms
from jaxpg._xla.tangents import nan_unless
from jaxpg.chains._transitions import row_tolerance
from jaxpg.models._checks import check_count
from jaxpg.models._model import Model
from jaxpg.models._outcomes import look_up, position
from jaxpg.models._tables import condition_by_time, policy_table

CACHED = 1 << 18  # entries of the largest table that gets a leaf for each
LEAF = 16  # entries to a leaf in a larger one, whose whole tree would take too long to build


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


class SumTree(NamedTuple):
    """A binary tree of partial sums for each distribution on the last axis. A draw costs log K."""

    levels: list[Array]  # from the root down: the share of the total in each node's left half
    total: Array
    masses: Array

    def draw(self, uniform: Array, *row: Array) -> Array:
        return self.descend(uniform, *row)[0]

    def descend(self, uniform: Array, *row: Array) -> tuple[Array, Array]:
        """The entry drawn, and how far into its mass the uniform number fell."""
        node, rest = position(self.total.shape, row), uniform
        for level in self.levels:
            left = look_up(level.ravel(), node)
            right = rest >= left
            rest, node = jnp.where(right, rest - left, rest), 2 * node + right
        leaf = (node & (2 ** len(self.levels) - 1)).astype("int32")
        rest *= look_up(self.total, *row)
        return (leaf, rest) if _leaf_width(self.masses) == 1 else self._search(leaf, rest, row)

    def _search(self, leaf: Array, rest: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        """The last entry of the leaf that has some mass and begins no later than `rest`."""
        # The last leaf is moved back to fit, and what it repeats is passed over.
        first = jnp.minimum(leaf * LEAF, self.masses.shape[-1] - LEAF)
        sizes = (1,) * len(row) + (LEAF,)
        masses = lax.dynamic_slice(self.masses, (*row, first), sizes, allow_negative_indices=False)
        found, beyond = first, rest
        for offset, mass in enumerate(masses.ravel()):
            counts = (mass > 0) & (first + offset >= leaf * LEAF)
            reached = counts & (rest >= 0)
            found = jnp.where(reached, first + offset, found)
            beyond, rest = jnp.where(reached, rest, beyond), jnp.where(counts, rest - mass, rest)
        return found, beyond

    def is_stochastic(self) -> Array:
        return abs(self.total - 1) <= row_tolerance(_leaf_width(self.masses) << len(self.levels))


def sum_tree(masses: Array) -> SumTree:
    """No rounding leads a draw into an empty half: the threshold is then 0 or infinite."""
    masses, width, levels = lax.stop_gradient(masses), _leaf_width(masses), []
    leaves = 1 << ((masses.shape[-1] - 1) // width).bit_length()

    def padded(part: Array) -> Array:
        return jnp.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, leaves - part.shape[-1])])

    sums = sum_of_terms(padded(screened(masses[..., i::width])) for i in range(width))
    while sums.shape[-1] > 1:
        pairs = sums.reshape(*sums.shape[:-1], -1, 2)
        left, right = pairs[..., 0], pairs[..., 1]
        levels.append(jnp.where(right > 0, left, jnp.inf))
        sums = left + right
    divisor = jnp.where(sums > 0, sums, 1)
    return SumTree([level / divisor for level in levels[::-1]], sums[..., 0], masses)


def _leaf_width(masses: Array) -> int:
    return LEAF if masses.size > CACHED and masses.shape[-1] > LEAF else 1


class Simulator(NamedTuple):
    """A model and a policy, ready to be drawn from."""

    start: SumTree
    actions: SumTree
    results: SumTree
    read: Callable[..., tuple[Array, Array]]
    ok: Array

    def step(self, uniforms: list[Array], time: Array, state: Array) -> tuple[Array, Array, Array]:
        """The action, reward and next state that two uniform numbers select."""
        action = materialise_index(self.actions.draw(uniforms[0], time, state), state)
        place, rest = self.results.descend(uniforms[1], state, action)
        return action, *self.read(state, action, materialise_index(place, state), rest)


def simulator(mdp: Model, pi: Array) -> Simulator:
    """For a conditioned policy with a time axis, whose length is 1 if it is stationary."""
    tables = mdp._outcomes()
    tables = tables._replace(rewards=tables.rewards.astype(pi.dtype))
    start, results = (sum_tree(x.astype(pi.dtype)) for x in (mdp.initial, tables.probabilities))
    sound = results.is_stochastic() & jnp.isfinite(mdp.rewards)
    ok = start.is_stochastic() & (sound | ~mdp.mask).all()
    return Simulator(start, sum_tree(pi), results, tables.reader(), ok)

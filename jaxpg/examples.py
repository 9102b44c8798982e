"""Textbook models, written from their published descriptions.

They have JAX's default precision. In the grids, states run row by row from the top left, and the
actions are up, right, down and left. "Sutton and Barto" is the second edition of *Reinforcement
Learning: An Introduction*.

>>> mdp = jaxpg.examples.gridworld()
>>> round(float(evaluate(mdp, jnp.full((25, 4), 0.25), Discounted(0.9)).values[1]), 1)
8.8
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpg.models._checks import check_count
from jaxpg.models._mdp import MDP

__all__ = [
    "baxter_bartlett",
    "baxter_bartlett_features",
    "chain",
    "cliff_walking",
    "forest",
    "gambler",
    "gridworld",
    "river_swim",
    "short_corridor",
    "small_gridworld",
]


def gridworld() -> MDP:
    """Sutton and Barto's 5 × 5 grid (Example 3.5), meant for γ = 0.9.

    Any action in A (state 1) pays 10 and jumps to the bottom row; any in B (state 3) pays 5 and
    jumps to the middle row. Walking into the edge costs 1.
    """
    successors = _grid_moves(5, 5)
    rewards = np.where(successors == np.arange(25)[:, None], -1.0, 0.0)
    successors[1], rewards[1] = 21, 10
    successors[3], rewards[3] = 13, 5
    return MDP(_certain(successors), rewards)


def small_gridworld() -> MDP:
    """Sutton and Barto's 4 × 4 grid (Example 4.1), meant for `Total`.

    Every step costs 1 until the top left or the bottom right corner is reached.
    """
    return MDP(_certain(_grid_moves(4, 4)), np.full(16, -1.0), terminal=[0, 15])


def cliff_walking() -> MDP:
    """Sutton and Barto's 4 × 12 grid (Example 6.6), meant for `Total`.

    The walk is from the bottom left to the bottom right, at a cost of 1 a step. A step onto the
    cliff between them costs 100 and leads back to the start.
    """
    start, goal = 36, 47
    successors = _grid_moves(4, 12)
    falls = (successors > start) & (successors < goal)
    transitions = _certain(np.where(falls, start, successors))
    return MDP(transitions, np.where(falls, -100.0, -1.0), initial=start, terminal=[goal])


def short_corridor() -> MDP:
    """Sutton and Barto's corridor (Example 13.1), meant for `Total`.

    The actions are left and right, but state 1 swaps them, and every step costs 1. Under
    `policies.aliased([0, 0, 0, 0])` the best policy goes right with probability 2 − √2.
    """
    successors = np.array([[0, 1], [2, 0], [1, 3], [3, 3]])
    return MDP(_certain(successors), np.full(4, -1.0), initial=0, terminal=[3])


def gambler(heads: float = 0.4, goal: int = 100) -> MDP:
    """Sutton and Barto's gambler (Example 4.3), meant for `Total`.

    The state is the capital, and action a stakes a + 1 on a coin that wins with probability
    `heads`. Reaching `goal` pays 1, so a value is the probability of reaching it.
    """
    _check_probability("heads", heads)
    goal = check_count("goal", goal, least=2)
    capital, stake = np.arange(goal + 1)[:, None], np.arange(1, goal // 2 + 1)
    transitions = heads * _certain(capital + stake) + (1 - heads) * _certain(capital - stake)
    rewards = np.broadcast_to(np.arange(goal + 1) == goal, transitions.shape)
    affordable = stake <= np.minimum(capital, goal - capital)
    return MDP(transitions, rewards, mask=affordable, terminal=np.isin(capital[:, 0], (0, goal)))


def forest(
    states: int = 3, fire: float = 0.1, wait_reward: float = 4.0, cut_reward: float = 2.0
) -> MDP:
    """The forest of the MDP Toolbox (Chadès et al., 2014). The state is its age.

    Waiting (action 0) lets it age, unless a fire clears it. Cutting (action 1) clears it and pays
    1 if it had grown. The oldest forest pays `wait_reward` or `cut_reward` instead.
    """
    _check_probability("fire", fire)
    age = np.arange(check_count("states", states, least=2))
    cleared, older = _certain(0 * age), _certain(np.minimum(age + 1, states - 1))
    rewards = np.zeros((states, 2))
    rewards[1:, 1] = 1
    rewards[-1] = wait_reward, cut_reward
    return MDP(np.stack([fire * cleared + (1 - fire) * older, cleared], 1), rewards)


def river_swim(states: int = 6) -> MDP:
    """RiverSwim (Strehl and Littman, 2008), which starts in state 1 or 2.

    Swimming left (action 0) always works, and pays 5 at the left bank. Swimming right gains a
    state with probability 0.3 and loses one with 0.1. At the right bank it stays with probability
    0.3, which pays 10,000.
    """
    place = np.arange(check_count("states", states, least=3))
    left, right = _certain(np.maximum(place - 1, 0)), _certain(np.minimum(place + 1, states - 1))
    upstream = 0.1 * left + 0.6 * _certain(place) + 0.3 * right
    upstream[-1, -2:] = 0.7, 0.3
    rewards = np.zeros((states, 2, states))
    rewards[0, 0, 0], rewards[-1, 1, -1] = 5, 10_000
    return MDP(np.stack([left, upstream], 1), rewards, initial=np.isin(place, (1, 2)) / 2)


def baxter_bartlett() -> MDP:
    """The three states A, B and C of Baxter, Bartlett and Weaver (2001), meant for `Average`.

    Arriving in C pays 1. Action 0 leads there with probability 0.2 and action 1 with 0.8, which is
    the best gain. Otherwise B leads to A, and the others to B.
    """
    to_c = np.array([0.2, 0.8])[:, None]
    transitions = to_c * np.eye(3)[2] + (1 - to_c) * _certain(np.array([1, 0, 1]))[:, None]
    return MDP(transitions, np.broadcast_to([0.0, 0.0, 1.0], transitions.shape))


def baxter_bartlett_features() -> Float[Array, "3 2"]:
    """The features of the states of `baxter_bartlett`, for `policies.log_linear`."""
    return jnp.array([[12, 6], [6, 12], [5, 5]]) / 18


def chain(length: int = 10) -> MDP:
    """The chain of Agarwal, Kakade, Lee and Mahajan (2021, Figure 2), where gradients vanish.

    It has H + 2 states for a `length` H, starts in the first, and is meant for γ = H / (H + 1).
    Action 0 moves forward and the other three move back. The two ends allow only action 0, which
    in the last state stays there and pays 1.
    """
    place = np.arange(check_count("length", length) + 2)[:, None]
    forward, last = np.arange(4) == 0, length + 1
    successors = np.clip(np.where(forward, place + 1, place - 1), 0, last)
    allowed = forward | ((place > 0) & (place < last))
    return MDP(_certain(successors), 1.0 * (forward & (place == last)), initial=0, mask=allowed)


def _certain(successors: np.ndarray) -> np.ndarray:
    """Transitions that surely lead to `successors`, whose first axis is the state."""
    return (successors[..., None] == np.arange(len(successors))).astype(float)


def _grid_moves(rows: int, columns: int) -> np.ndarray:
    """The successors `[S, 4]` in a grid whose edges are walls."""
    row, column = np.divmod(np.arange(rows * columns)[:, None], columns)
    row = np.clip(row + np.array([-1, 0, 1, 0]), 0, rows - 1)
    return row * columns + np.clip(column + np.array([0, 1, 0, -1]), 0, columns - 1)


def _check_probability(name: str, value: Any) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is {value}; give a probability from 0 to 1.")

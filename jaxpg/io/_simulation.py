"""The class behind `to_gymnasium`. It is apart because Gymnasium is optional."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding

from jaxpg.models._model import Model


def _draw(random: np.random.Generator, cumulative: np.ndarray) -> int:
    """Inverse transform sampling with u in (0, 1], which never draws a probability of 0."""
    return int(cumulative.searchsorted((1 - random.random()) * cumulative[-1]))


class AllowedActions(gymnasium.spaces.Discrete):
    """Actions whose `sample` keeps to those that the environment allows now."""

    def __init__(self, masks: np.ndarray, starts: np.ndarray) -> None:
        self._masks, self._starts = masks, starts
        self.allowed, self.just_reset = masks.max(0), False
        super().__init__(masks.shape[1])

    def seed(self, seed: Any = None) -> Any:
        used = super().seed(seed)
        if seed is not None and not self.just_reset:
            # As in `check_env`, the next action may be meant for after `reset(seed=seed)`.
            start = self._masks[_draw(seeding.np_random(seed)[0], self._starts)]
            both = self.allowed & start
            self.allowed = both if both.any() else start
        return used

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        if mask is None and probability is None:
            mask = self.allowed
        return super().sample(mask, probability)


class ModelEnv(gymnasium.Env):
    def __init__(self, mdp: Model, one_hot: bool, max_steps: int | None) -> None:
        self._edges = edges = mdp.edges()
        pairs = edges.state * mdp.num_actions + edges.action
        self._first_edges = pairs.searchsorted(np.arange(mdp.num_states * mdp.num_actions + 1))
        self._starts = np.cumsum(np.asarray(mdp.initial), dtype=float)
        self._mask, self._terminal = np.asarray(mdp.mask, np.int8), np.asarray(mdp.terminal)
        self._one_hot, self._max_steps = one_hot, max_steps
        self._state: int | None = None
        self._time = 0
        self._actions = AllowedActions(self._mask, self._starts)
        self.action_space = self._actions
        self.observation_space = (
            gymnasium.spaces.Box(0, 1, (mdp.num_states,), np.float32)
            if one_hot
            else gymnasium.spaces.Discrete(mdp.num_states)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        return self._enter(_draw(self.np_random, self._starts))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if (state := self._state) is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        chosen, allowed = int(action), self._mask[state]
        if chosen != action or not 0 <= chosen < len(allowed) or not allowed[chosen]:
            raise ValueError(
                f"action {action} is not allowed in state {state}; choose one of "
                f"{np.flatnonzero(allowed).tolist()}, as info['action_mask'] shows."
            )
        first, end = self._first_edges[state * len(allowed) + chosen :][:2]
        edge = first + _draw(self.np_random, self._edges.probability[first:end].cumsum(dtype=float))
        successor = int(self._edges.successor[edge])
        self._time += 1
        terminated = bool(self._terminal[successor])
        truncated = not terminated and self._time >= (self._max_steps or np.inf)
        observation, info = self._enter(successor)
        return observation, float(self._edges.reward[edge]), terminated, truncated, info

    def _enter(self, state: int) -> tuple[Any, dict[str, Any]]:
        self._state, self._actions.allowed = state, self._mask[state]
        self._actions.just_reset = self._time == 0
        observation: Any = state
        if self._one_hot:
            observation = (np.arange(len(self._terminal)) == state).astype(np.float32)
        return observation, {"action_mask": self._mask[state].copy()}

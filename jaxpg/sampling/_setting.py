"""The options of a practical policy-gradient update, and what they mean under each criterion.

An update's samples and its exact moments share these: where episodes end, and what a step earns.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpg._xla.products import iota
from jaxpg._xla.tangents import nan_unless
from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.criteria import Average, Horizon, Total
from jaxpg.critics._fitted import Critic
from jaxpg.evaluation._evaluate import Analysis, analyse
from jaxpg.models._alignment import aligned
from jaxpg.models._checks import as_numbers, check_count, is_traced, refuse_entries
from jaxpg.models._model import Model
from jaxpg.models._tables import condition_by_time
from jaxpg.theorem._gradients import Params, Policy

STATIC = {"static": True}
# States with this share of the most visits count as tied. Rounding would decide a true tie, so the
# line is drawn at an irrational number, which no ordinary model meets.
NEAR_TIE = 1 - math.pi / 100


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
        axes = ("time", "state", "action")[: critic.ndim]
        refuse_entries(name, critic, np.isnan(critic), axes, "give a number")
    return jnp.asarray(critic)


class Course(NamedTuple):
    """How episodes go. A chain that never ends is cut into cycles between `renewals`."""

    ended: Array  # states in which the episode is over
    ok: Array
    visits: Array | None = None  # the weight of each state, if it had to be solved for
    renewals: Array | None = None  # one state of each closed class, or none if episodes end


def _renewal_states(analysis: Analysis) -> Array:
    """In each closed class, the first state that is visited about as often as any other."""
    visits, classes = lax.stop_gradient(analysis.result.occupancy), analysis.result.labels
    states, numbers = len(visits), iota(visits)
    most = jax.ops.segment_max(visits, classes, states)[classes]
    candidates = jnp.where(visits >= NEAR_TIE * most, numbers, states)
    first = jax.ops.segment_min(candidates, classes, states)[classes]
    # No cycle starts in a class that is never entered, so any of its states will do.
    return jnp.where(most > 0, numbers == first, analysis.result.reference)


class Setting:
    """A model, policy, criterion and update inside one trace. It solves only what is asked for."""

    def __init__(self, mdp: Model, table: Array, criterion: Criterion, update: Update) -> None:
        self.mdp, self.table, self.criterion, self.update = mdp, table, criterion, update
        self.dtype = dtype = table.dtype
        self.pi, self.mass, valid = condition_by_time(table, mdp.mask, mdp.terminal)
        self.live = mdp.mask & ~mdp.terminal[:, None]
        self.gamma, self.one_minus_gamma, temperature, valid_criterion = criterion._constants(dtype)
        self.lam = jnp.asarray(1 if update.lam is None else update.lam, dtype)
        self.valid = valid & valid_criterion & (self.lam >= 0) & (self.lam <= 1)
        neg_log_pi = -jnp.log(jnp.maximum(self.pi, jnp.finfo(dtype).tiny)) * self.live
        self.bonus = jnp.zeros_like(self.pi) if temperature is None else temperature * neg_log_pi
        steps = time_steps(criterion)
        self.limit = min(filter(None, (steps, update.max_steps)), default=None)
        # Nothing lies beyond a horizon, so only an earlier limit can be bootstrapped.
        self.bootstraps = update.bootstrap and self.limit != steps
        self.average = criterion._continuing
        self.scale = 1 / self.limit if self.average and self.limit else 1.0

    @cached_property
    def analysis(self) -> Analysis:
        return analyse(self.mdp, self.table, self.criterion)

    @cached_property
    def course(self) -> Course:
        terminal, criterion = self.mdp.terminal, self.criterion
        if self.limit:
            return Course(terminal, self.valid)
        if self.average:
            return self._cycles(self.analysis)
        if criterion._episodic:
            result, ok = self.analysis.result, self.valid & self.analysis.has_gradient
            return Course(terminal | result.recurrent, ok, result.occupancy)
        if self.update.discount_states:
            return Course(terminal, self.valid)
        result = analyse(self.mdp, self.table, Total(criterion.entropy)).result
        ended, ok = terminal | result.recurrent, self.valid & result.ok
        episodes = Course(ended, ok, result.occupancy, jnp.zeros_like(terminal))
        cycles = self._cycles(analyse(self.mdp, self.table, Average()))
        endless = jnp.isinf(result.infinite_visits).any()
        return jax.tree.map(lambda a, b: jnp.where(endless, a, b), cycles, episodes)

    def _cycles(self, analysis: Analysis) -> Course:
        ok = self.valid & analysis.has_gradient
        return Course(self.mdp.terminal, ok, analysis.result.occupancy, _renewal_states(analysis))

    @cached_property
    def offsets(self) -> Array:
        """What is added to each reward, `[T, S, A]`: the entropy bonus, less the gain."""
        if not self.average:
            return self.bonus
        exact = self.analysis.evaluation
        return self.bonus - (exact.objective if self.limit else exact.gain[:, None])  # type: ignore[index, unused-ignore]

    @cached_property
    def values(self) -> Array:
        """The critic of states, `[T, S]`: zero without one, and where the episode has ended."""
        values = self.update.values
        if self.update.exact:
            values = self.analysis.evaluation.values
            values = jnp.where(jnp.isinf(values) & (self.limit is None), 0, values)
        values = jnp.atleast_2d(0 if values is None else values).astype(self.dtype)
        return jnp.where(self.course.ended, 0, values)

    @cached_property
    def action_values(self) -> Array | None:
        if self.update.action_values is None:
            return None
        counted = self.live & ~self.course.ended[:, None]
        return jnp.where(counted, self.update.action_values, 0).astype(self.dtype)

    def centred(self, table: Array) -> Array:
        return table - (self.pi * table).sum(-1, keepdims=True)

    def choice_of_class(self) -> Array | float:
        """The part of the `Average` gradient that comes from transient states."""
        if not self.average or self.limit or self.action_values is not None:
            return 0.0
        result = self.analysis.result
        return result.transient_visits[:, None] * result.gain_advantages

    def in_table(self, weights: Array, ok: Array) -> Array:
        """From centred weights on the conditioned policy to a gradient in the given table."""
        weights = jnp.where(self.live, weights / self.mass[..., None], 0)
        if self.table.ndim == 2:
            weights = weights.sum(0)
        return weights * nan_unless(ok, self.dtype)

    def scores(self, tangent: Array) -> Array:
        """The change in log π, `[T, S, A]`, that a change in the given table makes."""
        tangent = jnp.where(self.live, tangent.astype(self.dtype), 0) / self.mass[..., None]
        taken = self.pi > 0
        ratio = tangent / jnp.where(taken, self.pi, 1)
        return jnp.where(taken, ratio - tangent.sum(-1, keepdims=True), 0)

    def timed_visits(self, steps: int) -> Analysis:
        """An analysis whose occupancy weighs the states of the first `steps` steps."""
        gamma = self.gamma if self.update.discount_states else 1.0
        table = self.table[:steps] if self.table.ndim == 3 else self.table
        return analyse(self.mdp, table, Horizon(steps, gamma))

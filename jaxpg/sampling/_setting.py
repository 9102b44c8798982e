"""What an update means under each criterion: where episodes end, and what each step earns."""

import math
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.products import iota
from jaxpg._xla.tangents import nan_unless
from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.criteria import Average, Horizon, Total
from jaxpg.evaluation._evaluate import Analysis, analyse
from jaxpg.models._model import Model
from jaxpg.models._tables import condition_by_time
from jaxpg.sampling._update import Update

# States with this share of the most visits count as tied. Rounding would decide a true tie, so the
# line is drawn at an irrational number, which no ordinary model meets.
NEAR_TIE = 1 - math.pi / 100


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
        episodes = Course(
            terminal | result.recurrent,
            self.valid & result.ok,
            result.occupancy,
            jnp.zeros_like(terminal),
        )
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

"""Holding an evaluation and its gradient against the definition, as JAX differentiates it.

With x the solver's values and F(π, x) = 0 the Bellman equations, the gradient of ρ(x) + d·F(π, x)
in x is the flow equation, and that in π is ∇ρ. Forward mode reaches ∇ρ again with no d, through one
more solve, whose residual is measured too. Each mismatch is relative to the terms that gave it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpg.bellman._criterion import Criterion
from jaxpg.chains._potential import Potential
from jaxpg.chains.solvers import choose_solvers
from jaxpg.evaluation._evaluate import Analysis
from jaxpg.models._model import Model
from jaxpg.theorem._definition import Definition, Values


def residual_limit(states: int) -> float:
    """How many times eps a right answer's mismatch may be."""
    return 64 + min(states, 4096) / 8


class Certificate:
    """The definition at the solver's answer. `eps` is that of the dtype the answer was given in.

    Attributes:
        gradient: ∇ρ in the table.
        sizes: those of the terms that were added to give it.
    """

    def __init__(
        self, mdp: Model, table: Array, criterion: Criterion, analysis: Analysis, eps: float
    ) -> None:
        self.table, self.criterion, self.analysis, self.eps = table, criterion, analysis, eps
        self.model = model = Definition(mdp, criterion, table.dtype, eps)
        result, self.visits = analysis.result, analysis.evaluation.occupancy
        self.pi = model.policy(table)
        self.x = self._values(result.gain, result.values if model.is_episodic else result.relative)
        self.passes = (
            result.transient_visits if model.is_continuing else jnp.zeros_like(model.start)
        )
        self.ended: Any = result.recurrent if model.is_episodic else False

        def lagrangian(table: Array, x: Values) -> Array:
            return model.objective(x) + self._weighted(*self._equations(table, x))

        self.gradient, self.imbalance = jax.grad(lagrangian, (0, 1))(table, self.x)
        self.terms, self.gains = self._term_sizes()
        mass = jnp.where(model.live, table, 0).sum(-1, keepdims=True)
        sizes = self.visits[..., None] * self.terms + self.passes[:, None] * self.gains
        sizes = jnp.where(model.live, sizes / jnp.where(mass > 0, mass, 1), 0)
        self.sizes = sizes.sum(0) if sizes.ndim > table.ndim else sizes

    def judge(self, autodiff: Array) -> tuple[Array, Array]:
        """The worst mismatch, and the largest relative error that the checks could miss."""
        forward, resolution = self._forward()
        gradient = _ratio(autodiff - self.gradient, self.sizes)
        # The solver's estimate of its own error widens the limits, so it counts against them too.
        allowed = residual_limit(len(self.model.start)) * self.eps * self.analysis.result.error
        terms = self._weighted((self.pi * self.terms).sum(-1), self.gains)
        resolution = jnp.maximum(resolution, _ratio((self.visits * allowed).sum(), terms))
        return jnp.max(jnp.stack([forward, gradient, *self._backward(), *self._flow()])), resolution

    def _values(self, gain: Array, relative: Array) -> Values:
        model = self.model
        if model.is_timed or model.is_continuing:
            return Values(gain[:, :1] if model.is_timed else gain, relative)
        return Values(gain[:1] / (1 if model.is_episodic else model.one_minus_gamma), relative)

    def _equations(self, table: Array, x: Values) -> tuple[Array, Array]:
        """F: the Bellman errors, and P_π g − g."""
        model = self.model
        likeliest = jnp.arange(table.shape[-1]) == self.pi.argmax(-1, keepdims=True)

        def mean(terms: Array) -> Array:
            # Measuring from the likeliest action keeps its gradient accurate when that is tiny.
            base = lax.stop_gradient(jnp.where(likeliest, terms, 0).sum(-1, keepdims=True))
            return base[..., 0] + (model.policy(table) * (terms - base)).sum(-1)

        errors = jnp.where(
            self.ended, -x.relative, mean(model.advantages(x) + model.bonus(self.pi))
        )
        return errors, mean(model.gain_changes(x)) if model.is_continuing else 0 * model.start

    def _weighted(self, errors: Array, gain_errors: Array) -> Array:
        return (self.visits * errors).sum() + (self.passes * gain_errors).sum()

    def _term_sizes(self) -> tuple[Array, Any]:
        """What is added to give each advantage, and each P g − g."""
        model, (level, relative), result = self.model, self.x, self.analysis.result
        terms = abs(model.rewards - model.gain(level)[..., None]) + abs(model.bonus(self.pi))
        terms += (abs(relative) + result.scale)[..., None] + model.temperature
        # P|V| ≤ |PV| + 2 min(max V⁺, max V⁻), which takes no further pass over P.
        later = model.later(relative)
        lesser_side = jnp.maximum(jnp.minimum(later.max(-1), -later.min(-1)), 0)
        terms += model.gamma * (abs(model.expect(later)) + 2 * lesser_side[..., None, None])
        terms += (self.pi * terms).sum(-1, keepdims=True)
        return terms, abs(level).max() * (result.reference.sum() > 1) if model.is_continuing else 0

    def _backward(self) -> Iterator[Array]:
        """The Bellman equations, and each result that follows from their solution."""
        model, x, pi, (found, _, result, _) = self.model, self.x, self.pi, self.analysis
        (errors, gain_errors), gain = self._equations(self.table, x), model.gain(x.level)
        error = (pi * self.terms).sum(-1) + self.gains
        error += result.error
        # The level's own rounding shifts the equations of all states alike.
        slack = 4 * self.eps * abs(x.level if model.is_timed else gain)
        shift = jnp.take_along_axis(errors, error.argmin(-1, keepdims=True), -1).clip(-slack, slack)
        yield _ratio(jnp.minimum(abs(errors), abs(errors - shift)), error)

        def mismatch(given: Array, expected: Array, size: Array, counted: Any = True) -> Array:
            # Under Total, `_endings` checks where the infinities are.
            counted &= jnp.isfinite(given) | (not model.is_episodic)
            return _ratio(jnp.where(counted, given - expected, 0), size)

        values = x.relative + (0 if model.is_continuing else x.level)
        size, returns = error + abs(values) + abs(gain), model.advantages(x)
        advantages = returns + model.bonus(pi)
        advantages -= (pi * advantages).sum(-1, keepdims=True)
        yield mismatch(found.values, values, size)
        yield mismatch(found.advantages, advantages, self.terms + self.gains, model.live)
        yield mismatch(
            found.q_values, returns + values[..., None], self.terms + size[..., None], model.live
        )
        inherited = (self.visits * error).sum()
        yield _ratio(found.objective - model.objective(x), inherited + model.from_start(size))
        if model.is_continuing:
            yield _ratio(jnp.asarray(found.gain) - x.level, abs(x.level))
            yield _ratio(gain_errors, self.gains)
            # The bias has mean zero in each closed class, so also if each has a weight of its own.
            for weights in (1, (1 + result.labels).astype(pi.dtype) / len(x.relative)):
                yield _ratio((weights * self.visits * x.relative).sum(), inherited)
        if model.is_episodic:
            yield self._endings()

    def _endings(self) -> Array:
        """1 unless ended states are never left, and each infinity comes from ones that pay."""
        model, pi, ended, found = self.model, self.pi, self.ended, self.analysis.evaluation

        def next_to(states: Array) -> Array:
            return model.expect(states.astype(pi.dtype)) > 0

        earned = pi * (model.rewards + model.bonus(pi))
        r_pi, rounding = earned.sum(-1), 4 * self.eps * abs(earned).sum(-1)
        wrong = ended & ((pi > 0) & next_to(~ended)).any(-1)
        wrong |= jnp.where(
            jnp.isfinite(found.values), ended & (abs(r_pi) > rounding), model.start > 0
        )
        for sign in (1, -1):
            # NaN counts as both infinities.
            infinite, in_q = (~(sign * x < jnp.inf) for x in (found.values, found.q_values))
            onward = next_to(infinite)
            wrong |= infinite != ((pi > 0) & onward).any(-1)
            wrong |= (model.live & (in_q != onward)).any(-1)
            wrong |= infinite & ~(infinite & ended & (sign * r_pi > -rounding)).any()
        finite = jnp.isfinite(found.q_values - found.values[:, None])
        wrong |= (model.live & (jnp.isfinite(found.advantages) != finite)).any(-1)
        return wrong.any().astype(pi.dtype)

    def _flow(self) -> Iterator[Array]:
        """The flow equation, and the mass of d. Forward mode checks the weights of the classes."""
        model, (by_level, by_state) = self.model, self.imbalance
        mass = self.visits.sum(-1, keepdims=True)
        # JAX adds what flows into a state term by term, and may round each time.
        additions = 1 + model.rewards.size / residual_limit(len(model.start))
        imbalance = abs(jnp.where(self.ended, 0, by_state)).sum(-1, keepdims=True)
        yield _ratio(imbalance, additions * mass)
        yield _ratio(jnp.where(self.ended, self.visits, jnp.minimum(self.visits, 0)), mass)
        if model.is_continuing:
            yield _ratio(mass - 1, mass)
        elif not model.is_episodic:
            yield _ratio(by_level, mass * (1 if model.is_timed else model.one_minus_gamma))

    def _forward(self) -> tuple[Array, Array]:
        """The derivative of ρ along a fixed random change in the table that keeps its zeros."""
        model, x, table = self.model, self.x, self.table
        direction = np.random.default_rng(0).uniform(-1, 1, table.shape).astype(table.dtype)
        direction = direction * (self.pi > 0)
        sources = jax.jvp(partial(self._equations, x=x), (table,), (direction,))[1]
        # A solve that failed leaves the whole source as its residual, and so proves nothing.
        change = jax.tree.map(partial(jnp.nan_to_num, posinf=0, neginf=0), self._solve(*sources))
        residuals = jax.jvp(self._equations, (table, x), (direction, change))[1]
        slope = jax.jvp(model.objective, (x,), (change,))[1]

        signal, uncertainty = (self._weighted(*map(abs, pair)) for pair in (sources, residuals))
        spread = abs(change.relative) * (jnp.finfo(table.dtype).eps / self.eps)
        scale = signal + abs(slope) + (self.sizes * abs(direction)).sum() + model.from_start(spread)
        scale += self._weighted(spread, abs(change.level).max())
        excess = jnp.maximum(abs(slope - (self.gradient * direction).sum()) - uncertainty, 0)
        rounding = residual_limit(len(model.start)) * self.eps * scale
        return _ratio(excess, scale), _ratio(uncertainty + rounding, signal)

    def _solve(self, rewards: Array, gain_errors: Array) -> Values:
        model, (_, problem, result, _) = self.model, self.analysis
        if not model.is_timed:
            problem = problem._replace(transitions=model.mdp._solver_rows().astype(model.dtype))
            equations: Any = self.criterion
            right = equations._unknowns(Potential(rewards), Potential(gain_errors), rewards)
            solver, grounding = choose_solvers(problem)[0], equations._grounding(result)
            return self._values(*solver.solve_unchecked(problem, grounding, right))
        policies = self.pi.reshape(-1, *model.rewards.shape)

        def step(later: Array, time: Array) -> tuple[Array, Array]:
            onward = (policies[time % len(policies)] * model.expect(later)).sum(-1)
            return (rewards[time] + model.gamma * onward,) * 2

        values = lax.scan(step, 0 * model.start, jnp.arange(len(rewards)), reverse=True)[1]
        return Values(jnp.zeros_like(values[:, :1]), values)


def _ratio(error: Array, size: Any) -> Array:
    """The largest. NaN counts as infinite, because a maximum may skip it."""
    ratio = abs(error) / (size + jnp.finfo(error.dtype).tiny ** 0.75)  # d and π may underflow
    return jnp.where(jnp.isnan(ratio), jnp.inf, ratio).max()

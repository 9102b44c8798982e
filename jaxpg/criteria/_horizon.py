"""A finite horizon of T steps (Puterman, 1994, chapter 4). It needs no linear solve.

    Vₜ = r_π + γ P_π Vₜ₊₁,  V_T = 0        Qₜ = R + γ P Vₜ₊₁
    dₜ₊₁ = γ dₜ P_π,  d₀ = μ               ρ = μ·V₀

Vₜ is also kept as a level plus relative values, so that its constant part rounds no differences
away. The numbers are computed in chunks, and their derivatives are attached afterwards.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpg._status import Status, status_unless
from jaxpg._xla.batching import Output, in_chunks
from jaxpg._xla.products import common_part, matvec, mixture, ratio, sum_over, vecmat
from jaxpg._xla.tangents import adjoint_constant, tangent_only, with_tangent_of
from jaxpg.bellman._criterion import Discounting, Optimum, checked_number, checked_temperature
from jaxpg.bellman._greedy import (
    TIE,
    back_up,
    decisions,
    relative_returns,
    respond_by_time,
    shifted_rewards,
)
from jaxpg.bellman._prepare import prepare, widened
from jaxpg.bellman._result import Result
from jaxpg.chains._grounded import Vector
from jaxpg.chains._problem import Problem
from jaxpg.chains._transitions import Table, inflow, inflows
from jaxpg.models._checks import check_count
from jaxpg.models._tables import condition_by_time

# A step can add about 2 eps of error, of the same sign each time: rounded rows do not sum to 1.
FLOAT32_STEPS = 32


class Horizon(Discounting):
    """The expected sum of γᵗ rₜ over times 0 … steps − 1, for 0 ≤ γ ≤ 1.

    Results have a leading time axis, and a policy may have one.
    """

    _static = ("steps",)
    steps: int

    def __init__(self, steps: int, gamma: Any = 1.0, entropy: Any = None) -> None:
        gamma = checked_number(
            "gamma", gamma, (lambda x: (x >= 0) & (x <= 1), "give 0 ≤ gamma ≤ 1")
        )
        self._fill(gamma, 1 - gamma, checked_temperature(entropy), check_count("steps", steps))

    def _time_steps(self) -> int:
        return self.steps

    def _working_dtype(self, dtype: Any) -> Any:
        return np.float64 if self.steps > FLOAT32_STEPS else dtype

    def _evaluate(self, given: Problem) -> tuple[Problem, Result]:
        problem, result = self._without_drift(_with_derivatives, given)
        return problem, result.requiring(jnp.isfinite(result.values).all(), Status.OVERFLOW)

    def _optimum(self, given: Problem, widen: bool | None) -> Optimum:
        """The gap is Σₜ γᵗ maxₛ (what one step could gain, plus what it lost to rounding)."""
        log_policy = self._without_drift(_backward_induction, prepare(given)[0])
        problem, result = self._evaluate(given._replace(pi=jnp.exp(log_policy)))
        returns, dtype = relative_returns(problem, result), result.values.dtype
        shortfall = respond_by_time(returns, decisions(problem), problem.temperature)[1]
        eps, step_eps = (float(jnp.finfo(x).eps) for x in (dtype, self._working_dtype(dtype)))
        arithmetic = step_eps * (result.scale + abs(result.gain))
        # τ, and the smaller of γ and 1 − γ, were rounded when they were given.
        entropy = (problem.pi * problem.bonus()).sum(-1)
        constants = eps * (entropy + problem.gamma * problem.one_minus_gamma * abs(result.values))
        errors = (abs(shortfall) + TIE * (arithmetic + constants)).max(1)
        gap = (result.occupancy.sum(1) * errors).sum()
        return Optimum(result, problem.pi, log_policy, jnp.int32(1), gap)

    def _without_drift(self, function: Callable[[int, Problem], Output], given: Problem) -> Output:
        run = partial(function, self.steps)
        return run(given) if self.steps <= FLOAT32_STEPS else widened(run, given)


class _Held(NamedTuple):
    """What the Lagrangian's first derivative takes as constant."""

    result: Result
    weights: Array
    pi: Array
    gamma: Array
    neg_log_pi: Any


def _backward_induction(steps: int, problem: Problem) -> Array:
    """The log of the best policy at each time."""
    # A row that sums to 1 only within rounding would scale the values that follow it.
    problem = problem.normalised()[0]
    last = shifted_rewards(problem)
    return lax.scan(lambda x, _: back_up(problem, x), last, length=steps, reverse=True)[1]


def _with_derivatives(steps: int, given: Problem) -> tuple[Problem, Result]:
    given = given._replace(pi=given.pi.reshape(-1, *given.rewards.shape))
    member_bytes = given.transitions.nbytes // 4 + steps * given.rewards.nbytes // 2
    recursions = in_chunks(partial(_recursions, steps), member_bytes)
    result, weights = recursions(lax.stop_gradient(given))
    (moving, moving_weights), problem = _recursions(steps, given), _prepare(given)[0]
    names = ("values", "gain", "relative", "advantages", "occupancy", "mass")
    fields = {name: with_tangent_of(getattr(result, name), getattr(moving, name)) for name in names}
    result = result.replace(**fields, q_tangent=tangent_only(moving.q_tangent))

    moving_weights = with_tangent_of(weights, moving_weights)
    held = _Held(result, moving_weights, problem.pi, problem.gamma, problem.neg_log_pi())
    unconditioned = problem._replace(pi=jnp.where(problem.live, given.pi, 0))
    lagrangian = _lagrangian(weights, *adjoint_constant(unconditioned, held))
    timed = problem._replace(pi=jnp.broadcast_to(problem.pi, result.advantages.shape))
    return timed, result.replace(objective=with_tangent_of(result.objective, lagrangian))


def _prepare(given: Problem) -> tuple[Problem, Array, Array]:
    """`prepare`, for a policy with a time axis that has length 1 if it is stationary."""
    pi, mass, valid = condition_by_time(given.pi, given.mask, given.terminal)
    problem, _, valid_model = prepare(given._replace(pi=given.pi[0]))
    problem, stochastic = problem.normalised()
    return problem._replace(pi=pi), mass, valid & valid_model & stochastic


@jax.jit(static_argnums=0)
def _recursions(steps: int, given: Problem) -> tuple[Result, Array]:
    """The result, whose `gain` is the level of V, and d·(Q − V) summed for each policy."""
    problem, mass, valid = _prepare(given)
    pi, start, gamma = problem.pi, problem.initial, problem.gamma

    def each(method: Callable[[Problem, Table], Any], tables: Array) -> Any:
        policies = jnp.broadcast_to(pi, tables.shape)
        return jax.vmap(lambda pi, table: method(problem._replace(pi=pi), table))(policies, tables)

    offsets = lax.stop_gradient(jax.vmap(common_part)(sum_over(pi * problem.rewards, 2)))
    rewards = problem.soft_rewards(offsets[:, None, None])
    r_pi, (expect, advance) = each(Problem.mean, rewards), _products(problem)

    def backward(later: tuple[Array, Vector], time: Array) -> tuple[tuple, tuple]:
        relative = r_pi[time] + gamma * expect(time, later[1])
        middle = lax.stop_gradient(common_part(relative))
        now = (offsets[time] + middle + gamma * later[0], relative - middle)
        return now, (*now, middle)

    def forward(occupancy: Vector, time: Array) -> tuple[Vector, Vector]:
        return gamma * advance(time, occupancy), occupancy

    tables, end = jnp.arange(steps) % len(pi), (jnp.zeros_like(gamma), jnp.zeros_like(start))
    level, relative, middles = lax.scan(backward, end, tables, reverse=True)[1]
    occupancy = lax.scan(forward, start, tables)[1]
    next_values = gamma * _expected_next(problem, relative)
    returns = rewards + next_values
    scale = each(Problem.mean, abs(returns)) + abs(_later(relative)).max(1, keepdims=True)

    # One step of each recursion, straight from the model, checks them.
    arriving = jnp.concatenate(
        [start[None], gamma * inflows(problem.transitions, pi, occupancy)[:-1]]
    )
    mismatch = abs(each(Problem.mean, returns) - middles[:, None] - relative)
    residual = jnp.maximum(
        ratio(mismatch, scale + abs(middles)[:, None]).max(),
        ratio(abs(arriving - occupancy).sum(), occupancy.sum()),
    )
    result = Result(
        objective=level[0] + sum_over(start * relative[0]),
        values=level[:, None] + relative,
        gain=jnp.broadcast_to(level[:, None], relative.shape),
        relative=relative,
        advantages=each(Problem.centred, returns),
        occupancy=occupancy,
        scale=scale,
        error=jnp.zeros_like(scale),
        residual=residual,
        status=status_unless(valid, Status.INVALID_INPUT),
        mass=mass,
        q_tangent=problem.rewards + gamma * _later(level)[:, None, None] + next_values,
    )
    result = result.requiring(jnp.isfinite(result.objective + relative.sum()), Status.OVERFLOW)
    return result, each(Problem.centred, _gathered(len(pi), occupancy, returns))


def _products(problem: Problem) -> tuple[Callable[[Array, Vector], Vector], ...]:
    """From a time and a vector, to P_π times that vector on the right and on the left."""
    pi, rows = problem.pi, problem.transitions
    if len(pi) == 1:
        chain = mixture(pi[0], rows)
        return lambda _, x: matvec(chain, x), lambda _, x: vecmat(x, chain)
    return (
        lambda time, x: sum_over(pi[time] * matvec(rows, x), 1),
        lambda time, x: inflow(rows, pi[time], x),
    )


def _lagrangian(frozen_weights: Array, problem: Problem, held: _Held) -> Array:
    """The objective plus the Bellman equations, weighted by the occupancy."""
    result, weights, pi, gamma, neg_log_pi = held
    level, relative = result.gain[:, 0], result.relative
    drop = level - gamma * _later(level)
    errors = problem.soft_rewards(drop[:, None, None], neg_log_pi) - relative[..., None]
    errors += problem.gamma * _expected_next(problem, relative)
    errors = jnp.where(problem.live, _gathered(len(weights), result.occupancy, errors), 0)
    constraints = (problem.pi * weights / result.mass[..., None]).sum()
    constraints += (pi * with_tangent_of(frozen_weights, errors)).sum()
    # The large constant in V meets Σₛ dₜ = γᵗ in closed form, not as a rounded sum.
    discounts = jnp.cumprod(jnp.full_like(level, gamma).at[0].set(1))
    constraints += (problem.gamma - gamma) * (discounts * _later(level)).sum()
    return level[0] + sum_over(problem.initial * relative[0]) + constraints


def _gathered(policies: int, occupancy: Array, tables: Array) -> Array:
    weighted = occupancy[..., None] * tables
    return weighted if policies > 1 else weighted.sum(0, keepdims=True)


def _expected_next(problem: Problem, values: Array) -> Array:
    return jax.vmap(matvec, (None, 0))(problem.transitions, _later(values))


def _later(by_time: Array) -> Array:
    return jnp.concatenate([by_time[1:], jnp.zeros_like(by_time[:1])])

"""Evaluation under `Horizon`: backward for values and forward for occupancy.

Results by state have a time axis. V is rate + relative, with one rate for each time. As under the
other criteria, the numbers are computed in chunks and their derivatives are attached afterwards.
Long horizons are computed in float64, whatever the dtype of their results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpg.evaluation._problem import Problem, Solved, Table, prepare
from jaxpg.evaluation._residual import ratio
from jaxpg.evaluation._widened import widened
from jaxpg.linalg._batching import in_chunks
from jaxpg.linalg._derivatives import anchored, hold, variation
from jaxpg.linalg._grounded import Vector
from jaxpg.linalg._products import common_part, left_times, matmul, mixture, times, total
from jaxpg.models._tables import condition, normalised_rows

Result = TypeVar("Result")

# A step can add about 2 eps of error, of the same sign each time: rounded rows do not sum to 1.
FLOAT32_STEPS = 32


def solve_horizon(given: Problem, steps: int) -> tuple[Problem, Solved]:
    """The prepared problem, whose policy has a time axis, and its solution."""
    problem, solved = without_drift(_with_derivatives, given, steps)
    # What fits float64 may overflow float32.
    return problem, solved._replace(ok=solved.ok & jnp.isfinite(solved.values).all())


def working_dtype(given: Problem, steps: int) -> Any:
    return np.float64 if steps > FLOAT32_STEPS else given.rewards.dtype


def without_drift(function: Callable[[Problem, int], Result], given: Problem, steps: int) -> Result:
    """`function(given, steps)`, in float64 if that many steps would drift in float32."""
    if steps <= FLOAT32_STEPS:
        return function(given, steps)
    return widened(lambda given: function(given, steps), given)


def _with_derivatives(given: Problem, steps: int) -> tuple[Problem, Solved]:
    given = given._replace(pi=given.pi.reshape(-1, *given.rewards.shape))
    member_bytes = given.transitions.nbytes // 4 + steps * given.rewards.nbytes // 2
    solved, weights = in_chunks(partial(_solve, steps), member_bytes)(lax.stop_gradient(given))
    (moving, moving_weights), problem = _solve(steps, given), _prepare(given)[0]
    fields = ("values", "rate", "relative", "advantages", "occupancy", "mass")
    attached = {name: anchored(getattr(solved, name), getattr(moving, name)) for name in fields}
    solved = solved._replace(**attached, q_changes=variation(moving.q_changes))

    held = (
        solved,
        anchored(weights, moving_weights),
        problem.pi,
        problem.gamma,
        problem.surprise(),
    )
    unconditioned = problem._replace(pi=jnp.where(problem.live, given.pi, 0))
    objective = anchored(solved.objective, _lagrangian(weights, *hold(unconditioned, held)))
    timed = jnp.broadcast_to(problem.pi, solved.advantages.shape)
    return problem._replace(pi=timed), solved._replace(objective=objective)


def _prepare(given: Problem) -> tuple[Problem, Array, Array]:
    """`prepare`, for a policy with a time axis that has length 1 if it is stationary."""
    pi, mass, valid = jax.vmap(condition, (0, None, None))(given.pi, given.mask, given.terminal)
    problem, _, valid_model = prepare(given._replace(pi=given.pi[0]))
    transitions, stochastic = normalised_rows(problem.transitions, problem.mask)
    valid = valid.all() & valid_model & stochastic
    return problem._replace(pi=pi, transitions=transitions), mass, valid


@jax.jit(static_argnums=0)
def _solve(steps: int, given: Problem) -> tuple[Solved, Array]:
    """The solution, and d·(Q − V) summed over the times that share a policy."""
    problem, mass, valid = _prepare(given)
    pi, start, gamma = problem.pi, problem.initial, problem.gamma

    def each(method: Callable[[Problem, Table], Any], tables: Array) -> Any:
        policies = jnp.broadcast_to(pi, tables.shape)
        return jax.vmap(lambda pi, table: method(problem._replace(pi=pi), table))(policies, tables)

    # The constant part of V is carried apart, so that it never rounds away the differences.
    shifts = lax.stop_gradient(jax.vmap(common_part)(total(pi * problem.rewards, 2)))
    payoffs = problem.payoffs(shifts[:, None, None], problem.surprise())
    rewards, (expect, advance) = each(Problem.average, payoffs), _products(problem)

    def backward(later: tuple[Array, Vector], time: Array) -> tuple[tuple, tuple]:
        relative = rewards[time] + gamma * expect(time, later[1])
        middle = lax.stop_gradient(common_part(relative))
        now = (shifts[time] + middle + gamma * later[0], relative - middle)
        return now, (*now, middle)

    def forward(occupancy: Vector, time: Array) -> tuple[Vector, Vector]:
        return gamma * advance(time, occupancy), occupancy

    tables, end = jnp.arange(steps) % len(pi), (jnp.zeros_like(gamma), jnp.zeros_like(start))
    level, relative, middles = lax.scan(backward, end, tables, reverse=True)[1]
    occupancy = lax.scan(forward, start, tables)[1]

    onward = gamma * _expected_next(problem, relative)
    returns, objective = payoffs + onward, level[0] + total(start * relative[0])
    solved = Solved(
        objective=objective,
        values=level[:, None] + relative,
        rate=jnp.broadcast_to(level[:, None], relative.shape),
        relative=relative,
        advantages=each(Problem.centred, returns),
        occupancy=occupancy,
        magnitude=each(Problem.average, abs(returns)) + abs(_later(relative)).max(1, keepdims=True),
        mass=mass,
        q_changes=problem.rewards + gamma * _later(level)[:, None, None] + onward,
        ok=valid & jnp.isfinite(objective + relative.sum()),
    )

    # One step of each recursion, straight from the model, checks them.
    together = None if problem.is_sparse else steps  # a sparse step holds a copy of P
    inflow = lax.map(
        lambda x: _inflow(problem, x[0], pi[x[1]]), (occupancy, tables), batch_size=together
    )
    inflow = jnp.concatenate([start[None], gamma * inflow[:-1]])
    mismatch = abs(each(Problem.average, returns) - middles[:, None] - relative)
    residual = jnp.maximum(
        ratio(mismatch, solved.magnitude + abs(middles)[:, None]).max(),
        ratio(abs(inflow - occupancy).sum(), occupancy.sum()),
    )
    weights = each(Problem.centred, _gathered(len(pi), occupancy, returns))
    return solved._replace(residual=residual), weights


def _products(problem: Problem) -> tuple[Callable[[Array, Vector], Vector], ...]:
    """From a time and a vector, to P_π times that vector on the right and on the left."""
    pi, rows = problem.pi, problem.transitions
    if len(pi) == 1:
        chain = mixture(pi[0], rows)
        return lambda _, x: times(chain, x), lambda _, x: left_times(x, chain)
    return (
        lambda time, x: total(pi[time] * times(rows, x), 1),
        lambda time, x: _inflow(problem, x, pi[time]),
    )


def _inflow(problem: Problem, occupancy: Vector, pi: Table) -> Vector:
    """occupancy @ P_π, without forming a dense P_π, which derivatives would keep for each time."""
    rows = problem.transitions
    if problem.is_sparse:
        return left_times(occupancy, mixture(pi, rows))
    return matmul((occupancy[:, None] * pi).ravel(), rows.reshape(-1, len(pi)))


def _lagrangian(frozen_weights: Array, problem: Problem, held: tuple[Any, ...]) -> Array:
    """The objective plus the Bellman equations, weighted by the occupancy."""
    solved, weights, pi, gamma, surprise = held
    level, relative = solved.rate[:, 0], solved.relative
    drop = level - gamma * _later(level)
    surplus = problem.payoffs(drop[:, None, None], surprise) - relative[..., None]
    surplus += problem.gamma * _expected_next(problem, relative)
    errors = jnp.where(problem.live, _gathered(len(weights), solved.occupancy, surplus), 0)
    constraints = (problem.pi * weights / solved.mass[..., None]).sum()
    constraints += (pi * anchored(frozen_weights, errors)).sum()
    # The large constant in V meets Σₛ dₜ = γᵗ in closed form, not as a rounded sum.
    discounts = jnp.cumprod(jnp.full_like(level, gamma).at[0].set(1))
    constraints += (problem.gamma - gamma) * (discounts * _later(level)).sum()
    return level[0] + total(problem.initial * relative[0]) + constraints


def _gathered(policies: int, occupancy: Array, tables: Array) -> Array:
    weighted = occupancy[..., None] * tables
    return weighted if policies > 1 else weighted.sum(0, keepdims=True)


def _expected_next(problem: Problem, values: Array) -> Array:
    return jax.vmap(times, (None, 0))(problem.transitions, _later(values))


def _later(by_time: Array) -> Array:
    return jnp.concatenate([by_time[1:], jnp.zeros_like(by_time[:1])])

"""The derivatives of an evaluation under `Discounted`, `Average` and `Total`.

The solvers are never differentiated. If x₀ solves A x = b at the present inputs, then at any inputs
x = x₀ + A⁻¹(b − A x₀). Differentiating that needs only linear solves, so it holds to any order and
in both modes.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg.evaluation._careful import solve_carefully
from jaxpg.evaluation._criteria import Average, Criterion, Discounted, Total
from jaxpg.evaluation._problem import Problem, Solved, Table, prepare
from jaxpg.linalg import _deflated
from jaxpg.linalg._batching import redo_where
from jaxpg.linalg._derivatives import anchored, hold, known, variation
from jaxpg.linalg._grounded import Vector
from jaxpg.linalg._products import mixture, one_largest, total
from jaxpg.linalg._resolvent import Potential, Unknowns, cancellation_limit, resolvent, subtracted
from jaxpg.models._tables import normalised_rows

# A⁻¹, and its transpose as a map from a start to the occupancy and the transient visits.
Solves = tuple[Callable[[Unknowns], Unknowns], Callable[[Vector], tuple[Vector, Any]]]


class _Held(NamedTuple):
    """What the Lagrangian's first derivative takes as constant."""

    solved: Solved
    x: Unknowns
    pi: Table
    complement: Array
    surprise: Table | None  # because Σ π ∇log π = 0


def with_derivatives(kind: type[Criterion], given: Problem, solved: Solved) -> Solved:
    names = ["objective", "values", "advantages", "occupancy", "mass"]
    names += ["rate", "transient_visits", "gain_advantages"] * (kind is Average)
    fields = {name: getattr(solved, name) for name in names}
    fields["q_changes"] = 0 * solved.advantages
    return solved._replace(**known(partial(_attached, kind), fields, given, solved))


def _attached(kind: type[Criterion], given: Problem, frozen: Solved) -> dict[str, Array]:
    problem, mass, _ = prepare(given)
    problem = problem._replace(transitions=normalised_rows(problem.transitions, problem.mask)[0])
    solve, visit = (sparse_solves if problem.is_sparse else _dense_solves)(kind, problem, frozen)
    surprise = problem.surprise()
    x = _moved(solve, problem, frozen, _solution(kind, given, problem, frozen), surprise)
    advantages, gain_advantages = _advantages(problem, frozen, x, surprise)
    occupancy, transient_visits = visit(problem.initial)
    values = x.relative.values if x.values is None else x.values
    expressions = {"values": values, "occupancy": occupancy, "mass": mass}
    expressions["advantages"] = problem.centred(advantages)
    q_values = _returns(problem, x, None)[0] + (problem.gamma * values)[:, None]
    if kind is Average:
        q_values -= x.gain.values[:, None]
        expressions |= {"rate": x.gain.values, "transient_visits": transient_visits}
        expressions["gain_advantages"] = problem.centred(gain_advantages)
    fields = {name: anchored(getattr(frozen, name), x) for name, x in expressions.items()}

    held = _Held(frozen._replace(**fields), x, problem.pi, problem.complement, surprise)
    unconditioned = problem._replace(pi=jnp.where(problem.live, given.pi, 0))
    objective = anchored(frozen.objective, _lagrangian(frozen, *hold(unconditioned, held)))
    return fields | {"objective": objective, "q_changes": variation(q_values)}


def _solution(kind: type[Criterion], given: Problem, problem: Problem, solved: Solved) -> Unknowns:
    """x₀. Its differences are dead code unless P, μ or γ is differentiated."""
    relative, gain = Potential(solved.relative), Potential(solved.rate)
    if not problem.is_sparse:
        given, problem = lax.stop_gradient((given, problem))
        relative, gain = subtracted(solved.relative), subtracted(solved.rate)
        steps = relative._replace(gaps=-abs(relative.gaps)).step_changes(problem.transitions)
        sizes = problem.average(abs(problem.rewards - solved.rate[:, None]) + steps)
        lost = (abs(solved.relative) > cancellation_limit(sizes.dtype) * sizes).any()
        plain = (relative.gaps, gain.gaps if kind is Average else None)
        needed = solved.ok & (lost | (solved.rate != solved.rate[0]).any())
        careful, nbytes = partial(_careful_gaps, kind), 4 * given.transitions.nbytes
        gaps, gain_gaps = redo_where(needed, careful, (given,), plain, nbytes)
        relative, gain = relative._replace(gaps=gaps), gain._replace(gaps=gain_gaps)
    values = jnp.where(problem.terminal, 0, solved.values) if kind is Discounted else None
    return Unknowns(relative, gain if kind is Average else None, values)


@jax.jit(static_argnums=0)
def _careful_gaps(kind: type[Criterion], given: Problem) -> tuple[Array, Array | None]:
    solved = solve_carefully(kind, given)
    return solved.gaps, solved.gain_gaps


def _returns(problem: Problem, x: Unknowns, surprise: Table | None) -> tuple[Table, Any]:
    """R + γ(P V − V) and P g − g: the advantages, up to a constant in each state."""
    returns = problem.payoffs(0.0, surprise)
    returns += problem.gamma * x.relative.step_changes(problem.transitions)
    gains = x.gain and jnp.where(problem.live, x.gain.step_changes(problem.transitions), 0)
    return jnp.where(problem.live, returns, 0), gains


def _advantages(
    problem: Problem, solved: Solved, x: Unknowns, surprise: Table | None
) -> tuple[Table, Any]:
    """`_returns`, with the constants that make them average to zero at the present inputs."""
    values = (solved.advantages, solved.gain_advantages)
    return jax.tree.map(anchored, values, _returns(problem, x, surprise))


def _moved(
    solve: Callable[[Unknowns], Unknowns],
    problem: Problem,
    solved: Solved,
    start: Unknowns,
    surprise: Table | None,
) -> Unknowns:
    """x₀ + A⁻¹(b − A x₀)."""
    tables = _advantages(problem, solved, start, surprise)
    error, gain_error = jax.tree.map(lambda table: variation(problem.average(table)), tables)
    leak, potential = variation(problem.complement), partial(subtracted, sparse=problem.is_sparse)
    errors = Unknowns(
        jax.tree.map(lambda e, x: e - leak * x, potential(error), start.relative),
        start.gain and potential(gain_error),
        None if start.values is None else error - leak * start.values,
    )
    x = jax.tree.map(anchored, start, solve(errors))
    if x.gain is None:
        return x
    # The bias has mean zero in each closed class.
    means = solve(Unknowns(x.relative, potential(jnp.zeros_like(error)))).gain
    return x._replace(
        relative=jax.tree.map(operator.sub, x.relative, jax.tree.map(variation, means))
    )


def _lagrangian(frozen: Solved, problem: Problem, held: _Held) -> Array:
    """The objective plus the Bellman equations, weighted by the solution of their transpose."""
    solved, x = held.solved, held.x
    returns, gains = _returns(problem, x, held.surprise)
    objective = _objective(problem.initial, x)
    if x.gain is not None:
        returns -= x.gain.values[:, None]
    if x.values is not None:
        # The large constant in V meets Σ d = 1 / (1 − γ) in closed form, not as a rounded sum.
        home = frozen.occupancy.argmax()
        level, relative = x.values[home], x.relative.measured_from(home)
        returns -= (problem.complement * relative + held.complement * level)[:, None]
        objective += level * (held.complement - problem.complement) / held.complement

    def term(visits: Vector, advantages: Table, errors: Table) -> Array:
        return total(
            visits * (problem.average(advantages) / solved.mass + total(held.pi * errors, 1))
        )

    objective += term(solved.occupancy, solved.advantages, anchored(frozen.advantages, returns))
    if x.gain is None:
        return objective
    gains = anchored(frozen.gain_advantages, gains)
    return objective + term(solved.transient_visits, solved.gain_advantages, gains)


def _objective(start: Vector, x: Unknowns) -> Array:
    """μ·V or μ·g. The start keeps its sum, so a change in it meets only differences."""
    worth, fixed = x.gain or x.relative, lax.stop_gradient(start)
    gaps = worth.measured_from(fixed.argmax())
    return total(fixed * (worth.values if x.values is None else x.values) + variation(start) * gaps)


def grounding(kind: type[Criterion], solved: Solved) -> Array:
    """The states from which values are measured: one in each closed class, or the most visited."""
    if kind is Total:
        return solved.recurrent
    likeliest = one_largest(lax.stop_gradient(solved.occupancy))
    if kind is Discounted:
        return likeliest
    return jnp.where(solved.reference.any(), solved.reference, likeliest)


def _moves(problem: Problem, solved: Solved) -> Any:
    """γP_π, stopped where the episode has ended."""
    kept = problem.gamma if solved.recurrent is None else ~solved.recurrent[:, None]
    return mixture(kept * problem.pi, problem.transitions)


def _dense_solves(kind: type[Criterion], problem: Problem, solved: Solved) -> Solves:
    solve = resolvent(_moves(problem, solved), problem.complement, grounding(kind, solved))

    def visit(start: Vector) -> tuple[Vector, Any]:
        def objective(rewards: Vector, gain_errors: Vector) -> Array:
            gain = subtracted(gain_errors) if kind is Average else None
            x = solve(Unknowns(subtracted(rewards), gain, rewards if kind is Discounted else None))
            return _objective(start, x)

        zeros = jnp.zeros_like(start)
        return jax.grad(objective, (0, 1))(zeros, zeros)

    return solve, visit


def sparse_solves(kind: type[Criterion], problem: Problem, solved: Solved) -> Solves:
    ended = False if solved.recurrent is None else solved.recurrent
    deflation = solved.deflation
    if kind is Discounted:
        deflation = deflation._replace(lift=problem.gamma)  # it must follow γ
    chain = _deflated.differentiable(_moves(problem, solved), deflation)

    def solve(right: Unknowns) -> Unknowns:
        rewards = jnp.where(ended, 0, right.relative.values)
        if kind is Total:
            return Unknowns(Potential(chain.accumulate(rewards)))
        rate = chain.rate(rewards)
        if kind is Average:
            rate += chain.accumulate(right.gain.values)
        relative = Potential(chain.accumulate(rewards - rate))
        if kind is Average:
            return Unknowns(relative, Potential(rate))
        # The two right sides differ by a constant.
        home = deflation.homes
        level = (rate + right.values[home] - rewards[home]) / problem.complement
        return Unknowns(relative, values=level + relative.values)

    def visit(start: Vector) -> tuple[Vector, Any]:
        if kind is Total:
            return jnp.where(ended, 0, chain.visits(start)), None
        if kind is Discounted:
            # The slowest mode is 1 / (1 − γ) times the rest, so it gets a solve of its own.
            slowest = chain.visits(problem.gamma * (jnp.arange(len(start)) == deflation.homes))
            return chain.visits(start) + slowest / problem.complement, None
        counted = (solved.transient_visits > 0) | (solved.gain_advantages != 0).any(1)
        return chain.share(start, problem.complement), counted * chain.visits(start)

    return solve, visit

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
from jaxpg.linalg._derivatives import anchored, hold, variation
from jaxpg.linalg._grounded import Vector
from jaxpg.linalg._products import mixture, one_largest, total
from jaxpg.linalg._resolvent import Potential, Unknowns, cancellation_limit, resolvent, subtracted
from jaxpg.models._tables import normalised_rows


class _Held(NamedTuple):
    """What the Lagrangian's first derivative takes as constant."""

    solved: Solved
    x: Unknowns
    pi: Table
    complement: Array
    surprise: Table | None  # because Σ π ∇log π = 0


def with_derivatives(kind: type[Criterion], given: Problem, solved: Solved) -> Solved:
    problem, mass, _ = prepare(given)
    transitions = normalised_rows(problem.transitions, problem.mask)[0]
    # The likeliest action takes up what the others gain, which is accurate however small they are.
    pi = lax.stop_gradient(problem.pi)
    likeliest = one_largest(pi, 1)
    others = jnp.where(likeliest, 0, problem.pi)
    pi = anchored(pi, others - likeliest * total(others, 1)[:, None])
    problem = problem._replace(transitions=transitions, pi=pi)

    surprise, start = problem.surprise(), _solution(kind, given, problem, solved)
    solve, visit = linear_solves(kind, problem, solved)
    x = _moved(solve, problem, solved, start, surprise)
    advantages, gain_advantages = _advantages(problem, solved, x, surprise)
    occupancy, transient_visits = visit(problem.initial)
    values = anchored(solved.values, x.relative.values if x.values is None else x.values)
    # Taking the entropy bonus out of the advantages would cancel the digits of a small change.
    q_values = _returns(problem, x, None)[0] + (problem.gamma * values)[:, None]
    frozen, solved = (
        solved,
        solved._replace(
            values=values,
            q_values=q_values - x.gain.values[:, None] if x.gain else q_values,
            occupancy=anchored(solved.occupancy, occupancy),
            mass=anchored(solved.mass, mass),
            advantages=anchored(solved.advantages, problem.centred(advantages)),
        ),
    )
    if kind is Average:
        solved = solved._replace(
            rate=x.gain.values,
            transient_visits=anchored(solved.transient_visits, transient_visits),
            gain_advantages=anchored(solved.gain_advantages, problem.centred(gain_advantages)),
        )
    unconditioned = problem._replace(pi=jnp.where(problem.live, given.pi, 0))
    lagrangian = _lagrangian(
        frozen, *hold(unconditioned, _Held(solved, x, pi, problem.complement, surprise))
    )
    return solved._replace(objective=anchored(solved.objective, lagrangian))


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
    known = (solved.advantages, solved.gain_advantages)
    return jax.tree.map(anchored, known, _returns(problem, x, surprise))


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


def linear_solves(
    kind: type[Criterion], problem: Problem, solved: Solved
) -> tuple[Callable[[Unknowns], Unknowns], Callable[[Vector], tuple[Vector, Any]]]:
    """A⁻¹, and its transpose as a map from a start to the occupancy and the transient visits."""
    ended = solved.recurrent if kind is Total else jnp.zeros_like(problem.terminal)
    moves = mixture(problem.gamma * ~ended[:, None] * problem.pi, problem.transitions)
    if problem.is_sparse:
        return _by_iteration(kind, problem, solved, moves, ended)
    reference = ended if kind is Total else one_largest(lax.stop_gradient(solved.occupancy))
    if kind is Average:
        reference = jnp.where(solved.reference.any(), solved.reference, reference)
    solve = resolvent(moves, problem.complement, reference)

    def visit(start: Vector) -> tuple[Vector, Any]:
        def objective(rewards: Vector, gain_errors: Vector) -> Array:
            gain = subtracted(gain_errors) if kind is Average else None
            x = solve(Unknowns(subtracted(rewards), gain, rewards if kind is Discounted else None))
            return _objective(start, x)

        zeros = jnp.zeros_like(start)
        return jax.grad(objective, (0, 1))(zeros, zeros)

    return solve, visit


def _by_iteration(
    kind: type[Criterion], problem: Problem, solved: Solved, moves: Any, ended: Array
) -> tuple[Callable[[Unknowns], Unknowns], Callable[[Vector], tuple[Vector, Any]]]:
    deflation = solved.deflation
    if kind is Discounted:
        deflation = deflation._replace(lift=problem.gamma)  # it must follow γ
    chain = _deflated.differentiable(moves, deflation)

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
            # A change in the start has no part in the slowest mode, which is 1 / (1 − γ) as large.
            share = chain.share(lax.stop_gradient(start), problem.complement)
            return share / problem.complement + chain.visits(variation(start)), None
        counted = (solved.transient_visits > 0) | (solved.gain_advantages != 0).any(1)
        return chain.share(start, problem.complement), counted * chain.visits(start)

    return solve, visit

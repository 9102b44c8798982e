"""Evaluation under `Discounted`, `Average` and `Total`: solve once, then attach derivatives.

The solvers are never differentiated. Derivatives come from the equations that their answer
satisfies, by the rules of a linear solve, so they hold to any order and in both modes.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg.evaluation._careful import solve_carefully
from jaxpg.evaluation._criteria import Average, Criterion, Discounted, Total
from jaxpg.evaluation._fast import solve_fast
from jaxpg.evaluation._iterative import Hint, solve_iteratively
from jaxpg.evaluation._problem import Problem, Solved, Table, prepare
from jaxpg.linalg import _deflated
from jaxpg.linalg._batching import in_chunks, redo_where
from jaxpg.linalg._derivatives import anchored, hold, variation
from jaxpg.linalg._grounded import Grounded, Vector, differentiable, from_counts
from jaxpg.linalg._inverse import visit_counts
from jaxpg.linalg._products import mixture, one_largest, times, total
from jaxpg.models._tables import normalised_rows


def solve_stationary(kind: type[Criterion], given: Problem) -> Solved:
    return _with_derivatives(kind, given, solve_frozen(kind, lax.stop_gradient(given)))


def solve_frozen(kind: type[Criterion], given: Problem, hint: Hint | None = None) -> Solved:
    """The choice among the solvers. Not differentiable.

    A dense model is solved fast, and carefully again where that was not accurate enough.
    """
    if given.is_sparse:
        return in_chunks(partial(solve_iteratively, kind), given.transitions.nbytes)(given, hint)
    solved, valid = solve_fast(kind, given)

    def careful(given: Problem) -> Solved:
        return solve_carefully(kind, given)._replace(gaps=None, gain_gaps=None)

    return redo_where(valid & ~solved.ok, careful, (given,), solved, 4 * given.transitions.nbytes)


class _Unknowns(NamedTuple):
    """What the objective is stationary in."""

    rate: Vector
    relative: Vector
    occupancy: Vector
    transient_visits: Any  # None unless Average
    mass: Vector  # stationary because it only scales an equation
    surprise: Table | None  # stationary because Σ π ∇log π = 0


def _with_derivatives(kind: type[Criterion], given: Problem, solved: Solved) -> Solved:
    problem, mass, _ = prepare(given)
    problem = problem._replace(transitions=normalised_rows(problem.transitions, problem.mask)[0])
    unknowns = _Unknowns(
        solved.rate,
        solved.relative,
        solved.occupancy,
        solved.transient_visits,
        anchored(solved.mass, mass),
        problem.surprise(),
    )
    unknowns = _follow_inputs(kind, problem, solved, unknowns)
    advantages, gain_advantages = _advantages(problem, solved, unknowns)
    unconditioned = problem._replace(pi=jnp.where(problem.live, given.pi, 0))
    lagrangian = _lagrangian(kind, solved, *hold(unconditioned, unknowns))
    return solved._replace(
        objective=anchored(solved.objective, lagrangian),
        values=anchored(solved.values, _level(kind, problem, unknowns) + unknowns.relative),
        rate=unknowns.rate,
        relative=unknowns.relative,
        occupancy=unknowns.occupancy,
        transient_visits=unknowns.transient_visits,
        mass=unknowns.mass,
        advantages=advantages,
        gain_advantages=gain_advantages,
    )


def _advantages(problem: Problem, solved: Solved, x: _Unknowns) -> tuple[Table, Table | None]:
    """The terms of the Bellman equations, which average to zero under π at the solution."""

    def change(values: Vector) -> Table:
        return problem.gamma * times(problem.transitions, values) - values[:, None]

    surplus = problem.payoffs(x.rate[:, None], x.surprise) + change(x.relative)
    advantages = anchored(solved.advantages, jnp.where(problem.live, surplus, 0))
    if solved.gain_advantages is None:
        return advantages, None
    return advantages, anchored(solved.gain_advantages, jnp.where(problem.live, change(x.rate), 0))


def _lagrangian(kind: type[Criterion], solved: Solved, problem: Problem, x: _Unknowns) -> Array:
    """The objective plus the Bellman equations, weighted by the solution of their transpose."""
    advantages, gain_advantages = _advantages(problem, solved, x)
    constraints = total(x.occupancy / x.mass * problem.average(advantages))
    if gain_advantages is not None:
        constraints += total(x.transient_visits / x.mass * problem.average(gain_advantages))
        return total(problem.initial * x.rate) + constraints
    return _level(kind, problem, x) + total(problem.initial * x.relative) + constraints


def _level(kind: type[Criterion], problem: Problem, x: _Unknowns) -> Any:
    return x.rate[0] / problem.complement if kind is Discounted else 0


def _follow_inputs(
    kind: type[Criterion], problem: Problem, solved: Solved, x: _Unknowns
) -> _Unknowns:
    """Let the unknowns move with the inputs, by solving for what their residuals become."""
    grounded = _ground(kind, problem, solved)
    advantages, gain_advantages = _advantages(problem, solved, x)
    error = variation(problem.average(advantages))
    if solved.recurrent is not None:
        visits = jnp.where(solved.recurrent, 0, grounded.visits(problem.initial))
        return x._replace(
            relative=anchored(
                x.relative, grounded.accumulate(jnp.where(solved.recurrent, 0, error))
            ),
            occupancy=anchored(x.occupancy, visits),
        )
    rate = grounded.rate(error)
    share = grounded.share(problem.initial, problem.complement)
    if gain_advantages is None:
        return x._replace(
            rate=anchored(x.rate, rate),
            relative=anchored(x.relative, grounded.accumulate(error - rate)),
            occupancy=anchored(x.occupancy, share / problem.complement),
        )
    rate += grounded.accumulate(variation(problem.average(gain_advantages)))
    counted = (solved.transient_visits > 0) | (solved.gain_advantages != 0).any(1)
    relative = x.relative + grounded.accumulate(error - rate)
    return x._replace(
        rate=anchored(x.rate, rate),
        relative=anchored(x.relative, relative - grounded.rate(relative)),
        occupancy=anchored(x.occupancy, share),
        transient_visits=anchored(x.transient_visits, counted * grounded.visits(problem.initial)),
    )


def _ground(
    kind: type[Criterion], problem: Problem, solved: Solved
) -> Grounded | _deflated.Deflated:
    if problem.is_sparse:
        kept = problem.gamma if solved.recurrent is None else ~solved.recurrent[:, None]
        moves = mixture(kept * problem.pi, problem.transitions)
        deflation = solved.deflation
        if kind is Discounted:
            deflation = deflation._replace(lift=problem.gamma)  # it must follow γ
        return _deflated.differentiable(moves, deflation)
    reference = one_largest(solved.occupancy)
    if kind is Total:
        reference = solved.reference
    elif kind is Average:
        reference = jnp.where(solved.reference.any(), solved.reference, reference)
    moves = problem.gamma * mixture(problem.pi, problem.transitions)
    frozen = lax.stop_gradient((moves, problem.complement + reference))
    counts = in_chunks(visit_counts, moves.nbytes)(*frozen)
    grounded = from_counts(counts, reference, several_classes=kind is Average)
    return differentiable(grounded, moves, problem.complement)

"""Evaluation of large sparse models. `ok` says whether the bound on the error is small enough.

The error of each solve is at most its residual times the norm of the inverse. That norm is at most
1 / (1 − γ), or the longest expected stay under `Total`. Where neither serves, it is estimated.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpg.evaluation._criteria import Average, Criterion, Discounted, Total
from jaxpg.evaluation._problem import Problem, Solved, Table, prepare
from jaxpg.evaluation._residual import relative_residual
from jaxpg.linalg._banded import Chain, for_iteration
from jaxpg.linalg._batching import redo_where
from jaxpg.linalg._deflated import (
    Deflation,
    error_limit,
    estimated_condition,
    longest_stay,
    solve_backward,
    solve_forward,
    solve_share,
)
from jaxpg.linalg._derivatives import poison
from jaxpg.linalg._graph import Classes, closed_classes, possible_steps, reached_from, reaching
from jaxpg.linalg._grounded import Vector
from jaxpg.linalg._iteration import ROUNDING, TARGET, Iterate, scattered
from jaxpg.linalg._products import common_part, largest, numbering, times
from jaxpg.linalg._scatter import add_at
from jaxpg.linalg._sparse import SparseRows
from jaxpg.models._tables import normalised_rows


class Hint(NamedTuple):
    """What policy iteration knows. It needs no occupancy, so that is left out where it can be."""

    relative: Vector  # a guess
    actions: Array | None  # if the policy is deterministic


def solve_iteratively(kind: type[Criterion], given: Problem, hint: Hint | None = None) -> Solved:
    problem, mass, valid = prepare(given)
    rows, stochastic = normalised_rows(problem.transitions, problem.mask)
    problem = problem._replace(transitions=rows)
    method = {Discounted: _discounted, Average: _average, Total: _total}[kind]
    guess, actions = hint or (None, None)
    chain = rows.mixture(problem.pi) if actions is None else rows.chosen(actions)
    solved = method(problem, chain, guess)
    finite = jnp.isfinite(solved.objective + solved.advantages.sum())
    solved = solved._replace(mass=mass, ok=solved.ok & valid & stochastic & finite)
    return solved._replace(residual=relative_residual(kind, problem, solved))


def _discounted(problem: Problem, chain: SparseRows, guess: Vector | None) -> Solved:
    start, complement = problem.initial, problem.complement
    moves = _moves(chain, problem.gamma)
    # Measured from a terminal state, the values are V itself, and no rate is divided by 1 − γ.
    home, ends = jnp.argmax(problem.terminal).astype(jnp.int32), problem.terminal.any()
    deflation = Deflation(home, problem.gamma)
    shift = jnp.where(ends, 0, common_part(problem.earned()))
    payoffs = problem.payoffs(shift, problem.surprise())
    rewards = problem.average(payoffs)
    if guess is not None:
        backed_up = rewards + moves @ guess
        guess = guess - guess[home] + backed_up[home] - problem.gamma * guess[home]
    backward = solve_backward(moves, deflation, rewards, guess)
    rate = deflation.times(backward.solution)
    forward = Iterate(start, 0 * rate)
    if guess is None:
        entry = Deflation(jnp.argmax(start), problem.gamma)
        forward = solve_share(moves, entry, complement * start, start)
    share = jnp.maximum(forward.solution, 0)
    occupancy = share / share.sum() / complement

    solved = _assemble(problem, payoffs, backward.solution, shift + rate, occupancy)
    values = solved.rate / complement + solved.relative
    residual, eps = _worst(backward, forward), jnp.finfo(start.dtype).eps
    unclear, nbytes = residual > error_limit(start.dtype) * complement, chain.nbytes
    arguments = (moves, deflation, scattered(start))
    estimate = redo_where(unclear, estimated_condition, arguments, 1 / complement, nbytes)
    condition = jnp.minimum(estimate, 1 / complement)
    size = (abs(rewards) + abs(backward.solution)).max()
    drift = (backward.residual + eps) * size * jnp.where(ends, condition, 1 / complement)
    ok = _is_accurate(residual, condition)
    ok &= drift <= error_limit(start.dtype) * jnp.maximum(abs(values).max(), size)
    noise = _noise(solved, backward.residual)
    return solved._replace(values=values, noise=noise, deflation=deflation, ok=ok)


def _average(problem: Problem, chain: SparseRows, _guess: Vector | None) -> Solved:
    classes = closed_classes(possible_steps(problem.transitions, problem.pi > 0))
    moves, start = for_iteration(chain), problem.initial
    recurrent, several = classes.recurrent, classes.reference.sum() > 1
    # With one class, the states outside it share its gain, and the later solves take no step.
    # But an absorbing state is kept apart, so that its gain has none of their rounding.
    together = ~several & (recurrent.sum() > 1)
    deflation = _class_deflation(classes, (recurrent | together).astype(start.dtype))
    solves: list[Iterate] = []

    def hope() -> Array:
        """NaN once anything has failed, which makes the solves after it stop at once."""
        return poison(jnp.stack([classes.ok, *(x.converged for x in solves)]).all(), start.dtype)

    def solve(right: Vector) -> Vector:
        solves.append(solve_backward(moves, deflation, hope() * right))
        return solves[-1].solution

    def spread(totals: Vector) -> tuple[Array, Vector]:
        """One class's rate, and each state's difference from it."""
        first = totals[jnp.argmax(classes.reference)]
        return first, solve(deflation.times(totals - first))

    shift = common_part(problem.earned())
    rewards = problem.average(problem.payoffs(shift, problem.surprise()))
    relative = solve(rewards)
    base, gains = spread(relative)
    relative -= solve((1 - deflation.lift) * (base + gains))

    passing = solve_forward(_moves(chain, ~recurrent), None, hope() * several * start)
    arrivals = jnp.where(several, recurrent * passing.solution, classes.reference)
    masses = add_at(len(start), deflation.homes, arrivals, 1.0)
    # Starting evenly puts every state of a periodic class in step.
    even = _rescaled(recurrent.astype(start.dtype), deflation, masses)
    forward = solve_share(moves, deflation, 0 * start, hope() * even)
    solves += [passing, forward]
    share = _rescaled(recurrent * jnp.maximum(forward.solution, 0), deflation, masses)
    relative -= jnp.where(several, sum(spread(solve(several * relative))), (share * relative).sum())

    payoffs = problem.payoffs(shift, problem.surprise()) - (base + gains)[:, None]
    solved = _assemble(problem, payoffs, relative, shift + base + gains, share)
    residual = _worst(*solves)
    condition = estimated_condition(moves, deflation, hope() * scattered(start))
    noise = _noise(solved, residual)
    crossings = times(problem.transitions, gains) - gains[:, None]
    return solved._replace(
        noise=noise,
        deflation=deflation,
        # Sampling cuts cycles at these, so they must not be rare.
        reference=_most_visited(recurrent, deflation.homes, share),
        transient_visits=jnp.where(recurrent, 0, jnp.maximum(passing.solution, 0)),
        gain_advantages=problem.centred(crossings),
        gain_noise=jnp.broadcast_to(several * condition**0.5 * noise[:, None], crossings.shape),
        ok=classes.ok & _is_accurate(residual, condition),
    )


def _total(problem: Problem, chain: SparseRows, guess: Vector | None) -> Solved:
    graph, start = possible_steps(problem.transitions, problem.pi > 0), problem.initial
    classes, payoffs = closed_classes(graph), problem.payoffs(0.0, problem.surprise())
    recurrent, rewards = classes.recurrent, problem.average(payoffs)
    moves, zeros = _moves(chain, ~recurrent), jnp.zeros_like(start)
    guess = None if guess is None else jnp.where(recurrent, 0, guess)
    backward = solve_backward(moves, None, jnp.where(recurrent, 0, rewards), guess)
    forward = solve_forward(moves, None, start) if guess is None else Iterate(zeros, zeros[0])
    visits = jnp.where(recurrent, 0, jnp.maximum(forward.solution, 0))
    # The finite part stops at closed classes. Actions that π never takes there keep their reward.
    finite_payoffs = jnp.where(recurrent[:, None], payoffs - rewards[:, None], payoffs)
    solved = _assemble(problem, finite_payoffs, backward.solution, zeros, visits)

    sizes = recurrent * problem.average(abs(payoffs))
    may_rise, may_fall, decided = _signs_of_gains(chain, classes, rewards, sizes)
    paying, searches = may_rise | may_fall, [reaching(graph, x) for x in (may_rise, may_fall)]
    searches.append(reached_from(graph, (start > 0) & (sizes > 0).any()))
    (rises, falls, entered), finished = zip(*searches, strict=True)

    residual, condition = _worst(backward, forward), longest_stay(moves, start)
    ok = classes.ok & jnp.stack(finished).all() & decided
    return solved._replace(
        noise=_noise(solved, residual),
        reference=classes.reference,
        recurrent=recurrent,
        smooth=~(entered & (sizes > 0)).any(),
        endless_values=jnp.where(rises, jnp.inf, zeros) - jnp.where(falls, jnp.inf, zeros),
        endless_visits=jnp.where(paying & entered, jnp.inf, zeros),
        ok=ok & _is_accurate(residual, condition),
    )


def _signs_of_gains(
    chain: SparseRows, classes: Classes, rewards: Vector, sizes: Vector
) -> tuple[Array, Array, Array]:
    """The closed classes whose total may rise without end, those where it may fall, and success."""
    deflation = _class_deflation(classes, classes.recurrent.astype(rewards.dtype))
    rounding = 4 * jnp.finfo(rewards.dtype).eps

    def anywhere(flags: Array) -> Array:
        return deflation.times(deflation.left_times(flags.astype(rewards.dtype))) > 0

    # Only rewards of both signs call for the gain, which is right to within the residual.
    earns, pays = (anywhere(sign * rewards > -rounding * sizes) for sign in (1, -1))
    paying = anywhere(rewards != 0)
    mixed = paying & earns & pays
    cycles = solve_backward(_moves(chain, classes.recurrent), deflation, mixed * rewards)
    gains = deflation.times(cycles.solution)
    doubt = (cycles.residual + rounding) * (mixed * sizes + abs(cycles.solution)).max()
    may_rise, may_fall = earns & (gains >= -doubt), pays & (gains <= doubt)
    return paying & may_rise, paying & may_fall, cycles.converged


def _moves(chain: SparseRows, kept: Any) -> Chain:
    """`chain` with each row multiplied by `kept`."""
    return for_iteration(chain.with_weights(jnp.reshape(kept, (-1, 1)) * chain.weights))


def _class_deflation(classes: Classes, lift: Vector) -> Deflation:
    first = jnp.argmax(classes.reference).astype(jnp.int32)
    return Deflation(jnp.where(classes.recurrent, classes.homes, first), lift)


def _rescaled(weights: Vector, deflation: Deflation, masses: Vector) -> Vector:
    """`weights`, with the total of each class made its entry in `masses`."""
    totals = add_at(len(weights), deflation.homes, weights, weights.sum())
    return weights * (masses / jnp.where(totals > 0, totals, 1))[deflation.homes]


def _most_visited(recurrent: Array, homes: Array, share: Vector) -> Array:
    """True at the likeliest state of each closed class."""
    peaks = recurrent & (share == jax.ops.segment_max(share, homes, len(share))[homes])
    numbers = jnp.where(peaks, numbering(share), -1)
    return peaks & (numbers == jax.ops.segment_max(numbers, homes, len(share))[homes])


def _assemble(
    problem: Problem, payoffs: Table, relative: Vector, rate: Array, occupancy: Vector
) -> Solved:
    onward = jnp.where(problem.mask, times(problem.transitions, relative), 0)
    return Solved(
        objective=(occupancy * problem.earned()).sum(),
        values=relative,
        rate=jnp.broadcast_to(rate, relative.shape),
        relative=relative,
        advantages=problem.centred(payoffs + problem.gamma * onward),
        occupancy=occupancy,
        magnitude=jnp.full_like(relative, largest(problem.average(abs(payoffs)) + abs(relative))),
        mass=jnp.ones_like(relative),
        ok=jnp.array(True),
    )


def _worst(*solves: Iterate) -> Array:
    """The largest residual, with the rounding of measuring it."""
    residual = reduce(jnp.maximum, (solve.residual for solve in solves))
    return residual + jnp.finfo(residual.dtype).eps


def _noise(solved: Solved, residual: Array) -> Vector:
    """Rounding and the residual. Errors beyond them are smooth, so they barely move advantages."""
    return solved.magnitude * (1 + residual / jnp.finfo(residual.dtype).eps / TARGET)


def _is_accurate(residual: Array, condition: Any) -> Array:
    converged = residual <= (ROUNDING + 1) * jnp.finfo(residual.dtype).eps
    return converged & (residual * condition <= error_limit(residual.dtype))

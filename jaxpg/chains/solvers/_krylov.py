"""Sweeps and BiCGStab on a deflated sparse chain. Its `state` is the deflation.

The error of each solve is at most its residual times the norm of the inverse. That norm is at most
1 / (1 − γ), or the longest expected stay among transient states. Otherwise it is estimated.
"""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpg._status import Status, status_unless
from jaxpg._xla.batching import redo_where
from jaxpg._xla.chunks import Chunks
from jaxpg._xla.products import common_part, iota, matvec, max_over
from jaxpg._xla.scatter import add_at
from jaxpg._xla.tangents import nan_unless
from jaxpg.chains._deflated import (
    Deflation,
    error_limit,
    estimated_condition,
    longest_stay,
    solve_backward,
    solve_distribution,
    solve_forward,
    sparse_resolvent,
)
from jaxpg.chains._diagonals import SparseChain, for_iteration
from jaxpg.chains._graph import Classes, closed_classes, possible_steps, reached_from, reaching
from jaxpg.chains._grounded import Vector
from jaxpg.chains._iteration import ROUNDING, TARGET, Iterate, scattered
from jaxpg.chains._potential import Unknowns
from jaxpg.chains._problem import Problem
from jaxpg.chains._resolvent import Resolvent
from jaxpg.chains._sparse import SparseRows
from jaxpg.chains._transitions import Table
from jaxpg.chains.solvers._base import (
    ChainSolution,
    ChainSolver,
    ClosedClasses,
    Grounding,
    RecurrentClasses,
    if_finite,
)


class Krylov(ChainSolver):
    is_iterative = True

    def discounted(self, problem: Problem) -> ChainSolution:
        start, one_minus_gamma = problem.initial, problem.one_minus_gamma
        chain, guess = _chain_and_guess(problem)
        moves = _moves(chain, problem.gamma)
        # Measured from a terminal state, the values are V itself, and no gain is divided by 1 − γ.
        home, ends = jnp.argmax(problem.terminal).astype(jnp.int32), problem.terminal.any()
        deflation = Deflation(home, problem.gamma)
        offset = jnp.where(ends, 0, common_part(problem.r_pi()))
        rewards = problem.soft_rewards(offset)
        r_pi = problem.mean(rewards)
        if guess is not None:
            backed_up = r_pi + moves @ guess
            guess = guess - guess[home] + backed_up[home] - problem.gamma * guess[home]
        backward = solve_backward(moves, deflation, r_pi, guess)
        relative, gain = backward.solution, offset + deflation.matvec(backward.solution)
        forward = Iterate(start, 0 * gain)
        if guess is None:
            entry = Deflation(jnp.argmax(start), problem.gamma)
            forward = solve_distribution(moves, entry, one_minus_gamma * start, start)
        shares = jnp.maximum(forward.solution, 0)
        occupancy, values = (
            shares / shares.sum() / one_minus_gamma,
            gain / one_minus_gamma + relative,
        )

        residual, eps = _worst(backward, forward), jnp.finfo(start.dtype).eps
        limit, bound = error_limit(start.dtype), 1 / one_minus_gamma
        unclear, arguments = (
            residual > limit * one_minus_gamma,
            (moves, deflation, scattered(start)),
        )
        condition = redo_where(unclear, estimated_condition, arguments, bound, chain.nbytes)
        condition, size = jnp.minimum(condition, bound), (abs(r_pi) + abs(relative)).max()
        drift = (backward.residual + eps) * size * jnp.where(ends, condition, bound)
        ok = _is_accurate(residual, condition)
        ok &= drift <= limit * jnp.maximum(abs(values).max(), size)
        found = _solution(problem, rewards, relative, occupancy, backward.residual, ok)
        gain = jnp.broadcast_to(gain, values.shape)
        return found._replace(offset=offset, gain=gain, values=values, state=deflation)

    def poisson(self, problem: Problem) -> tuple[ChainSolution, RecurrentClasses]:
        classes = closed_classes(possible_steps(problem.transitions, problem.pi > 0))
        chain, start = _chain_and_guess(problem)[0], problem.initial
        moves, recurrent, several = (
            for_iteration(chain),
            classes.recurrent,
            classes.reference.sum() > 1,
        )
        # With one class, the states outside it share its gain, and the later solves take no step.
        # But an absorbing state is kept apart, so that its gain has none of their rounding.
        together = ~several & (recurrent.sum() > 1)
        deflation = _class_deflation(classes, (recurrent | together).astype(start.dtype))
        solves: list[Iterate] = []

        def unless_failed(right: Vector) -> Vector:
            """NaN once anything has failed, which makes the solves after it stop at once."""
            ok = jnp.stack([classes.ok, *(x.converged for x in solves)]).all()
            return right * nan_unless(ok, start.dtype)

        def solve(right: Vector) -> Vector:
            solves.append(solve_backward(moves, deflation, unless_failed(right)))
            return solves[-1].solution

        def gains_of(solution: Vector) -> tuple[Array, Vector]:
            """One class's gain, and each state's difference from it."""
            first = solution[jnp.argmax(classes.reference)]
            return first, solve(deflation.matvec(solution - first))

        offset = common_part(problem.r_pi())
        rewards = problem.soft_rewards(offset)
        bias = solve(problem.mean(rewards))
        base, gains = gains_of(bias)
        bias -= solve((1 - deflation.lift) * (base + gains))

        entering = unless_failed(jnp.where(several, start, 0))
        passing = solve_forward(_moves(chain, ~recurrent), None, entering)
        arrivals = jnp.where(several, recurrent * passing.solution, classes.reference)
        masses = add_at(len(start), deflation.homes, arrivals, 1.0)
        # Starting evenly puts every state of a periodic class in step.
        even = _rescaled(recurrent.astype(start.dtype), deflation, masses)
        forward = solve_distribution(moves, deflation, 0 * start, unless_failed(even))
        solves += [passing, forward]
        occupancy = _rescaled(recurrent * jnp.maximum(forward.solution, 0), deflation, masses)
        bias -= jnp.where(several, sum(gains_of(solve(several * bias))), (occupancy * bias).sum())

        residual = _worst(*solves)
        condition = estimated_condition(moves, deflation, unless_failed(scattered(start)))
        ok = classes.ok & _is_accurate(residual, condition)
        found = _solution(problem, rewards - (base + gains)[:, None], bias, occupancy, residual, ok)
        changes = matvec(problem.transitions, gains) - gains[:, None]
        gain_error = several * condition**0.5 * found.error[:, None]
        found = found._replace(offset=offset, gain=offset + base + gains, state=deflation)
        return found, RecurrentClasses(
            # Sampling cuts cycles at these, so they must not be rare.
            reference=_most_visited(recurrent, deflation.homes, occupancy),
            labels=deflation.homes,
            transient_visits=jnp.where(recurrent, 0, jnp.maximum(passing.solution, 0)),
            gain_advantages=problem.centred(changes),
            gain_error=jnp.broadcast_to(gain_error, changes.shape),
        )

    def transient(self, problem: Problem) -> tuple[ChainSolution, ClosedClasses]:
        graph, start = possible_steps(problem.transitions, problem.pi > 0), problem.initial
        classes, rewards = closed_classes(graph), problem.soft_rewards()
        (chain, guess), recurrent = _chain_and_guess(problem), classes.recurrent
        moves, r_pi, zeros = _moves(chain, ~recurrent), problem.mean(rewards), jnp.zeros_like(start)
        guess = None if guess is None else jnp.where(recurrent, 0, guess)
        backward = solve_backward(moves, None, jnp.where(recurrent, 0, r_pi), guess)
        forward = solve_forward(moves, None, start) if guess is None else Iterate(zeros, zeros[0])
        visits = jnp.where(recurrent, 0, jnp.maximum(forward.solution, 0))

        sizes = recurrent * problem.mean(abs(rewards))
        *signs, decided = _signs_of_gains(chain, classes, r_pi, sizes)
        searches = [reaching(graph, states) for states in signs]
        searches.append(reached_from(graph, (start > 0) & (sizes > 0).any()))
        paths, finished = zip(*searches, strict=True)

        residual = _worst(backward, forward)
        ok = classes.ok & jnp.stack(finished).all() & decided
        ok &= _is_accurate(residual, longest_stay(moves, start))
        # A closed class that pays much must not widen the error of the other states.
        rewards = jnp.where(recurrent[:, None], rewards - r_pi[:, None], rewards)
        found = _solution(problem, rewards, backward.solution, visits, residual, ok)
        return found, ClosedClasses(recurrent, *paths)

    def chunks(self, problem: Problem) -> Chunks:
        return Chunks(problem.transitions.nbytes)

    def resolvent(self, problem: Problem, grounding: Grounding) -> Resolvent:
        deflation = grounding.state
        if deflation is not None and not deflation.homes.ndim:
            deflation = deflation._replace(lift=problem.gamma)  # it must follow γ
        moves = grounding.moves(problem)
        return sparse_resolvent(moves, problem.one_minus_gamma, deflation, grounding.stopped)

    def solve_unchecked(
        self, problem: Problem, grounding: Grounding, right: Unknowns
    ) -> tuple[Vector, Vector]:
        (relative, _), gain, values = self.resolvent(problem.normalised()[0], grounding).solve(
            right
        )
        if values is not None:
            return problem.one_minus_gamma * (values - relative), relative
        return 0 * relative if gain is None else gain.values, relative


def _chain_and_guess(problem: Problem) -> tuple[SparseRows, Vector | None]:
    (guess, actions), rows = problem.warm_start or (None, None), problem.transitions
    return rows.mixture(problem.pi) if actions is None else rows.chosen(actions), guess


def _solution(
    problem: Problem,
    rewards: Table,
    relative: Vector,
    occupancy: Vector,
    residual: Array,
    ok: Array,
) -> ChainSolution:
    """The solution for `rewards`, taken to have no offset or gain."""
    scale = jnp.full_like(relative, max_over(problem.mean(abs(rewards)) + abs(relative)))
    return ChainSolution(
        offset=0.0,
        gain=jnp.zeros_like(relative),
        relative=relative,
        values=relative,
        next_values=jnp.where(problem.mask, matvec(problem.transitions, relative), 0),
        occupancy=occupancy,
        scale=scale,
        # Errors beyond rounding and the residual are smooth, so they barely move advantages.
        error=scale * (1 + residual / jnp.finfo(residual.dtype).eps / TARGET),
        certify=if_finite(status_unless(ok, Status.NOT_CONVERGED), relative),
    )


def _signs_of_gains(
    chain: SparseRows, classes: Classes, rewards: Vector, sizes: Vector
) -> tuple[Array, Array, Array]:
    """The paying classes whose gain may be positive, those where it may be negative, success."""
    deflation = _class_deflation(classes, classes.recurrent.astype(rewards.dtype))
    rounding = 4 * jnp.finfo(rewards.dtype).eps

    def in_class(flags: Array) -> Array:
        return deflation.matvec(deflation.vecmat(flags.astype(rewards.dtype))) > 0

    # Only rewards of both signs call for the gain, which is right to within the residual.
    earns, costs = (in_class(sign * rewards > -rounding * sizes) for sign in (1, -1))
    paying = in_class(rewards != 0)
    mixed = paying & earns & costs
    cycles = solve_backward(_moves(chain, classes.recurrent), deflation, mixed * rewards)
    gains = deflation.matvec(cycles.solution)
    error = (cycles.residual + rounding) * (mixed * sizes + abs(cycles.solution)).max()
    return paying & earns & (gains >= -error), paying & costs & (gains <= error), cycles.converged


def _moves(chain: SparseRows, kept: Any) -> SparseChain:
    """`chain` with each row multiplied by `kept`."""
    return for_iteration(chain.with_weights(jnp.reshape(kept, (-1, 1)) * chain.weights))


def _class_deflation(classes: Classes, lift: Vector) -> Deflation:
    first = jnp.argmax(classes.reference).astype(jnp.int32)
    return Deflation(jnp.where(classes.recurrent, classes.homes, first), lift)


def _rescaled(weights: Vector, deflation: Deflation, masses: Vector) -> Vector:
    """`weights`, with the total of each class made its entry in `masses`."""
    totals = add_at(len(weights), deflation.homes, weights, weights.sum())
    return weights * (masses / jnp.where(totals > 0, totals, 1))[deflation.homes]


def _most_visited(recurrent: Array, homes: Array, occupancy: Vector) -> Array:
    """True at the likeliest state of each closed class."""
    states = len(occupancy)
    peaks = recurrent & (occupancy == jax.ops.segment_max(occupancy, homes, states)[homes])
    numbers = jnp.where(peaks, iota(occupancy), -1)
    return peaks & (numbers == jax.ops.segment_max(numbers, homes, states)[homes])


def _worst(*solves: Iterate) -> Array:
    """The largest residual, with the rounding of measuring it."""
    residual = reduce(jnp.maximum, (solve.residual for solve in solves))
    return residual + jnp.finfo(residual.dtype).eps


def _is_accurate(residual: Array, condition: Any) -> Array:
    converged = residual <= (ROUNDING + 1) * jnp.finfo(residual.dtype).eps
    return converged & (residual * condition <= error_limit(residual.dtype))

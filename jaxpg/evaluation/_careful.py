"""Evaluation for any chain: several closed classes, near splits, huge and tiny numbers."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpg.evaluation._criteria import Average, Criterion, Total
from jaxpg.evaluation._problem import Problem, Solved, Table, prepare
from jaxpg.evaluation._residual import relative_residual
from jaxpg.linalg._careful import (
    Elimination,
    differences,
    eliminate,
    reachability,
    recurrent_states,
)
from jaxpg.linalg._grounded import Vector, from_counts
from jaxpg.linalg._products import (
    common_part,
    left_times,
    matmul,
    mixture,
    off_diagonal,
    times,
    total,
)
from jaxpg.models._tables import normalised_rows

RARE = 0.01


def solve_carefully(kind: type[Criterion], given: Problem) -> Solved:
    problem, mass, _ = prepare(given)
    transitions, valid = normalised_rows(problem.transitions, problem.mask)
    problem = problem._replace(transitions=transitions)
    moves = problem.gamma * mixture(problem.pi, transitions)
    elimination = eliminate(moves, jnp.full_like(problem.initial, problem.complement))
    if kind in (Average, Total):
        reaches = reachability(mixture((problem.pi > 0).astype(moves.dtype), transitions) > 0)
        recurrent = recurrent_states(reaches)
        # Underflow can fake a closed class, so the zero pivots must match the true structure.
        reference = elimination.reference
        valid &= jnp.where(recurrent, (reaches & reference).sum(1) == 1, ~reference).all()
        if kind is Average:
            solved = _average(problem, elimination, recurrent)
        else:
            solved = _total(problem, elimination, recurrent, reaches)
    else:
        solved = _discounted(problem, elimination)
    # Differences carry the rounding of the states around them, up to the size of the value itself.
    inherited = total(solved.occupancy * solved.magnitude) / jnp.maximum(total(solved.occupancy), 1)
    if kind is not Average:
        inherited = jnp.minimum(abs(solved.values), jnp.inf if kind is Total else inherited)
    elif problem.temperature is None:
        # Transient states inherit from each other too. Only exact ties need so wide a margin.
        inherited = jnp.maximum(
            inherited, jnp.minimum(abs(solved.relative), solved.magnitude.max())
        )
    finite = jnp.isfinite(solved.objective + solved.relative[:, None] + solved.advantages).all()
    solved = solved._replace(mass=mass, noise=solved.magnitude + inherited)
    return solved._replace(
        residual=relative_residual(kind, problem, solved),
        ok=valid & elimination.ok & finite,
    )


def _discounted(problem: Problem, elimination: Elimination) -> Solved:
    occupancy, earned = left_times(problem.initial, elimination.counts), problem.earned()
    # Take out what the rewards have in common, ignoring the rarest at either end.
    share = occupancy * problem.complement
    below, above = (jnp.where(x <= x[:, None], share, 0).sum(1) for x in (earned, -earned))
    usual = jnp.minimum(below, above) > RARE
    shift = common_part(jnp.where(usual, earned, earned[jnp.argmax(usual)]))
    payoffs, zeros = problem.payoffs(shift, problem.surprise()), jnp.zeros_like(earned)
    solved, gaps = _substitute(problem, elimination, payoffs, zeros, zeros, occupancy)
    home = jnp.argmax(occupancy)
    return solved._replace(
        values=times(elimination.counts, earned),
        rate=jnp.full_like(earned, shift + problem.complement * solved.relative[home]),
        relative=gaps[:, home],
    )


def _average(problem: Problem, elimination: Elimination, recurrent: Array) -> Solved:
    counts, reference = elimination.counts, elimination.reference
    # Normalised, so that a state with one possible destination gets exactly that class's gain.
    destinations = jnp.where(reference, counts, 0)
    destinations /= total(destinations, 1)[:, None]
    class_shares = counts / total(counts, 1)[:, None]

    def long_run(rewards: Vector) -> Vector:
        return times(destinations, jnp.where(reference, times(class_shares, rewards), 0))

    rough_gain = long_run(problem.earned())
    payoffs = problem.payoffs(rough_gain[:, None], problem.surprise())
    # The second term is the rounding of a transient state's mean over the classes.
    correction = long_run(problem.average(payoffs))
    correction += total(destinations * (rough_gain - rough_gain[:, None]), 1)
    payoffs -= correction[:, None]
    at_reference = -long_run(times(counts, problem.average(payoffs)))
    occupancy = from_counts(counts, reference).share(problem.initial, problem.complement)
    gain = rough_gain + correction
    solved, _ = _substitute(problem, elimination, payoffs, at_reference, gain, occupancy)

    # Classes' gains are compared before the correction is rounded into them.
    class_gains = rough_gain - rough_gain[jnp.argmax(occupancy)] + correction
    _, gain_gaps = differences(elimination, jnp.zeros_like(gain), class_gains)
    several = reference.sum() > 1
    # A difference of gains has rounding only from the chance that two paths end in two classes.
    apart = matmul(matmul(destinations, off_diagonal(jnp.ones_like(counts))), destinations.T)
    crossings = -_step_changes(problem, jnp.where(gain_gaps != 0, apart, 0))
    gain_size = jnp.where(recurrent, problem.average(abs(payoffs)) + abs(gain), 0).max()
    return solved._replace(
        reference=reference,
        gain_gaps=jnp.where(several, gain_gaps, 0),
        gain_noise=jnp.where(several, gain_size * crossings, 0),
        transient_visits=jnp.where(several & ~recurrent, left_times(problem.initial, counts), 0),
        gain_advantages=jnp.where(several, problem.centred(_step_changes(problem, gain_gaps)), 0),
    )


def _total(problem: Problem, elimination: Elimination, recurrent: Array, reaches: Array) -> Solved:
    counts, reference = elimination.counts, elimination.reference
    payoffs = problem.payoffs(0.0, problem.surprise())
    rewards, zeros = problem.average(payoffs), jnp.zeros_like(problem.initial)

    # What a closed class pays per cycle through its reference decides what it is worth.
    per_cycle = times(counts, rewards)
    rounding = 4 * len(counts) * jnp.finfo(counts.dtype).eps
    doubt = rounding * times(counts, problem.average(abs(payoffs)))
    paying = recurrent & (reaches & (rewards != 0)).any(1)
    may_rise = (reaches & (reference & paying & (per_cycle >= -doubt))).any(1)
    may_fall = (reaches & (reference & paying & (per_cycle <= doubt))).any(1)
    entered = (reaches & (problem.initial[:, None] > 0)).any(0)

    visits = jnp.where(recurrent, 0, left_times(problem.initial, counts))
    # The finite part stops at closed classes. Actions that π never takes there keep their reward.
    finite_payoffs = jnp.where(recurrent[:, None], payoffs - rewards[:, None], payoffs)
    solved, _ = _substitute(
        problem, elimination, finite_payoffs, zeros, zeros, visits, ended=recurrent
    )
    return solved._replace(
        reference=reference,
        recurrent=recurrent,
        smooth=~(recurrent & entered & (problem.average(abs(payoffs)) > 0)).any(),
        endless_values=jnp.where(may_rise, jnp.inf, zeros) - jnp.where(may_fall, jnp.inf, zeros),
        endless_visits=jnp.where(paying & entered, jnp.inf, zeros),
    )


def _substitute(
    problem: Problem,
    elimination: Elimination,
    payoffs: Table,
    at_reference: Vector,
    rate: Vector,
    occupancy: Vector,
    ended: Array | bool = False,
) -> tuple[Solved, Array]:
    """The solution for `payoffs`, which are net of `rate`, and the differences of its values."""
    rewards = jnp.where(ended, 0, problem.average(payoffs))
    relative, gaps = differences(elimination, rewards, at_reference)
    gamma, leak = problem.gamma, problem.complement * relative
    surplus = payoffs - leak[:, None] + gamma * _step_changes(problem, gaps)
    step_sizes = abs(payoffs) - gamma * _step_changes(problem, abs(gaps))
    magnitude = problem.average(step_sizes) + abs(leak)
    objective = total(occupancy * problem.earned())
    advantages = problem.centred(surplus)
    mass = jnp.ones_like(rate)
    parts = (rate, relative, advantages, occupancy, magnitude, mass, elimination.ok)
    return Solved(objective, relative, *parts, gaps=gaps), gaps


def _step_changes(problem: Problem, gaps: Array) -> Table:
    """(P x)(s, a) − x(s), from the differences xᵢ − xⱼ."""
    return -jax.vmap(times)(problem.transitions, gaps.astype(problem.transitions.dtype))

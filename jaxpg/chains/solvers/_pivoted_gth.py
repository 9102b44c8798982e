"""GTH elimination with pivoting, which substitutes differences of values back directly.

It solves any dense chain, with several closed classes, near splits, and huge or tiny numbers, at
several times the cost of `GTH`. Its `state` is the solution with those differences.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._status import Status, status_unless
from jaxpg._xla.products import common_part, matmul, matvec, mixture, off_diagonal, sum_over, vecmat
from jaxpg.chains._graph import States, reachability
from jaxpg.chains._grounded import Grounded, Inverse, Vector
from jaxpg.chains._pivoting import Elimination, eliminate, substitute
from jaxpg.chains._potential import Potential, Unknowns
from jaxpg.chains._problem import Problem
from jaxpg.chains._transitions import Table
from jaxpg.chains.solvers._base import (
    ChainSolution,
    ChainSolver,
    ClosedClasses,
    RecurrentClasses,
    if_finite,
)

RARE = 0.01  # the share of the visits that may have rewards beyond the offset


class PivotedGTH(ChainSolver):
    def discounted(self, problem: Problem) -> ChainSolution:
        elimination, r_pi = _eliminate(problem), problem.r_pi()
        occupancy = vecmat(problem.initial, elimination.fundamental)
        # Take out what the rewards have in common, ignoring the rarest at either end.
        shares = occupancy * problem.one_minus_gamma
        below, above = (jnp.where(x <= x[:, None], shares, 0).sum(1) for x in (r_pi, -r_pi))
        usual = jnp.minimum(below, above) > RARE
        offset = common_part(jnp.where(usual, r_pi, r_pi[jnp.argmax(usual)]))
        rewards = problem.soft_rewards(offset)
        x = substitute(elimination, problem.mean(rewards), jnp.zeros_like(r_pi))
        found = _solution(problem, elimination, rewards, x, occupancy)
        home, values = jnp.argmax(occupancy), matvec(elimination.fundamental, r_pi)
        return found._replace(
            offset=offset,
            gain=jnp.full_like(r_pi, offset + problem.one_minus_gamma * x.values[home]),
            relative=x.measured_from(home),
            values=values,
            error=found.scale + jnp.minimum(abs(values), _inherited(found)),
        )

    def poisson(self, problem: Problem) -> tuple[ChainSolution, RecurrentClasses]:
        elimination, reaches, recurrent = _eliminate_by_class(problem)
        fundamental, reference = elimination.fundamental, elimination.reference
        # Normalised, so that a state with one possible destination gets exactly that class's gain.
        destinations = jnp.where(reference, fundamental, 0)
        destinations /= sum_over(destinations, 1)[:, None]
        stationary = fundamental / sum_over(fundamental, 1)[:, None]

        def limit(rewards: Vector) -> Vector:
            """P* rewards, where P* is the Cesàro limit of Pⁿ."""
            return matvec(destinations, jnp.where(reference, matvec(stationary, rewards), 0))

        rough_gain = limit(problem.r_pi())
        rewards = problem.soft_rewards(rough_gain[:, None])
        # The second term is the rounding of a transient state's mean over the classes.
        correction = limit(problem.mean(rewards))
        correction += sum_over(destinations * (rough_gain - rough_gain[:, None]), 1)
        rewards -= correction[:, None]
        r_pi, gain = problem.mean(rewards), rough_gain + correction
        bias = substitute(elimination, r_pi, -limit(matvec(fundamental, r_pi)))
        grounded = Grounded(Inverse.of(fundamental), reference)
        occupancy = grounded.distribution(problem.initial, problem.one_minus_gamma)
        found = _solution(problem, elimination, rewards, bias, occupancy)
        found = found._replace(scale=found.scale + abs(correction))
        inherited = _inherited(found)
        if problem.temperature is None:
            # Transient states inherit from each other too. With entropy, no action ties, and so
            # wide a margin would only stop policy iteration early.
            inherited = jnp.maximum(inherited, jnp.minimum(abs(bias.values), found.scale.max()))

        # Classes' gains are compared before the correction is rounded into them.
        class_gains = rough_gain - rough_gain[jnp.argmax(occupancy)] + correction
        several = reference.sum() > 1
        differences = substitute(elimination, jnp.zeros_like(gain), class_gains).differences
        gains = Potential(gain, jnp.where(several, differences, 0))
        # A difference of gains has rounding only from the chance that two paths end in two classes.
        apart = matmul(
            matmul(destinations, off_diagonal(jnp.ones_like(fundamental))), destinations.T
        )
        crossings = Potential(gain, jnp.where(gains.differences != 0, apart, 0))
        gain_size = jnp.where(recurrent, problem.mean(abs(rewards)) + abs(gain), 0).max()
        visits = jnp.where(several & ~recurrent, vecmat(problem.initial, fundamental), 0)
        classes = RecurrentClasses(
            reference=reference,
            labels=lax.argmax(reaches & reference, 1, jnp.int32),
            transient_visits=visits,
            gain_advantages=problem.centred(gains.step_changes(problem.transitions)),
            gain_error=gain_size * crossings.step_sizes(problem.transitions),
        )
        error, state = found.scale + inherited, Unknowns(bias, gains)
        return found._replace(
            offset=rough_gain[:, None], gain=gain, error=error, state=state
        ), classes

    def transient(self, problem: Problem) -> tuple[ChainSolution, ClosedClasses]:
        elimination, reaches, recurrent = _eliminate_by_class(problem)
        fundamental, rewards = elimination.fundamental, problem.soft_rewards()
        r_pi = problem.mean(rewards)
        visits = jnp.where(recurrent, 0, vecmat(problem.initial, fundamental))
        totals = substitute(elimination, jnp.where(recurrent, 0, r_pi), jnp.zeros_like(r_pi))
        found = _solution(problem, elimination, rewards, totals, visits)

        # What a closed class pays per cycle through its reference has the sign of its gain.
        per_cycle = matvec(fundamental, r_pi)
        rounding = 4 * len(r_pi) * jnp.finfo(r_pi.dtype).eps
        rounding *= matvec(fundamental, problem.mean(abs(rewards)))
        paying = elimination.reference & (reaches & (r_pi != 0)).any(1)
        classes = ClosedClasses(
            recurrent=recurrent,
            reaches_gain=(reaches & (paying & (per_cycle >= -rounding))).any(1),
            reaches_loss=(reaches & (paying & (per_cycle <= rounding))).any(1),
            entered=(reaches & (problem.initial[:, None] > 0)).any(0),
        )
        return found._replace(error=found.scale + abs(totals.values)), classes


def _eliminate(problem: Problem) -> Elimination:
    moves = problem.gamma * mixture(problem.pi, problem.transitions)
    return eliminate(moves, jnp.full_like(problem.initial, problem.one_minus_gamma))


def _eliminate_by_class(problem: Problem) -> tuple[Elimination, Array, States]:
    """Also which states reach which, and the recurrent ones, from the graph."""
    elimination = _eliminate(problem)
    reaches, reference = reachability(problem.transitions, problem.pi > 0), elimination.reference
    recurrent = (~reaches | reaches.T).all(1)
    # Underflow can fake a closed class, so the zero pivots must match the true structure.
    true_zeros = jnp.where(recurrent, (reaches & reference).sum(1) == 1, ~reference).all()
    return elimination._replace(ok=elimination.ok & true_zeros), reaches, recurrent


def _solution(
    problem: Problem, elimination: Elimination, rewards: Table, x: Potential, occupancy: Vector
) -> ChainSolution:
    """The solution for `rewards`, taken to have no offset or gain."""
    step_sizes = abs(rewards) + problem.gamma * x.step_sizes(problem.transitions)
    scale = problem.mean(step_sizes) + abs(problem.one_minus_gamma * x.values)
    return ChainSolution(
        offset=0.0,
        gain=jnp.zeros_like(scale),
        relative=x.values,
        values=x.values,
        next_values=x.step_changes(problem.transitions),
        occupancy=occupancy,
        scale=scale,
        error=scale,
        certify=if_finite(status_unless(elimination.ok, Status.UNDERFLOW), x.values),
        state=Unknowns(x),
    )


def _inherited(found: ChainSolution) -> Array:
    """Differences carry the rounding of the states around them."""
    return sum_over(found.occupancy * found.scale) / jnp.maximum(sum_over(found.occupancy), 1)

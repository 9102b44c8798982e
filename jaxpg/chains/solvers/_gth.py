"""Elimination without subtraction or pivoting (Grassmann, Taksar and Heyman, 1985).

I − γP is nearly singular, so one reference state z is given an exit, and N = (I − γP + e_z e_zᵀ)⁻¹.
With g = (1 − γ) V(z), the mean reward of a cycle from z, Sherman–Morrison takes the exit away:

    V = (I − γP)⁻¹ r = N (r + e_z V(z)) = V(z) + N (r − g)

It assumes one closed class, and certifies its answer only if an estimate of the rounding error is
small, state by state, beside the gradient and the values.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpg._status import UNCERTIFIED, status_unless
from jaxpg._xla.chunks import Chunks
from jaxpg._xla.products import (
    common_part,
    matvec_and_row_sums,
    mixture,
    off_diagonal,
    one_hot_argmax,
)
from jaxpg.chains._grounded import Inverse, Vector
from jaxpg.chains._problem import Problem
from jaxpg.chains._transitions import Table, largest_in_lanes
from jaxpg.chains.solvers._base import ChainSolution, ChainSolver, ClosedClasses, RecurrentClasses


class Estimate(NamedTuple):
    gain: Float[Array, ""]
    relative: Vector
    distribution: Vector  # or visits, for the transient equation
    # In units of eps, that of `relative` is about this plus its own size. Infinite on failure.
    error: Float[Array, ""]
    values: Vector  # V itself, whose tiny entries keep their digits, if it `has_values`
    has_values: Any = True


def error_budget(dtype: Any) -> float:
    """The estimated relative error, in units of eps, up to which a result is certified."""
    return 160.0 if dtype == jnp.float32 else 4000.0


def most_visits(dtype: Any) -> float:
    """Beyond this, a path that underflowed on the way could matter."""
    return float(jnp.finfo(dtype).tiny) ** -0.5


class GTH(ChainSolver):
    def discounted(self, problem: Problem) -> ChainSolution:
        offset, found = self._with_one_class(problem)
        level = (offset + found.gain) / problem.one_minus_gamma
        occupancy = found.distribution / problem.one_minus_gamma
        values = offset / problem.one_minus_gamma + found.values
        values = jnp.where(found.has_values, values, level + found.relative)
        found = found._replace(distribution=occupancy, values=values)
        return _solution(problem, offset, found, level)

    def poisson(self, problem: Problem) -> tuple[ChainSolution, RecurrentClasses]:
        offset, found = self._with_one_class(problem)
        bias = found.relative - (found.distribution * found.relative).sum()
        zeros, table = jnp.zeros_like(bias), jnp.zeros_like(problem.rewards)
        classes = RecurrentClasses(zeros > 0, zeros.astype(jnp.int32), zeros, table, table)
        return _solution(problem, offset, found, None)._replace(relative=bias, values=bias), classes

    def transient(self, problem: Problem) -> tuple[ChainSolution, ClosedClasses]:
        """The only closed classes that it knows are absorbing states that pay nothing."""
        pi, rewards = problem.pi, problem.r_pi()
        moves = off_diagonal(mixture(pi, problem.transitions))
        # A way out that underflowed in the product with π would be missed.
        absorbing = ((pi == 0) | (pi * most_visits(pi.dtype) > 1)).all(1)
        absorbing &= (moves.sum(1) == 0) & (problem.mean(abs(problem.soft_rewards())) == 0)
        inverse = self.factor(moves, absorbing.astype(pi.dtype))
        visits = jnp.where(absorbing, 0, inverse.solve_transposed(problem.initial))
        zero, nowhere = jnp.zeros((), pi.dtype), jnp.zeros_like(absorbing)
        totals, error = _totals(inverse, rewards, abs(rewards))
        found = Estimate(zero, totals, visits, error, totals)
        return _solution(problem, zero, found, zero), ClosedClasses(absorbing, *[nowhere] * 3)

    def normalised(self, problem: Problem) -> tuple[Problem, Any]:
        """Rescaling rows would copy P. If their sums are off, the answer is not certified."""
        return problem, True

    def chunks(self, problem: Problem) -> Chunks:
        rows, entries = problem.transitions, largest_in_lanes(problem.transitions)
        copied = rows.nbytes if rows.size <= entries else 0
        return Chunks(copied + rows[:, 0].nbytes + 4 * problem.rewards.nbytes, entries)

    @classmethod
    def estimate(
        cls, chain: Array, gamma: Array, one_minus_gamma: Array, rewards: Vector, start: Vector
    ) -> Estimate:
        """V and d by the identity above, or their like for γ = 1 and one closed class."""
        moves = gamma * off_diagonal(chain)
        # Errors grow with the time to reach the reference, so guess the most visited state.
        inflow = moves.sum(0) + one_minus_gamma * start
        outflow = moves.sum(1) + one_minus_gamma + jnp.finfo(chain.dtype).eps
        reference = one_hot_argmax(inflow / outflow).astype(chain.dtype)
        inverse = cls.factor(moves, one_minus_gamma + reference)
        first_passage, cycle = inverse.solve_transposed(jnp.stack([start, reference]))
        cycle, arrives = cycle / cycle.sum(), (first_passage * reference).sum()
        distribution = one_minus_gamma * first_passage + arrives * cycle
        # For any c, V − c = N (r − (1 − γ) c + e_z (V(z) − c)). If the discount ends most paths
        # from the start before z, then c = μ·V may leave smaller terms than c = V(z) does.
        at_reference, at_start = ((x * rewards).sum() for x in (cycle, distribution))
        saving = (distribution * (abs(rewards - at_reference) - abs(rewards - at_start))).sum()
        from_start = (arrives < 0.5) & (saving > 0)
        gain = jnp.where(from_start, at_start, at_reference)  # (1 − γ) c
        stay = reference / jnp.where(one_minus_gamma > 0, one_minus_gamma, 1)
        extra = from_start * stay
        relative, error = _totals(
            inverse,
            rewards - gain + extra * (at_reference - gain),
            jnp.maximum(abs(rewards), abs(gain)) + extra * (abs(at_reference) + abs(gain)),
        )
        values = inverse.solve(rewards + stay * at_reference)
        return Estimate(gain, relative, distribution, error, values)

    def _with_one_class(self, problem: Problem) -> tuple[Array, Estimate]:
        offset = common_part(problem.r_pi())
        rewards = problem.mean(problem.soft_rewards(offset))
        chain = mixture(problem.pi, problem.transitions)
        discount = (problem.gamma, problem.one_minus_gamma)
        return offset, self.estimate(chain, *discount, rewards, problem.initial)


def _totals(inverse: Inverse, rewards: Vector, sizes: Vector) -> tuple[Vector, Array]:
    """N `rewards`, which came from terms of these `sizes`, and an `Estimate`'s error."""
    totals, bound, steps = inverse.solve(jnp.stack([rewards, sizes, jnp.ones_like(sizes)]))
    # Independent errors add in squares, which for n terms is between bound / √n and bound.
    errors = bound / len(sizes) ** 0.25 - abs(totals)
    errors = jnp.where(inverse.ok & (steps < most_visits(sizes.dtype)), errors, jnp.inf)
    return totals, errors.max().clip(0)


def _solution(
    problem: Problem, offset: Array, found: Estimate, level: Array | None
) -> ChainSolution:
    """V = `level` + relative. It is None where only differences have a meaning."""
    gain, relative, occupancy, error, values, has_values = found
    next_values, sums = matvec_and_row_sums(problem.transitions, relative)
    next_values = jnp.where(problem.mask, next_values, 0)
    # P|x| ≤ |P x| + 2 min(max x⁺, max x⁻), which takes no further pass over P.
    above, below = relative.max(), -relative.min()
    nearby = jnp.maximum(abs(next_values).max(1), abs(relative))
    nearby = jnp.minimum(nearby + 2 * jnp.minimum(above, below).clip(0), jnp.maximum(above, below))
    reward_sizes = problem.mean(abs(problem.soft_rewards(offset)))
    scale = reward_sizes + abs(gain) + nearby
    error += scale

    def certify(advantages: Table, objective: Array) -> Array:
        misfit = jnp.where(problem.mask, abs(sums - 1), 0)
        ok = (misfit <= (16 + len(relative) ** 0.5) * jnp.finfo(relative.dtype).eps).all(1)
        ok &= jnp.isfinite(error + relative + objective)
        if level is not None:
            # Q = V + advantage keeps half its digits, however much larger other states' are.
            least = (error + abs(level)) * jnp.finfo(error.dtype).eps ** 0.5
            is_value = problem.terminal | (has_values & (advantages == 0).all(1))
            ok &= is_value | (abs(level + relative) + abs(problem.r_pi()) >= least)
        sizes = abs(relative) + reward_sizes
        clear = _has_clear_gradient(problem, occupancy, abs(advantages), sizes, error)
        return status_unless(ok.all() & clear, UNCERTIFIED)

    return ChainSolution(
        offset=offset,
        gain=jnp.broadcast_to(offset + gain, relative.shape),
        relative=relative,
        values=values,
        next_values=next_values,
        occupancy=occupancy,
        scale=scale,
        error=error,
        certify=certify,
    )


def _has_clear_gradient(
    problem: Problem, occupancy: Vector, advantages: Table, sizes: Vector, error: Vector
) -> Array:
    """Whether values and advantages exceed `error` / budget where the chain spends its time."""
    pi, allowed = problem.pi, error / error_budget(error.dtype)
    in_values = (occupancy * (sizes - allowed)).sum()
    if pi.shape[1] == 1:
        return in_values >= 0
    decides, largest = problem.live.sum(1, pi.dtype) > 1, advantages.max(1)
    in_table = (decides * occupancy * (largest - allowed)).sum()
    # The gradient of a softmax shrinks with the probability left for the less likely actions.
    unlikely = jnp.minimum(jnp.where(pi <= 0.5, pi, 0).sum(1), 1)
    in_logits = (decides * occupancy * (problem.mean(advantages) - allowed * unlikely)).sum()
    # Elsewhere, advantages keep half the digits of the largest.
    worst = jnp.where(decides, error, 0).max() * jnp.finfo(pi.dtype).eps ** 0.5
    return (in_values >= 0) & (in_table > 0) & (in_logits >= 0) & (worst <= largest.max())

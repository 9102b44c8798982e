"""Elimination without subtraction or pivoting (Grassmann, Taksar and Heyman, 1985).

It assumes one closed class, and certifies its answer only if an estimate of the rounding error is
small beside the gradient and the values. Arrays may have lanes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpg._status import UNCERTIFIED, status_unless
from jaxpg._xla.batching import Output, in_chunks
from jaxpg._xla.products import (
    any_state,
    common_part,
    matvec,
    max_over,
    mixture,
    off_diagonal,
    one_hot_argmax,
    sum_over,
    vecmat,
    vector_sum,
)
from jaxpg.chains._fundamental import fundamental_matrix
from jaxpg.chains._graph import States
from jaxpg.chains._grounded import Vector, from_fundamental
from jaxpg.chains._problem import Problem
from jaxpg.chains._transitions import Table, by_member, expectation_and_sums, suits_lanes
from jaxpg.chains.solvers._base import ChainSolution, ChainSolver, ClosedClasses, RecurrentClasses


class Estimate(NamedTuple):
    gain: Float[Array, ""]
    relative: Vector
    distribution: Vector  # or visits, for the transient equation
    error: Float[Array, ""]  # that of `relative`, in units of eps; not finite on failure


def error_budget(dtype: Any) -> float:
    """The estimated relative error, in units of eps, up to which a result is certified."""
    return 160.0 if dtype == jnp.float32 else 4000.0


class GTH(ChainSolver):
    def discounted(self, problem: Problem) -> ChainSolution:
        offset, found = self._with_one_class(problem)
        level = (offset + found.gain) / problem.one_minus_gamma
        occupancy = found.distribution / problem.one_minus_gamma
        return _solution(problem, offset, found._replace(distribution=occupancy), level)

    def poisson(self, problem: Problem) -> tuple[ChainSolution, RecurrentClasses]:
        offset, found = self._with_one_class(problem)
        bias = found.relative - vector_sum(found.distribution * found.relative)
        zeros, table = jnp.zeros_like(bias), jnp.zeros_like(problem.rewards)
        classes = RecurrentClasses(zeros > 0, zeros.astype(jnp.int32), zeros, table, table)
        return _solution(problem, offset, found._replace(relative=bias), None), classes

    def transient(self, problem: Problem) -> tuple[ChainSolution, ClosedClasses]:
        """The only closed classes that it knows are absorbing states that pay nothing."""
        unpaid = problem.mean(abs(problem.soft_rewards())) == 0
        solve = by_member(_until_absorbed, problem.transitions)
        found, absorbing = solve(problem, problem.r_pi(), unpaid)
        nowhere, zero = jnp.zeros_like(absorbing), jnp.zeros_like(found.gain)
        return _solution(problem, zero, found, zero), ClosedClasses(absorbing, *[nowhere] * 3)

    def normalised(self, problem: Problem) -> tuple[Problem, Any]:
        """Rescaling rows would copy P. If their sums are off, the answer is not certified."""
        return problem, True

    def batched(self, function: Callable[..., Output], problem: Problem) -> Callable[..., Output]:
        rank, working_set = 2, problem.transitions[:, 0].nbytes + 4 * problem.rewards.nbytes
        if suits_lanes(problem.transitions):
            rank, working_set = 3, working_set + problem.transitions.nbytes
        return in_chunks(function, working_set, lane_rank=rank)

    @staticmethod
    def estimate(
        chain: Array, gamma: Array, one_minus_gamma: Array, rewards: Vector, start: Vector
    ) -> Estimate:
        """Both equations of `_grounded`, for γ < 1 or one closed class."""
        moves = gamma * off_diagonal(chain)
        # Errors grow with the time to reach the reference, so guess the most visited state.
        inflow = sum_over(moves) + one_minus_gamma * start
        outflow = sum_over(moves, 1) + one_minus_gamma + jnp.finfo(chain.dtype).eps
        reference = one_hot_argmax(inflow / outflow)
        fundamental = fundamental_matrix(moves, one_minus_gamma + reference)
        grounded = from_fundamental(fundamental, reference)
        gain = grounded.gain(rewards)[0]
        return Estimate(
            gain,
            grounded.solve(rewards - gain),
            grounded.distribution(start, one_minus_gamma),
            _rounding(fundamental, abs(rewards) + abs(gain)),
        )

    def _with_one_class(self, problem: Problem) -> tuple[Array, Estimate]:
        def solve(problem: Problem, rewards: Vector) -> Estimate:
            chain = mixture(problem.pi, problem.transitions)
            discount = (problem.gamma, problem.one_minus_gamma)
            return self.estimate(chain, *discount, rewards, problem.initial)

        offset = common_part(problem.r_pi())
        rewards = problem.mean(problem.soft_rewards(offset))
        return offset, by_member(solve, problem.transitions)(problem, rewards)


def _until_absorbed(problem: Problem, rewards: Vector, unpaid: States) -> tuple[Estimate, States]:
    pi, chain = problem.pi, mixture(problem.pi, problem.transitions)
    # A way out that underflowed in the product with π would be missed.
    no_underflow = ((pi == 0) | (pi > jnp.finfo(pi.dtype).tiny ** 0.5)).all(1)
    absorbing = (sum_over(off_diagonal(chain), 1) == 0) & unpaid & no_underflow
    fundamental = fundamental_matrix(chain, absorbing.astype(chain.dtype))
    visits = jnp.where(absorbing, 0, vecmat(problem.initial, fundamental))
    totals, error = matvec(fundamental, rewards), _rounding(fundamental, abs(rewards))
    return Estimate(jnp.zeros_like(error), totals, visits, error), absorbing


def _rounding(fundamental: Array, sizes: Vector) -> Array:
    """The error of `fundamental` times a vector of these sizes, in units of eps."""
    limits = jnp.finfo(fundamental.dtype)
    # Beyond this many visits, a path that underflowed on the way could matter.
    representable = max_over(matvec(fundamental, jnp.ones_like(sizes))) < limits.tiny**-0.5
    # Rounding errors are independent, so they add in squares.
    scale = jnp.maximum(max_over(sizes), limits.tiny)
    squares = max_over(matvec(fundamental * fundamental, (sizes / scale) ** 2))
    return jnp.where(representable, scale * jnp.sqrt(squares), jnp.inf)


def _solution(
    problem: Problem, offset: Array, found: Estimate, level: Array | None
) -> ChainSolution:
    """`level` is V less the relative values, and None where only differences have a meaning."""
    gain, relative, occupancy, error = found
    next_values, sums = expectation_and_sums(problem.transitions, relative)
    reward_sizes = problem.mean(abs(problem.soft_rewards(offset)))
    scale = reward_sizes + abs(gain) + max_over(abs(relative))
    error += max_over(scale)
    values = relative if level is None else level + relative

    def certify(advantages: Table, objective: Array) -> Array:
        misfit = max_over(jnp.where(problem.mask, abs(sums - 1), 0), 1)
        ok = ~any_state(misfit > (16 + len(relative) ** 0.5) * jnp.finfo(relative.dtype).eps)
        ok &= jnp.isfinite(error + objective + vector_sum(relative))
        sizes = abs(relative) + reward_sizes
        ok &= _has_clear_gradient(problem, occupancy, abs(advantages), sizes, error)
        if level is not None:
            ok &= _has_clear_values(problem, values, advantages, error + abs(level))
        return status_unless(ok, UNCERTIFIED)

    return ChainSolution(
        offset=offset,
        gain=jnp.broadcast_to(offset + gain, relative.shape),
        relative=relative,
        values=values,
        next_values=jnp.where(problem.mask, next_values, 0),
        occupancy=occupancy,
        scale=scale,
        error=jnp.broadcast_to(error, relative.shape),
        certify=certify,
    )


def _has_clear_gradient(
    problem: Problem, occupancy: Vector, advantages: Table, sizes: Vector, error: Array
) -> Array:
    """Whether values and advantages stand out of `error` where the chain spends its time."""
    pi = problem.pi
    error /= error_budget(pi.dtype)
    clear = vector_sum(occupancy * (sizes - error)) >= 0
    if pi.shape[1] == 1:
        return clear
    choice = sum_over(problem.mask.astype(pi.dtype), 1) > 1
    weights = jnp.where(choice & ~problem.terminal, occupancy, 0)
    # The gradient of a softmax shrinks with the probability left for the less likely actions.
    spread = sum_over(jnp.where(pi < 0.5, pi, 0), 1) + (max_over(pi, 1) == 0.5).astype(pi.dtype)
    direct = vector_sum(weights * (max_over(advantages, 1) - error))
    softmax = vector_sum(weights * (problem.mean(advantages) - error * spread))
    return clear & (direct >= 0) & (softmax >= 0) & (vector_sum(weights) > 0)


def _has_clear_values(problem: Problem, values: Vector, advantages: Table, error: Array) -> Array:
    """Whether each state's value keeps half its digits, however much larger the others are."""
    least, sizes = error * jnp.finfo(error.dtype).eps ** 0.5, abs(problem.r_pi())
    # Where nothing is earned and no action matters, as in a final state, the value may be 0.
    idle = (sizes == 0) & (max_over(abs(advantages), 1) == 0)
    return ~any_state((abs(values) + sizes < least) & ~idle)

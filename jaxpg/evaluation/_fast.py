"""Evaluation for well-behaved chains. `ok` says whether its own error estimate is small enough."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jaxtyping import Array

from jaxpg.evaluation._criteria import Average, Criterion, Discounted, Total
from jaxpg.evaluation._problem import Problem, Solved, by_member, prepare
from jaxpg.evaluation._residual import relative_residual
from jaxpg.linalg._batching import Result, in_chunks
from jaxpg.linalg._fast import Estimate, error_budget, solve_ending, solve_recurring
from jaxpg.linalg._grounded import Vector
from jaxpg.linalg._products import (
    common_part,
    largest,
    mixture,
    off_diagonal,
    overall,
    times_and_sums,
    total,
)


def solve_fast(kind: type[Criterion], given: Problem) -> tuple[Solved, Array]:
    """The solution, and whether the input other than transitions is valid."""
    return in_fast_chunks(partial(solve_chunk, kind), given)(given)


def in_fast_chunks(function: Callable[..., Result], given: Problem) -> Callable[..., Result]:
    """Under `vmap`, give `function` chunks in lanes, of a size that suits models like `given`."""
    chain_bytes, table_bytes = given.transitions[:, 0].nbytes, given.rewards.nbytes
    rank, working_set = 2, chain_bytes + 4 * table_bytes
    if given.suits_lanes:
        rank, working_set = 3, working_set + given.transitions.nbytes
    return in_chunks(function, working_set, lane_rank=rank)


def solve_chunk(kind: type[Criterion], given: Problem) -> tuple[Solved, Array]:
    """`solve_fast` for arrays that may have lanes."""
    problem, mass, valid = prepare(given)
    start, surprise = problem.initial, problem.surprise()
    earned = problem.average(problem.payoffs(0.0, surprise))
    shift = jnp.zeros_like(start[0]) if kind is Total else common_part(earned)
    payoffs = problem.payoffs(shift, surprise)
    reward_sizes = problem.average(abs(payoffs))
    (rate, relative, share, noise), ended = by_member(partial(_solve_chain, kind), problem)(
        problem, problem.average(payoffs), reward_sizes == 0
    )
    if kind is Average:
        relative -= overall(share * relative)

    onward, sums = by_member(times_and_sums, problem)(problem.transitions, relative)
    advantages = problem.centred(payoffs + problem.gamma * jnp.where(problem.mask, onward, 0))
    magnitude = reward_sizes + abs(rate) + largest(abs(relative))

    eps = jnp.finfo(start.dtype).eps
    misfit = largest(jnp.where(problem.mask, abs(sums - 1), 0), 1)
    stochastic = overall((misfit > (16 + len(start) ** 0.5) * eps).astype(misfit.dtype)) == 0
    noise += largest(magnitude)
    occupancy = share if kind in (Average, Total) else share / problem.complement
    objective = overall(occupancy * earned)
    finite = jnp.isfinite(noise + objective + overall(relative))
    level = (shift + rate) / problem.complement if kind is Discounted else jnp.zeros_like(rate)
    solved = Solved(
        objective=objective,
        values=level + relative,
        rate=jnp.broadcast_to(shift + rate, relative.shape),
        relative=relative,
        advantages=advantages,
        occupancy=occupancy,
        magnitude=magnitude,
        mass=mass,
        noise=jnp.broadcast_to(noise, relative.shape),
        ok=valid & stochastic & finite,
    )
    accurate = _has_clear_gradient(problem, solved, reward_sizes, noise)
    if kind is not Average:
        accurate &= _has_clear_values(problem, solved, abs(earned), noise + abs(level))
    solved = solved._replace(ok=solved.ok & accurate)
    zeros = jnp.zeros_like(relative)
    if kind is Average:
        solved = solved._replace(
            reference=zeros > 0,
            transient_visits=zeros,
            gain_advantages=jnp.zeros_like(advantages),
            gain_noise=jnp.zeros_like(advantages),
        )
    if kind is Total:
        solved = solved._replace(
            reference=ended,
            recurrent=ended,
            endless_values=zeros,
            endless_visits=zeros,
            smooth=jnp.ones_like(valid),
        )
    return solved._replace(residual=relative_residual(kind, problem, solved)), valid


def _solve_chain(
    kind: type[Criterion], problem: Problem, rewards: Vector, unpaid: Array
) -> tuple[Estimate, Array | None]:
    """The estimate and, under `Total`, the states where the episode has ended."""
    pi, start, transitions = problem.pi, problem.initial, problem.transitions
    chain = mixture(pi, transitions)
    if kind is not Total:
        return solve_recurring(chain, problem.gamma, problem.complement, rewards, start), None
    # A way out that underflowed in the product with π would be missed.
    no_underflow = ((pi == 0) | (pi > jnp.finfo(pi.dtype).tiny ** 0.5)).all(1)
    ended = (total(off_diagonal(chain), 1) == 0) & unpaid & no_underflow
    return solve_ending(chain, ended, rewards, start), ended


def _has_clear_gradient(problem: Problem, solved: Solved, sizes: Vector, noise: Array) -> Array:
    """Whether values and advantages stand out of `noise` where the chain spends its time."""
    pi, advantages = problem.pi, abs(solved.advantages)
    noise /= error_budget(pi.dtype)
    clear = overall(solved.occupancy * (abs(solved.relative) + sizes - noise)) >= 0
    if pi.shape[1] == 1:
        return clear
    choice = total(problem.mask.astype(pi.dtype), 1) > 1
    weights = jnp.where(choice & ~problem.terminal, solved.occupancy, 0)
    # The gradient of a softmax shrinks with the probability left for the less likely actions.
    spread = total(jnp.where(pi < 0.5, pi, 0), 1) + (largest(pi, 1) == 0.5)
    direct = overall(weights * (largest(advantages, 1) - noise))
    softmax = overall(weights * (problem.average(advantages) - noise * spread))
    return clear & (direct >= 0) & (softmax >= 0) & (overall(weights) > 0)


def _has_clear_values(problem: Problem, solved: Solved, sizes: Vector, noise: Array) -> Array:
    """Whether each state's value keeps half its digits, however much larger the others are."""
    least = noise * jnp.finfo(noise.dtype).eps ** 0.5
    # Where nothing is earned and no action matters, as in a final state, the value may be 0.
    idle = (sizes == 0) & (largest(abs(solved.advantages), 1) == 0)
    return overall(((abs(solved.values) + sizes < least) & ~idle).astype(noise.dtype)) == 0

"""One more solve on a chain that was evaluated, with no error control: `verify` checks it."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array

from jaxpg.evaluation._criteria import Average, Criterion, Discounted, Total
from jaxpg.evaluation._derivatives import grounding, sparse_solves
from jaxpg.evaluation._problem import Problem, Solved
from jaxpg.linalg._batching import redo_where
from jaxpg.linalg._fast import ITERATE_FROM, power_iteration
from jaxpg.linalg._grounded import Vector, from_counts
from jaxpg.linalg._inverse import visit_counts
from jaxpg.linalg._products import mixture
from jaxpg.linalg._resolvent import Potential, Unknowns
from jaxpg.models._tables import normalised_rows


def solve_tangent(
    kind: type[Criterion], problem: Problem, solved: Solved, rewards: Vector, gain_errors: Vector
) -> tuple[Vector, Vector]:
    """The solution of rate = gain_errors + P rate and relative + rate = rewards + γ P relative."""
    if problem.is_sparse:
        rows = normalised_rows(problem.transitions, problem.mask)[0]
        solve = sparse_solves(kind, problem._replace(transitions=rows), solved)[0]
        (relative, _), gain, values = solve(
            Unknowns(Potential(rewards), Potential(gain_errors), rewards)
        )
        if kind is Discounted:
            return problem.complement * (values - relative), relative
        return gain.values if kind is Average else 0 * rewards, relative
    chain, reference = mixture(problem.pi, problem.transitions), grounding(kind, solved)
    arguments = (chain, problem.gamma, problem.complement, reference, rewards, gain_errors)
    if len(chain) < ITERATE_FROM or kind is Total:
        return _eliminate(kind, *arguments)
    rate, relative, _, noise = power_iteration(*arguments[:3], rewards, problem.initial)
    failed = ~jnp.isfinite(noise) | (reference.sum() > 1)
    found = (jnp.broadcast_to(rate, relative.shape), relative)
    return redo_where(failed, partial(_eliminate, kind), arguments, found, chain.nbytes)


def _eliminate(
    kind: type[Criterion],
    chain: Array,
    gamma: Array,
    complement: Array,
    reference: Array,
    rewards: Vector,
    gain_errors: Vector,
) -> tuple[Vector, Vector]:
    counts = visit_counts(gamma * chain, complement + reference)
    grounded = from_counts(counts, reference, several_classes=kind is Average)
    rate = jnp.zeros_like(rewards) if kind is Total else grounded.rate(rewards)
    if kind is Average:
        rate += grounded.accumulate(gain_errors)
    return rate, grounded.accumulate(rewards - rate)

"""Which decisions account for the distance to the optimum."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxpg._xla.promotion import jit
from jaxpg._xla.tangents import nan_unless
from jaxpg.bellman._criterion import Comparison, Criterion, time_steps
from jaxpg.bellman._public import Evaluation, Solution
from jaxpg.control._solve import solve
from jaxpg.criteria import Average, Total
from jaxpg.evaluation._evaluate import analyse, evaluate
from jaxpg.models._model import Model
from jaxpg.models._tables import condition_by_time, policy_table


def regret(mdp: Model, pi: Any, criterion: Criterion) -> Array:
    """Each decision's share of ρ* − ρ, as `[S, A]`, or `[T, S, A]` under `Horizon`.

    By the performance difference lemma it is d(s) π(s, a) (V*(s) − Q*(s, a)), with τ log π added
    inside the bracket if there is entropy. Under `Average`, a decision also answers for the gain
    that it gives up. Under `Total`, the decisions of a loop that never ends answer for the value
    that they leave uncollected.

    >>> regret(MDP([[[1.0], [1.0]]], [[0.0, 1.0]]), [[0.5, 0.5]], Discounted(0.75)).tolist()
    [[2.0, 0.0]]
    """
    return _regret(mdp, policy_table(mdp, pi, steps=time_steps(criterion)), criterion)


@jit
def _regret(mdp: Model, table: Array, criterion: Criterion) -> Array:
    own, best = analyse(mdp, table, criterion)[0], solve(mdp, criterion)
    return regret_shares(mdp, table, criterion, own, best)


@jit(static_argnames="solve_chain")
def regret_shares(
    mdp: Model,
    table: Any,
    criterion: Criterion,
    own: Evaluation,
    best: Solution,
    solve_chain: bool = True,
) -> Array:
    """`regret`, from results at hand. Without `solve_chain`, lost gain and loops are left out."""
    problem = criterion._pose(mdp, conditioned(mdp, table))

    def occupancy(other: Criterion) -> Array:
        if not solve_chain:
            return jnp.zeros_like(problem.initial)
        return evaluate(mdp.replace(rewards=jnp.zeros_like(mdp.rewards)), table, other).occupancy

    chain = (partial(occupancy, Total()), partial(occupancy, Average()))
    shares = criterion._regret(Comparison(problem, own, best, *chain))
    return jnp.where(problem.live, shares, 0) * nan_unless(best.ok & own.ok, table.dtype)


@jit
def conditioned(mdp: Model, table: Any) -> Array:
    """The table of `condition`, with or without a time axis."""
    return condition_by_time(table, mdp.mask, mdp.terminal)[0].reshape(table.shape)

"""Which decisions account for the distance to the optimum."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpg.control._solve import solve
from jaxpg.evaluation._criteria import Average, Criterion, Total, time_steps
from jaxpg.evaluation._evaluate import analyse, evaluate
from jaxpg.evaluation._problem import Problem
from jaxpg.evaluation._widened import widened
from jaxpg.linalg._derivatives import poison
from jaxpg.linalg._products import times
from jaxpg.models._model import Model
from jaxpg.models._tables import normalised_rows, policy_table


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


@jax.jit
def _regret(mdp: Model, table: Array, criterion: Criterion) -> Array:
    best, analysis = solve(mdp, criterion), analyse(mdp, table, criterion)
    problem, result = analysis.problem, analysis.evaluation
    losses = -best.advantages - problem.bonus()
    if isinstance(criterion, Total):
        # Between equal infinities nothing is lost; an action with no total loses everything.
        values = best.values[:, None]
        losses = jnp.where(jnp.isnan(best.q_values), jnp.inf, losses)
        losses = jnp.where(
            (jnp.isinf(values) & (best.q_values == values)) | ~(values > -jnp.inf), 0, losses
        )
    shares = _weighted(result.occupancy, problem.pi, losses)

    def occupancy(other: Criterion) -> Array:
        return evaluate(mdp.replace(rewards=jnp.zeros_like(mdp.rewards)), table, other).occupancy

    if best.gain is not None:
        # The rounding of a loss would be multiplied by the visits before a class is reached.
        gain_losses = widened(_gain_losses, problem, best.gain)
        shares += _weighted(occupancy(Total()), problem.pi, gain_losses)
    if isinstance(criterion, Total):
        ending = jnp.where(jnp.isinf(result.occupancy), 0, occupancy(Average()))
        shares += _weighted(ending, problem.pi, best.values[:, None])
        # Where the loss is infinite, it cannot be traced to one action rather than another.
        unbounded = jnp.isinf(result.occupancy) | (best.values == jnp.inf)
        worse = ((result.values < best.values) & (result.occupancy + ending > 0))[:, None]
        endless = jnp.where(worse & (problem.pi > 0), jnp.inf, 0)
        shares = jnp.where(unbounded[:, None], endless, shares)
    return jnp.where(problem.live, shares, 0) * poison(best.ok & result.ok, table.dtype)


def _gain_losses(problem: Problem, gain: Array) -> Array:
    """g − P g, which is exactly 0 if all states share one gain."""
    relative, rows = gain - gain[0], normalised_rows(problem.transitions, problem.mask)[0]
    return relative[:, None] - times(rows, relative)


def _weighted(states: Array, pi: Array, losses: Array) -> Array:
    """A decision that is never taken loses nothing, even if its loss would be infinite."""
    weights = jnp.where(jnp.isinf(states), 0, states)[..., None] * pi
    counted = ((weights > 0) | jnp.isfinite(losses)) & (losses != 0)  # and no −0 is returned
    return weights * jnp.where(counted, losses, 0)

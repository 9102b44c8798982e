"""Exact policy evaluation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._display import readable
from jaxpg.evaluation._criteria import Average, Criterion, Horizon, Total, time_steps
from jaxpg.evaluation._horizon import solve_horizon
from jaxpg.evaluation._problem import Problem, Solved, pose, prepare
from jaxpg.evaluation._stationary import solve_stationary
from jaxpg.linalg._derivatives import anchored, poison
from jaxpg.linalg._products import times
from jaxpg.models._model import Model
from jaxpg.models._tables import policy_table


@readable
class Evaluation(NamedTuple):
    """A policy's exact quantities. Under `Horizon`, those by state have a leading time axis.

    Attributes:
        objective: ρ, the criterion's value from the start distribution.
        values: V `[S]`. Under `Average`, the bias.
        q_values: Q `[S, A]`, and -inf at forbidden actions.
        advantages: Q − V, less τ log π with entropy. They average to zero under π.
        occupancy: d `[S]`, the weight of each state in the policy gradient theorem.
        gain: under `Average`, the reward per step from each state; otherwise None.
        residual: the relative error with which the results satisfy their defining equations.
        ok: false, with NaN results, if the input is invalid or the answer cannot be trusted.
    """

    objective: Array
    values: Array
    q_values: Array
    advantages: Array
    occupancy: Array
    gain: Array | None
    residual: Array
    ok: Array


class Analysis(NamedTuple):
    """An evaluation, with what the other layers need of its insides. All of it is finite if ok."""

    evaluation: Evaluation
    problem: Problem  # prepared; under Horizon its policy has a time axis
    solved: Solved
    has_gradient: Array


def evaluate(mdp: Model, pi: Any, criterion: Criterion) -> Evaluation:
    """Values, advantages and state distribution of a policy, in closed form.

    Args:
        pi: probabilities `[S, A]` or integer actions `[S]`, conditioned on the allowed actions.
            Under `Horizon` it may have a leading time axis.

    >>> mdp = MDP([[[1.0], [1.0]]], [[0.0, 1.0]])
    >>> float(evaluate(mdp, [[0.5, 0.5]], Discounted(0.75)).objective)
    2.0
    """
    return _evaluate(mdp, policy_table(mdp, pi, steps=time_steps(criterion)), criterion)


@jax.jit
def _evaluate(mdp: Model, table: Array, criterion: Criterion) -> Evaluation:
    return analyse(mdp, table, criterion).evaluation


def analyse(mdp: Model, table: Array, criterion: Criterion) -> Analysis:
    given = pose(mdp, table, criterion)
    if isinstance(criterion, Horizon):
        problem, solved = solve_horizon(given, criterion.steps)
    else:
        problem, solved = prepare(given)[0], solve_stationary(criterion.kind, given)
    return report(criterion, problem, solved)


def report(criterion: Criterion, problem: Problem, solved: Solved) -> Analysis:
    evaluation, has_gradient = _finite_part(criterion, problem, solved), solved.ok
    if isinstance(criterion, Total):
        evaluation, has_gradient = _add_endless(problem, solved, evaluation)
    return Analysis(evaluation, problem, solved, has_gradient)


def _finite_part(criterion: Criterion, problem: Problem, solved: Solved) -> Evaluation:
    values, ok = jnp.where(problem.terminal, 0, solved.values), solved.ok
    advantages = jnp.where(problem.terminal[:, None], 0, solved.advantages)
    q_values = values[..., None] + advantages - problem.bonus()
    if solved.q_changes is not None:
        q_values = lax.stop_gradient(q_values) + solved.q_changes * problem.live
    spoil = poison(ok, values.dtype)
    forbidden = jnp.where(problem.mask, 0, -jnp.inf).astype(values.dtype)
    return Evaluation(
        objective=solved.objective * spoil,
        values=values * spoil,
        q_values=jnp.where(problem.mask, q_values, 0) * spoil + forbidden,
        advantages=advantages * spoil + forbidden,
        occupancy=solved.occupancy * spoil,
        gain=solved.rate * spoil if isinstance(criterion, Average) else None,
        residual=solved.residual * spoil,
        ok=ok,
    )


def _add_endless(problem: Problem, solved: Solved, finite: Evaluation) -> tuple[Evaluation, Array]:
    """Add the ±inf or NaN of closed classes that pay for ever, wherever they can be reached."""
    endless = solved.endless_values

    def expected(weights: Any) -> Array:
        # An infinity cannot pass through a product, so each sign is followed apart.
        signs = ~(endless <= 0), ~(endless >= 0)
        rises, falls = (
            times(lax.stop_gradient(weights), x.astype(endless.dtype)) > 0 for x in signs
        )
        return (jnp.where(rises, jnp.inf, 0) - jnp.where(falls, jnp.inf, 0)).astype(endless.dtype)

    from_start = expected(problem.initial)
    from_actions = jnp.where(problem.mask, expected(problem.transitions), 0)
    has_gradient = finite.ok & solved.smooth & (from_start == 0)
    spoilt = finite.objective * poison(has_gradient, endless.dtype)
    # The finite part leaves out what closed classes pay, but an action that leaves one earns it.
    skipped = jnp.where(solved.recurrent, problem.earned(), 0)
    evaluation = finite._replace(
        objective=anchored(lax.stop_gradient(finite.objective) + from_start, spoilt),
        values=finite.values + endless,
        q_values=finite.q_values + from_actions + lax.stop_gradient(skipped)[:, None],
        advantages=finite.advantages + jnp.where(problem.mask, from_actions - endless[:, None], 0),
        occupancy=finite.occupancy + solved.endless_visits,
        ok=finite.ok & ~jnp.isnan(from_start),
    )
    return evaluation, has_gradient

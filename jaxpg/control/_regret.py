"""Which decisions account for the distance to the optimum, and which actions are best or tie."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpg._xla.calls import jit
from jaxpg._xla.tangents import nan_unless
from jaxpg.bellman._criterion import Comparison, Criterion, time_steps
from jaxpg.bellman._prepare import widened
from jaxpg.bellman._public import Evaluation, Solution
from jaxpg.control._solve import solve
from jaxpg.criteria import Average, Total
from jaxpg.criteria._average import _gain_losses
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
    return _shares(mdp, table, criterion, own, best, solve_chain=True)


@jit(static_argnames="solve_chain")
def _shares(
    mdp: Model, table: Any, criterion: Criterion, own: Evaluation, best: Solution, solve_chain: bool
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


class ActionGaps(NamedTuple):
    """A solution, and how each action compares with it. Tables may have a time axis.

    Attributes:
        losses: V* − Q*, which is what taking the action once loses. It is infinite if the action
            is forbidden, or under `Average` if it lowers the gain.
        rounding: for each state, the largest loss that cannot be told from none.
        optimal: the best action and those that tie with it; with entropy, all that are taken.
    """

    solution: Any
    losses: np.ndarray
    rounding: np.ndarray
    optimal: np.ndarray
    is_soft: bool

    @property
    def choices(self) -> np.ndarray:
        """2 for the solver's action and 1 for any that tie; with entropy, probabilities."""
        policy = self.solution.policy
        return policy if self.is_soft else self.optimal.astype(np.int8) + (policy > 0)


class RankedRegret(NamedTuple):
    """A policy against the optimum.

    Attributes:
        regret: as from `jaxpg.regret`.
        ranking: flat indices of the states, or times and states, that lose more than rounding
            does, with the largest regret first.
    """

    best: ActionGaps
    regret: np.ndarray
    ranking: np.ndarray


@np.errstate(invalid="ignore")
def find_optimum(mdp: Model, criterion: Criterion) -> ActionGaps:
    best, mask = jax.device_get(solve(mdp, criterion)), np.asarray(mdp.mask)
    values, eps = best.values[..., None], np.finfo(best.values.dtype).eps
    losses = np.where(np.isinf(values) & (best.q_values == values), 0, -best.advantages)
    if best.gain is not None and np.ptp(best.gain) > 0:
        lost_gain = np.asarray(_lost_gain(mdp, criterion, best))
        losses = np.where(lost_gain > eps**0.75 * abs(best.gain).max(), np.inf, losses)
    losses = np.where(mask & ~np.isnan(losses), np.maximum(losses, 0), np.inf)

    # Values grow with the horizon, but a loss that is a fair part of a reward is never a tie.
    rewards = np.where(mask, mdp.rewards, np.nan)
    cap = eps**0.5 * (np.nanmax(rewards) - np.nanmin(rewards)) + 4 * eps * np.nanmax(abs(rewards))
    size = abs(best.values) + np.nanmax(abs(np.where(best.policy > 0, rewards, 0)), -1)
    rounding = np.fmin(eps**0.75 * size, cap)
    is_soft = bool(criterion.entropy)
    if not is_soft:
        losses = np.where(best.policy > 0, 0, losses)
    ties = (losses <= rounding[..., None]) & (not is_soft)
    return ActionGaps(best, losses, rounding, ties | (best.policy > 0), is_soft)


@jit
def _lost_gain(mdp: Model, criterion: Criterion, best: Solution) -> Array:
    """g* − P g*, as `regret` counts it."""
    return widened(_gain_losses, criterion._pose(mdp, best.policy), best.gain)


@np.errstate(invalid="ignore")
def compare(mdp: Model, pi: np.ndarray, criterion: Criterion, result: Any) -> RankedRegret:
    """`pi` is conditioned, and `result` is its evaluation."""
    best = find_optimum(mdp, criterion)
    # Rounding must not show as a loss by the best action, or as a gain by one that ties.
    advantages = np.where(best.optimal, -best.losses, best.solution.advantages)
    known = (mdp, pi, criterion, result, best.solution._replace(advantages=advantages))
    regret = np.asarray(_shares(*known, solve_chain=False))
    if best.solution.ok and not _adds_up(regret, best.solution, result):
        # Loops and lost gain add terms. Only then is it worth compiling the solvers for them.
        regret = np.asarray(_shares(*known, solve_chain=True))
    by_state = regret.sum(-1)
    noise = np.where(np.isinf(result.occupancy), 0, result.occupancy) * best.rounding
    losing = np.flatnonzero(by_state > noise)
    return RankedRegret(best, regret, losing[np.argsort(-by_state.flat[losing], kind="stable")])


def _adds_up(regret: np.ndarray, best: Any, result: Any) -> bool:
    rounding = np.finfo(regret.dtype).eps ** 0.75 * (abs(best.objective) + abs(result.objective))
    return bool(abs(best.objective - result.objective - regret.sum()) <= rounding < np.inf)

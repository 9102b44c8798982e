"""The optimal policy and its values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._display import readable
from jaxpg.control._greedy import best_response, decisions, induct, relative_returns
from jaxpg.control._optimum import stationary_optimum
from jaxpg.control._policy_iteration import TIE
from jaxpg.evaluation._criteria import Average, Criterion, Horizon, time_steps
from jaxpg.evaluation._evaluate import Analysis, analyse, report
from jaxpg.evaluation._horizon import without_drift, working_dtype
from jaxpg.evaluation._problem import Problem, Solved, pose, prepare
from jaxpg.linalg._derivatives import poison
from jaxpg.models._checks import is_traced
from jaxpg.models._model import Model
from jaxpg.models._tables import check_single


@readable
class Solution(NamedTuple):
    """An optimum. Under `Horizon`, the results by state have a leading time axis.

    Attributes:
        policy: `[S, A]`. It attains `values`, and is deterministic unless there is entropy.
        log_policy: its logarithm, which stays accurate where `policy` underflows.
        objective, values, q_values, gain: as in `Evaluation`.
        advantages: Q − V, without the rounding that subtracting them would add.
        gap: a bound on the distance from `objective` to the true optimum, rounding included.
        steps: the number of policies evaluated.
        ok: false, with NaN results, if the input is invalid, or no policy could be shown optimal.
    """

    policy: Array
    log_policy: Array
    objective: Array
    values: Array
    q_values: Array
    advantages: Array
    gain: Array | None
    gap: Array
    steps: Array
    ok: Array


# These fields describe the search, and have no derivatives.
_UNSET: dict[str, Any] = dict.fromkeys(("gap", "steps", "ok"))


def solve(mdp: Model, criterion: Criterion) -> Solution:
    """The policy that is best from every state, by policy iteration or backward induction.

    With `entropy` it is the soft optimum, π = exp((Q − V) / τ). The results are differentiable in
    the model, γ and τ, to any order, through the optimality equations rather than the iterations.

    >>> best = solve(MDP([[[1.0], [1.0]]], [[0.0, 1.0]]), Discounted(0.75))
    >>> best.policy.tolist(), float(best.objective)
    ([[0.0, 1.0]], 4.0)
    """
    check_single(mdp)
    time_steps(criterion)
    if not is_traced((mdp, criterion)):
        best = _solve(mdp, criterion, widen=False)
        if best.gap.dtype == jnp.float64:
            return best
        if not is_traced(best.ok):
            # A plain call compiles the search in float64 only if it is needed.
            return best if best.ok else _solve(mdp, criterion, widen=True)
    return _solve(mdp, criterion, widen=None)


@jax.jit(static_argnames="widen")
def _solve(mdp: Model, criterion: Criterion, widen: bool | None) -> Solution:
    found = _search(*lax.stop_gradient((mdp, criterion)), widen)
    numbers = _stationary_in_policy(mdp, criterion, found._replace(**_UNSET))
    return numbers._replace(gap=found.gap, steps=found.steps, ok=found.ok)


def _search(mdp: Model, criterion: Criterion, widen: bool | None) -> Solution:
    given = pose(mdp, jnp.full_like(mdp.rewards, 1 / mdp.num_actions), criterion)
    problem, eps = prepare(given)[0], jnp.finfo(mdp.rewards.dtype).eps
    if isinstance(criterion, Horizon):
        log_policy, steps = without_drift(induct, problem, criterion.steps), jnp.ones((), jnp.int32)
        analysis = analyse(mdp, jnp.exp(log_policy), criterion)
        gap = _horizon_gap(analysis.problem, analysis.solved)
    else:
        solved, pi, log_policy, steps, gap = stationary_optimum(criterion.kind, given, widen)
        analysis = report(criterion, prepare(given._replace(pi=pi))[0], solved)

    gap = abs(gap) + TIE * eps * abs(analysis.solved.objective)
    spoil, ok = poison(analysis.solved.ok, gap.dtype), analysis.evaluation.ok
    return _read_out(analysis, log_policy * spoil)._replace(gap=gap * spoil, steps=steps, ok=ok)


def _horizon_gap(problem: Problem, solved: Solved) -> Array:
    """Σₜ γᵗ maxₛ (what one step could gain, plus what it may have lost to rounding)."""
    shortfall = _respond(relative_returns(problem, solved), decisions(problem), problem)[1]
    eps, step_eps = (
        float(jnp.finfo(x).eps) for x in (shortfall.dtype, working_dtype(problem, len(shortfall)))
    )
    arithmetic = step_eps * (solved.magnitude + abs(solved.rate))
    # τ, and the smaller of γ and 1 − γ, were rounded when they were given.
    entropy = (problem.pi * problem.bonus()).sum(-1)
    constants = eps * (entropy + problem.gamma * problem.complement * abs(solved.values))
    errors = (abs(shortfall) + TIE * (arithmetic + constants)).max(1)
    return (solved.occupancy.sum(1) * errors).sum()


def _respond(returns: Array, choices: Array, problem: Problem) -> tuple[Array, Array]:
    """`best_response` for tables that may have a time axis."""
    rows = (
        jnp.broadcast_to(x, returns.shape).reshape(-1, returns.shape[-1])
        for x in (returns, choices)
    )
    log_policy, values = best_response(next(rows), next(rows), problem.temperature)
    return log_policy.reshape(returns.shape), values.reshape(returns.shape[:-1])


def _read_out(analysis: Analysis, log_policy: Array) -> Any:
    result, problem = analysis.evaluation, analysis.problem
    advantages = result.advantages - problem.bonus()
    numbers = (result.objective, result.values, result.q_values, advantages, result.gain)
    return Solution(jnp.exp(log_policy), log_policy, *numbers, **_UNSET)


@jax.custom_jvp
def _stationary_in_policy(mdp: Model, criterion: Criterion, found: Solution) -> Solution:
    """`found`, with derivatives by the envelope theorem: the optimal policy may be held fixed."""
    return found


@_stationary_in_policy.defjvp
def _stationary_in_policy_jvp(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    # Through this call, higher derivatives see the policy move.
    found = _stationary_in_policy(*primals)
    support = found.log_policy > -jnp.inf

    def follow(mdp: Model, criterion: Criterion) -> Solution:
        analysis = analyse(mdp, found.policy, criterion)
        log_policy, problem = found.log_policy, analysis.problem
        if problem.temperature is not None:
            returns = relative_returns(problem, analysis.solved)
            log_policy = _respond(returns, support, problem)[0]
            if isinstance(criterion, Average):
                # The one exception: the bias is measured from its mean under the moving policy.
                analysis = analyse(mdp, jnp.exp(log_policy), criterion)
        return _read_out(analysis, log_policy)

    return found, jax.jvp(follow, tuple(primals[:2]), tuple(tangents[:2]))[1]

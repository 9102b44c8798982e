"""The optimal policy and its values."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.calls import jit
from jaxpg._xla.promotion import with_promotion
from jaxpg._xla.tangents import nan_unless
from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.bellman._greedy import TIE, relative_returns, respond_by_time
from jaxpg.bellman._prepare import prepare
from jaxpg.bellman._public import Evaluation, Solution
from jaxpg.chains._problem import Problem
from jaxpg.evaluation._evaluate import analyse
from jaxpg.models._checks import is_traced
from jaxpg.models._model import Model
from jaxpg.models._tables import check_single

# These fields describe the search, and have no derivatives.
_UNSET: dict[str, Any] = dict.fromkeys(("gap", "steps", "ok", "status"))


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


@jit(static_argnames="widen")
def _solve(mdp: Model, criterion: Criterion, widen: bool | None) -> Solution:
    found = _search(*lax.stop_gradient((mdp, criterion)), widen)
    numbers = _stationary_in_policy(mdp, criterion, found._replace(**_UNSET))
    return numbers._replace(**{name: getattr(found, name) for name in _UNSET})


def _search(mdp: Model, criterion: Criterion, widen: bool | None) -> Solution:
    given = criterion._pose(mdp, jnp.full_like(mdp.rewards, 1 / mdp.num_actions))
    result, pi, log_policy, steps, gap = criterion._optimum(given, widen)
    problem = prepare(given)[0]._replace(pi=pi)
    evaluation, spoil = result.report(problem), nan_unless(result.ok, gap.dtype)
    gap = abs(gap) + TIE * jnp.finfo(gap.dtype).eps * abs(result.objective)
    return _read_out(evaluation, problem, log_policy * spoil)._replace(
        gap=gap * spoil, steps=steps, ok=evaluation.ok, status=evaluation.status
    )


def _read_out(evaluation: Evaluation, problem: Problem, log_policy: Array) -> Solution:
    objective, values, q_values, advantages, _, gain, *_ = evaluation
    numbers = (objective, values, q_values, advantages - problem.bonus(), gain)
    return Solution(jnp.exp(log_policy), log_policy, *numbers, **_UNSET)


@jax.custom_jvp
def _stationary_in_policy(mdp: Model, criterion: Criterion, found: Solution) -> Solution:
    """`found`, with derivatives by the envelope theorem: the optimal policy may be held fixed."""
    return found


@_stationary_in_policy.defjvp
@with_promotion
def _stationary_in_policy_jvp(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    # Through this call, higher derivatives see the policy move.
    found = _stationary_in_policy(*primals)
    support = found.log_policy > -jnp.inf

    def follow(mdp: Model, criterion: Criterion) -> Solution:
        evaluation, problem, result, _ = analyse(mdp, found.policy, criterion)
        log_policy = found.log_policy
        if problem.temperature is not None:
            returns = relative_returns(problem, result)
            log_policy = respond_by_time(returns, support, problem.temperature)[0]
            if criterion._continuing:
                # The one exception: the bias is measured from its mean under the moving policy.
                evaluation, problem, *_ = analyse(mdp, jnp.exp(log_policy), criterion)
        return _read_out(evaluation, problem, log_policy)

    return found, jax.jvp(follow, tuple(primals[:2]), tuple(tangents[:2]))[1]

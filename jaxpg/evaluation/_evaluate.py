"""Exact policy evaluation."""

from typing import Any, NamedTuple

from jaxtyping import Array

from jaxpg._xla.calls import jit
from jaxpg.bellman._attempts import with_lazy_fallback
from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.bellman._public import Evaluation
from jaxpg.chains._problem import Problem
from jaxpg.models._model import Model
from jaxpg.models._tables import policy_table


class Analysis(NamedTuple):
    """An evaluation, with what the other layers need of its insides."""

    evaluation: Evaluation
    problem: Problem  # prepared; its policy has a time axis if the results do
    result: Any  # a `Result` of the criterion's own type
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


@with_lazy_fallback
@jit(may_vary=True)
def _evaluate(mdp: Model, table: Array, criterion: Criterion) -> tuple[Evaluation, Array]:
    evaluation = analyse(mdp, table, criterion).evaluation
    return evaluation, evaluation.status


def analyse(mdp: Model, table: Array, criterion: Criterion) -> Analysis:
    problem, result = criterion._evaluate(criterion._pose(mdp, table))
    return Analysis(result.report(problem), problem, result, result.has_gradient(problem))

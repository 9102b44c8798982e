"""An assertion for policy-gradient code, and models on which its usual mistakes are large."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.criteria import Discounted
from jaxpg.models._mdp import MDP
from jaxpg.models._model import Model
from jaxpg.sampling import _audit
from jaxpg.sampling._audit import flat
from jaxpg.sampling._moments import expected_gradient
from jaxpg.sampling._statistics import Moments, compare
from jaxpg.theorem._gradients import Params, Policy, policy_gradient

__all__ = ["Case", "assert_unbiased", "discount_case", "off_by_one_case", "truncation_case"]
DISCOUNT = "missing γᵗ"
TRUNCATION = "truncation treated as termination"
OFF_BY_ONE = "returns off by one step"


def assert_unbiased(
    gradients: Any,
    mdp: Model,
    policy: Policy,
    params: Params,
    criterion: Criterion,
    *,
    max_steps: int | None = None,
    samples: int = 100_000,
    key: Array | None = None,
    up_to_scale: bool = False,
    tolerance: float = _audit.TOLERANCE,
    alpha: float = _audit.ALPHA,
) -> _audit.Audit:
    """Raise an `AssertionError`, naming any known mistake that fits, unless the audit passes.

    Args:
        gradients: samples as for `audit_samples`, or an estimator to draw `samples` from.
        max_steps: the time limit of the episodes. Correct code bootstraps there, with exact values.
    """
    __tracebackhide__ = True
    problem = (mdp, policy, params, criterion)
    if max_steps is None:
        exact = policy_gradient(*problem)
    else:
        exact = expected_gradient(*problem, critic="exact", max_steps=max_steps)
    if not jnp.isfinite(_audit.flat(exact)).all():
        raise ValueError("the objective has no gradient; use a criterion that keeps it finite.")
    if callable(gradients):
        key = jax.random.key(0) if key is None else key
        moments = _audit.draw_moments(key, gradients, problem, exact, samples, up_to_scale)
    else:
        moments = _audit.given_moments(gradients, exact, up_to_scale)
        samples = int(moments.samples)
    moments = _audit.allowing_for_rare_returns(moments, problem, exact, samples, up_to_scale, alpha)
    report = _audit.judge(moments, exact, up_to_scale, tolerance, alpha)
    if report.passed:
        return report
    if not jnp.isfinite(report.variance):
        raise AssertionError("Some sampled gradients are not finite.")
    if not report.conclusive:
        needed = moments.samples * (report.detectable_bias / tolerance) ** 2
        advice = f"about {needed:,.0f} samples" if jnp.isfinite(needed) else "more samples"
        raise AssertionError(
            f"Inconclusive: {moments.samples:,.0f} samples could hide a bias of "
            f"{report.detectable_bias:.0%}, and the tolerance is {tolerance:.0%}. "
            f"Use {advice}, a baseline, or parameters with a larger gradient."
        )
    names = _explanations(moments, problem, max_steps, up_to_scale, alpha)
    unknown = "no known mistake" + ("" if max_steps else "; with a time limit, pass max_steps")
    chance = f"p = {report.p_value:.1e}" if report.p_value >= 1e-30 else "p < 1e-30"
    raise AssertionError(
        f"The gradient is biased by {report.bias:.1%} (cosine {report.cosine:.4f}, "
        f"{chance}). The samples match {', or '.join(names) or unknown}."
    )


class Case(NamedTuple):
    """The arguments of a gradient function, so that `*case` passes them all."""

    mdp: MDP
    policy: Policy
    params: Params
    criterion: Criterion


def discount_case() -> Case:
    """A corridor with a choice at each end. The last matters most only if γᵗ is dropped."""
    rewards = [[1, -1], [0, 0], [0, 0], [0, 0], [4, -4]]
    return _case([[1, 1], [2, 2], [3, 3], [4, 4], [5, 5]], rewards, 0.5)


def truncation_case() -> Case:
    """Cash or a pension. With `max_steps=2`, cash looks better unless returns are bootstrapped."""
    return _case([[2, 1], [1, 1]], [[1.5, 0], [0.8, 0]], 0.9)


def off_by_one_case() -> Case:
    """A sure reward now or a lesser one later, which wins if returns skip their first reward."""
    return _case([[2, 1], [2, 2]], [[2, 0], [2, 0]], 0.9)


def _case(successors: list[list[int]], rewards: Any, gamma: float) -> Case:
    """A deterministic model with a terminal state appended, and the uniform softmax policy."""
    end = len(successors)
    transitions = np.eye(end + 1)[[*successors, [end, end]]]
    mdp = MDP(transitions, [*rewards, [0, 0]], initial=0, terminal=[end])
    return Case(mdp, jax.nn.softmax, jnp.zeros((end + 1, 2)), Discounted(gamma))


def _explanations(
    moments: Moments, problem: Any, max_steps: int | None, up_to_scale: bool, alpha: float
) -> list[str]:
    """The shortest combinations of mistakes whose exact mean the samples do not contradict."""
    found = []
    for mistakes, mean in _mistaken_means(problem, max_steps):
        for sign, signs in ((1, []), (-1, ["wrong sign"])):
            if compare(moments, sign * mean, up_to_scale, alpha).p_value >= alpha:
                found.append(mistakes + signs)
            scaled = compare(moments, sign * mean, True, alpha)
            if scaled.p_value >= alpha and scaled.detectable < 1:
                found.append([*mistakes, *signs, f"wrong scale (by {scaled.scale:.3g})"])
    fewest = min(map(len, filter(None, found)), default=0)
    return list(dict.fromkeys(" and ".join(names) for names in found if len(names) == fewest > 0))


def _mistaken_means(problem: Any, max_steps: int | None) -> Iterator[tuple[list[str], Array]]:
    mdp, criterion = problem[0], problem[3]
    gamma = float(criterion._constants(mdp.rewards.dtype).gamma)
    rewards, steps = mdp.rewards, time_steps(criterion)
    if steps:  # without a time axis, a square table could be read as values by time and state
        rewards = jnp.broadcast_to(rewards, (steps, *rewards.shape))
    for discount in [[], [DISCOUNT]] if gamma < 1 else [[]]:
        options: dict[str, Any] = {"discount_states": not discount, "max_steps": max_steps}
        immediate = flat(expected_gradient(*problem, critic=rewards, **options))
        for truncation in [[], [TRUNCATION]] if max_steps else [[]]:
            critic = "exact" if max_steps and not truncation else None
            mean = flat(expected_gradient(*problem, critic=critic, **options))
            yield discount + truncation, mean
            # A return that starts late lacks its first reward, and may lack one factor γ.
            late = mean - immediate
            yield [*discount, *truncation, OFF_BY_ONE], late
            if 0 < gamma < 1:
                yield [*discount, *truncation, OFF_BY_ONE], late / gamma

"""Naming the known mistakes that would explain biased samples."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxpg.bellman._criterion import time_steps
from jaxpg.sampling._audit import flat
from jaxpg.sampling._expected import expected_gradient
from jaxpg.sampling._statistics import Moments, compare

DISCOUNT = "missing γᵗ"
TRUNCATION = "truncation treated as termination"
OFF_BY_ONE = "returns off by one step"
SIGN = "wrong sign"
SCALE = "wrong scale"


def explanations(
    moments: Moments, problem: Any, max_steps: int | None, up_to_scale: bool, alpha: float
) -> list[str]:
    """The shortest combinations of mistakes whose exact mean the samples do not contradict."""
    found = []
    for mistakes, mean in _mistaken_means(problem, max_steps):
        for sign, signs in ((1, []), (-1, [SIGN])):
            if compare(moments, sign * mean, up_to_scale, alpha).p_value >= alpha:
                found.append(mistakes + signs)
            scaled = compare(moments, sign * mean, True, alpha)
            if scaled.p_value >= alpha and scaled.detectable < 1:
                found.append([*mistakes, *signs, f"{SCALE} (by {scaled.scale:.3g})"])
    fewest = min(map(len, filter(None, found)), default=0)
    return list(dict.fromkeys(" and ".join(names) for names in found if len(names) == fewest > 0))


def _mistaken_means(problem: Any, max_steps: int | None) -> Iterator[tuple[list[str], Array]]:
    mdp, criterion = problem[0], problem[3]
    gamma = getattr(criterion, "gamma", 1.0)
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

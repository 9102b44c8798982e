"""Estimators: functions `(key, mdp, policy, params, criterion)` that sample the gradient."""

from jaxpg.sampling._estimators import (
    Estimator,
    LearntCritic,
    actor_critic,
    all_actions,
    learn_critic,
    reinforce,
)

__all__ = ["Estimator", "LearntCritic", "actor_critic", "all_actions", "learn_critic", "reinforce"]

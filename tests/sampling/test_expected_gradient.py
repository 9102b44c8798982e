"""Exact mean updates, against sums over every trajectory and against closed forms."""

import itertools

import jax
import numpy as np
import pytest
from jax.nn import softmax

import jaxpg
from jaxpg import MDP, Average, Discounted, expected_gradient

RANDOM = np.random.default_rng(1)
P, R = RANDOM.dirichlet(np.ones(2), (2, 2)), RANDOM.normal(size=(2, 2))
THETA, VALUES = RANDOM.normal(size=(2, 2)), RANDOM.normal(size=2)
MODEL, PI = MDP(P, R, initial=0), np.exp(THETA) / np.exp(THETA).sum(1, keepdims=True)


@pytest.mark.parametrize("flag", [True, False])
def test_gae_with_a_time_limit_against_enumeration(flag):
    wanted = np.zeros((2, 2))
    for path in itertools.product(range(2), repeat=6):
        states, actions = np.array([0, *path[3:]]), np.array(path[:3])
        chance = (PI[states[:3], actions] * P[states[:3], actions, states[1:]]).prod()
        values = VALUES[states] * [1, 1, 1, flag]
        errors = R[states[:3], actions] + 0.8 * values[1:] - values[:3]
        for t in range(3):
            advantage = errors[t:] @ 0.4 ** np.arange(3 - t) * (0.8**t if flag else 1)
            wanted[states[t]] += chance * advantage * (np.eye(2)[actions[t]] - PI[states[t]])
    options = {"critic": VALUES, "lam": 0.5, "bootstrap": flag, "discount_states": flag}
    found = expected_gradient(MODEL, softmax, THETA, Discounted(0.8), max_steps=3, **options)
    np.testing.assert_allclose(found, wanted, atol=1e-12)


@pytest.mark.slow
def test_lambda_runs_from_the_critic_to_the_theorem():
    problem = (MODEL, softmax, THETA, Discounted(0.8))
    ends = jax.vmap(lambda lam: expected_gradient(*problem, critic=VALUES, lam=lam))(np.arange(2.0))
    np.testing.assert_allclose(ends[0], jaxpg.critic_gradient(*problem, R + 0.8 * P @ VALUES))
    np.testing.assert_allclose(ends[1], jaxpg.policy_gradient(*problem))


@pytest.mark.slow
def test_a_window_cuts_the_differential_return():
    problem, keys = (MODEL, softmax, THETA, Average()), jax.random.split(jax.random.key(0), 200_000)
    samples = jax.vmap(lambda key: jaxpg.estimators.reinforce(window=2)(key, *problem))(keys)
    wanted = jaxpg.critic_gradient(*problem, R + P @ (PI * R).sum(1))
    assert jaxpg.audit_samples(samples, wanted).passed


@pytest.mark.slow
def test_several_periodic_classes_leave_reinforce_unbiased():
    transitions = np.eye(4)[[[1, 3], [2, 2], [1, 1], [3, 3]]]
    mdp = MDP(transitions, [[0, 0], [2, 0], [0, 3], [1, -1]], initial=0)
    problem, estimator = (mdp, softmax, np.zeros((4, 2)), Average()), jaxpg.estimators.reinforce()
    assert jaxpg.audit(jax.random.key(0), estimator, *problem, samples=20_000).passed

"""A plain NumPy REINFORCE on the Gymnasium interface passes, and each planted mistake is named."""

import jax
import numpy as np
import pytest

import jaxpg
from jaxpg.testing import assert_unbiased, discount_case, off_by_one_case, truncation_case


def numpy_reinforce(case, mistake=None, max_steps=None, episodes=5000):
    env, random = jaxpg.to_gymnasium(case.mdp, max_steps=max_steps), np.random.default_rng(0)
    pi, gamma = np.asarray(case.policy(case.params)), case.criterion.gamma
    values = np.asarray(jaxpg.evaluate(case.mdp, pi, case.criterion).values)
    gradients = np.zeros((episodes, *pi.shape))
    env.reset(seed=1)
    for gradient in gradients:
        state, steps, terminated, truncated = env.reset()[0], [], False, False
        while not (terminated or truncated):
            action = int(random.random() >= pi[state, 0])
            successor, reward, terminated, truncated, _ = env.step(action)
            steps.append((state, action, reward))
            state = successor
        later = values[state] if truncated and mistake != "truncation" else 0
        for time, (state, action, reward) in reversed(list(enumerate(steps))):
            now = reward + gamma * later
            weight = 1 if mistake == "discount" else gamma**time
            score = np.eye(2)[action] - pi[state]
            gradient[state] += weight * score * (later if mistake == "late" else now)
            later = now
    return gradients * {"sign": -1, "scale": 3}.get(mistake, 1)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("build", "max_steps", "mistake", "name"),
    [
        (discount_case, None, "discount", "missing γᵗ"),
        (truncation_case, 2, "truncation", "truncation treated as termination"),
        (off_by_one_case, None, "late", "returns off by one step"),
        (off_by_one_case, None, "sign", "wrong sign"),
        (off_by_one_case, None, "scale", r"wrong scale \(by (2\.9|3)[.\d]*\)"),
    ],
)
def test_each_mistake_is_named(build, max_steps, mistake, name):
    case = build()
    assert_unbiased(numpy_reinforce(case, None, max_steps), *case, max_steps=max_steps)
    with pytest.raises(AssertionError, match=rf"match {name}\.$"):
        assert_unbiased(numpy_reinforce(case, mistake, max_steps), *case, max_steps=max_steps)


@pytest.mark.slow
def test_too_few_samples_do_not_pass():
    case = off_by_one_case()
    with pytest.raises(AssertionError, match="Inconclusive"):
        assert_unbiased(numpy_reinforce(case, episodes=50), *case)


@pytest.mark.slow
def test_a_mistake_is_named_when_steps_states_and_actions_are_as_many():
    mdp = jaxpg.MDP(np.full((2, 2, 2), 0.5), np.eye(2))
    problem = (mdp, jax.nn.softmax, np.zeros((2, 2)), jaxpg.Horizon(2))
    exact = np.array([[0.25, -0.25], [-0.25, 0.25]]) * (np.asarray(mdp.initial)[:, None] + 0.5)
    samples = np.random.default_rng(0).normal(-exact, 0.1, (5000, 2, 2))
    with pytest.raises(AssertionError, match=r"p < 1e-30\).*match wrong sign\.$"):
        assert_unbiased(samples, *problem)


@pytest.mark.slow
def test_a_mistake_is_named_in_an_estimator_up_to_scale():
    case, wrong = discount_case(), jaxpg.estimators.reinforce(discount_states=False)
    with pytest.raises(AssertionError, match=r"match missing γᵗ\.$"):
        assert_unbiased(wrong, *case, samples=5000, up_to_scale=True)

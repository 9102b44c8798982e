"""An audit allows for rewards that its samples never met, and for nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import softmax

import jaxpg
from jaxpg.estimators import reinforce
from jaxpg.testing import assert_unbiased

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_float32():
    with jax.enable_x64(False):
        yield


def test_reinforce_does_not_fail_on_river_swim():
    problem = (jaxpg.examples.river_swim(), softmax, jnp.zeros((6, 2)), jaxpg.Horizon(20))
    run = jax.vmap(lambda key: jaxpg.audit(key, reinforce(), *problem, samples=1000))
    reports = jax.jit(run)(jax.random.split(jax.random.key(0), 200))
    assert (reports.variance < jaxpg.reinforce_variance(*problem) / 100).sum() >= 5  # no jackpot
    assert not reports.conclusive.any()


def lottery(chance):
    """Action 0 pays 1. Action 1 pays 2 on average, but only with this chance."""
    transitions = np.array([[[0, 1, 0], [0, 1 - chance, chance]], *[[[0, 1, 0]] * 2] * 2])
    rewards = np.zeros((3, 2, 3))
    rewards[0] = [[1, 1, 1], [0, 0, 2 / chance]]
    mdp = jaxpg.MDP(transitions, rewards, initial=0)
    # Unused parameters make the variance an estimate from random directions.
    return mdp, lambda x: softmax(x[:3]), jnp.zeros((20, 2)), jaxpg.Horizon(1)


def episodes(returns):
    """10,000 samples of REINFORCE, with each action's return as given."""
    samples = np.zeros((5000, 2, 20, 2), "float32")
    samples[:, :, 0] = (np.eye(2) - 0.5) * np.array(returns)[:, None]
    return samples.reshape(-1, 20, 2)


@pytest.mark.parametrize("scale", [None, 1e-3, 1e3])
def test_samples_without_the_prize_fail_only_if_they_should_have_met_it(scale):
    samples, options = (scale or 1) * episodes([1, 0]), {"up_to_scale": scale is not None}
    with pytest.raises(AssertionError, match="Inconclusive"):
        assert_unbiased(samples, *lottery(1e-4), **options)
    with pytest.raises(AssertionError, match="biased"):
        assert_unbiased(samples, *lottery(1e-2), **options)


def test_a_small_bias_in_a_precise_estimator_fails_where_no_return_is_rare():
    """One episode of REINFORCE is so noisy that 10,000 would not show this bias of 1%."""
    precise = 1.01 * episodes([1, 2]).mean(0) + 1e-3 * episodes([1, 1])
    with pytest.raises(AssertionError, match=r"biased by 1\.0%"):
        assert_unbiased(precise, *lottery(0.5))

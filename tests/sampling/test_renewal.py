"""Under `Average`, cycles start from the same states whichever solver ran, however it rounded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import softmax

import jaxpg
from jaxpg import MDP, Average, SparseMDP
from jaxpg._xla.promotion import with_promotion
from jaxpg.sampling._setting import Setting, Update


def rings(states, classes, seed):
    """Successors, probabilities and rewards, with every state of a class visited equally."""
    random, size = np.random.default_rng(seed), states // classes
    numbers = np.arange(states)[:, None, None]
    successors = (numbers + random.integers(size, size=(2, 3)) * [0, 1, 1] + [1, 0, 0]) % size
    probabilities = np.broadcast_to(random.dirichlet(np.ones(3), 2), successors.shape)
    return successors + numbers // size * size, probabilities, random.normal(size=(states, 2))


@jax.jit
def renewals(mdp):
    return with_promotion(Setting)(
        mdp, jnp.full_like(mdp.rewards, 0.5), Average(), Update()
    ).course.renewals


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tied_states_renew_at_the_first_of_each_class(x64):
    """One class takes plain elimination, and several need pivoting."""
    with jax.enable_x64(x64):
        for seed, classes in enumerate([1, 2, 3] * 4):
            found = renewals(SparseMDP(*rings(12, classes, seed)).to_dense())
            assert np.flatnonzero(found).tolist() == list(range(0, 12, 12 // classes))


@pytest.mark.slow
@jax.enable_x64(False)
def test_reinforce_and_its_variance_renew_at_the_first_of_tied_states():
    """States 1 and 2 alternate. Only a cycle from 1 credits its choice with the reward of 2."""
    transitions = np.eye(4)[[[1, 1], [2, 2], [1, 1], [3, 3]]]  # 3 is a class that is never entered
    mdp = MDP(transitions, [[0, 0], [0, 0], [2, 2], [5, 1]], initial=0)
    problem = (mdp, softmax, np.zeros((4, 2), "float32"), Average())
    # The gain is 1, so the returns are 0 from state 1 and 1 from state 2, each with weight ½.
    sample = jaxpg.estimators.reinforce()(jax.random.key(0), *problem)
    np.testing.assert_allclose(abs(sample), [[0, 0], [0, 0], [0.25, 0.25], [0, 0]], atol=1e-6)
    np.testing.assert_allclose(jaxpg.reinforce_variance(*problem), 2 * 0.25**2, rtol=1e-5)

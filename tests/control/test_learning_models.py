"""Real uses of the derivatives of `solve`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose

import jaxpg
from jaxpg._xla.promotion import with_promotion

CRITERION = jaxpg.Discounted(0.9, entropy=0.5)
TRUE = jaxpg.random_mdp(jax.random.key(0), 5, 3, concentration=0.3, initial=None)


@with_promotion  # which optax needs
def minimise(loss, start, learning_rate, steps):
    optimizer = optax.adam(optax.cosine_decay_schedule(learning_rate, steps))

    def step(state, _):
        updates, optimizer_state = optimizer.update(jax.grad(loss)(state[0]), state[1])
        return (optax.apply_updates(state[0], updates), optimizer_state), None

    return jax.lax.scan(step, (start, optimizer.init(start)), length=steps)[0][0]


def visits(mdp):
    policy = jaxpg.solve(mdp, CRITERION).policy
    return jaxpg.evaluate(mdp, policy, CRITERION).occupancy[:, None] * policy


@pytest.mark.slow
def test_maximum_causal_entropy_inverse_rl_recovers_the_occupancy():
    expert = visits(TRUE)

    def negative_log_likelihood(rewards):
        return -(expert * jaxpg.solve(TRUE.replace(rewards=rewards), CRITERION).log_policy).sum()

    start = jnp.zeros((5, 3))
    assert abs(visits(TRUE.replace(rewards=start)) - expert).max() > 0.1
    learnt = minimise(negative_log_likelihood, start, 0.1, 400)
    assert_allclose(visits(TRUE.replace(rewards=learnt)), expert, atol=1e-6)


@pytest.mark.thorough
def test_a_model_is_learnt_through_its_soft_optimal_policy():
    """The model has the wrong rewards, so its transitions must make up for them."""
    rewards = jnp.broadcast_to(3 * jnp.arange(5.0)[:, None], (5, 3))

    def true_objective(logits):
        policy = jaxpg.solve(jaxpg.MDP(jax.nn.softmax(logits), rewards), CRITERION).policy
        return jaxpg.evaluate(TRUE, policy, CRITERION).objective

    start, best = jnp.zeros((5, 3, 5)), jaxpg.solve(TRUE, CRITERION).objective
    learnt = minimise(lambda logits: -true_objective(logits), start, 0.05, 400)
    before, after = (best - jax.jit(true_objective)(logits) for logits in (start, learnt))
    assert before > 0.1 and -1e-12 < after < 1e-8

"""Fitted critics, against weighted least squares in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg

MODEL = jaxpg.random_mdp(jax.random.key(0), 5, 3)


def test_linear_critic_matches_least_squares_and_is_biased():
    mdp, criterion = MODEL, jaxpg.Horizon(2)
    features, theta = np.random.default_rng(0).normal(size=(5, 3, 4)), np.zeros((5, 3))
    setting = (mdp, jax.nn.softmax, theta, criterion)
    fit = jaxpg.fit_critic(*setting, lambda w: features @ w, np.zeros(4), optax.sgd(0.3), 2000)
    result = jaxpg.evaluate(mdp, jax.nn.softmax(theta), criterion)
    root = np.sqrt(np.repeat(result.occupancy, 3))
    rows, targets = (
        root[:, None] * np.tile(features.reshape(15, 4), (2, 1)),
        root * result.q_values.ravel(),
    )
    np.testing.assert_allclose(fit.weights, np.linalg.lstsq(rows, targets)[0], atol=1e-9)
    assert fit.ok and fit.residual < 1e-9
    exact = jaxpg.policy_gradient(*setting)
    np.testing.assert_allclose(jaxpg.critic_gradient(*setting, result.q_values), exact, atol=1e-13)
    assert abs(jaxpg.critic_gradient(*setting, fit.values) - exact).max() > 1e-3


def test_network_critic_that_fits_gives_the_exact_gradient():
    """With a mask, a terminal state, entropy, and a policy and critic that vary with time."""
    mdp = MODEL.replace(initial=np.full(5, 0.2), terminal=[4], mask=np.eye(5, 3) == 0)
    rng = np.random.default_rng(0)
    inputs, theta = rng.normal(size=(2, 5, 6)), rng.normal(size=(2, 5, 3)) / 2
    weights = {"hidden": rng.normal(size=(6, 16)) / 3, "out": np.zeros((16, 3))}
    setting = (mdp, jax.nn.softmax, theta, jaxpg.Horizon(2, entropy=0.1))

    def network(weights):
        return jnp.tanh(inputs @ weights["hidden"]) @ weights["out"]

    fit = jaxpg.fit_critic(*setting, network, weights, optax.sgd(0.3, momentum=0.9), 3000)
    assert fit.ok and fit.error < 1e-9
    exact = jaxpg.policy_gradient(*setting)
    np.testing.assert_allclose(jaxpg.critic_gradient(*setting, fit), exact, atol=1e-9)


@pytest.mark.slow
def test_critics_see_the_choice_between_closed_classes():
    """State 0 chooses, for good, between state 1, which gains 1/2, and state 2, which gains 3."""
    mdp = jaxpg.MDP(np.eye(3)[[[1, 2], [1, 1], [2, 2]]], [[9.0, 0], [0, 1], [2, 4]], initial=0)
    setting = (mdp, jax.nn.softmax, np.zeros((3, 2)), jaxpg.Average())
    compatible = jaxpg.compatible_critic(*setting)
    np.testing.assert_allclose(compatible.weights[:, 1], [1.25, 0.5, 1], atol=1e-14)
    fitted = jaxpg.fit_critic(*setting, jnp.asarray, np.zeros((3, 2)), optax.sgd(2.0), 200)
    np.testing.assert_allclose(fitted.values[0], [0.5, 3], atol=1e-12)
    for critic in (compatible, fitted):
        found = jaxpg.critic_gradient(*setting, critic)
        np.testing.assert_allclose(found[:, 1], [0.625, 0.125, 0.25], atol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"critic": np.ones(3)}, "critic is .*must be a function"),
        ({"weights": np.zeros(3)}, r"critic\(weights\) has shape \(3,\); give \(5, 3\)"),
        ({"weights": np.zeros((5, 3), int)}, "weights holds int64.*; convert it to floats"),
        ({"target": "values"}, "give 'q_values' or 'advantages'"),
        ({"optimizer": 0.1}, "optimizer is 0.1"),
    ],
)
def test_bad_arguments_are_named(change, message):
    theta = np.zeros((5, 3))
    arguments = {"critic": jnp.tanh, "weights": theta, "optimizer": optax.sgd(0.1), "steps": 1}
    with pytest.raises(ValueError, match=message):
        jaxpg.fit_critic(MODEL, jax.nn.softmax, theta, jaxpg.Average(), **arguments | change)

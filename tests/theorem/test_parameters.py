"""Modules of other libraries, given where only their floats belong."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg.estimators import learn_critic

MODEL, ONCE, SGD = jaxpg.MDP([[[1.0], [1.0]]], [[0.0, 1.0]]), jaxpg.Horizon(1), optax.sgd(0.1)
SETTING, KEY = (MODEL, jax.nn.softmax, np.zeros((1, 2)), ONCE), jax.random.key(0)
CALLS = [
    lambda x: jaxpg.policy_gradient(MODEL, jnp.tanh, x, ONCE),
    lambda x: jaxpg.natural_gradient(MODEL, jnp.tanh, x, ONCE),
    lambda x: jaxpg.optimize(MODEL, jnp.tanh, x, ONCE, SGD, 1),
    lambda x: jaxpg.fit_critic(*SETTING, jnp.tanh, x, SGD, 1),
    lambda x: learn_critic(KEY, *SETTING, SGD, 1, critic=jnp.tanh, weights=x),
]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: eqx.nn.MLP(1, 2, 2, 1, key=KEY), r"\.activation holds a .*eqx\.partition"),
        (lambda: eqx.nn.Dropout(), r"\.inference holds bool, .*; keep only .*eqx\.partition"),
        (lambda: {"count": jnp.uint32(0)}, r"holds uint32, .*; keep only .*nnx\.split"),
        (lambda: {"key": KEY}, r"\['key'\] holds key<fry>, .*; keep only"),
        (lambda: {"bias": 0}, r"\['bias'\] holds int64, .*; convert it to floats"),
    ],
)
def test_a_leaf_without_a_gradient_is_named_with_its_remedy(build, message):
    """The state of Flax's dropout is a count and a key."""
    tree = build()
    for call in CALLS:
        with pytest.raises(ValueError, match=f"^(params|weights).*{message}"):
            call(tree)

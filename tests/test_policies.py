"""The common policies, against their formulas in NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import jaxpg
from jaxpg import policies

STATES, ACTIONS = 4, 2
normal = np.random.default_rng(0).normal
BY_STATE, BY_ACTION = normal(size=(STATES, 3)), normal(size=(STATES, ACTIONS, 3))
THETA = normal(size=(STATES, ACTIONS))
LAYERS = [
    {"weights": normal(size=shape), "bias": normal(size=shape[1])} for shape in [(3, 5), (5, 2)]
]
HIDDEN = np.tanh(BY_STATE @ LAYERS[0]["weights"] + LAYERS[0]["bias"])


def normalised(weights):
    return weights / weights.sum(-1, keepdims=True)


# policy, parameters, and weights that the probabilities are proportional to
CASES = {
    "direct": (policies.direct, normalised(abs(THETA)), abs(THETA)),
    "escort": (policies.escort, THETA, THETA**2),
    "escort 1.5": (partial(policies.escort, power=1.5), THETA, abs(THETA) ** 1.5),
    "by action": (policies.log_linear(BY_ACTION), THETA[:3, 0], np.exp(BY_ACTION @ THETA[:3, 0])),
    "by state": (policies.log_linear(BY_STATE), THETA[:3], np.exp(BY_STATE @ THETA[:3])),
    "aliased": (policies.aliased([1, 0, 1, 1]), THETA[:2], np.exp(THETA[[1, 0, 1, 1]])),
    "mlp": (
        policies.mlp(BY_STATE),
        LAYERS,
        np.exp(HIDDEN @ LAYERS[1]["weights"] + LAYERS[1]["bias"]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_table_matches_its_formula_and_keeps_the_dtype(name):
    policy, params, weights = CASES[name]
    assert_allclose(jax.jit(policy)(params), normalised(weights), rtol=1e-13)
    single = jax.tree.map(lambda leaf: leaf.astype(np.float32), params)
    assert jax.eval_shape(policy, single).dtype == np.float32


@pytest.mark.parametrize("name", CASES)
def test_theorem_matches_finite_differences(name):
    policy, params, _ = CASES[name]
    rng = np.random.default_rng(1)
    transitions = rng.dirichlet(np.ones(STATES), (STATES, ACTIONS))
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), params)
    compiled = jax.jit(policy)

    def objective(step):
        moved = jax.tree.map(lambda leaf, change: leaf + step * change, params, direction)
        pi = normalised(np.asarray(compiled(moved)))
        chain = np.einsum("sa,sat->st", pi, transitions)
        return np.linalg.solve(np.eye(STATES) - 0.9 * chain, (pi * THETA).sum(1)).mean()

    mdp = jaxpg.MDP(transitions, THETA)
    gradient = jaxpg.policy_gradient(mdp, compiled, params, jaxpg.Discounted(0.9))
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert_allclose(slope, (objective(1e-6) - objective(-1e-6)) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize("power", [1, 1.5, 2])
def test_escort_is_finite_at_zeros_and_at_any_scale(power):
    theta = np.array([[0, 1, -1], [0, 0, 0], [1e30, 0, 1e30], [0, 1e-15, 0]], np.float32)
    policy = partial(policies.escort, power=power)
    table, jacobian = jax.jit(lambda x: (policy(x), jax.jacrev(policy)(x)))(theta)
    assert_allclose(table, normalised(np.array([[0, 1, 1], [1, 1, 1], [1, 0, 1], [0, 1, 0]])))
    assert np.isfinite(jacobian).all()


def test_escort_has_its_true_curvature_at_zero():
    check_grads(jax.jit(policies.escort), (jnp.array([[0.0, 2.0, -1.0]]),), 2, modes=["rev"])


def test_traced_observation_out_of_range_gives_nan():
    table = jax.jit(lambda seen: policies.aliased(seen)(THETA[:2]))(jnp.array([0, 2, -1]))
    assert np.isnan(table).all(1).tolist() == [False, True, True]


def test_mlp_params_have_the_stated_layers_and_variance():
    params = policies.mlp_params(jax.random.key(0), 100, 3, hidden=100, dtype=np.float32)
    assert [layer["weights"].shape for layer in params] == [(100, 100), (100, 3)]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float32"}
    assert_allclose(np.var(np.asarray(params[0]["weights"])), 0.01, rtol=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: policies.escort(THETA, power=0.5), "power is 0.5"),
        (lambda: policies.log_linear(np.ones(3)), r"\[S, D\] or \[S, A, D\]"),
        (lambda: policies.log_linear([[1, np.nan]]), "state 0, feature 1 is nan"),
        (lambda: policies.log_linear(BY_STATE)(np.ones(3)), r"give shape \(3, actions\)"),
        (lambda: policies.aliased([0.5, 1.0]), "one integer for each state"),
        (lambda: policies.aliased([0, 4])(THETA), "at state 1 is 4; params gives rows 0 to 3"),
        (lambda: policies.mlp(np.eye(4))(LAYERS), "takes 3 inputs"),
        (lambda: policies.mlp_params(jax.random.key(0), 3, 2, (0,)), "hidden must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

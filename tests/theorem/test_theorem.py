"""The steps of the theorem's proof, and that `verify` can fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from tests.support.hard_models import draw

MDP, LOGITS = draw("dense", 5, 0, np.float64)
PI = jax.nn.softmax(LOGITS)
GAMMA = 0.9
DISCOUNTED = jaxpg.Discounted(GAMMA)


@pytest.fixture(scope="module", params=[DISCOUNTED, jaxpg.Average()], ids=str)
def proof(request):
    """Results, their Jacobians by forward mode, Σₐ ∇π Q by state, and the discounted chain."""
    criterion = request.param

    def results(logits):
        return jaxpg.evaluate(MDP, jax.nn.softmax(logits), criterion)._replace(ok=None)

    result = results(LOGITS)
    local = jax.jacfwd(lambda logits: (jax.nn.softmax(logits) * result.q_values).sum(1))(LOGITS)
    slopes = jax.jit(jax.jacfwd(results))(LOGITS)
    return result, slopes, local, getattr(criterion, "gamma", 1) * MDP.chain(PI)


def test_the_recursion_for_the_gradient_of_values(proof):
    result, slopes, local, chain = proof
    drift = 0 if result.gain is None else slopes.objective[None]
    assert_allclose(
        slopes.values, local - drift + np.tensordot(chain, slopes.values, 1), atol=1e-13
    )


def test_unrolling_converges_to_the_sum(proof):
    result, slopes, local, chain = proof
    weights, visits, errors = MDP.initial, 0, []
    for steps in range(1, 401):
        visits, weights = visits + weights, weights @ chain
        unrolled = np.tensordot(visits if result.gain is None else visits / steps, local, 1)
        errors.append(abs(unrolled - slopes.objective).max())
    assert errors[399] < errors[39] / 5 < errors[3] / 25
    assert_allclose(np.tensordot(result.occupancy, local, 1), slopes.objective, atol=1e-13)


def test_stationarity(proof):
    result, slopes, _, chain = proof
    source = MDP.initial if result.gain is None else 0
    assert_allclose(result.occupancy, source + result.occupancy @ chain, rtol=1e-14)
    assert abs(slopes.occupancy).max() > 1e-3  # d does move, though the theorem has no term for it


def test_a_baseline_changes_nothing(proof):
    result, slopes, *_ = proof
    weights = result.occupancy[:, None] * (result.q_values - 7.0 * np.arange(5)[:, None])
    assert_allclose(jax.vjp(jax.nn.softmax, LOGITS)[1](weights)[0], slopes.objective, atol=1e-12)


def by_hand(mistake=None):
    def gradient(mdp, policy, params, criterion):
        pi, pull_back = jax.vjp(policy, params)
        chain, identity = mdp.chain(pi), np.eye(mdp.num_states, dtype=pi.dtype)
        system = identity - GAMMA * chain
        values = jnp.linalg.solve(system, (pi * mdp.rewards).sum(1))
        occupancy = jnp.linalg.solve(system if mistake == "transposed" else system.T, mdp.initial)
        if mistake == "undiscounted":
            occupancy = jnp.linalg.matrix_power(chain, 256)[0] / (1 - GAMMA)
        occupancy *= {"normalised": 1 - GAMMA, "one percent": 1.01, "nan": np.nan}.get(mistake, 1)
        return pull_back(occupancy[:, None] * (mdp.rewards + GAMMA * mdp.expectation(values)))[0]

    return gradient


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "mistake", [None, "normalised", "undiscounted", "transposed", "one percent", "nan"]
)
def test_planted_errors_fail_and_a_right_formula_passes(mistake, dtype):
    for seed in range(10):
        mdp, logits = draw("dense", 5, seed, dtype)
        report = jaxpg.verify(mdp, jax.nn.softmax, logits, DISCOUNTED, gradient=by_hand(mistake))
        assert report.conclusive and report.passed == (mistake is None)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("criterion", [jaxpg.Discounted(0.99), jaxpg.Average()], ids=str)
def test_no_false_alarm(criterion, dtype):
    """50,000 models for each criterion and dtype, with policies from uniform to saturated."""

    def check(key, scale):
        mdp = jaxpg.random_mdp(key, 6, 3, branching=2, dtype=dtype)
        logits = scale * jax.random.normal(jax.random.fold_in(key, 1), (6, 3), dtype)
        report = jaxpg.verify(mdp, jax.nn.softmax, logits, criterion)
        return report.passed, report.conclusive

    scales = np.linspace(0, 4, 50_000, dtype=dtype)
    passed, conclusive = jax.jit(jax.vmap(check))(
        jax.random.split(jax.random.key(0), 50_000), scales
    )
    assert passed.all() and conclusive.mean() > 0.98


@pytest.mark.slow
def test_any_pytree_of_parameters():
    def policy(params):
        return jax.nn.softmax(params["scale"] * LOGITS + params["rest"][0][None])

    params = {"scale": 0.7, "rest": (jnp.arange(3.0), None, jnp.ones(2))}
    report = jaxpg.verify(MDP, policy, params, DISCOUNTED, gradient=by_hand())
    assert report.passed and jax.tree.structure(report.autodiff) == jax.tree.structure(params)
    for gradient in (jaxpg.policy_gradient, jaxpg.autodiff_gradient):
        found = gradient(MDP, policy, params, DISCOUNTED)
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-12), found, report.candidate)


def test_a_gradient_lost_in_rounding_is_inconclusive():
    same_actions = jaxpg.MDP(MDP.transitions[:, [0, 0, 0]], MDP.rewards[:, 0], 0)
    report = jaxpg.verify(same_actions, jax.nn.softmax, LOGITS, DISCOUNTED)
    assert report.passed and not report.conclusive


def test_the_gradient_in_a_table_is_over_the_allowed_mass():
    mdp = MDP.replace(mask=np.arange(15).reshape(5, 3) % 4 > 0)
    result = jaxpg.evaluate(mdp, PI, DISCOUNTED)
    mass = np.where(mdp.mask, PI, 0).sum(1, keepdims=True)
    expected = result.occupancy[:, None] * (result.q_values - result.values[:, None]) / mass
    report = jaxpg.verify(mdp, lambda table: table, PI, DISCOUNTED)
    assert_allclose(
        [report.autodiff, report.candidate], [np.where(mdp.mask, expected, 0)] * 2, atol=1e-12
    )


@pytest.mark.parametrize("policy", [jax.nn.softmax, lambda table: table], ids=["softmax", "direct"])
def test_wrong_gradients_fail_with_a_mask(policy):
    mdp = MDP.replace(mask=np.arange(15).reshape(5, 3) != 4)
    for factor in (1, -1, 0, 1.01):

        def scaled(*arguments, factor=factor):
            return factor * jaxpg.policy_gradient(*arguments)

        report = jaxpg.verify(mdp, policy, PI, DISCOUNTED, gradient=scaled)
        assert report.conclusive and report.passed == (factor == 1)


def test_a_plain_call_sees_what_its_policy_closes_over():
    scale = np.ones(())

    def policy(logits):
        return jax.nn.softmax(float(scale) * logits)

    for value in (1.0, 2.0):
        scale[()] = value
        expected = value * jaxpg.policy_gradient(MDP, jax.nn.softmax, value * LOGITS, DISCOUNTED)
        assert_allclose(jaxpg.policy_gradient(MDP, policy, LOGITS, DISCOUNTED), expected)


def test_the_table_of_a_compiled_policy_is_still_checked():
    with pytest.raises(ValueError, match=r"policy\(params\) at state 0 sums to 2"):
        jaxpg.policy_gradient(MDP, jaxpg.policies.direct, 2 * PI, DISCOUNTED)


@pytest.mark.slow
def test_no_false_alarm_where_every_reward_is_the_same():
    """The bias is then nothing but rounding."""
    for seed in range(60):
        mdp, logits = draw("dense", 8, seed, np.float32)
        mdp = mdp.replace(rewards=np.full(8, 0.1, np.float32))
        assert jaxpg.verify(mdp, jax.nn.softmax, logits, jaxpg.Average()).passed

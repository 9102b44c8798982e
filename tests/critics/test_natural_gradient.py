"""The natural gradient against NumPy's pseudo-inverse, and ascent with it."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg import policies
from jaxpg._xla.promotion import with_promotion
from jaxpg.critics import _natural

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(5, 3, 4)) @ RNG.normal(size=(4, 6))  # of rank 4, so F is singular
DENSE = jaxpg.random_mdp(jax.random.key(0), 5, 3)
MODEL = DENSE.replace(terminal=[4], mask=np.arange(15).reshape(5, 3) != 4)


def own_softmax(theta):
    return jax.nn.softmax(theta)


def limit_entries(monkeypatch, most):
    """Choose the method, and reuse no program that was compiled for the other."""
    monkeypatch.setattr(_natural, "MOST_ENTRIES", most)
    monkeypatch.setattr(_natural, "_compatible", with_promotion(_natural._compatible.__wrapped__))


def network(theta):
    return jax.nn.softmax(jnp.tanh(FEATURES @ theta))


@pytest.mark.parametrize(
    ("policy", "shape", "criterion"),
    [
        (jax.nn.softmax, (5, 3), jaxpg.Horizon(3)),
        (own_softmax, (3, 5, 3), jaxpg.Horizon(3)),
        (network, (6,), jaxpg.Horizon(3, entropy=0.1)),
    ],
)
def test_equals_pseudo_inverse(policy, shape, criterion):
    theta = np.random.default_rng(1).normal(size=shape) / 4

    def conditioned(theta):
        table = jnp.where(MODEL.mask, policy(theta), 0)
        return table / table.sum(-1, keepdims=True)

    pi = np.asarray(conditioned(theta))
    slopes = np.asarray(jax.jit(jax.jacfwd(conditioned))(theta)).reshape(pi.size, -1)
    visits = np.where(MODEL.terminal, 0, jaxpg.evaluate(MODEL, pi, criterion).occupancy)
    visits = visits.reshape(-1, *pi.shape[:-1]).sum(0)
    weights = (visits[..., None] / np.where(pi > 0, pi, np.inf)).reshape(-1, 1)
    exact = jaxpg.policy_gradient(MODEL, policy, theta, criterion)
    expected = np.linalg.pinv(slopes.T @ (weights * slopes), 1e-12) @ exact.ravel()
    found = jaxpg.natural_gradient(MODEL, policy, theta, criterion)
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-9)
    critic = jaxpg.compatible_critic(MODEL, policy, theta, criterion)
    from_critic = jaxpg.critic_gradient(MODEL, policy, theta, criterion, critic.values)
    np.testing.assert_allclose(from_critic, exact, atol=1e-12)


@pytest.mark.slow
def test_survives_underflow_of_the_policy_and_of_the_states_it_leads_to():
    """Only action 1, of probability e⁻⁹⁹⁹, leads to state 1, where action 0 pays 4."""
    mdp = jaxpg.MDP(np.eye(2, dtype="f4")[[[0, 1], [1, 1]]], np.float32([[0, 0], [4, 0]]), 0)
    theta = jnp.float32([[[999, 0], [0, 0]]] * 2)
    found = jaxpg.natural_gradient(mdp, own_softmax, theta, jaxpg.Horizon(2))
    np.testing.assert_allclose(found[..., 0], [[-1, 0], [0, 2]], atol=1e-6)


@jax.jit
def endless(key):
    return jaxpg.random_mdp(key, 8, 3, branching=2)


@jax.jit
def episodic(key):
    """Every step costs, and only action 0 is sure to lead towards the end."""
    mdp = endless(key)
    transitions = mdp.transitions.at[:, 0].multiply(0.75).at[:, 0, 7].add(0.25)
    return jaxpg.MDP(transitions, -mdp.rewards, initial=0, terminal=[7])


@cache
def solved_models(criterion, draw):
    mdps = jax.vmap(draw)(jax.random.split(jax.random.key(0), 40))
    if isinstance(criterion, jaxpg.Discounted):  # value iteration is quicker than compiling
        transitions, rewards = np.asarray(mdps.transitions), np.asarray(mdps.rewards)
        values = np.zeros((40, 8))
        for _ in range(800):
            values = (rewards + 0.95 * np.einsum("bsat,bt->bsa", transitions, values)).max(-1)
        return mdps, values[:, 0]
    return mdps, jax.jit(jax.vmap(lambda mdp: jaxpg.solve(mdp, criterion).objective))(mdps)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("criterion", "draw", "policy", "shape", "dtype"),
    [
        (jaxpg.Discounted(0.95), endless, own_softmax, (8, 3), "f4"),
        (jaxpg.Average(), endless, jax.nn.softmax, (8, 3), "f4"),
        (jaxpg.Total(), episodic, jax.nn.softmax, (8, 3), "f4"),
        (jaxpg.Horizon(4), endless, jax.nn.softmax, (4, 8, 3), "f8"),
    ],
    ids=["discounted", "average", "total", "horizon"],
)
def test_step_ten_reaches_the_optimum_from_every_seed(criterion, draw, policy, shape, dtype):
    # Each step closes a gap in the logits by 10 × the advantage, so near ties take many steps.
    steps = 6000 if draw is episodic else 4000

    def final(mdp, theta):
        options = {"gradient": jaxpg.natural_gradient, "every": steps}
        run = jaxpg.optimize(mdp, policy, theta, criterion, optax.sgd(10.0), steps, **options)
        return run.objectives[-1]

    mdps, best = solved_models(criterion, draw)
    mdps = jax.tree.map(lambda x: x.astype(dtype) if x.dtype == float else x, mdps)
    found = jax.vmap(final)(mdps, np.random.default_rng(0).normal(size=(40, *shape)).astype(dtype))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, best, rtol={"f4": 2e-6, "f8": 1e-10}[dtype])


@pytest.mark.slow
def test_rate_of_agarwal_et_al_at_each_discount():
    """Theorem 5.3, whose step η is (1 − γ) times ours, and the iteration of its lemma 5.1."""
    mdp, gammas = DENSE, np.array([0.1, 0.5, 0.9])

    def objectives(gamma):
        setting = (mdp, jax.nn.softmax, jnp.zeros((5, 3)), jaxpg.Discounted(gamma))
        run = jaxpg.optimize(*setting, optax.sgd(10.0), 200, gradient=jaxpg.natural_gradient)
        return run.objectives

    transitions, rewards = np.asarray(mdp.transitions), np.asarray(mdp.rewards)
    for gamma, found in zip(gammas, jax.vmap(objectives)(gammas), strict=True):
        pi, best, expected = np.full((5, 3), 1 / 3), np.zeros(5), []
        for _ in range(400):
            best = (rewards + gamma * transitions @ best).max(1)
            chain = np.einsum("sa,sat->st", pi, transitions)
            values = np.linalg.solve(np.eye(5) - gamma * chain, (pi * rewards).sum(1))
            pi = pi * np.exp(10 * (rewards + gamma * transitions @ values))
            pi /= pi.sum(1, keepdims=True)
            expected.append(values[0])
        np.testing.assert_allclose(found, expected[:201], atol=1e-12)
        bound = np.log(3) / (10 * (1 - gamma)) + 1 / (1 - gamma) ** 2
        assert (best[0] - found[1:] <= bound / np.arange(1, 201)).all()


def rare_state(rarity):
    """States 0 and 1 are common, state 2 is rare, and action 0 pays 1, 3 and 5 more in them."""
    rare = jnp.array([0, 0, 1.0]) * rarity + jnp.array([0.5, 0.5, 0]) * (1 - rarity)
    rewards = jnp.array([[1, 0], [3, 0], [5, 0.0]])
    return jaxpg.MDP(jnp.broadcast_to(rare, (3, 2, 3)), rewards, rare)


def with_rare_state(policy, theta, rarities):
    def fit(rarity):
        return jaxpg.compatible_critic(rare_state(rarity), policy, theta, jaxpg.Horizon(2))

    return jax.jit(jax.vmap(fit))(jnp.array(rarities))


def shared_by_two(theta):
    """States 0 and 1 share a logit, and each parameter moves every state."""
    mixing = np.array([[1.0, 0.3, -0.7], [0.6, -1.1, 0.2]])
    return policies.aliased([0, 0, 1])(jnp.stack([mixing @ theta, jnp.zeros(2)], 1))


@pytest.mark.slow
def test_rare_states_count_in_full():
    critic = with_rare_state(shared_by_two, jnp.zeros(3), [1e-2, 1e-12, 1e-20, 1e-100])
    np.testing.assert_allclose(critic.values[..., 0], [[1, 1, 2.5]] * 4, atol=1e-12)


@pytest.mark.slow
def test_iteration_is_right_about_rare_states_or_says_so(monkeypatch):
    limit_entries(monkeypatch, 0)
    critic = with_rare_state(shared_by_two, jnp.zeros(3), 10.0 ** -np.arange(1, 40))
    assert critic.ok[:6].all() and np.isnan(critic.weights[~critic.ok]).all()
    np.testing.assert_allclose(
        np.asarray(critic.values[critic.ok][..., 0]) - [1, 1, 2.5], 0, atol=1e-6
    )


@pytest.mark.slow
def test_many_parameters_fit_even_the_rarest_states():
    """Too large a matrix of scores to form. Each logit is the sum of 500 parameters."""
    start = 10.0 ** -np.arange(100)
    rewards = np.random.default_rng(0).normal(size=(100, 2))
    mdp = jaxpg.MDP(np.full((100, 2, 100), 0.01), rewards, start / start.sum())
    scales = np.linspace(1, 3, 100)[:, None]

    def policy(theta):
        return jax.nn.softmax(scales * jnp.tanh(theta.sum(-1)))

    found = jaxpg.natural_gradient(mdp, policy, jnp.zeros((100, 2, 500)), jaxpg.Horizon(1))
    expected = (rewards - rewards.mean(1, keepdims=True)) / scales
    np.testing.assert_allclose(500 * found[..., 7], expected, atol=1e-10)


@pytest.mark.slow
def test_network_whose_scores_are_nearly_dependent_is_refused():
    """With one input, the singular values of the scores fall smoothly to rounding."""
    policy, criterion = policies.mlp(np.linspace(-2, 2, 24)[:, None]), jaxpg.Horizon(3)
    rng = np.random.default_rng(0)
    mdp = jaxpg.MDP(rng.dirichlet(np.ones(24), (24, 3)), rng.random((24, 3)), initial=0)
    setting = (mdp, policy, policies.mlp_params(jax.random.key(0), 1, 3), criterion)
    assert not jaxpg.compatible_critic(*setting).ok


@pytest.mark.slow
def test_an_ascent_leaves_out_a_direction_that_cannot_be_resolved():
    mdp = jaxpg.MDP(np.ones((1, 3, 1)), [[0.0, 1.0, 5.0]])
    policy = policies.log_linear([[[0, 0], [1, 0], [2, 1e-11]]])
    setting = (mdp, policy, np.zeros(2), jaxpg.Horizon(1))
    run = jaxpg.optimize(*setting, optax.sgd(1.0), 1, gradient=jaxpg.natural_gradient)
    np.testing.assert_allclose(run.params, [2.5, 0], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("most_entries", [1000, 0])
def test_nearly_dependent_features_are_right_or_refused(most_entries, monkeypatch):
    """The last feature is a small multiple of a new one, alone or added to the first."""
    limit_entries(monkeypatch, most_entries)
    rng, sizes = np.random.default_rng(0), np.array([1, 1e-2, 0, 1e-3, 3e-4, 1e-4, 3e-5])
    base, rewards = rng.normal(size=(5, 3, 4)), rng.normal(size=(5, 3))
    features = np.tile(base, (2, len(sizes), 1, 1, 1))
    features[..., 3] *= sizes[:, None, None]
    features[1, ..., 3] += base[..., 0]
    features = np.float32(features.reshape(-1, 5, 3, 4))
    with jax.enable_x64(False):
        mdp = jaxpg.MDP(np.full((5, 3, 5), 0.2), rewards, np.full(5, 0.2))

        def natural(features):
            policy = policies.log_linear(features)
            return jaxpg.natural_gradient(mdp, policy, jnp.zeros(4), jaxpg.Horizon(1))

        found = np.asarray(jax.jit(jax.vmap(natural))(features))
    assert np.isfinite(found.reshape(2, -1, 4)[:, :3]).all()
    for weights, table in zip(found, np.float64(features), strict=True):
        scores = (table - table.mean(1, keepdims=True)).reshape(15, 4)
        expected = np.linalg.lstsq(scores, rewards.ravel(), 1e-12)[0]
        assert np.isnan(weights).all() or abs(weights - expected).max() < 1e-3 * abs(expected).max()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("criterion", "most_entries"), [(jaxpg.Average(), 1000), (jaxpg.Horizon(2), 0)]
)
def test_derivatives_match_finite_differences(criterion, most_entries, monkeypatch):
    limit_entries(monkeypatch, most_entries)
    mdp, rng = DENSE, np.random.default_rng(0)
    theta, direction, weights = rng.normal(size=(3, 6)) / 4

    def summary(t):
        moved = mdp.replace(rewards=mdp.rewards + t * FEATURES[..., 0])
        return weights @ jaxpg.natural_gradient(moved, network, theta + t * direction, criterion)

    both = jax.jit(jax.value_and_grad(summary))
    expected = (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5
    np.testing.assert_allclose(both(0.0)[1], expected, rtol=1e-6)

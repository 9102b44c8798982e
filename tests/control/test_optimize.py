"""The optimisation loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg import examples, policies

MODEL, SHORT = jaxpg.random_mdp(jax.random.key(0), 4, 3), jaxpg.Horizon(3)
ARMS = np.array([1.0, 0.6, 0.2])
BANDIT = jaxpg.MDP(np.ones((1, 3, 1)), ARMS[None])


@pytest.mark.thorough
def test_line_search_finds_the_stochastic_optimum_of_the_corridor():
    mdp, policy = examples.short_corridor(), policies.aliased([0, 0, 0, 0])
    run = jaxpg.optimize(mdp, policy, jnp.zeros((1, 2)), jaxpg.Total(), optax.lbfgs(), 20)
    np.testing.assert_allclose(policy(run.params)[0, 1], 0.585786, atol=1e-6)
    np.testing.assert_allclose(run.objectives[-1], -11.656854, atol=1e-6)
    greedy = [policy(jnp.log(jnp.array([row]))) for row in ([0.05, 0.95], [0.95, 0.05])]
    found = [jaxpg.evaluate(mdp, pi, jaxpg.Total()).objective for pi in greedy]
    np.testing.assert_allclose(found, [-44.2, -82.1], atol=0.05)


def test_backtracking_never_goes_downhill():
    """Without the search, steps this long overshoot the soft optimum."""
    mdp, criterion = BANDIT, jaxpg.Horizon(1, entropy=0.5)
    search = optax.chain(optax.sgd(1000.0), optax.scale_by_backtracking_linesearch(40))
    run = jaxpg.optimize(mdp, jax.nn.softmax, jnp.zeros((1, 3)), criterion, search, 40)
    assert (np.diff(run.objectives) > -1e-14).all()
    np.testing.assert_allclose(run.objectives[-1], 0.5 * np.log(np.exp(ARMS / 0.5).sum()), 1e-6)


def test_rates_of_mei_et_al():
    """On a bandit at step 2/5, the gap falls as 1/t and no faster; with entropy, geometrically."""

    def objectives(temperature):
        setting = (BANDIT, jax.nn.softmax, jnp.zeros((1, 3)), jaxpg.Horizon(1, entropy=temperature))
        return jaxpg.optimize(*setting, optax.sgd(0.4), 20_000).objectives

    plain, soft = np.asarray(jax.vmap(objectives)(jnp.array([0.0, 0.5])))
    scaled_gaps = np.arange(20_001) * (ARMS.max() - plain)
    assert (scaled_gaps <= 5 * 3**2).all()  # theorem 2, with c = 1/K from a uniform start
    # The gradient flow tends to (K − 1) / (K η t), whatever the rewards.
    np.testing.assert_allclose(scaled_gaps[[10_000, 20_000]], 2 / (3 * 0.4), rtol=0.01)
    best = np.exp(ARMS / 0.5) / np.exp(ARMS / 0.5).sum()
    gaps = 0.5 * np.log(np.exp(ARMS / 0.5).sum()) - soft
    curvature = 0.5 * np.linalg.eigvalsh(np.diag(best) - np.outer(best, best))[1]
    np.testing.assert_allclose(gaps[301] / gaps[300], (1 - 0.4 * curvature) ** 2, rtol=1e-3)


def test_resuming_equals_one_long_run():
    def noisy(key, mdp, policy, params, criterion):
        return jax.random.normal(key, params.shape)

    adam, options = optax.adam(0.1), {"gradient": noisy, "key": jax.random.key(1), "every": 3}

    def go(start, steps):
        return jaxpg.optimize(MODEL, jax.nn.softmax, start, SHORT, adam, steps, **options)

    whole, halves = go(jnp.zeros((4, 3)), 10), go(go(jnp.zeros((4, 3)), 5), 5)
    np.testing.assert_allclose(halves.params, whole.params, atol=1e-14)
    assert whole.steps.tolist() == [0, 3, 6, 9, 10] and halves.steps.tolist() == [5, 8, 10]


def test_projected_ascent_reports_only_the_member_that_diverges():
    def go(rate):
        start, sgd = jnp.full((4, 3), 1 / 3), optax.sgd(rate)
        return jaxpg.optimize(
            MODEL, policies.direct, start, SHORT, sgd, 5, project=jaxpg.project_simplex
        )

    run = jax.vmap(go)(jnp.array([0.1, jnp.inf]))
    assert run.ok.tolist() == [True, False] and np.isnan(run.params[1]).all()
    assert (np.diff(run.objectives[0]) > 0).all()


def test_derivatives_through_a_run_match_finite_differences():
    def final(point):
        rate, gamma = point
        setting = (MODEL, jax.nn.softmax, jnp.zeros((4, 3)), jaxpg.Horizon(3, gamma))
        return jaxpg.optimize(*setting, optax.sgd(rate, momentum=0.5), 4).objectives[-1]

    both, point = jax.jit(jax.value_and_grad(final)), np.array([2.0, 0.8])
    expected = [(both(point + h)[0] - both(point - h)[0]) / 2e-6 for h in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(both(point)[1], expected, rtol=1e-6)


def test_repeated_plain_calls_compile_nothing(caplog):
    sgd, critic = optax.sgd(0.1), jnp.tanh

    def call_all(x):
        setting = (BANDIT, jax.nn.softmax, np.full((1, 3), x), jaxpg.Horizon(1, x))
        jaxpg.optimize(*setting, sgd, 2)
        jaxpg.natural_gradient(*setting)
        jaxpg.critic_gradient(*setting, jaxpg.fit_critic(*setting, critic, setting[2], sgd, 2))

    with jax.log_compiles():
        call_all(0.5)
        assert "Compiling" in caplog.text
        caplog.clear()
        call_all(0.25)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": optax.adam}, "optimizer is .*like optax.adam"),
        ({"steps": -1}, "steps must be .* but is -1"),
        ({"every": 0}, "every must be .* but is 0"),
        ({"record": "params"}, "record is 'params', but must be a function"),
        ({"key": jax.random.key(0)}, "leave key out"),
        ({"params": np.zeros((3, 4))}, r"policy\(params\) has shape \(3, 4\)"),
        ({"params": np.zeros((4, 3), int)}, "convert it to floats"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"params": np.zeros((4, 3)), "optimizer": optax.sgd(0.1), "steps": 1} | change
    with pytest.raises(ValueError, match=message):
        jaxpg.optimize(MODEL, jax.nn.softmax, criterion=SHORT, **arguments)

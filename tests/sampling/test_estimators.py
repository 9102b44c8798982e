"""Estimators, their exact means and their exact variance, against each other and the theorem.

All of it runs as JAX does by default, with 64-bit mode off.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.nn import softmax

import jaxpg
from jaxpg import MDP, Average, Discounted, Horizon, Total
from jaxpg.estimators import actor_critic, all_actions, learn_critic, reinforce
from jaxpg.sampling._episodes import TOGETHER

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
P, R = RANDOM.dirichlet(np.full(4, 0.7), (4, 3)), RANDOM.normal(size=(4, 3, 4))
MASK = np.arange(12).reshape(4, 3) != 4
THETA = RANDOM.normal(size=(4, 3)).astype("float32") / 2
VALUES = RANDOM.normal(size=4) * 2
with jax.enable_x64(False):
    EPISODIC, ENDLESS = MDP(P, R, mask=MASK, terminal=[3]), MDP(P, R, mask=MASK)
CASES = [
    (EPISODIC, softmax, THETA, Discounted(0.9, entropy=0.3)),
    (EPISODIC, softmax, THETA, Total(entropy=0.3)),
    (ENDLESS, softmax, THETA, Average(entropy=0.3)),
    (EPISODIC, softmax, np.stack([THETA, -THETA, 0 * THETA]), Horizon(3, 0.8, entropy=0.3)),
]
SAMPLES = 40_000
every_criterion = pytest.mark.parametrize(
    "problem",
    CASES,
    ids=lambda problem: type(problem[3]).__name__,
)


@pytest.fixture(autouse=True)
def in_float32():
    with jax.enable_x64(False):
        yield


def draw(estimator, problem):
    """Audits of these share one compilation, where `audit` compiles for each estimator."""
    return jax.jit(jax.vmap(lambda key: estimator(key, *problem)))(jax.random.split(KEY, SAMPLES))


@pytest.mark.slow
@every_criterion
def test_reinforce_is_unbiased_with_the_exact_variance(problem):
    report = jaxpg.audit_samples(draw(reinforce(VALUES), problem), jaxpg.policy_gradient(*problem))
    assert report.passed
    exact = jaxpg.reinforce_variance(*problem, baseline=VALUES)
    np.testing.assert_allclose(report.variance, exact, rtol=0.05)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (CASES[0], {"max_steps": 2, "discount_states": False}),
        (CASES[2], {}),
        (CASES[3], {}),
        ((ENDLESS, *CASES[0][1:]), {"discount_states": False}),
    ],
)
def test_gae_has_the_expected_mean(problem, options):
    samples = draw(actor_critic(VALUES, 0.5, **options), problem)
    mean = jaxpg.expected_gradient(*problem, critic=VALUES, lam=0.5, **options)
    assert jaxpg.audit_samples(samples, mean).passed
    assert jaxpg.audit_samples(samples, jaxpg.policy_gradient(*problem)).p_value < 1e-3


@every_criterion
def test_all_actions_is_unbiased(problem):
    samples = draw(all_actions(), problem)
    assert jaxpg.audit_samples(samples, jaxpg.policy_gradient(*problem)).passed


def test_episodes_that_do_not_fill_the_last_round_count_once_each():
    # Whichever action is drawn, an episode gives the same estimate.
    mdp, theta = MDP([[[1.0], [1.0]]], [[1.0, -1.0]]), jnp.zeros((1, 2))
    estimate = reinforce(episodes=TOGETHER + 1)(KEY, mdp, softmax, theta, Horizon(1))
    np.testing.assert_allclose(estimate, [[0.5, -0.5]], rtol=1e-5)


def test_a_chain_that_never_ends_gives_nan():
    assert jnp.isnan(reinforce()(KEY, ENDLESS, *CASES[1][1:])).all()


@pytest.mark.slow
def test_a_compatible_critic_is_learnt_from_samples():
    fit = learn_critic(KEY, *CASES[0], optax.adam(optax.linear_schedule(0.1, 0, 600)), 600)
    np.testing.assert_allclose(
        jaxpg.critic_gradient(*CASES[0], fit.values), jaxpg.policy_gradient(*CASES[0]), atol=0.03
    )


@pytest.mark.thorough
@pytest.mark.parametrize("problem", CASES[1:], ids=lambda problem: type(problem[3]).__name__)
def test_state_values_are_learnt_from_samples(problem):
    mdp, _, theta, criterion = problem
    exact = np.asarray(jaxpg.evaluate(mdp, softmax(theta), criterion).values)
    optimizer = optax.adam(optax.linear_schedule(0.2, 0, 600))
    options = {"critic": jnp.asarray, "weights": 0 * exact, "episodes": 128}
    fit = learn_critic(KEY, *problem, optimizer, 600, **options)
    error = np.asarray(fit.values) - exact
    if isinstance(criterion, Average):
        error -= error.mean()
    assert fit.ok and abs(error).max() < 0.1 * np.ptp(exact)


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator",
    [reinforce(episodes=32), actor_critic(lam=0.5, episodes=32), all_actions(states=32)],
    ids=["reinforce", "actor_critic", "all_actions"],
)
def test_each_estimator_drives_optimize(estimator):
    problem = (ENDLESS, softmax, THETA, Horizon(4))
    run = jaxpg.optimize(*problem, optax.adam(0.1), 100, gradient=estimator, key=KEY)
    assert run.params.dtype == "float32"
    assert run.objectives[-1] > run.objectives[0] + 0.5


def test_bad_options_are_refused():
    for estimator, message in [
        (reinforce(np.zeros((4, 3))), "depends on the action"),
        (reinforce(window=5), "needs Average"),
        (actor_critic(VALUES, 1.5), "lam is 1.5"),
        (all_actions(VALUES), "each action"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator(KEY, *CASES[0])

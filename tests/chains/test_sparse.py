"""Large sparse models, against direct solvers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxpg
from jaxpg import Average, Discounted, Horizon, SparseMDP, Total, evaluate, solve
from jaxpg._xla.promotion import with_promotion
from jaxpg.bellman import _sweeps
from jaxpg.bellman._prepare import prepare
from jaxpg.chains._deflated import Deflation, solve_forward
from jaxpg.sampling._setting import Setting, Update
from tests.support import sparse_models as models
from tests.support.sparse_models import ACTIONS, STATES, member

pytestmark = pytest.mark.optimised

LOGITS = np.random.default_rng(1).normal(size=(STATES, ACTIONS))
PI = np.asarray(jax.nn.softmax(LOGITS))
NAMES = ["random", "periodic", "nearly split", "two classes", "grid", "reset", "cycle", "walk"]
NAMES += ["queue", "split", "corridor"]
BATCH = models.stacked(NAMES, initial=0)


def model(name):
    return member(BATCH, NAMES.index(name))


def assert_close(found, expected, tolerance=1e-9):
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=0, atol=tolerance * abs(theirs).max())


def assert_refused(result):
    assert not result.ok
    assert np.isnan(result.objective) and np.isnan(result.values).all()


@pytest.mark.slow
def test_discounted_batch():
    results = jax.vmap(lambda mdp: evaluate(mdp, PI, Discounted(0.999)))(BATCH)
    assert results.ok.all()
    for i in range(len(NAMES)):
        found = member((results.values, results.occupancy, results.q_values), i)
        assert_close(found, models.discounted(member(BATCH, i), PI, 0.999), 1e-11)


@pytest.mark.thorough
def test_grid_by_its_diagonals():
    mdp = SparseMDP(*models.arrays("grid"), initial=0, terminal=[STATES - 1])
    assert mdp._bands == (-34, -1, 0, 1, 34)
    result = evaluate(mdp, PI, Discounted(0.9999))
    assert_close(
        (result.values, result.occupancy, result.q_values), models.discounted(mdp, PI, 0.9999)
    )
    assert_optimal(mdp, solve(mdp, Discounted(0.9999)), 0.9999)


@pytest.mark.slow
def test_single_precision_is_right_or_refused():
    def run(name, gamma):
        mdp = jax.tree.map(lambda x: x.astype("f"), model(name))
        with jax.enable_x64(False):
            return jax.device_get(evaluate(mdp, PI.astype("f"), Discounted(gamma)))

    # A chain that mixes fast is accurate at any discount, although 1 / (1 − γ) does not show it.
    for name, gamma in (("random", 1 - 1e-7), ("grid", 0.9999), ("reset", 0.99)):
        result = run(name, gamma)
        assert result.values.dtype == np.float32
        expected = models.discounted(model(name), PI / PI.sum(1, keepdims=True), gamma)
        assert_close((result.values, result.occupancy), expected[:2], 1e-4)
    assert_refused(run("split", 1 - 1e-7))


@pytest.mark.parametrize("name", NAMES[:9])
def test_average(name):
    result = evaluate(model(name), PI, Average())
    assert_close((result.gain, result.values, result.occupancy), models.long_run(model(name), PI))


def test_a_small_residual_is_not_enough():
    """Each half settles at once, to a residual of 1e-16. Only their balance is unknown."""
    assert_refused(evaluate(model("split"), PI, Average()))


def test_an_episode_that_ends_has_no_gain():
    mdp = model("random").replace(terminal=[STATES - 1])
    result = evaluate(mdp, PI, Average())
    assert_array_equal(result.gain, 0)
    assert_close([result.values], models.discounted(mdp, PI, 1)[:1])


@pytest.mark.slow
def test_sampled_cycles_start_from_the_likeliest_state():
    """Most states of a queue are never seen, so cycles from them would miss the whole gradient."""
    course = jax.jit(lambda mdp: Setting(mdp, jnp.asarray(PI), Average(), Update()).course[2:])
    course = with_promotion(course)
    for name, classes in (
        ("queue", [np.arange(STATES)]),
        ("cycle", [np.arange(STATES)]),  # all tied
        ("two classes", np.split(np.arange(STATES), 2)),
    ):
        visits, renewals = map(np.asarray, course(model(name)))
        first = [states[visits[states] > 0.9686 * visits[states].max()][0] for states in classes]
        assert np.flatnonzero(renewals).tolist() == first


@pytest.mark.slow
@pytest.mark.parametrize("name", ["random", "periodic", "cycle", "reset"])
def test_total(name):
    mdp = model(name).replace(terminal=[STATES - 1])
    result = evaluate(mdp, PI, Total())
    assert_close((result.values, result.occupancy, result.q_values), models.discounted(mdp, PI, 1))


@pytest.mark.slow
def test_total_of_closed_classes():
    mdp, half = model("two classes"), np.arange(STATES) < STATES // 2
    for first, second, start in ((1, 0, np.inf), (-1, 0, -np.inf), (1, -1, np.nan), (0, 0, 0)):
        rewards = np.asarray(mdp.rewards) * np.where(half, first, second)[:, None]
        result = evaluate(mdp.replace(rewards=rewards), PI, Total())
        assert_array_equal(result.objective, start)
        signs = np.where(half, first, second)[1:]
        assert_array_equal(result.values[1:], np.array([0, np.inf, -np.inf])[signs])


def test_rewards_of_one_sign_are_endless_however_slowly_the_chain_mixes():
    assert evaluate(model("split"), PI, Total()).objective == np.inf


def test_the_gain_decides_between_rewards_of_both_signs():
    mdp = model("random")
    gain = evaluate(mdp, PI, Average()).objective
    for excess in (1e-6, -1e-6):
        result = evaluate(mdp.replace(rewards=mdp.rewards - gain + excess), PI, Total())
        assert result.objective == excess * np.inf


def assert_optimal(mdp, best, gamma):
    """By the policy improvement theorem, on values from the direct solver."""
    assert best.ok
    values, _, q_values = models.discounted(mdp, np.asarray(best.policy), gamma)
    assert_close([best.values, q_values.max(1)], [values, values], 1e-11)
    assert abs(best.objective - values[0]) <= best.gap < 1e-6 * abs(values).max()


@pytest.mark.slow
def test_solve_discounted():
    solutions = jax.vmap(lambda mdp: solve(mdp, Discounted(0.99)))(BATCH)
    for i in range(len(NAMES)):
        assert_optimal(member(BATCH, i), member(solutions, i), 0.99)


def test_sweeps_go_on_while_the_value_of_a_far_goal_spreads(monkeypatch):
    monkeypatch.setattr(_sweeps, "most_passes", lambda _: 20_000)  # as for a large model
    problem = prepare(Discounted(0.99)._pose(model("corridor"), jnp.asarray(PI)))[0]
    log_policy = jax.jit(with_promotion(_sweeps.modified_policy_iteration))(problem)[0]
    assert_array_equal(log_policy[:, 1], 0)


@pytest.mark.slow
def test_solve_average():
    for name in ("random", "periodic", "two classes"):
        best = solve(model(name), Average())
        gain, bias, _ = models.long_run(model(name), np.asarray(best.policy))
        rows = models.matrices(model(name), PI)[0]
        returns = model(name).rewards + (rows @ bias).reshape(PI.shape)
        assert_close([best.gain, (rows @ gain).reshape(PI.shape).max(1)], [gain, gain])
        assert_close([returns.max(1)[1:]], [(gain + bias)[1:]])


@pytest.mark.thorough
def test_solve_total():
    episodic = models.stacked(["random", "grid", "corridor"], initial=0, terminal=[STATES - 1])
    # With costs, and with one prize that is more steps away than policy iteration may take.
    for index, sign in enumerate((-1, -1, 1)):
        mdp = member(episodic, index)
        mdp = mdp.replace(rewards=sign * mdp.rewards)
        best = solve(mdp, Total())
        assert_optimal(mdp, best, 1)
        assert best.steps <= 2

    # Staying put is free, and ties with going on wherever the prize is certain.
    successors, probabilities, _ = models.arrays("random")
    successors[:, 0] = models.NUMBERS[:, 0]
    prize = (probabilities * (successors == 7)).sum(-1)
    best = solve(SparseMDP(successors, probabilities, prize, 0, terminal=[7]), Total())
    assert_allclose(best.objective, 1)
    assert_array_equal(best.policy[0], [0, 1])

    earning = model("random").replace(terminal=[STATES - 1])
    assert solve(earning, Total()).objective == np.inf


@pytest.mark.slow
def test_derivatives_with_two_closed_classes():
    successors, probabilities, rewards = models.arrays("two classes")
    rng = np.random.default_rng(2)
    turn, tilt, weights = (rng.normal(size=x) for x in (PI.shape, successors.shape, (2, STATES)))

    @jax.jit
    @jax.value_and_grad
    def summary(steps):
        rows = jax.nn.softmax(np.log(probabilities) + steps[0] * tilt)
        mdp = SparseMDP(successors, rows, rewards, 0)
        result = evaluate(mdp, jax.nn.softmax(LOGITS + steps[1] * turn), Average())
        return result.objective + weights[0] @ result.values + weights[1] @ result.occupancy

    differences = [(summary(step)[0] - summary(-step)[0]) / 2e-5 for step in 1e-5 * np.eye(2)]
    assert_allclose(summary(np.zeros(2))[1], differences, rtol=1e-6)


def test_flow_from_one_state_converges_when_it_spreads_thinly():
    """As in derivatives of the occupancy. The rounding of the source exceeds that of any share."""
    chain, source = model("random").chain(PI), np.eye(1, STATES)[0]
    deflation = Deflation(jnp.zeros(STATES, "int32"), jnp.ones(STATES))
    expected = models.long_run(model("random"), PI)[2]
    for size in np.linspace(1, 2, 20):
        found = solve_forward(chain, deflation, size * source)
        assert found.residual < 8 * np.finfo(float).eps
        assert_close([found.solution], [size * expected], 1e-13)


@pytest.mark.slow
def test_verify_with_long_rows_passes_and_can_fail():
    mdp, criterion = models.with_hubs(initial=0)[0], Discounted(0.99)
    _, occupancy, q_values = models.discounted(mdp, PI, 0.99)
    exact = occupancy[:, None] * PI * (q_values - (PI * q_values).sum(1, keepdims=True))
    for candidate, passes in ((exact, True), (exact * (1 + 1e-6), False)):
        report = jaxpg.verify(
            mdp, jax.nn.softmax, LOGITS, criterion, gradient=lambda *_, x=candidate: x
        )
        assert report.conclusive and report.passed == passes


@pytest.mark.slow
def test_horizon_and_sampling_with_long_rows():
    mdp, (state, action, successor, probability, reward) = models.with_hubs(initial=0)
    always = np.ones(STATES, int)
    chain = models.matrices(mdp, np.eye(2)[always])[1]
    result = evaluate(mdp, always, Horizon(3))
    assert_close([result.occupancy[2]], [mdp.initial @ (chain @ chain).toarray()])
    assert_allclose(result.objective, (result.occupancy @ mdp.rewards[:, 1]).sum())

    keys = jax.random.split(jax.random.key(0), 100_000)
    steps = jax.vmap(lambda key: jaxpg.rollout(key, mdp, always, 1))(keys)
    row = (state == 0) & (action == 1)
    order = np.argsort(reward[row])
    drawn = order[np.searchsorted(reward[row][order], steps.rewards[:, 0])]
    assert_array_equal(reward[row][drawn], steps.rewards[:, 0])
    assert_array_equal(successor[row][drawn], steps.next_states[:, 0])
    counts, chances = (
        np.bincount(i // 20, x) for i, x in ((drawn, None), (np.arange(STATES), probability[row]))
    )
    assert stats.chisquare(counts, 100_000 * chances).pvalue > 0.001


@pytest.mark.thorough
def test_variance_of_reinforce_is_that_of_the_dense_model():
    mdp = models.with_hubs(initial=0)[0]
    mdp = mdp.replace(rewards=mdp.rewards)

    def variance(mdp):
        return jaxpg.reinforce_variance(
            mdp, lambda x: jax.nn.softmax(x * LOGITS), jnp.ones(()), Discounted(0.9)
        )

    assert_allclose(variance(mdp), variance(mdp.to_dense()), rtol=1e-10)


@pytest.mark.thorough
def test_distribution_of_a_sparse_chain():
    chain = models.matrices(model("random"), PI)[1]
    expected = models.long_run(model("random"), PI)[2]
    assert_close([jaxpg.stationary_distribution(model("random").chain(PI))], [expected])
    small = chain[:3, :3] * 0 + np.eye(3)[[1, 0, 0]]
    assert_allclose(jaxpg.discounted_distribution(type(chain)(small), 0.5, 2), [2 / 3, 1 / 3, 1])


@pytest.mark.slow
@pytest.mark.parametrize("criterion", [Discounted(0.9), Average(), Total(), Horizon(2)], ids=repr)
@jax.enable_x64(False)
def test_nothing_is_as_large_as_a_dense_chain(criterion):
    mdp = jax.eval_shape(lambda: jaxpg.random_sparse_mdp(jax.random.key(0), 50_021, 2))

    def everything(mdp):
        logits = mdp.rewards
        return (
            jaxpg.regret(mdp, jax.nn.softmax(logits), criterion),
            jaxpg.natural_gradient(mdp, jax.nn.softmax, logits, criterion),
            jaxpg.expected_gradient(mdp, jax.nn.softmax, logits, criterion, critic=0.0, lam=0.5),
            jaxpg.estimators.reinforce()(jax.random.key(0), mdp, jax.nn.softmax, logits, criterion),
        )

    program = str(jax.make_jaxpr(everything)(mdp))
    assert "[50021,2,5]" in program
    assert not re.search(r"\[[0-9,]*50021,[0-9,]*50021", program)

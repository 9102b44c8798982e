"""Optima whose decisions repeat so often that an advantage below rounding is most of the value."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from tests.support.hard_models import stack
from tests.support.oracle import relative_error, softmax_answer

STATES, ACTIONS = 7, 3  # the last state is terminal
LIVE = STATES - 1
POLICIES = np.array(list(itertools.product(range(ACTIONS), repeat=LIVE)))
FAMILIES = ("even", "uneven", "one exit", "costs", "signed", "prize", "two rooms", "penalty")

solve_all = jax.jit(jax.vmap(jaxpg.solve, (0, None)))


@pytest.fixture(autouse=True)
def _default_precision():
    with jax.enable_x64(False):
        yield


def episodic(family, length, seed):
    """A random model whose episodes last about `length` steps."""
    rng, shape = np.random.default_rng(seed), (LIVE, ACTIONS)
    moves, rewards = rng.exponential(size=(*shape, LIVE)), rng.random(shape)
    endings = (np.ones(shape) if family == "even" else 0.5 + rng.random(shape)) / length
    room = np.arange(LIVE) < LIVE // 2
    match family:
        case "one exit":
            endings[1:] = 0
        case "costs":
            rewards = -rewards
        case "signed":
            rewards -= 0.7
        case "prize":
            rewards *= endings
        case "two rooms":
            moves *= np.where((room == room[:, None])[:, None], 1, 1 / length)
            rewards += room[:, None]
        case "penalty":
            rewards[:, 0], endings[:, 0] = -1e9 * (1 + rewards[:, 0]), 0.5
    transitions = np.zeros((STATES, ACTIONS, STATES))
    transitions[:LIVE, :, :LIVE] = moves * ((1 - endings) / moves.sum(-1))[..., None]
    transitions[:LIVE, :, LIVE], transitions[LIVE, :, LIVE] = endings, 1
    rewards = np.pad(rewards, [(0, 1), (0, 0)])
    return jaxpg.MDP(np.float32(transitions), np.float32(rewards), 0, terminal=[LIVE])


MDPS = [episodic(*x) for x in itertools.product(FAMILIES, (1e3, 1e5, 1e6, 1e8), range(2))]


def totals(mdp, policies, gamma=1.0):
    """The values of deterministic policies, by NumPy in float64."""
    rows, states = np.float64(mdp.transitions), np.arange(LIVE)
    chains = (rows / rows.sum(-1, keepdims=True))[states, policies, :LIVE]
    rewards = np.float64(mdp.rewards)[states, policies, None]
    return np.linalg.solve(np.eye(LIVE) - gamma * chains, rewards)[..., 0]


def quit_or_walk(states, prize=2.0):
    """Quitting pays 1. Walking pays `prize`, after some 3^states steps against a drift."""
    numbers, transitions = np.arange(states), np.zeros((states, 2, states))
    transitions[:, 0, -1] = 1
    transitions[numbers, 1, np.minimum(numbers + 1, states - 1)] += 0.25
    transitions[numbers, 1, np.maximum(numbers - 1, 0)] += 0.75
    rewards = np.stack([np.ones(states), 0.25 * prize * (numbers == states - 2)], 1)
    return transitions, rewards


@pytest.mark.slow
@pytest.mark.parametrize("criterion", [jaxpg.Total(), jaxpg.Discounted(1 - 1e-6)], ids=str)
def test_solve_matches_exhaustive_search(criterion):
    best, gamma = jax.device_get(solve_all(stack(MDPS), criterion)), getattr(criterion, "gamma", 1)
    assert best.ok.all() and best.values.dtype == np.float32
    for index, mdp in enumerate(MDPS):
        optimum = totals(mdp, POLICIES, gamma).max(0)
        attained = totals(mdp, best.policy[index, :LIVE].argmax(1), gamma)
        assert_allclose([attained, best.values[index, :LIVE]], [optimum] * 2, rtol=1e-5)
        assert abs(best.objective[index] - optimum[0]) <= best.gap[index]
        assert gamma < 1 or best.gap[index] < 2e-3 * abs(optimum).max()


@pytest.mark.slow
def test_regret_adds_up_to_what_a_policy_loses():
    actions = np.array([1, 2, 1, 1, 2, 2, 0])
    shares = jax.jit(jax.vmap(lambda mdp: jaxpg.regret(mdp, actions, jaxpg.Total())))(stack(MDPS))
    losses = [totals(mdp, POLICIES)[:, 0].max() - totals(mdp, actions[:LIVE])[0] for mdp in MDPS]
    assert_allclose(shares.sum((1, 2)), losses, rtol=1e-4)


@pytest.mark.thorough
def test_advantages_gradients_and_the_soft_optimum():
    criterion, mdps = jaxpg.Total(entropy=0.125), MDPS[::2]
    logits = np.float32(np.random.default_rng(0).normal(size=(STATES, ACTIONS)))

    def job(mdp):
        problem = (mdp, jax.nn.softmax, logits, criterion)
        gradients = jaxpg.policy_gradient(*problem), jaxpg.autodiff_gradient(*problem)
        result = jaxpg.evaluate(mdp, jax.nn.softmax(logits), criterion)
        return result.advantages, gradients, jaxpg.solve(mdp, criterion)

    advantages, gradients, best = jax.device_get(jax.jit(jax.vmap(job))(stack(mdps)))
    assert best.ok.all()
    for index, mdp in enumerate(mdps):
        expected = softmax_answer(mdp, logits, criterion)
        assert max(relative_error(x[index], expected["gradient"]) for x in gradients) < 1e-5
        weights = expected["occupancy"][:LIVE, None] * jax.nn.softmax(logits)[:LIVE]
        assert (
            relative_error(advantages[index, :LIVE], expected["gradient"][:LIVE] / weights) < 1e-5
        )
        # At the soft optimum, π is the softmax of its own action values.
        own = softmax_answer(mdp, np.maximum(best.log_policy[index], -200), criterion)
        assert_allclose(best.values[index], own["values"], rtol=1e-6, atol=1e-30)
        returns = (own["q_values"] - own["q_values"].max(1, keepdims=True))[:LIVE]
        assert_allclose(best.policy[index, :LIVE], jax.nn.softmax(returns / 0.125), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("criterion", [jaxpg.Total(), jaxpg.Discounted(1 - 1e-15)], ids=str)
def test_a_loss_that_no_dtype_can_see_is_refused(criterion):
    """In the other models the walk gains nothing."""
    arrays = [quit_or_walk(32, prize) for prize in (1.1, 1, 0.9)]
    # No state leads to this one, but its prize is the largest.
    arrays[2][0][0, 0], arrays[2][0][1, 1, :2] = np.eye(32)[31], (0, 0.75)
    arrays[2][1][0, 0] = 5
    mdps = [jaxpg.MDP(*x, 0, terminal=[31]) for x in arrays]
    best = solve_all(stack(mdps), criterion)
    assert not best.ok[0] and jnp.isnan(best.objective[0])
    if isinstance(criterion, jaxpg.Total):
        assert_allclose(best.values[1:, 1:-1], 1, rtol=1e-6)


@pytest.mark.slow
def test_rounding_in_shaped_rewards_is_no_endless_gain():
    mdps, expected = [], []
    for seed in range(len(MDPS)):
        rng = np.random.default_rng(seed)
        moves = np.eye(STATES)[rng.integers(LIVE, size=(2, STATES, ACTIONS))]
        transitions = 0.3 * moves[0] + 0.7 * moves[1]
        transitions[:, 0], potential = np.eye(STATES)[LIVE], np.append(rng.random(LIVE), 0)
        rewards = transitions @ potential - potential[:, None] + np.eye(ACTIONS)[0]
        mdps.append(jaxpg.MDP(np.float32(transitions), np.float32(rewards), 0, terminal=[LIVE]))
        expected.append(1 - potential[0])
    assert_allclose(solve_all(stack(mdps), jaxpg.Total()).objective, expected, atol=1e-6)


@pytest.mark.thorough
def test_average_finds_a_better_class_at_the_end_of_a_long_walk():
    """Quitting leads to a gain of 1, for sure or on average, and the walk to a gain of 2."""
    mdps, walk = [], quit_or_walk(41)[0][:40, 1]
    for start, lottery in ((0, [1, 0]), (20, [0.5, 0.5])):
        transitions = np.eye(43)[:, None].repeat(2, 1)
        transitions[:40] = 0
        transitions[:40, 1, :41], transitions[:40, 0, 41:] = walk, lottery
        transitions[start, 1] = 0.75 * np.eye(43)[start] + 0.25 * np.eye(43)[start + 1]
        gains = np.r_[np.zeros(40), 2, 1.5 - 0.5 * lottery[0], 0.75]
        rewards = np.stack([gains + 0.5 * (gains == 0), gains], 1)
        mdps.append(jaxpg.MDP(transitions, rewards, start))
    assert_allclose(solve_all(stack(mdps), jaxpg.Average()).objective, 2, rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("criterion", [jaxpg.Average(), jaxpg.Discounted(0.99)], ids=str)
def test_large_values_elsewhere_hide_no_better_action(criterion):
    """The last state is a pit, and the first action the only way to it or back."""
    mdps, gamma = [], getattr(criterion, "gamma", 1 - 1e-9)
    for seed, depth in itertools.product(range(16), (1e2, 1e3, 1e4, 1e6)):
        rng = np.random.default_rng(seed)
        transitions, rewards = np.zeros((STATES, ACTIONS, STATES)), rng.random((STATES, ACTIONS))
        transitions[:LIVE, 1:, :LIVE] = rng.dirichlet(np.ones(LIVE), (LIVE, ACTIONS - 1))
        transitions[:, 0, LIVE], transitions[LIVE] = 1, np.eye(STATES)[[LIVE, 0]].T @ [0.999, 0.001]
        rewards[LIVE] = -depth
        mdps.append(jaxpg.MDP(np.float32(transitions), np.float32(rewards), 0))
    best = jax.device_get(solve_all(stack(mdps), criterion))
    for mdp, policy in zip(mdps, best.policy, strict=True):
        optimum = totals(mdp, POLICIES[POLICIES.all(1)], gamma).max(0)
        assert_allclose(totals(mdp, policy[:LIVE].argmax(1), gamma), optimum, rtol=1e-4)


@pytest.mark.slow
def test_average_regret_counts_the_gain_given_up_in_a_slow_leak():
    """After some million steps, the chain stays in the first state, which pays 5, or the last."""
    transitions = np.array(episodic("uneven", 1e6, 0).transitions, float)
    transitions[..., 0] *= 1e-5
    transitions[0] = np.eye(STATES)[0]
    transitions /= transitions.sum(-1, keepdims=True)
    mdp = jaxpg.MDP(transitions, 5.0 * np.eye(STATES)[0], 1)
    rows, states = np.float64(mdp.transitions), np.arange(1, LIVE)
    chains = (rows / rows.sum(-1, keepdims=True))[states, POLICIES[:, 1:]]
    gains = 5 * np.linalg.solve(np.eye(LIVE - 1) - chains[..., states], chains[..., :1])[:, 0, 0]
    shares = jaxpg.regret(mdp, [0] * STATES, jaxpg.Average())
    assert_allclose(shares.sum(), gains.max() - gains[0], rtol=1e-4)


@pytest.mark.thorough
def test_the_iterative_solver_is_right_or_refuses(monkeypatch):
    monkeypatch.setattr("jaxpg.models._model.DENSE_STATES", 0)
    actions, everywhere = np.array([1, 2, 1, 1, 2, 2, 0]), np.indices((STATES, ACTIONS, STATES))[2]
    for mdp in MDPS[:24]:
        sparse = jaxpg.SparseMDP(everywhere, mdp.transitions, mdp.rewards, 0, terminal=[LIVE])
        result = jaxpg.evaluate(sparse, actions, jaxpg.Total())
        best, optimum = jaxpg.solve(sparse, jaxpg.Total()), totals(mdp, POLICIES).max(0)
        assert best.ok or optimum.max() > 1e7
        if best.ok:
            assert_allclose(totals(mdp, np.argmax(best.policy[:LIVE], 1)), optimum, rtol=1e-4)
        if result.ok:
            assert_allclose(result.values[:LIVE], totals(mdp, actions[:LIVE]), rtol=1e-3)

"""Float32 models in which some states or actions are vastly larger or smaller than the rest."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from tests.support.hard_models import draw
from tests.support.oracle import rational_answer, relative_error

pytestmark = pytest.mark.optimised


def float32_model(transitions, rewards, **options):
    return jaxpg.MDP(np.float32(transitions), np.float32(rewards), **options)


def walk(states, forward):
    """A chain that steps forward with this probability, and otherwise back."""
    chain, numbers = np.zeros((states, states)), np.arange(states)
    chain[numbers, np.minimum(numbers + 1, states - 1)] += forward
    chain[numbers, np.maximum(numbers - 1, 0)] += 1 - forward
    return chain


@pytest.mark.thorough
@pytest.mark.parametrize("criterion", [jaxpg.Discounted(0.99), jaxpg.Horizon(20)], ids=str)
def test_a_pit_that_is_never_entered_does_not_touch_other_values(criterion):
    base, _ = draw("dense", 7, 0, np.float32)
    transitions = np.pad(base.transitions, [(1, 0), (0, 0), (1, 0)])
    transitions[0, :, 0] = 1
    results = []
    for penalty in (0, -1e9):
        mdp = float32_model(transitions, np.vstack([penalty * np.arange(1, 4), base.rewards]))
        evaluation, best = jaxpg.evaluate(mdp, [1] * 8, criterion), jaxpg.solve(mdp, criterion)
        results.append([x[..., 1:, :] for x in (evaluation.q_values, best.q_values, best.policy)])
    assert_allclose(results[1], results[0], rtol=1e-5)


def test_a_penalty_on_an_action_never_taken_does_not_excuse_errors_in_the_bias():
    chain = walk(16, 0.2)
    chain[-1, -2:] = 0.01, 0.99
    rewards = np.stack([np.random.default_rng(1).random(16), np.full(16, -1e9)], 1)
    mdp, pi = float32_model(np.stack([chain] * 2, 1), rewards, initial=0), np.eye(2)[[0] * 16]
    expected = rational_answer(mdp, pi, jaxpg.Average())["values"]
    assert relative_error(jaxpg.evaluate(mdp, [0] * 16, jaxpg.Average()).values, expected) < 1e-5


@pytest.mark.slow
def test_solve_finds_a_goal_whose_value_is_discounted_to_almost_nothing():
    mdp = float32_model(np.stack([walk(60, 0), walk(60, 1)], 1), np.eye(60)[-1], initial=0)
    best = jaxpg.solve(mdp, jaxpg.Discounted(0.5))
    assert best.policy[:, 1].all()
    assert_allclose(best.objective, 0.5**58, rtol=1e-5)


@pytest.mark.thorough
def test_solve_finds_an_advantage_too_small_for_float32():
    """Quitting pays 1. Walking pays 2 in the end, after some 3¹² steps against a drift."""
    transitions = np.stack([np.eye(13)[[12] * 13], walk(13, 0.25)], 1)
    rewards = np.stack([np.ones(13), 0.5 * np.eye(13)[11]], 1)
    best = jaxpg.solve(float32_model(transitions, rewards, initial=0, terminal=[12]), jaxpg.Total())
    assert best.policy[:12, 1].all() and abs(best.objective - 2) <= best.gap < 1e-5


@pytest.mark.slow
def test_a_rare_costly_action_earns_more_entropy_than_it_costs():
    mdp = float32_model(np.ones((1, 2, 1)), [[0, -0.2]])
    assert jaxpg.solve(mdp, jaxpg.Total(entropy=0.01)).objective == np.inf


@pytest.mark.thorough
def test_policy_iteration_gets_past_a_policy_too_nearly_split_for_float32():
    river = jaxpg.examples.river_swim(80)
    best = jaxpg.solve(float32_model(river.transitions, river.rewards), jaxpg.Average())
    assert_allclose(best.objective, 2000 / 3, rtol=1e-5)


def test_a_state_that_is_never_visited_keeps_its_advantages():
    mdp = jaxpg.MDP(np.eye(2)[:, None].repeat(2, 1), [[1.0, 0.0], [31.0, 30.0]], initial=0)
    arguments = jax.tree.map(np.float32, (mdp, np.full((2, 2), 0.5)))
    result = jaxpg.evaluate(*arguments, jaxpg.Discounted(1 - 1e-6))
    assert_allclose(result.advantages, [[0.5, -0.5]] * 2, rtol=1e-5)


@pytest.mark.parametrize(("states", "gamma"), [(6, 0.02), (30, 0.5)])
def test_tiny_values_where_no_action_matters(states, gamma):
    """A corridor that leads to one paying state."""
    numbers, rewards = np.arange(states), np.zeros((states, 2))
    transitions = np.eye(states)[np.minimum(numbers + 1, states - 1), None].repeat(2, 1)
    rewards[-1] = [0.7, 1.9]
    arguments = jax.tree.map(np.float32, (jaxpg.MDP(transitions, rewards), 0 * rewards + 0.5))
    result = jaxpg.evaluate(*arguments, jaxpg.Discounted(gamma))
    assert_allclose(result.values, gamma ** numbers[::-1] * 1.3 / (1 - gamma), rtol=1e-5)

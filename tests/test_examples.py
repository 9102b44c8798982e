"""The textbook models, against independently built copies and printed answers."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from jaxpg import examples, policies
from tests.support import DATA

CASES = DATA / "cases"
INDEX = json.loads((CASES / "index.json").read_text(encoding="utf-8"))
COPIES = {
    "sb_gridworld_5x5": examples.gridworld,
    "sb_gridworld_4x4": examples.small_gridworld,
    "sb_short_corridor": examples.short_corridor,
    "sb_gambler_p25": lambda: examples.gambler(heads=0.25),
    "cliffwalking": examples.cliff_walking,
    "forest": examples.forest,
}


def values_of(mdp, pi, gamma):
    """By NumPy, since these tests are about the models and each new shape would compile."""
    pi = pi * np.asarray(mdp.mask)
    pi = pi / pi.sum(1, keepdims=True)
    chain = np.einsum("sa,sat->st", pi, mdp.transitions) * ~np.asarray(mdp.terminal)[:, None]
    rewards = (pi * np.asarray(mdp.rewards)).sum(1)
    return np.linalg.solve(np.eye(mdp.num_states) - gamma * chain, rewards)


def optimal_values_of(mdp, gamma):
    transitions, rewards = np.asarray(mdp.transitions), np.where(mdp.mask, mdp.rewards, -np.inf)
    values = np.zeros(mdp.num_states)
    for _ in range(500):
        values = (rewards + gamma * transitions @ values).max(1)
    return values


@pytest.mark.parametrize("name", COPIES)
def test_arrays_match_an_independent_copy(name):
    mdp = COPIES[name]()
    with np.load(CASES / f"{name}.npz") as copy:
        used = np.asarray(mdp.mask) & ~np.asarray(mdp.terminal)[:, None]
        assert_allclose(np.asarray(mdp.transitions)[used], copy["transitions"][used], atol=1e-15)
        assert_allclose(np.asarray(mdp.rewards)[used], copy["rewards"][used], atol=1e-15)
        assert_allclose(mdp.initial, copy.get("initial", 1 / mdp.num_states))


@pytest.mark.parametrize("name", COPIES)
def test_printed_answers(name):
    mdp = COPIES[name]()
    checks = [c for c in INDEX[name]["checks"] if c["published"] and c["criterion"] != "average"]
    assert checks
    for check in checks:
        gamma, pi = check["gamma"] or 1.0, check["policy"]
        if pi == "optimal":
            found = optimal_values_of(mdp, gamma)
        else:
            found = values_of(mdp, 1.0 if pi == "uniform" else np.array(pi), gamma)
        if check["quantity"] == "objective":
            found = found @ np.asarray(mdp.initial)
        found = found[check["states"]] if check["states"] else found
        assert_allclose(found, check["published"], rtol=0, atol=check["tolerance"])


def test_solve_gives_the_printed_optima():
    best = jaxpg.solve(examples.forest(), jaxpg.Average())
    assert_allclose(best.objective, INDEX["forest"]["checks"][1]["published"])
    best = jaxpg.solve(examples.baxter_bartlett(), jaxpg.Average())
    assert_allclose(best.objective, 0.8)
    assert best.policy.tolist() == [[0, 1]] * 3


def test_gambler_plays_boldly_against_the_odds():
    values = optimal_values_of(examples.gambler(goal=8), 1.0)
    assert_allclose(values[[2, 4, 6]], [0.4**2, 0.4, 0.4 + 0.6 * 0.4])
    assert examples.gambler(goal=2).terminal.tolist() == [True, False, True]


def test_river_swim_pays_to_swim_upstream():
    mdp = examples.river_swim()
    # Swimming right is a birth-death chain, whose stationary weights are products of ratios.
    weights = np.cumprod([1, 3, 3, 3, 3, 3 / 7])
    gain = 3000 * weights[-1] / weights.sum()
    almost_one = 1 - 1e-9
    assert_allclose(values_of(mdp, np.array([0, 1]), almost_one) * 1e-9, gain, rtol=1e-5)
    assert_allclose(values_of(mdp, np.array([1, 0]), almost_one) * 1e-9, 5, rtol=1e-5)
    assert mdp.initial.tolist() == [0, 0.5, 0.5, 0, 0, 0]


def test_baxter_bartlett_gain_runs_from_a_fifth_to_four_fifths():
    policy = policies.log_linear(examples.baxter_bartlett_features())
    for preference, gain in [(-100.0, 0.2), (0.0, 0.5), (100.0, 0.8)]:
        pi = policy(np.array([[0, preference]] * 2))
        result = jaxpg.evaluate(examples.baxter_bartlett(), pi, jaxpg.Average())
        assert_allclose(result.objective, gain)


def test_baxter_bartlett_pays_on_arrival_so_gpomdp_sees_one_step_ahead():
    """At β = 0, GPOMDP credits an action with the reward of the state that it leads to."""
    mdp, policy = (
        examples.baxter_bartlett(),
        policies.log_linear(examples.baxter_bartlett_features()),
    )
    assert_allclose(mdp.rewards, [[0.2, 0.8]] * 3)
    problem = (mdp, policy, np.array([[1.0, -1.0]] * 2), jaxpg.Average())
    exact, myopic = jaxpg.policy_gradient(*problem), jaxpg.critic_gradient(*problem, mdp.rewards)
    assert_allclose(np.linalg.norm(myopic - exact) / np.linalg.norm(exact), 0.077, atol=5e-4)


def test_chain_meets_proposition_4_1_of_agarwal_et_al():
    length = 20
    mdp, gamma = examples.chain(length), length / (length + 1)
    best = optimal_values_of(mdp, gamma)[0]
    assert_allclose(best, gamma ** (length + 1) / (1 - gamma))

    def value(forward):
        return values_of(mdp, np.stack([forward, *[(1 - forward) / 3] * 3], 1), gamma)[0]

    forward = np.full(length + 2, 0.24)
    gradient = [(value(forward + step) - value(forward)) / 1e-6 for step in 1e-6 * np.eye(22)]
    assert 0 < np.linalg.norm(gradient) <= (1 / 3) ** (length / 4)
    assert best - value(forward) >= (length + 1) / 8 - (length + 1) ** 2 / 3**length


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: examples.gambler(heads=1.5), "heads is 1.5"),
        (lambda: examples.forest(fire=np.nan), "fire is nan"),
        (lambda: examples.river_swim(2), "states must be a whole number of at least 3"),
        (lambda: examples.chain(2.5), "length must be a whole number"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

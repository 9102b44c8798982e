"""Models from Gymnasium's tables."""

import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.spaces import Discrete
from numpy.testing import assert_allclose

from jaxpg import SparseMDP, from_gymnasium, load
from tests.io.test_libraries import optimal_values
from tests.support import DATA

CASES = DATA / "cases"
TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi"))


def table_values(table, pi, gamma):
    """Straight from the meaning of the table: nothing follows an outcome that is done."""
    system, rewards = np.eye(len(table)), np.zeros(len(table))
    for state, row in table.items():
        for action, outcomes in row.items():
            for probability, successor, reward, done in outcomes:
                rewards[state] += pi[state, action] * probability * reward
                system[state, successor] -= gamma * pi[state, action] * probability * (not done)
    return np.linalg.solve(system, rewards)


def model_values(mdp, pi, gamma):
    system, edges = np.eye(mdp.num_states), mdp.edges()
    flows = pi[edges.state, edges.action] * edges.probability
    np.subtract.at(system, (edges.state, edges.successor), gamma * flows)
    return np.linalg.solve(system, (pi * np.asarray(mdp.rewards)).sum(1))


def assert_same_values(mdp, table):
    pi = np.random.default_rng(0).dirichlet(np.ones(mdp.num_actions), mdp.num_states)
    live = ~np.asarray(mdp.terminal)[: len(table)]
    found = model_values(mdp, pi, 0.9)[: len(table)]
    assert_allclose(found[live], table_values(table, pi, 0.9)[live], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "options", "states", "terminal"),
    [
        ("FrozenLake-v1", {}, 16, 5),
        ("FrozenLake-v1", {"is_slippery": False}, 16, 5),
        ("FrozenLake8x8-v1", {}, 64, 11),
        ("CliffWalking-v1", {}, 48, 1),
        ("CliffWalkingSlippery-v1", {}, 48, 1),
        (TAXI, {}, 501, 1),
        (TAXI, {"is_rainy": True}, 501, 1),
    ],
)
def test_every_toy_text_table(name, options, states, terminal):
    source = gymnasium.make(name, **options).unwrapped
    mdp = from_gymnasium(name, **options)
    assert (mdp.num_states, np.sum(np.asarray(mdp.terminal))) == (states, terminal)
    assert_allclose(np.asarray(mdp.initial)[: len(source.P)], source.initial_state_distrib)
    assert_same_values(mdp, source.P)


def test_each_registered_toy_text_environment_loads_or_says_why_not():
    names = [
        name for name, spec in gymnasium.registry.items() if "toy_text" in str(spec.entry_point)
    ]
    assert len(names) >= 6
    for name in names:
        if table := getattr(gymnasium.make(name).unwrapped, "P", None):
            mdp = from_gymnasium(name, sparse=True)
            assert type(mdp) is SparseMDP
            assert_same_values(mdp, table)
        else:
            with pytest.raises(ValueError, match="has no transition table"):
                from_gymnasium(name)


def test_a_large_table_gives_a_sparse_model():
    mdp = from_gymnasium("FrozenLake-v1", desc=["S" + "F" * 32, *["F" * 33] * 31, "F" * 32 + "G"])
    assert type(mdp) is SparseMDP and np.flatnonzero(mdp.terminal).tolist() == [33 * 33 - 1]


def test_a_sparse_model_keeps_the_rewards_of_repeated_outcomes_apart():
    edges = from_gymnasium("CliffWalkingSlippery-v1", sparse=True).edges()
    at_start = (edges.state == 36) & (edges.action == 0) & (edges.successor == 36)
    assert sorted(edges.reward[at_start]) == [-100, -1]


@pytest.mark.parametrize(
    ("name", "file"), [("FrozenLake-v1", "frozenlake_4x4"), ("CliffWalking-v1", "cliffwalking")]
)
def test_arrays_match_an_independent_copy(name, file):
    mdp, copy = from_gymnasium(gymnasium.make(name)), load(CASES / f"{file}.npz")
    for member in ("transitions", "rewards", "initial", "terminal"):
        assert_allclose(getattr(mdp, member), getattr(copy, member), atol=1e-15)


def test_repeated_outcomes_add_and_pay_their_mean():
    outcomes = [(0.1, 0, 8, False), (0.3, 0, 0, False), (0.6, 1, 0.7, True), (0, 1, 99, False)]
    mdp = from_gymnasium(SimpleNamespace(P=[[outcomes], [[(1.0, 0, 5, False)]]]))
    assert_allclose(mdp.transitions[0, 0], [0.4, 0.6])
    assert_allclose(mdp.transition_rewards[0, 0], [2, 0.7])
    assert mdp.terminal.tolist() == [False, True]


def test_a_start_that_is_also_an_end_needs_an_appended_state():
    env = SimpleNamespace(P={0: {0: [(1.0, 0, 3, True)]}}, initial_state_distrib=[1.0])
    mdp = from_gymnasium(env)
    assert mdp.transitions[0, 0].tolist() == [0, 1] and mdp.rewards[0, 0] == 3
    assert mdp.terminal.tolist() == [False, True] and mdp.initial.tolist() == [1, 0]


def test_random_tables_keep_their_values():
    rng, sizes = np.random.default_rng(0), set()

    def outcomes():
        return [(0.5, rng.integers(4), rng.normal(), rng.random() < 0.5) for _ in range(2)]

    for _ in range(200):
        table = {state: {0: outcomes()} for state in range(4)}
        mdp = from_gymnasium(SimpleNamespace(P=table, initial_state_distrib=np.eye(4)[0]))
        assert not np.asarray(mdp.terminal)[0]
        assert_same_values(mdp, table)
        sizes.add(mdp.num_states)
    assert sizes == {4, 5}


def test_actions_without_outcomes_are_forbidden():
    table = {0: {0: [(1.0, 1, -1, False)], 1: []}, 1: {1: [(1.0, 0, -1, False)]}}
    assert from_gymnasium(SimpleNamespace(P=table)).mask.tolist() == [[True, False], [False, True]]


def test_the_start_may_be_named_isd():
    moves = [[max(state - 1, 0), min(state + 1, 4)] for state in range(5)]
    table = [[[(1, to, -1, to == 4)] for to in row] for row in moves]
    mdp = from_gymnasium(SimpleNamespace(P=table, isd=np.eye(5)[0]))
    assert np.asarray(mdp.initial) @ optimal_values(mdp, gamma=1) == -4


def test_a_start_that_only_reset_knows_is_asked_for():
    env = SimpleNamespace(P=[[[(1, 1, 1, False)]], [[(1, 0, 5, True)]]], reset=lambda: (0, {}))
    with pytest.warns(UserWarning, match="uniform over all states.*initial"):
        from_gymnasium(env)
    mdp = from_gymnasium(env, initial=0)
    assert mdp.initial.tolist() == [1, 0, 0] and mdp.terminal.tolist() == [0, 0, 1]
    assert from_gymnasium("FrozenLake-v1", initial=14).initial[14] == 1


@pytest.mark.parametrize("shift", [0, 1], ids=["keyed from 0", "keyed as the spaces"])
def test_spaces_that_do_not_start_at_zero_give_names(shift):
    a, b, left = 5 * shift, 5 * shift + 1, -shift
    table = {
        a: {left: [(1.0, a, 1, True)], left + 1: [(1.0, b, 2, False)]},
        b: {left + 1: [(1.0, a, 3, False)]},
    }
    spaces = {"observation_space": Discrete(2, start=5), "action_space": Discrete(2, start=-1)}
    mdp = from_gymnasium(SimpleNamespace(P=table, isd=[0, 1], **spaces))
    assert (mdp.state_names, mdp.action_names) == (("5", "6", "end"), ("-1", "0"))
    assert mdp.rewards.tolist() == [[1, 2], [0, 3], [0, 0]] and mdp.initial.tolist() == [0, 1, 0]
    assert mdp.edges().successor.tolist()[:3] == [2, 1, 0]


def lake():
    return gymnasium.make("FrozenLake-v1")


class ActionMasker(gymnasium.Wrapper):
    def action_masks(self):
        return np.ones(4, bool)


class Toll(gymnasium.Wrapper):
    def step(self, action):
        state, reward, *rest = self.env.step(action)
        return state, reward - 1, *rest


class TimeLimit(Toll):
    """Only the name is harmless."""

    step = Toll.step


class LateStart(FrozenLakeEnv):
    def reset(self, **options):
        self.s = 14
        return self.s, {}


class Windy(FrozenLakeEnv):
    def step(self, action):
        return super().step(0)


class SmallLake(FrozenLakeEnv):
    def __init__(self):
        super().__init__(map_name="4x4")


def patched():
    env = lake()
    env.unwrapped.step = lambda action: (0, 0, True, False, {})
    return env


def test_wrappers_and_subclasses_that_change_nothing_are_read():
    wrappers = gymnasium.wrappers
    wrapped = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(ActionMasker(lake())))
    for env in (wrapped, SmallLake()):
        assert_same_values(from_gymnasium(env), lake().unwrapped.P)


def with_outcomes(*outcomes):
    return SimpleNamespace(P={0: {0: list(outcomes)}})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "Blackjack-v1", "BlackjackEnv has no transition table"),
        (lambda: "FrozenLak-v1", "cannot make 'FrozenLak-v1'"),
        (lambda: gymnasium.make(TAXI, fickle_passenger=True), "fickle passenger"),
        (
            lambda: gymnasium.wrappers.ClipReward(gymnasium.make("CliffWalking-v1"), -1, 0),
            "wrapper ClipReward",
        ),
        (lambda: ActionMasker(Toll(lake())), "wrapper Toll overrides step"),
        (lambda: TimeLimit(lake()), "wrapper TimeLimit overrides step"),
        (
            lambda: gymnasium.wrappers.MaxAndSkipObservation(
                gymnasium.wrappers.FlattenObservation(lake())
            ),
            "wrapper MaxAndSkipObservation overrides step",
        ),
        (lambda: ActionMasker(Windy()), "Windy overrides the step of FrozenLakeEnv"),
        (LateStart, "LateStart overrides the reset of FrozenLakeEnv"),
        (patched, "this FrozenLakeEnv overrides the step"),
        (lambda: with_outcomes((1.0, 0, 0)), "must list tuples"),
        (lambda: with_outcomes((1.0, -1, 0, False)), r"P\[0\]\[0\] leads to state -1"),
        (lambda: with_outcomes((2, 0, 1, False), (-1, 0, 1, False)), "probability -1"),
        (lambda: with_outcomes((0.9, 0, 1, False)), "state 0, action 0 sum to 0.9"),
        (lambda: with_outcomes(), "no outcomes"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        from_gymnasium(make())


def test_missing_gymnasium_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ImportError, match="pip install gymnasium"):
        from_gymnasium("FrozenLake-v1")

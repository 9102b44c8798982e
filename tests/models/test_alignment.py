"""DataFrames and Series are read by their labels."""

import io
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxpg
from jaxpg import MDP, SparseMDP
from jaxpg.plot._figures import by_state, decisions
from jaxpg.sampling._setting import checked_update

RNG = np.random.default_rng(0)
P, R, PI = RNG.dirichlet(np.ones(3), (3, 2)), RNG.normal(size=(3, 2)), RNG.dirichlet([1, 1], 3)
START, MASK, ENDS = np.array([0.25, 0, 0.75]), np.eye(3, 2, 1) == 0, np.array([False, False, True])
NAMES = {"state_names": ["low", "mid", "high"], "action_names": ["wait", "cut"]}
MODEL, EDGES = MDP(P, R, **NAMES), np.nonzero(P)
SHUFFLED = "from,high,low,medium\nlow,0.05,0.8,0.15\nmedium,0.2,0.3,0.5\nhigh,0.5,0.1,0.4\n"


def shuffled(array, rows=NAMES["state_names"], columns=NAMES["action_names"]):
    if array.ndim == 1:
        return pd.Series(array, rows).iloc[[2, 0, 1]]
    return pd.DataFrame(array, rows, columns).iloc[np.roll(range(len(rows)), 1), ::-1]


def assert_same(mdp, expected):
    for name in ("transitions", "rewards", "initial", "mask", "terminal"):
        assert_allclose(getattr(mdp.to_dense(), name), getattr(expected, name), atol=1e-15)


def test_a_chain_follows_its_rows():
    chain = pd.read_csv(io.StringIO(SHUFFLED), index_col=0)
    with jax.enable_x64(False):
        assert_allclose(jaxpg.stationary_distribution(chain)[0], 17 / 32, rtol=1e-6)


def test_the_forms_of_a_chain_and_its_start(monkeypatch):
    monkeypatch.setattr(
        "jaxpg.evaluation._distributions.evaluate", lambda mdp, *_: SimpleNamespace(occupancy=mdp)
    )
    expected = [[0, 1, 0], [0, 0.5, 0.5], [0, 1, 0]]
    for ids in ([1, 2, 3], [0, 1, 2], list("cab")):
        a, b, c = ids
        steps = pd.Series([a, b, b, c]), pd.Series([b, b, c, b])
        crosstab = pd.crosstab(*steps, normalize="index").loc[ids]
        saved = pd.read_csv(io.StringIO(crosstab.iloc[:, ::-1].to_csv()), index_col=0)
        for chain in (crosstab, saved, crosstab.astype("Float64")):
            mdp = jaxpg.stationary_distribution(chain, pd.Series({c: 0.75, a: 0.25}))
            assert_array_equal(mdp.transitions[:, 0], expected)
            assert_array_equal(mdp.initial, START)


BUILDERS = {
    "dense": lambda **x: MDP(P, **x),
    "replace": lambda **x: MDP(P, 0 * R).replace(**x),
    "sparse": lambda **x: SparseMDP(np.broadcast_to(np.arange(3), P.shape), P, **x),
    "edges": lambda rewards, **x: SparseMDP.from_edges(
        *EDGES, pd.Series(P[EDGES], range(50, 68)), rewards, **x
    ),
    "scipy": lambda **x: SparseMDP.from_scipy([sparse.csr_array(P[:, a]) for a in (0, 1)], **x),
    "mdptoolbox": lambda rewards, **x: jaxpg.from_mdptoolbox(P.swapaxes(0, 1), rewards, **x),
}


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("names", [NAMES, {}], ids=["names", "numbers"])
def test_every_argument_of_every_constructor(name, names):
    given = {"rewards": R, "initial": START, "mask": MASK, "terminal": ENDS}
    labels = names.values() or ([0, 1, 2], ["0", "1"])
    mdp = BUILDERS[name](**{key: shuffled(x, *labels) for key, x in given.items()}, **names)
    assert_same(mdp, MDP(P, **given))


def test_lists_of_frames():
    states, actions = NAMES.values()
    by_transition = RNG.normal(size=P.shape)
    transitions, rewards = (
        [shuffled(x[:, a], states, states) for a in range(2)] for x in (P, by_transition)
    )
    mdp = jaxpg.from_mdptoolbox([transitions[0].loc[states], transitions[1]], rewards)
    assert mdp.state_names == tuple(states)
    assert_same(mdp, MDP(P, by_transition))
    assert_same(MDP([shuffled(x, actions, states) for x in P], R, **NAMES), MODEL)
    assert_array_equal(MDP.batch([P, P], [shuffled(R), pd.DataFrame(R)], **NAMES).rewards, [R, R])


def test_a_series_that_lists_terminal_states_is_a_list():
    assert_array_equal(MDP(P, R, terminal=pd.Series([2], [40])).terminal, ENDS)
    assert_array_equal(MDP(P, R, terminal=shuffled(1 * ENDS), **NAMES).terminal, ENDS)
    assert_array_equal(MDP(P, R, terminal=pd.Series({"high": 1}), **NAMES).terminal, ENDS)


def test_policies_values_and_features():
    assert_array_equal(MODEL.chain(shuffled(PI)), MODEL.chain(PI))
    for actions in (np.array([1, 1, 0]), np.array(["cut", "cut", "wait"])):
        assert_array_equal(MODEL.chain(shuffled(actions)), MODEL.chain([1, 1, 0]))
    ending = MODEL.replace(terminal=[2])
    assert_array_equal(ending.chain(pd.Series({"mid": "cut", "low": "cut"})), ending.chain([1] * 3))
    assert_array_equal(MODEL.expectation(shuffled(START)), MODEL.expectation(START))
    by_number = pd.Series([0, 1, 1], [2, 0, 1])
    assert jaxpg.policies.aliased(by_number, np.asarray)([[0.0], [1.0]]).tolist() == [[1], [1], [0]]


def test_critics_and_baselines(monkeypatch):
    problem = (MODEL, jax.nn.softmax, 0 * R, jaxpg.Discounted(0.9))
    assert_array_equal(checked_update(problem, shuffled(START), name="baseline").values, [START])
    assert_array_equal(checked_update(problem, lambda *_: shuffled(R)).action_values, [R])
    monkeypatch.setattr("jaxpg.critics._fitted.linearised", lambda *_: (PI, np.asarray))
    monkeypatch.setattr("jaxpg.critics._fitted._by_critic", lambda *given: given[-1])
    assert_array_equal(jaxpg.critic_gradient(*problem, shuffled(R)), R)


def test_what_is_plotted():
    assert_array_equal(by_state("values", shuffled(START), 3, MODEL), START)
    assert_allclose(decisions(shuffled(PI), 3, 2, MODEL), PI)


FROM_ONE = MDP(P, R, state_names=[2, 0, 1], action_names=[1, 2])
MISMATCHES = {
    "label 'high', which names no state; give the model state_names": lambda: MDP(P, shuffled(R)),
    "label 'Cut', which names no action; use 'wait', 'cut'": lambda: MODEL.chain(
        shuffled(PI, columns=["wait", "Cut"])
    ),
    "label 'sell', which names no action": lambda: MODEL.chain(shuffled(np.array(["sell"] * 3))),
    "pi at state 1 sums to 0": lambda: MODEL.chain(pd.Series({"low": "cut", "high": "cut"})),
    "rewards names state 'mid' nowhere": lambda: MODEL.replace(rewards=shuffled(R).drop("mid")),
    "initial names state 'low' more than once": lambda: MODEL.replace(
        initial=pd.Series([0.5, 0.5], ["low", "low"])
    ),
    "initial has the label '3'": lambda: MDP(P, R, pd.Series(START, [1, 2, 3])),
    "places or the names of states": lambda: FROM_ONE.replace(initial=pd.Series(START)),
    "places or the names of actions": lambda: FROM_ONE.chain(pd.Series([1] * 3, list("012"))),
    r"from_mdptoolbox\(\[transitions\]": lambda: MDP(pd.DataFrame(P[:, 0]), R[:, 0]),
    "make it the index": lambda: jaxpg.stationary_distribution(pd.read_csv(io.StringIO(SHUFFLED))),
    "chain has the label 'c'": lambda: jaxpg.stationary_distribution(
        pd.DataFrame(np.eye(2), list("ab"), list("ac"))
    ),
    "chain names state 'a' more than once": lambda: jaxpg.stationary_distribution(
        pd.DataFrame(np.eye(2), list("aa"), list("aa"))
    ),
    r"features.loc\[list\(mdp.state_names\)\]": lambda: jaxpg.policies.log_linear(shuffled(R)),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_labels_that_do_not_match_are_refused(message):
    with pytest.raises(ValueError, match=message):
        MISMATCHES[message]()


@pytest.mark.slow
def test_pandas_is_not_imported_for_arrays():
    program = "import sys, jaxpg; jaxpg.MDP([[[1]]], [0]); assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)

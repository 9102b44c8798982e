"""The forms that input may take, and what happens to input that is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import jaxpg
from tests.support.hard_models import stack

RNG = np.random.default_rng(0)
GOOD = {
    "transitions": RNG.dirichlet(np.ones(3), (3, 2)),
    "rewards": RNG.normal(size=(3, 2)),
    "initial": np.array([0.5, 0.25, 0.25]),
    "mask": np.array([[1, 1], [1, 1], [1, 0]], bool),
    "pi": np.full((3, 2), 0.5),
    "gamma": np.array(0.9),
    "entropy": np.array(0.1),
}


def changed(name, place, value):
    array = GOOD[name].copy()
    array[place] = value
    return GOOD | {name: array}


def run(x):
    mdp = jaxpg.MDP(x["transitions"], x["rewards"], x["initial"], x["mask"])
    return jaxpg.evaluate(mdp, x["pi"], jaxpg.Discounted(x["gamma"], x["entropy"]))


BAD_VALUES = {
    "transitions at state 1, action 0, next state 2 is nan": changed(
        "transitions", (1, 0, 2), np.nan
    ),
    "state 1, action 1, next state 0 is -0.5": changed("transitions", (1, 1), [-0.5, 1, 0.5]),
    "state 2, action 0 sum to 0.999, not 1; correct": changed("transitions", (2, 0), 0.333),
    "state 0, action 1 sum to 0, not 1; forbid the action": changed("transitions", (0, 1), 0),
    # The two errors cancel in the chain that a uniform policy induces.
    "state 0, action 0 sum to 1.2.*1 more place": changed(
        "transitions", 0, [[0.4] * 3, [0.4, 0.4, 0]]
    ),
    "rewards at state 0, action 1 is nan": changed("rewards", (0, 1), np.nan),
    "rewards at state 0, action 1 is inf": changed("rewards", (0, 1), np.inf),
    "no allowed action at state 1; allow": changed("rewards", 1, -np.inf),
    "no allowed action at state 2; allow": changed("mask", 2, False),
    "initial sums to 1.5": changed("initial", 0, 1),
    "initial at state 0 is -1": changed("initial", ..., [-1, 1, 1]),
    "pi at state 0, action 1 is -1.*softmax": changed("pi", 0, [2, -1]),
    "pi at state 1 sums to 3.*logits": changed("pi", 1, [1, 2]),
    "pi at state 1 sums to 0.*terminal": changed("pi", 1, 0),
    "pi at state 2 chooses only actions that the mask forbids": changed("pi", 2, [0, 1]),
    r"gamma is 1.0.*Total\(\)": changed("gamma", ..., 1),
    "gamma is -0.1": changed("gamma", ..., -0.1),
    "gamma is 99": changed("gamma", ..., 99),
    "gamma is nan": changed("gamma", ..., np.nan),
    "entropy is -1": changed("entropy", ..., -1),
}


@pytest.mark.parametrize("message", BAD_VALUES)
def test_bad_values_raise(message):
    with pytest.raises(ValueError, match=message):
        run(BAD_VALUES[message])


@pytest.mark.parametrize(
    "criterion",
    [
        lambda x: jaxpg.Discounted(x["gamma"], x["entropy"]),
        lambda x: jaxpg.Horizon(3, 2 * x["gamma"] - 0.9, x["entropy"]),
    ],
    ids=["discounted", "horizon"],
)
def test_bad_traced_values_spoil_only_their_own_member(criterion):
    def everything(x):
        mdp = jaxpg.MDP(x["transitions"], x["rewards"], x["initial"], x["mask"])
        report = jaxpg.verify(mdp, lambda table: table, x["pi"], criterion(x))
        return jaxpg.evaluate(mdp, x["pi"], criterion(x)), report

    result, report = jax.jit(jax.vmap(everything))(stack([GOOD, *BAD_VALUES.values()]))
    assert result.ok.tolist() == report.passed.tolist() == [True] + [False] * len(BAD_VALUES)
    numbers = (result.objective, result.values, result.occupancy, result.q_values)
    for array in (*numbers, report.autodiff[:, 0], report.candidate[:, 0]):
        assert np.isnan(array[1:]).all() and not np.isnan(array[0]).any()


P, R = GOOD["transitions"], GOOD["rewards"]
MDP = jaxpg.MDP(P, R)
DISCOUNTED = jaxpg.Discounted(0.9)
BAD_FORMS = {
    r"looks like \[A, S, S\]": lambda: jaxpg.MDP(P.swapaxes(0, 1), R),
    r"looks like \[S, S, A\]": lambda: jaxpg.MDP(P.swapaxes(1, 2), R),
    r"axis 1 sums to 1.*\[S, S, A\]": lambda: jaxpg.MDP(P[:, [0, 1, 1]].swapaxes(1, 2), R[:, 0]),
    "axis 0 sums to 1, so it holds the next state": lambda: jaxpg.MDP(P.T, R),
    r"transitions has masked.*filled\(0\)": lambda: jaxpg.MDP(np.ma.masked_less(P, 0.2), R),
    "initial has masked": lambda: jaxpg.MDP(P, R, [1, 0, np.ma.masked]),
    "pi has masked": lambda: jaxpg.evaluate(MDP, np.ma.masked_equal([0, 1, 0], 1), DISCOUNTED),
    "use MDP.batch": lambda: jaxpg.MDP(P[None], R[None]),
    "at least one of each": lambda: jaxpg.MDP(np.zeros((0, 2, 0)), R),
    "transitions is ragged": lambda: jaxpg.MDP([[[1]], [[0.5, 0.5]]], R),
    "rewards must be an array of real numbers": lambda: jaxpg.MDP(P, R * 1j),
    "swap its first two axes": lambda: jaxpg.MDP(P, R.T),
    "initial names state 3": lambda: jaxpg.MDP(P, R, 3),
    "initial has shape": lambda: jaxpg.MDP(P, R, [0.5, 0.5]),
    "mask has shape": lambda: jaxpg.MDP(P, R, mask=[True] * 3),
    "mask at state 0, action 0 is": lambda: jaxpg.MDP(P, R, mask=R),
    "state numbers or one flag per state": lambda: jaxpg.MDP(
        np.eye(2)[:, None], [0, 0], terminal=[0, 1]
    ),
    "terminal names state -1": lambda: jaxpg.MDP(P, R, terminal=[-1]),
    "member 1, state 0, action 0 sum to 2": lambda: jaxpg.MDP.batch([P, 2 * P], [R, R]),
    "map it over the batch": lambda: jaxpg.evaluate(jaxpg.MDP.batch([P], [R]), [0] * 3, DISCOUNTED),
    r"pi has shape \(2, 3\)": lambda: jaxpg.evaluate(MDP, GOOD["pi"].T, DISCOUNTED),
    "pi at state 1 is action 2": lambda: jaxpg.evaluate(MDP, [0, 2, 0], DISCOUNTED),
    "pi is a function": lambda: jaxpg.evaluate(MDP, jax.nn.softmax, DISCOUNTED),
    "criterion is 0.9; give Discounted": lambda: jaxpg.evaluate(MDP, [0] * 3, 0.9),
    "gamma has shape": lambda: jaxpg.evaluate(MDP, [0] * 3, jaxpg.Discounted([0.1, 0.2])),
    "steps must be a whole number": lambda: jaxpg.Horizon(2.5),
    r"policy\(params\) at state 0.*softmax": lambda: jaxpg.policy_gradient(
        MDP, jnp.exp, R, DISCOUNTED
    ),
    "params holds int": lambda: jaxpg.verify(MDP, jax.nn.softmax, np.ones((3, 2), int), DISCOUNTED),
    "pass chain.T": lambda: jaxpg.stationary_distribution(P[:, 0].T),
    "key is a batch": lambda: jaxpg.random_mdp(np.zeros((4, 2), np.uint32), 3, 2),
    "branching is 4": lambda: jaxpg.random_mdp(jax.random.key(0), 3, 2, branching=4),
}


@pytest.mark.parametrize("message", BAD_FORMS)
def test_bad_forms_raise(message):
    with pytest.raises(ValueError, match=message):
        BAD_FORMS[message]()


def test_rounded_rows_are_rescaled_whether_concrete_or_traced():
    expected = run(GOOD).values
    for transitions in (P.round(6), P.astype(np.float32).astype(float)):
        rounded = GOOD | {"transitions": transitions}
        assert_allclose(run(rounded).values, expected, rtol=1e-5)
        assert_allclose(jax.jit(run)(rounded).values, run(rounded).values, rtol=1e-13)


def test_whatever_stands_in_a_forbidden_row_is_ignored():
    garbage = changed("transitions", (2, 1), np.nan)
    garbage["rewards"] = changed("rewards", (2, 1), np.nan)["rewards"]
    for result in (run(garbage), jax.jit(run)(garbage)):
        assert_allclose(result.q_values, run(GOOD).q_values)
        assert result.q_values[2, 1] == -np.inf


@pytest.mark.parametrize("terminal", [[2], 2, {2}, [False, False, True], [0, 0, 1]], ids=str)
def test_terminal_states_absorb_earn_nothing_and_ignore_the_policy(terminal):
    mdp = jaxpg.MDP(P, R, terminal=terminal)
    result = jaxpg.evaluate(mdp, changed("pi", 2, 0)["pi"], jaxpg.Discounted(0.9, entropy=0.1))
    assert mdp.terminal.tolist() == [False, False, True]
    assert_array_equal(mdp.chain([0, 0, 0])[2], [0, 0, 1])
    assert result.values[2] == 0 and not result.q_values[2].any()
    assert_allclose(result.occupancy.sum(), 10)


def test_a_masked_reward_forbids_its_action():
    rewards, edges = np.ma.array(R, mask=~GOOD["mask"]), np.nonzero(P)
    for mdp in (
        jaxpg.MDP(np.ma.array(P), rewards),
        jaxpg.MDP(P, list(rewards.astype(int))),
        jaxpg.SparseMDP.from_edges(*edges, P[edges], rewards[edges[:2]]),
        jaxpg.SparseMDP.from_scipy([sparse.csr_array(P[:, a]) for a in range(2)], rewards),
        jaxpg.from_mdptoolbox(P.swapaxes(0, 1), rewards),
    ):
        assert_array_equal(mdp.mask, GOOD["mask"])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_softmax_in_16_bits_is_rescaled(dtype):
    pi = jax.nn.softmax(jnp.array([[0.3, 1.4], [2.2, -1], [0.1, 0.9]], dtype))
    table = np.array(pi, float)
    assert abs(table.sum(1) - 1).max() > 1e-4
    expected = np.einsum("sa,sat->st", table / table.sum(1, keepdims=True), P)
    for chain in (MDP.chain, jax.jit(MDP.chain)):
        assert_allclose(chain(pi), expected, rtol=1e-6)
    with pytest.raises(ValueError, match=r"sums to 1\.1"):
        MDP.chain(jnp.full((3, 2), 0.56, dtype))


def test_replace_checks_and_keeps_rewards_by_transition():
    by_transition = RNG.normal(size=P.shape)
    mdp = jaxpg.MDP(P, by_transition).replace(transitions=P[::-1])
    assert_allclose(mdp.rewards, (P[::-1] * by_transition).sum(-1))
    with pytest.raises(ValueError, match="sum to 2"):
        mdp.replace(transitions=2 * P)
    with pytest.raises(AttributeError, match="immutable"):
        mdp.rewards = R


def test_a_model_does_not_alias_the_arrays_that_made_it():
    transitions = P.copy()
    mdp = jaxpg.MDP(transitions, R)
    transitions[:] = 0
    assert_array_equal(mdp.transitions, P)


@pytest.mark.parametrize("concentration", [1.0, 0.2])
def test_random_models_follow_their_law(concentration):
    draw = jax.vmap(
        lambda key: jaxpg.random_mdp(key, 6, 2, branching=3, concentration=concentration)
    )
    rows = np.asarray(draw(jax.random.split(jax.random.key(0), 2000)).transitions).reshape(-1, 6)
    assert_allclose(rows.sum(1), 1)
    supports, counts = np.unique(rows > 0, axis=0, return_counts=True)
    assert (supports.sum(1) == 3).all()
    assert_allclose(counts, np.full(20, len(rows) / 20), rtol=0.12)
    assert_allclose(rows[rows > 0].var(), 2 / 9 / (3 * concentration + 1), rtol=0.02)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_entries_are_independent_and_use_every_digit(dtype):
    draw = jax.vmap(lambda key: jaxpg.random_mdp(key, 20, 5, dtype=dtype))
    mdps = draw(jax.vmap(jax.random.key)(np.arange(200)))
    rows, rewards = np.asarray(mdps.transitions), np.asarray(mdps.rewards)
    assert rows.dtype == dtype and rows.min() > 0
    assert abs(rows.sum(-1, dtype=float) - 1).max() < 4 * np.finfo(dtype).eps
    assert len(np.unique(rows)) > rows.size * (0.99 if dtype is np.float32 else 1 - 1e-9)
    assert stats.kstest(rows[..., 0].ravel(), stats.beta(1, 19).cdf).pvalue > 0.001
    assert stats.kstest(rewards.ravel(), "uniform").pvalue > 0.001
    first = rows[..., 0]
    for other in (rewards, *(np.roll(first, 1, axis) for axis in range(3))):
        assert stats.pearsonr(first.ravel(), other.ravel()).pvalue > 0.001


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_a_random_model_depends_only_on_its_key(kind):
    def draw(key):
        return jaxpg.random_mdp(key, 4, 2, branching=2).transitions

    keys = jax.random.split(jax.random.key(0, impl=kind), 3)
    batch = jax.vmap(draw)(keys)
    assert_allclose(batch[2], draw(keys[2]), rtol=1e-15)
    assert not np.allclose(batch[1], batch[2])

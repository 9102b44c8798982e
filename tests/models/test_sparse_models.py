"""Building and converting sparse models."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import jaxpg
from jaxpg import MDP, SparseMDP
from jaxpg.chains._graph import possible_steps
from tests.support.sparse_models import with_hubs

SUCCESSORS = np.array([[[1, 1, 2], [0, -1, 9]], [[2, 0, 0], [1, 1, 1]], [[2, 2, 2], [0, 1, 2]]])
PROBABILITIES = np.array(
    [[[0.25, 0.25, 0.5], [1, 0, 0]], [[0.5, 0.5, 0], [1, 0, 0]], [[1, 0, 0], [0.2, 0.3, 0.5]]]
)
DENSE = np.array(
    [[[0, 0.5, 0.5], [1, 0, 0]], [[0.5, 0, 0.5], [0, 1, 0]], [[0, 0, 1], [0.2, 0.3, 0.5]]]
)
REWARDS = np.arange(18.0).reshape(3, 2, 3)


def test_repeats_add_and_padding_may_point_anywhere():
    mdp = SparseMDP(SUCCESSORS, PROBABILITIES, REWARDS)
    assert_allclose(mdp.rewards, (PROBABILITIES * REWARDS).sum(-1))
    dense = mdp.to_dense()
    assert_array_equal(dense.transitions, DENSE)
    assert_allclose(dense.transition_rewards[0, 0], [0, 0.5, 2])
    assert_allclose(dense.rewards, mdp.rewards)


def test_a_round_trip_keeps_everything():
    labels = {"state_names": "a b c".split(), "action_names": ["x", "y"], "costs": True}  # noqa: SIM905
    dense = MDP(DENSE, REWARDS, 1, [[1, 1], [0, 1], [1, 1]], [2], **labels)
    back = dense.to_sparse().to_dense()
    assert jax.tree.structure(back) == jax.tree.structure(dense)
    for name in ("transitions", "rewards", "initial", "mask", "terminal"):
        assert_allclose(getattr(back, name), getattr(dense, name))
    assert repr(back.replace(initial=0).to_sparse()) == (
        "SparseMDP(states=3, actions=2, dtype=float64, state_names=('a', 'b', 'c'), "
        "action_names=('x', 'y'), costs=True)"
    )


def test_every_layout_of_scipy_matrices():
    by_action = [sparse.csc_array(DENSE[:, action]) for action in range(2)]
    by_state = sparse.coo_matrix(DENSE.reshape(6, 3))
    for order, matrices in {
        None: by_action,
        "state": by_state,
        "action": sparse.vstack(by_action),
    }.items():
        mdp = SparseMDP.from_scipy(matrices, [1.0, 2.0, 3.0], initial=2, stacked_by=order)
        assert_array_equal(mdp.to_dense().transitions, DENSE)
        assert mdp.rewards.tolist() == [[1, 1], [2, 2], [3, 3]]


def test_a_long_row_pads_no_other():
    mdp, edges = with_hubs(20_000)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) < 30 * len(edges[0])
    for found, given in zip(mdp.replace(initial=3).edges(), edges, strict=True):
        assert_allclose(found, given, rtol=1e-13)
    values = np.random.default_rng(1).normal(size=20_000)
    expected = np.bincount(2 * edges[0] + edges[1], edges[3] * values[edges[2]])
    assert_allclose(mdp.expectation(values).ravel(), expected, atol=1e-15)
    with pytest.raises(ValueError, match="too long to pad"):
        mdp.replace(probabilities=None)


def test_long_rows_become_dense_with_their_rewards():
    mdp, (*where, probability, reward) = with_hubs(300, terminal=[5], terminal_rewards="ignored")
    assert mdp._tails is not None
    transitions, earned = np.zeros((2, 300, 2, 300))
    np.add.at(transitions, tuple(where), probability)
    np.add.at(earned, tuple(where), probability * reward)
    transitions[5], earned[5] = np.eye(300)[5], 0
    dense = mdp.to_dense()
    assert_allclose(dense.transitions, transitions, atol=1e-15)
    assert_allclose(dense.transitions * dense.transition_rewards, earned, atol=1e-15)
    chain, vector = mdp.chain(np.full((300, 2), 0.5)), np.arange(300.0)
    assert_allclose(chain.to_dense(), transitions.mean(1), atol=1e-15)
    assert_allclose(vector @ chain, vector @ transitions.mean(1))


def test_long_rows_survive_a_change_of_precision():
    mdp, (*where, probability, reward) = with_hubs(300)
    single = SparseMDP.from_edges(*where, probability.astype("f"), reward.astype("f"))
    tails = single._rows().astype(float).tails
    assert_allclose(np.bincount(tails.owners, tails.shares), 1, rtol=1e-14)

    # The graph is searched in float32, in which this step's probability would be 0.
    rows = mdp._rows()
    rows = replace(rows, tails=rows.tails._replace(shares=rows.tails.shares.at[0].set(1e-60)))
    assert possible_steps(rows, mdp.mask).tails.shares[0] > 0


def test_a_million_terms_meet_in_one_state_without_loss():
    states = 1_000_003
    mdp = SparseMDP(
        np.zeros((states, 1, 1), int), np.ones((states, 1, 1), "f"), np.zeros(states, "f")
    )
    arrived = jax.jit(lambda mdp: mdp.initial @ mdp.chain(jnp.zeros(states, int)))(mdp)
    assert arrived.dtype == np.float32
    assert_allclose(arrived[0], 1, rtol=5e-6)  # added one by one, they are off by 1%


def test_random_successors_are_a_uniform_subset():
    draw = jax.vmap(lambda key: jaxpg.random_sparse_mdp(key, 5, 40, branching=3))
    mdps = draw(jax.random.split(jax.random.key(0), 20))
    subsets, counts = np.unique(np.sort(mdps.successors).reshape(-1, 3), axis=0, return_counts=True)
    assert len(subsets) == 10 and (np.diff(subsets) > 0).all()
    assert stats.chisquare(counts).pvalue > 0.001
    assert stats.kstest(mdps.probabilities[..., 0].ravel(), stats.beta(1, 2).cdf).pvalue > 0.001


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SparseMDP(SUCCESSORS * 1.0, PROBABILITIES, REWARDS), "as integers"),
        (lambda: SparseMDP(SUCCESSORS[0], PROBABILITIES, REWARDS), "give both as [S, A, K]"),
        (
            lambda: SparseMDP(changed(SUCCESSORS, (1, 0, 1), 3), PROBABILITIES, REWARDS),
            "successors at state 1, action 0, place 1 is 3; use state numbers from 0 to 2",
        ),
        (
            lambda: SparseMDP(SUCCESSORS, changed(PROBABILITIES, (2, 1, 0), 0.1), REWARDS),
            "probabilities at state 2, action 1 sum to 0.9",
        ),
        (lambda: SparseMDP.from_edges([0], [0], [1], [1.0], [0.0]), "no allowed action at state 1"),
        (lambda: SparseMDP.from_edges([0, 0], [0, 0], [0, 0], [2.0, -1], [0, 0]), "edge 1 is -1"),
        (lambda: SparseMDP.from_edges([0], [0], [10**12], [1.0], [0.0]), "without gaps"),
        (lambda: SparseMDP.from_edges([0], [-1], [0], [1.0], [0.0]), "action at edge 0 is -1"),
        (lambda: SparseMDP.from_scipy(sparse.eye(6, 3), [0] * 3), "pass stacked_by='state' if"),
        (lambda: SparseMDP.from_scipy(DENSE, REWARDS), "for arrays, use MDP"),
        (lambda: MDP(DENSE, REWARDS, state_names=["a", "b"]), "one for each of 3 states"),
        (lambda: MDP(DENSE, REWARDS, action_names=["a", "a"]), "'a' more than once"),
        (lambda: MDP(DENSE, REWARDS, state_names="abc"), "give a list of names"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        build()


def test_small_models_get_the_dense_solver_and_its_checks():
    """Rare moves decide the answer, which no iteration could find."""

    def occupancy(successors, probabilities):
        mdp = SparseMDP(successors, probabilities, np.zeros(2))
        return jaxpg.evaluate(mdp, np.zeros(2, int), jaxpg.Average()).occupancy

    successors = np.array([[[0, 1]], [[1, 0]]])
    probabilities = np.array([[[1, 1e-30]], [[1, 3e-30]]])
    cancelling = changed(successors, 0, 0), changed(probabilities, 0, [2, -1])
    cases = [(successors, probabilities), (successors * 2, probabilities), cancelling]
    found = jax.jit(jax.vmap(occupancy))(*map(np.stack, zip(*cases, strict=True)))
    assert_allclose(found[0], [0.75, 0.25])
    assert np.isnan(found[1:]).all()


def test_every_constructor_is_differentiable_without_jit():
    """There the numbers are traced, but whatever is compared with them is not."""
    state, action, successor, probability, reward = SparseMDP(
        SUCCESSORS, PROBABILITIES, REWARDS
    ).edges()
    builders = [
        (lambda x: MDP(DENSE, x), REWARDS),
        (lambda x: MDP(DENSE, REWARDS).replace(rewards=x), REWARDS[..., 0]),
        (lambda x: MDP(x, REWARDS[..., 0], terminal=[2]).replace(rewards=REWARDS), DENSE),
        (lambda x: SparseMDP(SUCCESSORS, PROBABILITIES, x).replace(terminal=[2]), REWARDS),
        (lambda x: SparseMDP(SUCCESSORS, x, REWARDS), PROBABILITIES),
        (lambda x: SparseMDP.from_edges(state, action, successor, x, reward), probability),
        (lambda x: SparseMDP.from_edges(state, action, successor, probability, x), reward),
    ]
    for build, point in builders:
        direction = point * np.cos(np.arange(point.size)).reshape(point.shape)
        earned = lambda x, build=build: build(x).rewards.sum()  # noqa: E731
        difference = (earned(point + 1e-7 * direction) - earned(point - 1e-7 * direction)) / 2e-7
        assert_allclose((jax.grad(earned)(point) * direction).sum(), difference, rtol=1e-5)


def test_a_model_that_jit_closes_over_takes_traced_rewards():
    mdp = SparseMDP([[[0, 1]], [[1, 1]]], [[[0.5, 0.5]], [[1.0, 0.0]]], [1.0, 0.0])
    assert jax.jit(lambda x: mdp.replace(rewards=x).rewards)(np.ones(2)).tolist() == [[1], [1]]

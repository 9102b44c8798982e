"""Models from QuantEcon and pymdptoolbox. The real libraries are used where they are installed."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from jaxpg import MDP, SparseMDP, from_mdptoolbox, from_quantecon

GAMMA = 0.9
P = np.array(
    [
        [[0.5, 0.5, 0], [0, 0.25, 0.75], [0.125, 0, 0.875]],
        [[0, 0, 1], [0.5, 0.5, 0], [0, 0.75, 0.25]],
    ]
)
# Rewards of each shape, and the values that PolicyIteration in pymdptoolbox 4.0b3 gave for them.
BY_STATE = np.array([1.0, -2, 3]), [26.179775280898873, 21.78687930409568, 27.977528089887635]
BY_PAIR = np.array([[5.0, 10], [-1, 2], [0, -4]]), [36.5, 33.5, 24.016129032258057]
BY_TRANSITION = np.arange(18.0).reshape(2, 3, 3) * 7 % 11 - 4, [1.75, 3.25, 2.5080645161290316]
# One pair is infeasible. The values are from policy iteration in QuantEcon 0.13.1.
Q, R = P.swapaxes(0, 1), np.array([[5.0, 10], [-1, -np.inf], [0, -4]])
QUANTECON_VALUES = [19.10112359550562, 7.517216382747372, 10.112359550561797]


def optimal_values(mdp, gamma=GAMMA):
    """Value iteration on the edges, which needs no compiling."""
    state, action, successor, probability, reward = mdp.edges()
    values = np.zeros(mdp.num_states)
    for _ in range(400):
        q_values = np.where(mdp.mask, 0, -np.inf)
        np.add.at(q_values, (state, action), probability * (reward + gamma * values[successor]))
        values = q_values.max(1)
    return values


def sparse_list(arrays):
    return [sparse.csr_matrix(array) for array in arrays]


def object_array(arrays):
    """As mdptoolbox.example.rand gives sparse matrices."""
    return np.fromiter(map(sparse.coo_array, arrays), object)


FORMS = [np.array, np.ndarray.tolist, tuple, sparse_list, object_array]


@pytest.mark.parametrize("form", FORMS)
def test_toolbox_values_for_every_form_and_reward_shape(form):
    cases = [BY_STATE, BY_PAIR, (BY_STATE[0].tolist(), BY_STATE[1])]
    cases += [(sparse.csr_matrix(BY_PAIR[0]), BY_PAIR[1])]
    cases += [(other(BY_TRANSITION[0]), BY_TRANSITION[1]) for other in FORMS]
    for rewards, values in cases:
        mdp = from_mdptoolbox(form(P), rewards)
        assert type(mdp) is (SparseMDP if form in (sparse_list, object_array) else MDP)
        assert (mdp.transition_rewards is not None) == (values is BY_TRANSITION[1])
        assert_allclose(optimal_values(mdp), values, rtol=1e-12)


@pytest.mark.parametrize("form", [np.array, sparse_list])
def test_toolbox_rewards_with_as_many_actions_as_states(form):
    mdp = from_mdptoolbox(form([np.eye(2)[[1, 1]], np.eye(2)]), [[1, 2], [0, 0]])
    assert mdp.rewards.tolist() == [[1, 2], [0, 0]] and mdp.terminal.tolist() == [False, True]
    assert from_mdptoolbox(form([np.eye(2)] * 2), [3, 4]).rewards.tolist() == [[3, 3], [4, 4]]


def test_the_layout_of_r_and_matlab():
    rows = [
        [[0.6, 1], [0.4, 0], [0, 0]],
        [[0, 0.9], [0.7, 0.1], [0.3, 0]],
        [[0, 0.8], [0, 0], [1, 0.2]],
    ]
    mdp = from_mdptoolbox(rows, [[6, 2], [3, 1], [0, -2]])
    assert_allclose(optimal_values(mdp)[0], 5820 / 127, rtol=1e-12)
    mdp = from_mdptoolbox(np.moveaxis(P, 0, 2), np.moveaxis(BY_TRANSITION[0], 0, 2))
    assert_allclose(optimal_values(mdp), BY_TRANSITION[1], rtol=1e-12)


@pytest.mark.parametrize(
    ("transitions", "rewards", "message"),
    [
        (np.moveaxis(P[[0, 1, 1]], 0, 2), BY_STATE[0], r"if P is \[S, S, A\].*moveaxis\(P, 2, 0\)"),
        (sparse_list(P.swapaxes(1, 2)), BY_STATE[0], "not the rows; transpose each matrix.$"),
        (Q, BY_PAIR[0], r"P holds shapes \[\(2, 3\)\].*For \[S, A, S\], use MDP"),
        (P[0], BY_STATE[0], r"P has shape \(3, 3\)"),
        (None, BY_STATE[0], r"P has shape \(\)"),
        (P, BY_PAIR[0].T, r"R has shape \(2, 3\).*\(3, 2\) by state and action"),
        (P, BY_TRANSITION[0][:1], "R holds 1 matrices"),
        (sparse_list(P * [[1], [0], [1]]), BY_PAIR[0], "action 0, state 1 sums to 0, not 1"),
        (sparse_list(P * 0.9), BY_PAIR[0], "state 0, action 0 sum to 0.9"),
    ],
)
def test_bad_toolbox_arrays_are_named(transitions, rewards, message):
    with pytest.raises(ValueError, match=message):
        from_mdptoolbox(transitions, rewards)


def stand_in(R, Q, beta, s_indices=None, a_indices=None, **values):
    return SimpleNamespace(R=R, Q=Q, beta=beta, s_indices=s_indices, a_indices=a_indices, **values)


def quantecon_forms(make):
    listed, every = ([2, 0, 1, 2, 0], [1, 0, 0, 0, 1]), np.nonzero(np.ones((3, 2)))
    yield MDP, make(R, np.where(np.isinf(R)[..., None], 0, Q), GAMMA)
    for pairs in (listed, every):
        yield MDP, make(R[pairs], Q[pairs], GAMMA, *pairs)
        yield SparseMDP, make(R[pairs], sparse.csr_matrix(Q[pairs]), GAMMA, *pairs)


def test_quantecon_values_for_every_form():
    for kind, ddp in quantecon_forms(stand_in):
        mdp = from_quantecon(ddp)
        assert type(mdp) is kind and mdp.transition_rewards is None
        assert mdp.mask.tolist() == np.isfinite(R).tolist()
        assert_allclose(optimal_values(mdp), QUANTECON_VALUES, rtol=1e-12)


def test_quantecon_values_are_names_only_if_they_are_text():
    values = {"state_values": np.linspace(0, 1, 3), "action_values": np.array(["a", "b", "unused"])}
    mdp = from_quantecon(stand_in(R[:, 0], Q[:, 0], GAMMA, [0, 1, 2], [0, 0, 1], **values))
    assert (mdp.state_names, mdp.action_names) == (None, ("a", "b", "unused"))


def test_bad_quantecon_models_are_named():
    with pytest.raises(ValueError, match=r"ddp is a tuple; give a quantecon\.markov\.DiscreteDP"):
        from_quantecon((R, Q))
    with pytest.raises(ValueError, match="state 0, action 1 sums to 0"):
        from_quantecon(stand_in([1, 2], sparse.csr_matrix([[1], [0]]), GAMMA, [0, 0], [0, 1]))


def installed(name):
    try:
        return pytest.importorskip(name)
    except AttributeError as error:  # Numba lags behind NumPy
        pytest.skip(f"{name} does not import: {error}")


def test_quantecon_itself():
    markov = installed("quantecon.markov")
    models = [ddp for _, ddp in quantecon_forms(markov.DiscreteDP)]
    assert_allclose(models[0].solve("pi").v, QUANTECON_VALUES)
    for options in ({}, {"sa_pair": True}, {"sparse": True}):
        models += [markov.random_discrete_dp(30, 4, GAMMA, k=3, random_state=0, **options)]
    for ddp in models:
        assert_allclose(optimal_values(from_quantecon(ddp)), ddp.solve("pi").v, rtol=1e-10)


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_pymdptoolbox_itself():
    example, solvers = installed("mdptoolbox.example"), installed("mdptoolbox.mdp")
    np.random.seed(0)
    models = [(P, rewards) for rewards, _ in (BY_STATE, BY_PAIR, BY_TRANSITION)]
    models += [example.forest(10, is_sparse=flag) for flag in (False, True)]
    models += [example.rand(10, 2, is_sparse=flag) for flag in (False, True)]
    for transitions, rewards in models:
        theirs = solvers.PolicyIteration(transitions, rewards, GAMMA)
        theirs.run()
        assert_allclose(optimal_values(from_mdptoolbox(transitions, rewards)), theirs.V, rtol=1e-10)

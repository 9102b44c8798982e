"""The reward of a terminal state is paid once or discarded, and never on a guess."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxpg
from jaxpg import MDP, SparseMDP
from tests.io.test_libraries import optimal_values, stand_in

P = np.array(
    [
        [[0.2, 0.8, 0, 0], [0.9, 0, 0, 0.1]],
        [[0, 0.1, 0.7, 0.2], [0.8, 0.2, 0, 0]],
        [[0, 0, 1, 0], [0, 0, 1, 0]],
        [[0, 0, 0, 1], [0, 0, 0, 1]],
    ]
)
R, ENDS = np.array([-0.05, -0.05, 2, -1]), [2, 3]
PAID = 6961 / 7462  # from state 0 at γ = 0.9, in exact fractions
TABLE, EDGES, ALL = R[:, None] + [0, 0], np.nonzero(P), np.broadcast_to(np.arange(4), P.shape)
BY_TRANSITION, NO_ROWS = TABLE[..., None] + 0 * P, P * [[[1]], [[1]], [[0]], [[0]]]
MATRICES = [sparse.csr_array(P[:, action]) for action in range(2)]


def second(batch):
    return jax.tree.map(lambda leaf: leaf[1], batch)


BUILDERS = {
    "by state": lambda **x: MDP(P, R, **x),
    "by pair": lambda **x: MDP(P, TABLE, **x),
    "by transition": lambda **x: MDP(P, BY_TRANSITION, **x),
    "no rows": lambda **x: MDP(NO_ROWS, R, mask=NO_ROWS.any(-1), **x),
    "batch": lambda **x: second(MDP.batch([P, P], [[2, -1, 0, 0], R], **x)),
    "replace": lambda **x: MDP(P, R).replace(**x),
    "sparse": lambda **x: SparseMDP(ALL, P, R, **x),
    "sparse batch": lambda **x: second(SparseMDP.batch([ALL] * 2, [P, P], [0 * R, R], **x)),
    "sparse replace": lambda **x: SparseMDP(ALL, P, BY_TRANSITION).replace(**x),
    "edges": lambda **x: SparseMDP.from_edges(*EDGES, P[EDGES], R[EDGES[0]], **x),
    "scipy": lambda **x: SparseMDP.from_scipy(MATRICES, R, **x),
    "mdptoolbox": lambda **x: jaxpg.from_mdptoolbox(P.swapaxes(0, 1), R, **x),
    "sparse mdptoolbox": lambda **x: jaxpg.from_mdptoolbox(MATRICES, R, **x),
    "quantecon": lambda **x: jaxpg.from_quantecon(stand_in(TABLE, P, 0.9), **x),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_every_constructor_pays_ignores_or_refuses(name):
    build = BUILDERS[name]
    with pytest.raises(ValueError, match=r"is 2, which no ordinary state has.*terminal_rewards"):
        build(terminal=ENDS)
    paid = build(terminal=ENDS, terminal_rewards="paid")
    assert_allclose(optimal_values(paid)[[0, 2, 3, 4]], [PAID, 2, -1, 0], rtol=1e-12)
    assert paid.terminal.tolist() == [False] * 4 + [True]
    assert paid.initial.tolist() == [0.25] * 4 + [0]
    ignored = build(terminal=ENDS, terminal_rewards="ignored")
    assert ignored.num_states == 4 and not np.asarray(ignored.rewards)[ENDS].any()


def test_only_an_unclear_reward_is_refused():
    for rewards in ([-1.0] * 4, [1, 2, 0, 0], [1, 2, 2, np.nan], np.arange(8).reshape(4, 2)):
        assert not np.asarray(MDP(P, rewards, terminal=ENDS).rewards)[ENDS].any()
    with pytest.raises(ValueError, match="reward at edge 9 is 9"):
        SparseMDP.from_edges(*EDGES, P[EDGES], np.arange(13), terminal=[2])
    with pytest.raises(ValueError, match="give 'paid' or 'ignored'"):
        MDP(P, R, terminal_rewards=True)
    with pytest.raises(ValueError, match="does not keep the rewards of its terminal states"):
        MDP(P, 0 * R, terminal=ENDS).replace(terminal_rewards="paid")


@pytest.mark.slow
def test_a_start_in_a_terminal_state_is_paid_under_each_criterion():
    with jax.enable_x64(False):
        mdp = MDP(P, R, 2, terminal=ENDS, terminal_rewards="paid")
        for criterion in (jaxpg.Total(), jaxpg.Horizon(1)):
            assert jaxpg.evaluate(mdp, [0, 0, 1, 1, 0], criterion).objective == 2
    env = jaxpg.to_gymnasium(mdp)
    assert env.reset(seed=0)[0] == 2 and env.step(1)[:3] == (4, 2, True)


def test_traced_rewards_are_paid_or_spoil_the_model():
    def build(rewards, terminal, choice=None):
        return MDP(P, rewards, terminal=terminal, terminal_rewards=choice)

    flags = np.isin(range(4), ENDS)
    for rewards in (R, BY_TRANSITION):
        paid = jax.jit(build, static_argnums=2)(rewards, flags, "paid")
        assert_allclose(optimal_values(paid)[0], PAID, rtol=1e-12)
    unchosen = jax.jit(jax.vmap(build, (0, None)))(np.stack([R, 0 * R - 1]), flags)
    assert np.isnan(unchosen.rewards[0, :2]).all() and (unchosen.rewards[1, :2] == -1).all()


def test_the_gradient_reaches_a_paid_reward():
    def earned(rewards):
        mdp = SparseMDP(ALL, NO_ROWS, rewards, terminal=ENDS, terminal_rewards="paid")
        return mdp.rewards[2:].sum()

    assert jax.jit(jax.grad(earned))(R).tolist() == [0, 0, 2, 2]
    assert jax.jit(jax.grad(earned))(BY_TRANSITION).sum((1, 2)).tolist() == [0, 0, 2, 2]


def test_long_rows_names_and_files_keep_a_paid_model(tmp_path):
    states = 400
    state = np.r_[np.zeros(states, int), 1:states]
    successor, chance = np.r_[:states, 1:states], np.where(state == 0, 1 / states, 1)
    names = ["end", *map(str, range(1, states))]
    options = {"terminal": range(1, states), "terminal_rewards": "paid", "state_names": names}
    mdp = SparseMDP.from_edges(state, 0 * state, successor, chance, 1.0 * state, **options)
    assert mdp._tails is not None
    jaxpg.save(tmp_path / "paid.npz", mdp)
    back = jaxpg.load(tmp_path / "paid.npz")
    assert back.state_names == (*names, "(end)")
    assert_allclose(optimal_values(back)[0], 0.9 * 199.5 / (1 - 0.9 / states))


def test_an_environment_pays_only_if_asked():
    env = SimpleNamespace(P=[[[(1.0, 1, 0, True)]], [[(1.0, 1, 5, True)]]])
    assert optimal_values(jaxpg.from_gymnasium(env)).tolist() == [0, 0]
    paid = jaxpg.from_gymnasium(env, terminal_rewards="paid")
    assert optimal_values(paid).tolist() == [4.5, 5, 0]

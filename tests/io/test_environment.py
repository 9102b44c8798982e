import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from jaxpg import MDP, SparseMDP, to_gymnasium

TRANSITIONS = [[[0, 0.75, 0.25]] * 3, [[1, 0, 0]] * 3, [[0, 0, 1]] * 3]
MASK = [[1, 0, 0], [1, 1, 1], [1, 1, 1]]
MODEL = MDP(TRANSITIONS, np.arange(27.0).reshape(3, 3, 3), initial=0, mask=MASK, terminal=[2])


@pytest.mark.parametrize("options", [{}, {"one_hot": True, "max_steps": 5}])
def test_gymnasium_accepts_it(options):
    check_env(to_gymnasium(MODEL, **options), skip_render_check=True)


@pytest.mark.parametrize("seed", range(8))
def test_gymnasium_accepts_states_that_share_no_action(seed):
    random = np.random.default_rng(seed)
    transitions, initial = random.dirichlet(np.ones(3), (3, 3)), random.dirichlet(np.ones(3))
    env = to_gymnasium(MDP(transitions, np.ones((3, 3)), initial, np.eye(3, dtype=bool)))
    check_env(env, skip_render_check=True)
    state, _ = env.reset(seed=seed)
    env.action_space.seed(seed + 1)
    assert env.action_space.sample() == state


def test_a_sparse_model_gives_the_episodes_of_the_dense_one():
    check_env(to_gymnasium(MODEL.to_sparse()), skip_render_check=True)
    dense, sparse = to_gymnasium(MODEL), to_gymnasium(MODEL.to_sparse())
    for seed in range(20):
        assert dense.reset(seed=seed)[0] == sparse.reset(seed=seed)[0]
        assert dense.step(0)[:4] == sparse.step(0)[:4]


def test_a_hub_reaches_its_successors_in_proportion():
    ends = np.arange(1, 1001)
    edges = 0 * ends, 0 * ends, ends, ends / ends.sum(), -1.0 * ends
    env = to_gymnasium(SparseMDP.from_edges(*edges, initial=0, terminal=ends))
    env.reset(seed=0)
    states, rewards = np.array([env.reset() and env.step(0)[:2] for _ in range(1000)]).T
    assert np.array_equal(states, -rewards)
    assert abs(states.mean() - 667) < 30  # four standard errors


def test_steps_follow_the_model_and_tell_the_endings_apart():
    env = to_gymnasium(MODEL, max_steps=1)
    env.reset(seed=0)
    steps = [(env.step(0)[:4], env.reset())[0] for _ in range(2000)]
    assert set(steps) == {(1, 1.0, False, True), (2, 2.0, True, False)}
    assert np.mean([step[2] for step in steps]) == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize("action", [1, -1, 3, 0.5])
def test_other_actions_are_refused(action):
    env = to_gymnasium(MODEL)
    env.reset()
    with pytest.raises(ValueError, match="not allowed in state 0"):
        env.step(action)

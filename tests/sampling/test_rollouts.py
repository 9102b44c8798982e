import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpg import MDP, rollout
from jaxpg._xla.promotion import with_promotion
from jaxpg.sampling._rollouts import CACHED, sum_tree

KEY = jax.random.key(0)
MODEL = MDP([[[0.6, 0.4]] * 2] * 2, [[[1.0, 5.0]] * 2] * 2, 0, [[0, 1], [1, 1]], terminal=[1])
UNIFORM = jnp.full((2, 2), 0.5)


@pytest.mark.parametrize("rows", [200, CACHED // 37 + 1], ids=["whole tree", "wide leaves"])
def test_draws_invert_the_distribution_and_are_never_impossible(rows):
    random = np.random.default_rng(0)
    masses = random.random((rows, 37)) ** 8 * (random.random((rows, 37)) < 0.4)
    masses = (masses / masses.sum(1, keepdims=True)).astype("float32")
    edges = np.hstack([np.zeros((rows, 1), "float32"), masses.cumsum(1)])
    uniforms = [edges, np.nextafter(edges, 0), np.nextafter(edges, 2)]
    uniforms = np.hstack([*uniforms, random.random((rows, 8), "float32")])
    row = np.arange(rows, dtype="int32")[:, None]
    descend = jax.jit(lambda masses, *given: jnp.vectorize(sum_tree(masses).descend)(*given))
    drawn, beyond = map(np.asarray, with_promotion(descend)(masses, uniforms, row))
    assert (masses[row, drawn] > 0).all()
    np.testing.assert_allclose(edges[row, drawn] + beyond, uniforms, atol=2e-6)
    assert (beyond >= 0).all() and (beyond <= masses[row, drawn] + 2e-6).all()


def test_episodes_terminate_or_are_truncated_once():
    run = jax.vmap(lambda key: rollout(key, MODEL, UNIFORM, 3))(jax.random.split(KEY, 20_000))
    assert ((run.terminated.sum(1) + run.truncated.sum(1)) == 1).all()
    np.testing.assert_allclose(run.truncated.mean(0), [0, 0, 0.6**3], atol=0.01)
    np.testing.assert_array_equal(run.rewards, np.select([run.terminated, run.valid], [5, 1]))
    assert (run.actions[run.valid] == 1).all()


def test_restarts_respect_the_time_limit():
    run = rollout(KEY, MODEL, UNIFORM, 20_000, max_steps=2, restart=True)
    assert run.valid.all() and (run.states == 0).all()
    np.testing.assert_allclose(run.truncated.sum() / run.terminated.sum(), 0.36 / 0.64, rtol=0.06)


def test_an_invalid_traced_policy_gives_nan():
    run = jax.jit(lambda pi: rollout(KEY, MODEL, pi, 3))(2 * UNIFORM)
    assert not run.ok and jnp.isnan(run.rewards).all()

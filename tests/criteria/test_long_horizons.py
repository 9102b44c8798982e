"""`Horizon` in float32, over so many steps that each one's rounding would add up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from tests.support.hard_models import stack
from tests.support.oracle import relative_error

STEPS = 100_000
LOGITS = np.float32(np.random.default_rng(0).normal(size=(4, 2)))


@pytest.fixture(autouse=True)
def _default_precision():
    with jax.enable_x64(False):
        yield


def model(family):
    rng, side = np.random.default_rng(1), np.arange(4) // 2
    across = (side != side[:, None])[:, None, :]
    support = {"mixing": 1, "split": ~across, "leaking": ~across + 1e-5, "periodic": across}
    transitions = rng.exponential(size=(4, 2, 4)) * support[family]
    transitions /= transitions.sum(-1, keepdims=True)
    rewards = rng.random((4, 2)) + 3 * side[:, None]
    return jaxpg.MDP(np.float32(transitions), np.float32(rewards), [0.6, 0.1, 0.3, 0])


MDPS = [model(family) for family in ("mixing", "split", "leaking", "periodic")]


def normalised(rows):
    rows = np.asarray(rows) * np.ones(1, np.longdouble)
    return rows / rows.sum(-1, keepdims=True)


def softmax(logits):
    return normalised(np.exp(logits * np.ones(1, np.longdouble)))


def orbit(matrix, start):
    """start, matrix @ start, matrix² @ start and so on, by repeated squaring."""
    rows = start[None]
    while len(rows) < STEPS:
        rows, matrix = np.concatenate([rows, rows @ matrix.T]), matrix @ matrix
    return rows[:STEPS]


def by_definition(mdp, pi, gamma, entropy=0.0, transitions=None):
    """Values, advantages and occupancy, in extended precision. Arguments may be complex."""
    transitions = normalised(mdp.transitions if transitions is None else transitions)
    payoffs = np.asarray(mdp.rewards) - entropy * np.log(pi)
    moves = gamma * (pi[..., None] * transitions).sum(1)
    values = orbit(moves, (pi * payoffs).sum(1)).cumsum(0)[::-1]
    later = np.concatenate([values[1:], 0 * values[:1]])
    advantages = payoffs + gamma * np.einsum("saj,tj->tsa", transitions, later) - values[..., None]
    return values, advantages, orbit(moves.T, normalised(mdp.initial))


@jax.jit
def evaluate_all(mdps, criterion):
    def one(mdp):
        problem = (mdp, jax.nn.softmax, LOGITS, criterion)
        gradients = jaxpg.policy_gradient(*problem), jaxpg.autodiff_gradient(*problem)
        return jaxpg.evaluate(mdp, jax.nn.softmax(LOGITS), criterion), gradients

    return jax.vmap(one)(mdps)


def test_a_million_equal_rewards_add_up():
    mdp = jaxpg.MDP([[[1.0]]], [0.1])
    best = jaxpg.solve(mdp, jaxpg.Horizon(10**6))
    assert best.ok and best.values.dtype == np.float32
    assert abs(float(best.objective) - 10**6 * float(mdp.rewards[0, 0])) <= best.gap < 1


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [1.0, 1 - 1e-5])
def test_evaluation_and_gradients_do_not_drift(gamma):
    results, gradients = evaluate_all(stack(MDPS), jaxpg.Horizon(STEPS, gamma, entropy=0.25))
    pi = normalised(jax.nn.softmax(LOGITS))
    assert results.ok.all()
    for index, mdp in enumerate(MDPS):
        values, advantages, occupancy = by_definition(mdp, pi, gamma, 0.25)
        assert_allclose(results.values[index], np.float64(values), rtol=1e-6)
        assert_allclose(results.occupancy[index], np.float64(occupancy), rtol=1e-6)
        assert relative_error(results.advantages[index], advantages) < 1e-6
        expected = (occupancy[..., None] * pi * advantages).sum(0)
        assert max(relative_error(found[index], expected) for found in gradients) < 1e-5


@pytest.mark.slow
def test_derivatives_in_the_model_and_of_second_order_do_not_drift():
    """Against complex steps. The model has two closed classes, so its values lie far apart."""
    mdp, gamma, step = MDPS[1], 1 - 1e-5, 1e-30j
    rng = np.random.default_rng(2)
    along = np.float32(rng.normal(size=(4, 2, 4)) * mdp.transitions)

    def objective(logits, shift, gamma):
        moved = mdp.replace(transitions=mdp.transitions + shift * along)
        return jaxpg.evaluate(moved, jax.nn.softmax(logits), jaxpg.Horizon(STEPS, gamma)).objective

    def expected(logits, shift, gamma):
        pi, transitions = (
            softmax(logits),
            np.asarray(mdp.transitions) + np.complex128(shift) * along,
        )
        values, advantages, occupancy = by_definition(mdp, pi, gamma, transitions=transitions)
        gradient = (occupancy[..., None] * pi * advantages).sum(0)
        return (occupancy[0] @ values[0]).imag / step.imag, gradient.imag / step.imag

    def gradients(logits):
        return jax.grad(objective, (0, 1, 2))(logits, 0.0, gamma)

    gamma = float(np.float32(gamma))  # it is traced
    (_, in_shift, in_gamma), (curvature, *_) = jax.jit(jax.jvp, static_argnums=0)(
        gradients, (LOGITS,), (LOGITS,)
    )
    assert relative_error(in_shift, expected(LOGITS, step, gamma)[0]) < 1e-5
    assert relative_error(in_gamma, expected(LOGITS, 0, gamma + step)[0]) < 1e-5
    assert (
        relative_error(curvature, expected(np.complex128(LOGITS) * (1 + step), 0, gamma)[1]) < 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
def test_the_optimum_its_gap_and_regret_do_not_drift(sparse, monkeypatch):
    monkeypatch.setattr("jaxpg.models._model.DENSE_STATES", 0)
    steps, pi, dense = 20_000, np.float32(softmax(LOGITS)), stack(MDPS)
    criterion = jaxpg.Horizon(steps)

    def both(mdp):
        return jaxpg.solve(mdp, criterion), jaxpg.regret(mdp, pi, criterion)

    if sparse:
        everywhere = np.broadcast_to(np.arange(4), dense.transitions.shape)
        mdps = jaxpg.SparseMDP.batch(everywhere, dense.transitions, dense.rewards, dense.initial)
    best, regret = jax.device_get(jax.jit(jax.vmap(both))(mdps if sparse else dense))

    transitions, start = normalised(dense.transitions), normalised(dense.initial)
    values = np.zeros((3, 4, 4), np.longdouble)  # of the optimum, of the policy found, and of π
    for found in best.policy.swapaxes(0, 1)[::-1]:
        q = dense.rewards + np.einsum("msaj,kmj->kmsa", transitions, values)
        values = np.stack([q[0].max(-1), (found * q[1]).sum(-1), (normalised(pi) * q[2]).sum(-1)])
    optimum, attained, own = np.float64((start * values).sum(-1))
    assert best.ok.all() and (best.gap < 1e-5 * optimum).all()
    assert (abs(best.objective - optimum) <= best.gap).all()
    assert_allclose(attained, optimum, rtol=1e-9)
    assert_allclose(regret.sum((1, 2, 3), dtype=float), optimum - own, rtol=1e-5)


def test_values_beyond_float32_are_refused():
    result = jaxpg.evaluate(jaxpg.MDP([[[1.0]]], [1e37]), [0], jaxpg.Horizon(100))
    assert not result.ok and jnp.isnan(result.objective)


def test_float64_inside_composes_with_other_transformations():
    """The objective is 50 times the scale."""
    mdp, criterion = jaxpg.MDP([[[1.0]]], [0.5]), jaxpg.Horizon(100)

    @jax.checkpoint
    def square(scale):
        return (
            jaxpg.evaluate(mdp.replace(rewards=scale * mdp.rewards), [0], criterion).objective ** 2
        )

    def in_a_loop(scale):
        return jax.lax.map(square, jnp.stack([scale, 2 * scale])).sum()

    assert jax.jit(jax.grad(jax.grad(in_a_loop)))(1.0) == 2 * 5 * 50**2


def test_float64_inside_lowers_for_accelerators():
    job = jax.jit(lambda mdp: jaxpg.solve(mdp, jaxpg.Horizon(100, entropy=0.5)).values)
    (values,) = jax.export.export(job, platforms=["cuda", "tpu"])(MDPS[0]).out_avals
    assert values.dtype == np.float32

"""Random degenerate structure against exact rational arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from tests.support.hard_models import degenerate, stack
from tests.support.oracle import rational_answer

pytestmark = pytest.mark.optimised

CASES = [degenerate(seed) for seed in range(120)]


@jax.jit
def solve_all(mdps, pis, criterion):
    def one(mdp, pi):
        # Logits of -inf give the same table, and gradients that keep its zeros.
        report = jaxpg.verify(mdp, jax.nn.softmax, jnp.log(pi), criterion)
        return jaxpg.evaluate(mdp, pi, criterion), report

    return jax.vmap(one)(mdps, pis)


def members(criterion, dtype):
    batch = jax.tree.map(lambda array: array.astype(dtype), stack(CASES))
    results = jax.device_get(solve_all(*batch, criterion))
    for index, (mdp, pi) in enumerate(CASES):
        yield mdp, pi, *jax.tree.map(lambda array, index=index: array[index], results)


def assert_close(found, expected, dtype):
    tolerance = (
        300 * np.finfo(dtype).eps * max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    )
    assert found.dtype == dtype
    assert_allclose(found, expected, rtol=0, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("criterion", "dtype"),
    [
        (jaxpg.Discounted(0.0), np.float64),
        (jaxpg.Discounted(0.96875), np.float64),
        (jaxpg.Average(), np.float32),
        (jaxpg.Horizon(5, 0.75), np.float64),
    ],
    ids=str,
)
def test_finite_criteria(criterion, dtype):
    several_gains = 0
    for mdp, pi, result, report in members(criterion, dtype):
        expected = rational_answer(mdp, pi, criterion)
        expected["q_values"] = np.where(mdp.mask, expected["q_values"], -np.inf)
        gradient = expected.pop("gradient")
        for name, value in expected.items():
            assert_close(getattr(result, name), value, dtype)
        assert_close(report.autodiff, gradient, dtype)
        assert_close(report.candidate, gradient, dtype)
        assert result.ok and report.passed and result.occupancy.min() >= 0
        several_gains += np.ptp(expected.get("gain", 0)) > 0.01
    assert several_gains > 20 or not isinstance(criterion, jaxpg.Average)


def endless_values(mdp, pi):
    """±inf or NaN from each state that can reach a closed class that pays, and closed states."""
    pi = np.where(mdp.terminal[:, None], 1, pi) * np.asarray(mdp.mask)
    chain = np.einsum("sa,sat->st", pi, mdp.transitions)
    reaches = np.linalg.matrix_power(chain + np.eye(len(chain)), len(chain)) > 0
    closed = (reaches <= reaches.T).all(1)
    gain = rational_answer(mdp, pi, jaxpg.Average())["gain"].round(20)
    pays = closed & (reaches @ ((pi * mdp.rewards).sum(1) != 0))
    worth = np.where(gain == 0, np.nan, np.copysign(np.inf, gain))
    with np.errstate(invalid="ignore"):
        return np.where(reaches & np.asarray(pays), worth, 0).sum(1), closed


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_total(dtype):
    kinds = set()
    for mdp, pi, result, report in members(jaxpg.Total(), dtype):
        expected = rational_answer(mdp, pi, jaxpg.Total())
        endless, closed = endless_values(mdp, pi)
        assert_close(result.values, np.where(endless == 0, expected["values"], endless), dtype)
        assert_close(result.occupancy[~closed], expected["occupancy"][~closed], dtype)
        with np.errstate(invalid="ignore"):
            from_start = endless[mdp.initial > 0].sum()
        kinds.add(str(from_start))
        assert result.ok == (not np.isnan(from_start))
        if from_start != 0:
            assert_allclose(result.objective, from_start)
            assert np.isnan(report.candidate).all() and not report.passed
            continue
        assert_close(result.objective, expected["objective"], dtype)
        assert not result.occupancy[closed].any()
        if np.abs(expected["gradient"]).max() < 1e20:
            assert_close(report.autodiff, expected["gradient"], dtype)
            assert_close(report.candidate, expected["gradient"], dtype)
            assert report.passed
        else:  # Rewards that cancel in a closed class: any change of policy pays for ever.
            assert np.isnan(report.candidate).all()
    assert kinds == {"0.0", "inf", "-inf", "nan"}


def test_an_action_that_leaves_a_paying_loop_earns_its_own_reward():
    mdp = jaxpg.MDP([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[1, 5], [0, 0]], 1, terminal=[1])
    assert jaxpg.evaluate(mdp, [0, 0], jaxpg.Total()).q_values[0].tolist() == [np.inf, 5]

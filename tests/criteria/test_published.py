"""Textbook answers, and the small inputs that other solvers get wrong."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from tests.support import DATA
from tests.support.published import CASES, PITFALLS, criterion_of, numbers, pitfall_model


def quantities(mdp, policy, criterion):
    """A lookup of results by name, which computes no more than it is asked for."""
    if policy == "optimal":
        best = jaxpg.solve(mdp, criterion)
        assert best.ok
        if isinstance(criterion, jaxpg.Total):  # a greedy policy can tie and yet never finish
            attained = jaxpg.evaluate(mdp, best.policy, criterion).values
            assert_allclose(attained, best.values, atol=1e-12)
        return lambda name: getattr(
            jaxpg.evaluate(mdp, best.policy, criterion) if name == "occupancy" else best, name
        )
    if policy == "uniform":
        policy = np.full(mdp.rewards.shape, 1 / mdp.num_actions)
    return lambda name: getattr(jaxpg.evaluate(mdp, policy, criterion), name)


@pytest.mark.slow
@pytest.mark.parametrize("case", PITFALLS, ids=lambda case: case["name"])
def test_pitfall(case):
    expected = dict(case["expect"])
    if "error" in expected:
        with pytest.raises(ValueError, match=expected["error"]):
            pitfall_model(case)
        return
    mdp, criterion = pitfall_model(case), criterion_of(case)
    if gradient := expected.pop("softmax_gradient", None):
        report = jaxpg.verify(
            mdp, jax.nn.softmax, jax.numpy.log(np.array(case["policy"])), criterion
        )
        assert report.passed
        assert_allclose([report.autodiff, report.candidate], [gradient] * 2, rtol=1e-12)
    quantity = quantities(mdp, case["policy"], criterion)
    for name, value in expected.items():
        found = quantity(name)
        if isinstance(criterion, jaxpg.Horizon):
            found = found[0] if name == "values" else found.sum(0)
        assert_allclose(found, numbers(value), rtol=1e-12, atol=1e-15)


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_textbook_case(name):
    mdp = jaxpg.MDP(**np.load(DATA / "cases" / CASES[name]["file"]))
    for check in CASES[name]["checks"]:
        found = quantities(mdp, check["policy"], criterion_of(check))(check["quantity"])
        if check["states"] is not None:
            found = found[np.array(check["states"])]
        assert_allclose(found, check["computed"], rtol=1e-11, atol=1e-13)
        if check["published"] is not None:
            assert_allclose(found, check["published"], rtol=0, atol=check["tolerance"])

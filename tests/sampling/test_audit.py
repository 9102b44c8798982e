import jax
import numpy as np
import pytest

from jaxpg import audit_samples
from jaxpg._xla.promotion import with_promotion
from jaxpg.sampling._statistics import gather

RANDOM = np.random.default_rng(0)


@pytest.mark.slow
@pytest.mark.parametrize("draw", [RANDOM.standard_normal, lambda s: RANDOM.pareto(2.5, s) - 2 / 3])
def test_false_alarms_are_rare_and_the_detectable_bias_is_detected(draw):
    exact, noise = np.ones(3), draw((1000, 500, 3))
    run = jax.vmap(lambda samples: audit_samples(samples, exact, alpha=0.05))
    clean = run(exact + noise)
    assert 0.01 < (clean.p_value < 0.05).mean() < 0.075
    shift = np.asarray(clean.detectable_bias)[:, None, None] * np.array([3**0.5, 0, 0])
    assert (run(exact + noise + shift).p_value < 0.05).mean() > 0.8


@pytest.mark.slow
@jax.enable_x64(False)
def test_skewed_heavy_tails_raise_no_more_false_alarms():
    """Their mean and variance both fall short, unless one of the largest returns is drawn."""
    samples = np.random.default_rng(2).pareto(1.5, (1000, 1000, 1)).astype("float32")
    reports = jax.vmap(lambda x: audit_samples(x, np.array([2.0]), alpha=0.01))(samples)
    assert (reports.p_value < 0.01).mean() <= 0.02


def test_skew_does_not_depend_on_the_first_block():
    rows = np.random.default_rng(3).exponential(size=(50, 3))
    moments = with_promotion(gather)(
        lambda indices: jax.numpy.asarray(rows)[indices], 50, 1, np.eye(3)[0]
    )
    errors = rows - rows.mean(0)
    expected = (errors[:, 1:] ** 2).sum(1) @ errors / 49
    np.testing.assert_allclose(moments.skew * moments.unit**3, expected)


def test_statistics_of_a_list_of_pytrees():
    rows = 1 + RANDOM.normal(size=(1500, 301))
    samples = [{"a": row[0], "b": row[1:]} for row in rows]
    report = audit_samples(samples, {"a": 1.0, "b": np.ones(300)})
    assert report.passed
    np.testing.assert_allclose(report.variance, rows.var(0, ddof=1).sum())
    np.testing.assert_allclose(report.bias, np.linalg.norm(rows.mean(0) - 1) / 301**0.5)


def test_scale_is_ignored_on_request_but_not_sign():
    exact = np.array([1, -2], "float32")
    samples = (7 * (exact + RANDOM.normal(size=(2000, 2)))).astype("float32")
    assert not audit_samples(samples, exact).passed
    assert audit_samples(samples, exact, up_to_scale=True).passed
    flipped = audit_samples(-samples, exact, up_to_scale=True)
    assert flipped.conclusive and not flipped.passed
    assert audit_samples(0 * samples + exact, exact).passed
    assert not audit_samples(0 * samples, exact).conclusive


@jax.enable_x64(False)
def test_samples_that_differ_only_by_rounding_hide_no_bias():
    exact = np.random.default_rng(4).normal(size=(200, 3)).astype("float32")
    run = jax.vmap(lambda x, scale: audit_samples(scale * jax.numpy.tile(x, (77, 1)), x), (0, None))
    assert run(exact, 1.0).passed.all() and (run(exact, 1.001).p_value < 1e-3).all()


def test_bad_samples_are_refused():
    with pytest.raises(ValueError, match="leading axis"):
        audit_samples(np.ones((5, 3)), np.ones(2))
    with pytest.raises(ValueError, match=r"shapes \[\(5,\), \(4,\)\]; .*leading axis"):
        audit_samples({"a": np.ones(5), "b": np.ones(4)}, {"a": 1.0, "b": 1.0})
    with pytest.raises(ValueError, match="not a pytree like exact"):
        audit_samples([{"b": 1.0}], {"a": 1.0})
    with pytest.raises(ValueError, match="sample 1, entry 0"):
        audit_samples(np.array([[1.0], [np.nan]]), np.ones(1))

"""Accuracy against 200-digit arithmetic, on models where a plain solve loses digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from tests.support.hard_models import ROWS, draw, row_cases, stack, weights
from tests.support.oracle import Oracle, relative_error, softmax_answer

pytestmark = pytest.mark.optimised

LIMITS = {np.float32: 2e-5, np.float64: 1e-12}


@jax.jit
def both_ways(mdp, logits, criterion):
    report = jaxpg.verify(mdp, jax.nn.softmax, logits, criterion)
    return report, jaxpg.policy_gradient(mdp, jax.nn.softmax, logits, criterion)


def check_gradients(mdp, logits, criterion, dtype, conclusive=True):
    expected = softmax_answer(mdp, logits, criterion)["gradient"]
    report, theorem = both_ways(mdp, logits, criterion)
    assert report.passed and report.conclusive >= conclusive and theorem.dtype == dtype
    for gradient in (report.autodiff, report.candidate, theorem):
        assert relative_error(gradient, expected) < LIMITS[dtype]


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("states", [8, pytest.param(32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("row", ROWS)
def test_gradient(row, states, dtype):
    cases, criterion = row_cases(row, states, range(2), dtype)
    for mdp, logits in cases:
        # In float32, V cannot hold the differences that the definition needs on such chains.
        nearly_split = "nearly reducible" in row or ("γ = 1 −" in row and states > 8)
        check_gradients(mdp, logits, criterion, dtype, dtype == np.float64 or not nearly_split)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"offset": 1e4}, {"saturation": 20}], ids=str)
def test_horizon_gradient(options):
    mdp, logits = draw("garnet", 8, 0, np.float32, **options)
    check_gradients(mdp, logits, jaxpg.Horizon(30, 0.99), np.float32)


@pytest.mark.slow
def test_tiny_gradient_far_from_the_only_reward():
    """The value at the start is 1e-10 of that at the end, and must not be rounded away by it."""
    transitions = np.zeros((32, 3, 32), np.float32)
    transitions[range(32), 0, np.minimum(np.arange(32) + 1, 31)] = 1
    transitions[range(32), 1:, np.maximum(np.arange(32) - 1, 0)] = 1
    mdp = jaxpg.MDP(transitions, np.eye(32, dtype=np.float32)[-1], 0)
    check_gradients(mdp, np.zeros((32, 3), np.float32), jaxpg.Discounted(0.99), np.float32)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "criterion",
    [jaxpg.Discounted(0.9, 0.3), jaxpg.Average(0.3), jaxpg.Total(0.3), jaxpg.Horizon(4, 0.9, 0.3)],
    ids=str,
)
def test_entropy_against_difference_quotients(criterion):
    mdp, logits = draw("dense", 4, 1, np.float64)
    mdp = mdp.replace(
        mask=logits > -1, terminal=[] if isinstance(criterion, jaxpg.Average) else [3]
    )
    check = jax.jit(lambda logits: jaxpg.verify(mdp, jax.nn.softmax, logits, criterion))
    report, expected = check(logits), Oracle(mdp, criterion).difference_quotient(logits)
    assert report.passed
    assert_allclose([report.autodiff, report.candidate], [expected] * 2, atol=1e-13)

    logits[:, 1] += 900 * np.asarray(mdp.mask[:, 1])  # the softmax underflows
    report, expected = check(logits), softmax_answer(mdp, logits, criterion)["gradient"]
    assert_allclose([report.autodiff, report.candidate], [expected] * 2, atol=1e-13)


@pytest.mark.slow
def test_time_dependent_policy():
    mdp, _ = draw("garnet", 4, 0, np.float64)
    logits, criterion = np.random.default_rng(0).normal(size=(3, 4, 3)), jaxpg.Horizon(3, 0.9)
    report = jaxpg.verify(mdp, jax.nn.softmax, logits, criterion)
    expected = Oracle(mdp, criterion).difference_quotient(logits)
    assert_allclose([report.autodiff, report.candidate], [expected] * 2, atol=1e-13)
    actions = logits.argmax(-1)
    by_number, by_table = (
        jaxpg.evaluate(mdp, pi, criterion) for pi in (actions, np.eye(3)[actions])
    )
    assert by_number.objective == by_table.objective and by_number.q_values.shape == (3, 4, 3)


def birth_death(up, down):
    """A chain, and its stationary distribution by detailed balance."""
    chain = np.diag(up, 1) + np.diag(down, -1)
    weights = np.cumprod([1, *(up / down)])
    return chain + np.diag(1 - chain.sum(1)), weights / weights.sum()


@pytest.mark.parametrize(("dtype", "ratio"), [(np.float32, 4), (np.float64, 4096)])
def test_stationary_probabilities_are_accurate_however_small(dtype, ratio):
    slow, fast = np.full(47, 0.25 / ratio), np.full(47, 0.25)
    well = np.arange(47) < 23
    for up, down in [(slow, fast), (fast, slow), np.where(well, (slow, fast), (fast, slow))]:
        chain, expected = birth_death(up, down)
        found = jaxpg.stationary_distribution(chain.astype(dtype))
        assert expected.min() < 1e-13
        assert_allclose(found, expected, rtol=LIMITS[dtype])


def test_a_barrier_that_underflows_is_refused_not_misjudged():
    slow, fast = np.full(47, 1e-4), np.full(47, 0.25)
    chain, expected = birth_death(*np.where(np.arange(47) < 23, (slow, fast), (fast, slow)))
    assert np.isnan(jaxpg.stationary_distribution(chain.astype(np.float32))).all()
    assert_allclose(jaxpg.stationary_distribution(chain), expected, rtol=1e-12)


def test_a_probability_too_small_for_float32_keeps_its_place_in_the_graph():
    with jax.enable_x64(False):
        mdp = jaxpg.MDP(np.array([[[1, 1e-50]], [[0, 1]]]), [0.0, 1.0], initial=0)
        result = jaxpg.evaluate(mdp, [0, 0], jaxpg.Average())
    assert not result.ok and np.isnan(result.objective)  # reading it as 0 would give gain 0 for 1


@pytest.mark.thorough
@pytest.mark.parametrize("states", [13, 75, 150])
def test_every_method_in_one_batch(states):
    """Members that need iteration, elimination and pivoting, at awkward sizes."""
    families = ["dense", "birth-death", "nearly reducible"] * 3
    mdps, logits = stack(
        [draw(name, states, seed, np.float64) for seed, name in enumerate(families)]
    )
    criterion, pis = jaxpg.Discounted(0.999), jax.nn.softmax(logits)
    result = jax.vmap(jaxpg.evaluate, (0, 0, None))(mdps, pis, criterion)
    system = np.eye(states) - 0.999 * np.einsum("bsa,bsat->bst", pis, mdps.transitions)
    values = np.linalg.solve(system, np.sum(pis * mdps.rewards, 2, keepdims=True))
    occupancy = np.linalg.solve(system.swapaxes(1, 2), mdps.initial[..., None])
    assert_allclose(result.values, values[..., 0], rtol=1e-11)
    assert_allclose(result.occupancy, occupancy[..., 0], rtol=1e-9)
    assert result.residual.max() < 1e-14


@pytest.mark.slow
def test_discounted_distribution():
    chain = weights("cycle", np.random.default_rng(0), 8)[:, 0]
    chain /= chain.sum(1, keepdims=True)
    expected = sum(0.5**t * np.linalg.matrix_power(chain, t)[2] for t in range(80))
    assert_allclose(jaxpg.discounted_distribution(chain, 0.5, initial=2), expected, rtol=1e-13)
    assert_allclose(jaxpg.stationary_distribution(jnp.eye(8), initial=2), np.eye(8)[2])

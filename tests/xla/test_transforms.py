"""jit, vmap and derivatives of every order, in every input."""

import os
import re
import subprocess
import sys
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from jaxpg._xla import chunks
from tests.support.hard_models import draw, masked, stack

STATES, ACTIONS = 4, 3


def objective(logits, mdp, gamma):
    return jaxpg.evaluate(mdp, jax.nn.softmax(logits), jaxpg.Discounted(gamma)).objective


def plain_objective(logits, mdp, gamma):
    pi = jax.nn.softmax(logits)
    system = jnp.eye(len(pi)) - gamma * (pi[..., None] * mdp.transitions).sum(1)
    return mdp.initial @ jnp.linalg.solve(system, (pi * mdp.rewards).sum(1))


MDP, LOGITS = draw("dense", STATES, 0, np.float64)


def in_scan(function):
    return lambda x: jax.lax.scan(lambda total, _: (total + function(x), None), 0.0, length=1)[0]


def third_derivative(function):
    return lambda x: jax.grad(jax.grad(jax.grad(lambda t: function(x + t * x[::-1]))))(0.0)


@pytest.mark.parametrize(
    "derivative",
    [
        pytest.param(jax.hessian, marks=pytest.mark.slow),
        pytest.param(lambda f: jax.jacrev(jax.grad(in_scan(f))), marks=pytest.mark.slow),
        pytest.param(lambda f: jax.jacrev(jax.jacfwd(jax.checkpoint(f))), marks=pytest.mark.slow),
        third_derivative,
    ],
    ids=["hessian", "reverse twice through scan", "through checkpoint", "third"],
)
def test_higher_derivatives_match_a_plain_solve(derivative):
    found, expected = (
        jax.jit(derivative(partial(f, mdp=MDP, gamma=0.9)))(LOGITS)
        for f in (objective, plain_objective)
    )
    assert_allclose(found, expected, atol=1e-11)


def test_entropy_has_a_finite_hessian_where_a_softmax_nearly_underflows():
    mdp, logits = draw("dense", STATES, 0, np.float32, saturation=30)
    criterion = jaxpg.Horizon(2, entropy=0.5)
    hessian = jax.hessian(lambda x: jaxpg.evaluate(mdp, jax.nn.softmax(x), criterion).objective)
    assert abs(jax.jit(hessian)(logits)).max() < 1e-20


@pytest.mark.slow
def test_the_theorem_differentiates_to_the_hessian():
    theorem = partial(jaxpg.policy_gradient, MDP, jax.nn.softmax, criterion=jaxpg.Discounted(0.9))
    expected = jax.hessian(plain_objective)(LOGITS, MDP, 0.9)
    assert_allclose(jax.jit(jax.jacfwd(theorem))(LOGITS), expected, atol=1e-11)


def test_gradient_in_the_model_and_criterion_as_pytrees():
    pi = jax.nn.softmax(LOGITS)
    by_model, by_criterion = jax.grad(lambda *a: jaxpg.evaluate(a[0], pi, a[1]).objective, (0, 1))(
        MDP, jaxpg.Discounted(0.9)
    )
    expected, by_gamma = jax.grad(plain_objective, (1, 2))(LOGITS, MDP, 0.9)
    assert_allclose(by_model.rewards, expected.rewards)
    assert_allclose(by_criterion.gamma, by_gamma)
    # Rows are renormalised, so the two agree up to a constant in each row.
    assert_allclose(np.diff(by_model.transitions), np.diff(expected.transitions))
    assert_allclose(np.diff(by_model.initial), np.diff(expected.initial))


@pytest.mark.slow
def test_values_keep_their_gradient_accurate_in_float32():
    mdp, logits = draw("garnet", 8, 0, np.float32)
    criterion = jaxpg.Discounted(1 - 1e-6)
    found = jax.grad(lambda x: jaxpg.evaluate(mdp, jax.nn.softmax(x), criterion).values[0])(logits)
    expected = jaxpg.policy_gradient(mdp, jax.nn.softmax, logits, criterion)
    assert_allclose(found, expected, atol=2e-5 * abs(expected).max())


CASES = [draw(name, STATES, 1, np.float64) for name in ("dense", "nearly reducible", "cycle")]
MDPS, ALL_LOGITS = stack(CASES)
GAMMAS = np.array([0.5, 1 - 1e-9, 0.9])
one_gradient = jax.jit(jax.grad(objective))


@pytest.mark.parametrize(
    "axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)], ids=str
)
def test_vmap_over_any_subset(axes):
    def member(index):
        return jax.tree.map(lambda leaf: leaf[index], (ALL_LOGITS, MDPS, GAMMAS))

    def choose(batched):
        return [x if axis == 0 else y for x, y, axis in zip(batched, member(1), axes, strict=True)]

    found = jax.jit(jax.vmap(jax.grad(objective), axes))(*choose(member(slice(None))))
    assert_allclose(
        found, [one_gradient(*choose(member(i))) for i in range(3)], rtol=1e-9, atol=1e-12
    )


@pytest.mark.slow
def test_gradient_of_nested_vmaps():
    table = jax.vmap(jax.vmap(objective, (0, None, None)), (None, 0, 0))
    found = jax.jit(jax.grad(lambda logits: table(logits, MDPS, GAMMAS).sum()))(ALL_LOGITS)
    expected = [
        sum(one_gradient(logits, mdp, gamma) for (mdp, _), gamma in zip(CASES, GAMMAS, strict=True))
        for logits in ALL_LOGITS
    ]
    assert_allclose(found, expected, rtol=1e-9)


def test_results_do_not_depend_on_the_rest_of_the_batch():
    """Many chunks, the last of them ragged, and more nearly split members than fit in one group."""
    repeat = partial(jax.tree.map, lambda leaf: np.concatenate([leaf] * 2501))
    found = jax.jit(jax.vmap(jax.grad(objective)))(*repeat((ALL_LOGITS, MDPS, GAMMAS)))
    alone = [one_gradient(x, mdp, gamma) for (mdp, x), gamma in zip(CASES, GAMMAS, strict=True)]
    assert_allclose(found, repeat(np.array(alone)), rtol=1e-9, atol=1e-12)


def test_an_empty_batch():
    assert jax.vmap(objective, (0, None, None))(ALL_LOGITS[:0], MDP, 0.9).shape == (0,)


def test_repeated_plain_calls_do_not_recompile(caplog):
    def call(gamma):
        jaxpg.verify(MDP, lambda x: jax.nn.softmax(x), LOGITS, jaxpg.Discounted(gamma))

    call(0.5)
    with jax.log_compiles():
        call(0.6)
    assert "Compiling" not in caplog.text


def test_valid_input_does_not_trip_debug_nans():
    mdp, logits = masked("several classes", 0)
    with jax.debug_nans():
        assert jaxpg.verify(mdp, jax.nn.softmax, logits, jaxpg.Average()).passed


@pytest.mark.slow
@pytest.mark.parametrize(
    "criterion", [jaxpg.Discounted(0.9), jaxpg.Total(), jaxpg.Horizon(2)], ids=str
)
def test_lowers_for_accelerators_with_full_precision_products(criterion):
    def job(mdp, logits):
        return jaxpg.verify(mdp, jax.nn.softmax, logits, criterion), jaxpg.solve(mdp, criterion)

    with jax.enable_x64(False):
        batch = stack([draw("dense", 40, 0, np.float32)] * 2)
        text = jax.export.export(jax.jit(jax.vmap(job)), platforms=["cuda", "tpu"])(
            *batch
        ).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("[HIGHEST, HIGHEST]" in product for product in products)
    # Only the second search of `solve` may use float64.
    assert ("f64" in text) != isinstance(criterion, jaxpg.Horizon)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to choose its cores")
def test_a_batch_does_not_hang_on_two_cores():
    """Batched LAPACK calls can deadlock there, with jaxlib 0.10.0 to 0.11.0."""
    script = """
import os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, jaxpg
assert not jax.config.jax_enable_x64
def check(key):
    mdp = jaxpg.random_mdp(key, 64, 4, branching=2)
    return jaxpg.verify(mdp, jax.nn.softmax, mdp.rewards, jaxpg.Discounted(0.99)).passed
run = jax.jit(jax.vmap(check))
for seed in range(30):
    assert run(jax.random.split(jax.random.key(seed), 16)).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@pytest.mark.thorough
@pytest.mark.parametrize("states", [6, 40])
def test_the_accelerator_branches_give_the_same_results(states, monkeypatch):
    """Rings, so that they are eliminated, and more of them than a CPU takes in one chunk."""
    rng, numbers = np.random.default_rng(0), np.arange(states)
    near = (numbers[:, None] - numbers + 1) % states <= 2
    transitions = rng.random((100_000 // states**2, states, 2, states)) * near[:, None]
    transitions /= transitions.sum(-1, keepdims=True)
    rewards = rng.random(transitions.shape[:3])
    mdps = jaxpg.MDP.batch(transitions, rewards)

    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    monkeypatch.setattr(chunks, "CPU_CHUNK_BYTES", chunks.ACCELERATOR_CHUNK_BYTES)
    jax.clear_caches()
    try:
        found = jax.vmap(
            lambda mdp: jaxpg.evaluate(mdp, np.zeros(states, int), jaxpg.Discounted(0.99)).values
        )(mdps)
    finally:
        jax.clear_caches()
    expected = np.linalg.solve(np.eye(states) - 0.99 * transitions[:, :, 0], rewards[..., :1])
    np.testing.assert_allclose(found, expected[..., 0], rtol=1e-12)


@pytest.mark.slow
def test_export_with_a_symbolic_batch():
    (size,) = jax.export.symbolic_shape("size")
    batch = (ALL_LOGITS, MDPS, GAMMAS)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), batch)
    exported = jax.export.export(jax.jit(jax.vmap(jax.grad(objective))))(*shapes)
    expected = [one_gradient(x, mdp, gamma) for (mdp, x), gamma in zip(CASES, GAMMAS, strict=True)]
    assert_allclose(exported.call(*batch), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("criterion", [jaxpg.Total(0.1), jaxpg.Horizon(3, 0.9, 0.1)], ids=str)
def test_the_strict_modes(criterion):
    def job(transitions, logits):
        mdp = jaxpg.MDP(transitions, transitions, 0, logits < 9, [3], terminal_rewards="ignored")
        setting = (mdp, jax.nn.softmax, logits, criterion)
        by_model = jax.grad(lambda mdp: jaxpg.solve(mdp, criterion).values.sum())(mdp)
        sampled = jaxpg.estimators.reinforce()(jax.random.key(0), *setting)
        return by_model.rewards, jaxpg.verify(*setting).autodiff, sampled

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = jax.eval_shape(jax.vmap(job), MDPS.transitions, ALL_LOGITS)
    chex.assert_trees_all_equal_shapes_and_dtypes(found, (ALL_LOGITS,) * 3)

"""A plain call sees the user's functions as they are now, and compiles only for new operations."""

import gc
import weakref
from contextlib import contextmanager

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxpg
from jaxpg import estimators
from jaxpg._xla import tracing as _tracing
from jaxpg._xla.tracing import bounded_jit, traced

ARMS = np.array([[1.0, 0.6, 0.2]])
BANDIT, ONCE = jaxpg.MDP(np.ones((1, 3, 1)), ARMS), jaxpg.Horizon(1)
THETA, KEY = np.array([[0.3, -0.2, 0.1]]), jax.random.key(0)
SETTING = (BANDIT, jax.nn.softmax, THETA, ONCE)
NOW = {"x": 1.0}


@contextmanager
def no_compiling(caplog):
    caplog.clear()
    with jax.log_compiles():
        yield
    assert "Compiling" not in caplog.text


def tempered(theta):
    return jax.nn.softmax(theta / NOW["x"])


def table(x):
    return np.exp(THETA / x) / np.exp(THETA / x).sum()


def gradient(x):
    return table(x) * (ARMS - (table(x) * ARMS).sum()) / x


def variance(x):
    samples = ARMS.T * (np.eye(3) - table(x)) / x
    return (table(x).T * (samples - gradient(x)) ** 2).sum()


def ascend(policy=jax.nn.softmax, optimizer=None, **options):
    return jaxpg.optimize(BANDIT, policy, THETA, ONCE, optimizer or optax.sgd(1.0), 1, **options)


def step(policy, optimizer):
    return jaxpg.optimize_step(BANDIT, policy, THETA, ONCE, optimizer, optimizer.init(THETA))


def scaled(weights):
    return NOW["x"] * weights


def constant(*arguments):
    return scaled(ARMS)


def learn(critic, rate=0.0):
    options = {"critic": critic, "weights": THETA, "episodes": 1}
    return estimators.learn_critic(KEY, *SETTING, optax.sgd(rate), 1, **options)


SCHEDULED = optax.sgd(lambda _: NOW["x"])
# A call, given a wrapper for its function, and the answer in closed form.
CALLS = {
    "natural_gradient": (
        lambda f: jaxpg.natural_gradient(BANDIT, f(tempered), THETA, ONCE),
        lambda x: x * (ARMS - ARMS.mean()),
    ),
    "reinforce_variance": (
        lambda f: jaxpg.reinforce_variance(BANDIT, f(tempered), THETA, ONCE),
        variance,
    ),
    "policy": (lambda f: ascend(f(tempered)).params, lambda x: THETA + gradient(x)),
    "step": (lambda f: step(f(tempered), optax.sgd(1.0)).params, lambda x: THETA + gradient(x)),
    "schedule": (lambda _: ascend(optimizer=SCHEDULED).params, lambda x: THETA + x * gradient(1)),
    "rate": (
        lambda _: step(jax.nn.softmax, optax.adam(NOW["x"], eps=0.0)).params,
        lambda x: THETA + x * np.sign(gradient(1)),
    ),
    "gradient, project and record": (
        lambda f: ascend(gradient=f(constant), project=f(scaled), record=f(scaled)).records[1],
        lambda x: x * x * (THETA + x * ARMS),
    ),
    "fit_critic": (
        lambda f: jaxpg.fit_critic(*SETTING, f(scaled), 0 * THETA, SCHEDULED, 1).values,
        lambda x: 2 * x**3 * table(1) * ARMS,
    ),
    "learn_critic": (lambda f: learn(f(scaled)).values, lambda x: x * THETA),
    "audit": (
        lambda f: jaxpg.audit(KEY, f(constant), *SETTING, samples=8).mean,
        lambda x: x * ARMS,
    ),
    "sharded_vmap": (lambda f: jaxpg.sharded_vmap(f(scaled))(ARMS[0]), lambda x: x * ARMS[0]),
    "sharded_vmap's argument": (
        lambda f: jaxpg.sharded_vmap(lambda g, x: g(x), (None, 0))(f(scaled), ARMS[0]),
        lambda x: x * ARMS[0],
    ),
}
SLOW = ("natural_gradient", "learn_critic", "audit", "policy", "schedule")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in CALLS]
)
def test_a_changing_number_is_seen_and_compiles_nothing(name, caplog):
    call, expected = CALLS[name]
    NOW["x"] = 2.0
    assert_allclose(call(lambda f: f), expected(2.0), rtol=1e-9, atol=1e-12)
    for NOW["x"], wrap in ((0.5, lambda f: f), (3.0, lambda f: lambda *given: f(*given))):
        with no_compiling(caplog):
            found = call(wrap)
        assert_allclose(found, expected(NOW["x"]), rtol=1e-9, atol=1e-12)


@bounded_jit()
def derivatives(function, x):
    slope = jax.grad(lambda x: function(x).sum())
    return function(x), slope(x), jax.grad(lambda x: slope(x).sum())(x)


def straight_through(x):
    rounded = jax.custom_jvp(jnp.floor)
    rounded.defjvps(lambda tangent, _, x: tangent * NOW["x"] * x)
    return rounded(x)


def clipped_gradient(x):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, x), lambda x, cotangent: (cotangent * NOW["x"] * x,))
    return same(x)


def rule_within_a_rule(x):
    outer = jax.custom_jvp(lambda x: x)
    outer.defjvps(lambda tangent, _, x: tangent * straight_through(x))
    return outer(x)


FUNCTIONS = [
    straight_through,
    clipped_gradient,
    rule_within_a_rule,
    lambda x: x * np.full(3, NOW["x"]),
    lambda x: x ** int(NOW["x"]),
    lambda x: jnp.sin(x) if NOW["x"] > 2 else jnp.cos(x),
    lambda x: jax.nn.relu(x) * NOW["x"],
    lambda x: jax.lax.cond(x[0] > 0, lambda: x * NOW["x"], lambda: x),
    lambda x: jax.lax.scan(lambda c, _: (c * x * NOW["x"], None), x, length=2)[0],
    lambda x: jax.jit(lambda x: x * np.full(3, NOW["x"]))(x),
    lambda x: jax.checkpoint(lambda x: jnp.sin(x * NOW["x"]))(x),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_any_change_inside_a_function_is_seen(function, caplog):
    with jax.enable_x64(False):
        x = jnp.asarray(ARMS[0])
        for NOW["x"] in (2.0, 3.0):
            expected = jax.jit(lambda x: derivatives.__wrapped__(function, x))(x)
            assert_allclose(derivatives(traced(function, x), x), expected, rtol=1e-6)
        with no_compiling(caplog):
            derivatives(traced(lambda x: function(x), x), x)


def test_an_array_that_is_changed_in_place_is_seen():
    features = np.ones(3)

    def function(x):
        return features * x

    for features[0] in (2.0, 3.0):
        assert derivatives(traced(function, ARMS[0]), ARMS[0])[1][0] == features[0]


@pytest.mark.parametrize(
    "call", [jax.debug.callback, lambda f, x: jax.experimental.io_callback(f, None, x)]
)
def test_callbacks_reach_their_own_target(call, caplog):
    run, logs = bounded_jit()(lambda function: function(1.0)), ([], [])

    def log_to(log):
        run(traced(lambda x: call(lambda x, log=log: log.append(x), x), 1.0))
        jax.effects_barrier()

    log_to(logs[0])
    log_to(logs[1])
    with no_compiling(caplog):
        log_to(logs[1])
    assert list(map(len, logs)) == [1, 2]


@pytest.mark.slow
def test_a_new_line_search_compiles_nothing(caplog):
    first = step(lambda x: jax.nn.softmax(x), optax.lbfgs(1.0))
    with no_compiling(caplog):
        second = step(lambda x: jax.nn.softmax(x), optax.lbfgs(0.5))
    assert first.ok and second.ok


def test_functions_and_their_arrays_are_not_kept():
    kept = []
    for _ in range(3):
        offsets = jnp.asarray(ARMS) + 1
        policy = jax.tree_util.Partial(lambda offsets, x: jax.nn.softmax(x + offsets), offsets)
        step(policy, optax.sgd(1.0))
        kept += [weakref.ref(policy.func), weakref.ref(offsets)]
    del policy, offsets
    gc.collect()
    assert not any(reference() is not None for reference in kept)


@pytest.mark.slow
def test_the_number_of_programs_is_bounded(monkeypatch):
    monkeypatch.setattr(_tracing, "KEPT", 2)
    run, counts = bounded_jit()(lambda function: function(2.0)), []
    for power in range(2, 7):
        assert float(run(traced(lambda x, power=power: x**power, 2.0))) == 2**power
        gc.collect()
        counts.append(len(jax.extend.backend.get_backend().live_executables()))
    assert counts[0] < counts[1] == counts[-1]

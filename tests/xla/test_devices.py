"""Batches on the four virtual CPU devices that conftest.py makes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxpg
from jaxpg import sharded_vmap

COLLECTIVE = re.compile(r"\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)")
AXES = (0, None, 0, None)


def assert_same(found, expected):
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-11, atol=1e-13), found, expected)


def collectives(compiled):
    return set(COLLECTIVE.findall(compiled.as_text()))


def problems(size):
    """Member 1 is nearly split, so only one of the devices needs pivoting."""
    random = np.random.default_rng(0)
    transitions = random.dirichlet(np.ones(3), (size, 3, 2))
    transitions[1] = (1 - 1e-13) * np.eye(3)[:, None] + 1e-13 * transitions[1]
    mdps = jaxpg.MDP.batch(transitions, random.normal(size=(size, 3, 2)))
    return mdps, random.normal(size=(size, 3, 2))


def test_a_sharded_batch_has_the_same_results_and_exchanges_nothing():
    mdps, thetas = problems(8)

    def gradient(mdps, thetas, over):
        return over(jaxpg.policy_gradient, AXES)(mdps, jax.nn.softmax, thetas, jaxpg.Average())

    spread = NamedSharding(jax.make_mesh((4,), ("models",)), PartitionSpec("models"))
    placed = jax.device_put((mdps, thetas), spread)
    compiled = jax.jit(gradient, static_argnums=2).lower(*placed, sharded_vmap).compile()
    found = compiled(*placed)
    assert_same(found, jax.jit(gradient, static_argnums=2)(mdps, thetas, jax.vmap))
    assert [shard.data.shape for shard in found.addressable_shards] == [(2, 3, 2)] * 4
    assert not collectives(compiled) and "f64[8,3,2,3]" not in compiled.as_text()


@pytest.mark.slow
@pytest.mark.parametrize("manual", [False, True], ids=["explicit axes", "shard_map"])
def test_plain_vmap_keeps_a_batch_on_its_devices(manual):
    """The parameters are shared, and each model still has a gradient of its own."""
    criterion, (mdps, thetas) = jaxpg.Discounted(1 - 1e-9), problems(8)

    def job(mdp):
        def worth(mdp):
            return jaxpg.evaluate(mdp, jax.nn.softmax(thetas[0]), criterion).objective

        run = jaxpg.optimize(mdp, jax.nn.softmax, thetas[0], criterion, optax.adam(0.1), 2)
        return jax.grad(worth)(mdp).rewards, run.params

    mesh, spec = jax.make_mesh((2, 2), ("models", "other")), PartitionSpec("models")
    placed, spread = jax.device_put(mdps, NamedSharding(mesh, spec)), jax.vmap(job)
    if manual:
        spread = jax.shard_map(spread, mesh=mesh, in_specs=spec, out_specs=spec)
    compiled = jax.jit(spread).lower(placed).compile()
    assert_same(compiled(placed), jax.jit(jax.vmap(job))(mdps))
    assert not collectives(compiled) and "f64[8,3,2,3]" not in compiled.as_text()


@pytest.mark.slow
def test_a_loss_over_the_devices_of_a_shard_map():
    (mdps, thetas), mesh = problems(8), Mesh(jax.devices(), "models")

    def values(mdps, theta):
        table, criterion = jax.nn.softmax(theta), jaxpg.Discounted(0.9)
        return jax.vmap(jaxpg.evaluate, (0, None, None))(mdps, table, criterion).objective

    spec = PartitionSpec("models")
    spread = jax.shard_map(values, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec)
    found, expected = (
        jax.jit(jax.grad(lambda *x, f=f: f(*x).sum(), (0, 1)))(mdps, thetas[0])
        for f in (spread, values)
    )
    assert_same(found, expected)


def test_the_check_for_collectives_sees_a_loop_over_a_sharded_batch():
    spread = NamedSharding(Mesh(jax.devices(), "models"), PartitionSpec("models"))
    transitions = jax.device_put(np.ones((8, 3, 2, 3)), spread)
    compiled = jax.jit(lambda batch: jax.lax.map(jnp.sum, batch)).lower(transitions).compile()
    assert "all-gather" in collectives(compiled) and "f64[8,3,2,3]" in compiled.as_text()


@pytest.mark.slow
def test_the_gradient_of_a_shared_model_counts_each_member_once():
    """Six policies leave two places to fill. The reference is the occupancy, from NumPy."""
    mdps, thetas = problems(6)
    transitions, tables = np.asarray(mdps.transitions[0]), np.asarray(jax.nn.softmax(thetas))

    def total(rewards):
        evaluate = sharded_vmap(jaxpg.evaluate, (None, 0, None))
        mdp = jaxpg.MDP(transitions, rewards)
        return evaluate(mdp, tables, jaxpg.Discounted(0.9)).objective.sum()

    chains = np.einsum("bsa,sat->bst", tables, transitions)
    occupancy = np.linalg.inv(np.eye(3) - 0.9 * chains).mean(1)
    assert_same(jax.jit(jax.grad(total))(np.ones((3, 2))), (occupancy[..., None] * tables).sum(0))


def wave(x, weights):
    return {"sum": jnp.sin(x) @ weights, "copy": x}


def gradients(function):
    return jax.jit(jax.grad(lambda *both: function(*both)["sum"].sum(), (0, 1)))


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit, gradients])
@pytest.mark.parametrize("layout", ["host", "reversed", "explicit", "half of a grid"])
def test_inputs_may_lie_anywhere(layout, transform):
    x, weights = np.arange(24.0).reshape(8, 3), np.arange(3.0)
    x = x[:6] if layout in ("host", "half of a grid") else x
    mesh = {
        "reversed": Mesh(jax.devices()[::-1], "batch"),
        "explicit": jax.make_mesh((4,), ("batch",)),
        "half of a grid": jax.make_mesh((2, 2), ("other", "batch")),
    }.get(layout)
    placed = x if mesh is None else jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
    found = transform(sharded_vmap(wave, (0, None)))(placed, weights)
    assert_same(found, transform(jax.vmap(wave, (0, None)))(x, weights))


def test_it_takes_what_vmap_takes_and_compiles_once(caplog):
    def draw(key, parts, count, *, shift):
        return jax.random.normal(key, (count,)) * parts["scale"].sum() + parts["offset"] + shift

    keys, axes = jax.random.split(jax.random.key(0), 3), (0, {"scale": -1, "offset": None}, None)
    for offset in (1.0, 2.0):
        arguments = keys, {"scale": np.arange(6.0).reshape(2, 3), "offset": offset}, 5
        with jax.log_compiles():
            found = sharded_vmap(draw, axes)(*arguments, shift=np.arange(3.0))
    assert caplog.text.count("Compiling jit(_run)") == 1
    assert_same(found, jax.vmap(draw, axes)(*arguments, shift=np.arange(3.0)))


def test_devices_can_be_chosen():
    found = sharded_vmap(jnp.sin, devices=jax.devices()[2:])(np.arange(4.0))
    assert found.devices() == set(jax.devices()[2:])


@pytest.mark.parametrize(
    ("in_axes", "second", "message"),
    [
        (0, np.ones(3), r"the sizes \[3, 4\]"),
        (0, 1.0, r"axis 0 of an argument of shape \(\); give None"),
        (None, 1.0, "no array"),
        ((0,), 1.0, "1 entries for 2 arguments"),
    ],
)
def test_bad_axes_are_explained(in_axes, second, message):
    with pytest.raises(ValueError, match=message):
        sharded_vmap(jnp.add, in_axes)(np.ones(4), second)

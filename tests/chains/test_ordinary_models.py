"""Textbook and real models are certified by the first solver, and never need `PivotedGTH`."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from benchmarks import _structured
from jaxpg import examples
from jaxpg.bellman._attempts import attempt
from jaxpg.chains.solvers import choose_solvers
from tests.support import DATA

CRITERION = jaxpg.Discounted(0.99)
EXAMPLES = "gridworld small_gridworld cliff_walking short_corridor gambler forest river_swim chain"
ENVIRONMENTS = ["FrozenLake", "FrozenLake8x8", "CliffWalking", "Taxi"]
MODELS = {
    **{name: getattr(examples, name) for name in [*EXAMPLES.split(), "baxter_bartlett"]},
    **{path.name: partial(jaxpg.load, path) for path in sorted(DATA.glob("cases/*.npz"))},
    **{name: partial(_structured.from_gymnasium, name) for name in ENVIRONMENTS},
    "lake": partial(_structured.lake, 400),
    "queue": partial(_structured.queue, 300),
    "inventory": partial(_structured.inventory, 300),
    "replacement": partial(_structured.replacement, 300),
}


@jax.jit
def first_attempt(mdp, pi):
    given = CRITERION._pose(mdp, pi)
    result = attempt(type(CRITERION), choose_solvers(given)[0], given)
    return result.ok, result.values, result.occupancy


def check(mdp, dtype):
    mdp, rng = mdp.to_dense(), np.random.default_rng(0)
    for scale in (0, 1, 1, 1):
        pi = np.exp(scale * rng.normal(size=mdp.rewards.shape)) * np.asarray(mdp.mask)
        pi /= pi.sum(1, keepdims=True)
        ok, values, occupancy = first_attempt(*jax.tree.map(lambda x: x.astype(dtype), (mdp, pi)))
        assert ok
        # Iteration adds terms of one sign on a lake, so it keeps the digits of tiny values too.
        chain, r_pi = 0.99 * np.einsum("sa,sat->st", pi, mdp.transitions), (pi * mdp.rewards).sum(1)
        visits = np.eye(len(pi))
        for _ in range(14):
            visits, chain = visits + chain @ visits, chain @ chain
        live, eps = ~np.asarray(mdp.terminal), np.finfo(dtype).eps
        error = abs(np.asarray(values) - visits @ np.asarray(r_pi))
        assert (error <= 1000 * eps * (visits @ abs(np.asarray(r_pi))))[live].all()
        expected = np.asarray(mdp.initial) @ visits
        assert_allclose(occupancy, expected, 1000 * eps, np.finfo(dtype).tiny ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_in_float64(name):
    check(MODELS[name](), np.float64)


@pytest.mark.parametrize("name", ["lake", "Taxi", "queue"])
def test_in_float32(name):
    check(MODELS[name](), np.float32)

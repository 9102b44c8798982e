"""Many policies on one real model, which is dense and an argument of `jit`."""

import importlib.util
from functools import partial

import jax

from benchmarks import _structured
from benchmarks._row import Row, Size, Skip
from benchmarks.rows.gradients import DISCOUNTED
from benchmarks.rows.published import gradient_task

FAMILIES = [
    (_structured.lake, Size(128, 144, 4)),
    (_structured.lake, Size(16, 400, 4)),
    (_structured.queue, Size(256, 100, 3)),
    (_structured.queue, Size(32, 300, 3)),
    (_structured.inventory, Size(32, 300, 3)),
    (_structured.replacement, Size(64, 200, 2)),
]
ENVIRONMENTS = {"FrozenLake": 8192, "CliffWalking": 1024, "FrozenLake8x8": 512, "Taxi": 16}


def _contest(make, batch, row):
    if not importlib.util.find_spec("gymnasium"):
        raise Skip("needs gymnasium")
    mdp = (make(row.size.states) if row.size else make()).to_dense()
    logits = jax.random.normal(jax.random.key(0), (batch or row.size.batch, *mdp.rewards.shape))
    return gradient_task(mdp, DISCOUNTED).contest(mdp, (mdp.transitions, mdp.rewards, logits))


def _row(make, name, size=None, batch=None):
    build = partial(_contest, make, batch)
    return Row("policies", "value and gradient", size, build, name, batches_lapack=True)


ROWS = [
    *(_row(partial(_structured.from_gymnasium, x), x, batch=n) for x, n in ENVIRONMENTS.items()),
    *(_row(family, family.__name__, size) for family, size in FAMILIES),
]

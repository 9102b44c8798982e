"""`verify` fails when one line of the package is wrong, whichever stage that line is in."""

import inspect
import textwrap
from functools import cache
from pkgutil import resolve_name

import jax
import pytest

import jaxpg
from jaxpg import Average, Discounted, Horizon, Total
from tests.hard_models import masked

pytestmark = pytest.mark.slow

SETTINGS = {
    "discounted": (masked("dense", 0), Discounted(0.9, 0.3)),
    "average": (masked("dense", 0), Average(0.3)),
    "classes": (masked("several classes", 0), Average(0.3)),
    "total": (masked("dense", 0, terminal=True), Total(0.3)),
    "horizon": (masked("dense", 0), Horizon(3, 0.9, 0.3)),
    "sparse": (masked("garnet", 0), Discounted(0.9, 0.3)),
}
# Setting | function | text in its source | what to put there.
ERRORS = """
discounted | bellman._criterion:_with_complement | return gamma, | return 0.98 * gamma,
discounted | bellman._criterion:_with_complement | anchored(complement, | anchored(1.02 * complement,
horizon    | bellman._criterion:Horizon._discount | return gamma, | return gamma**2,
discounted | bellman._criterion:Criterion.constants | complement, temperature, | complement, 1.05 * temperature,
discounted | chains._problem:pose | transitions, rewards, initial, mdp | transitions, 1.02 * rewards, initial, mdp
discounted | chains._problem:pose | rewards, initial, mdp | rewards, initial[::-1], mdp
discounted | chains._problem:Problem.surprise | 0, -logs) | 0, logs)
horizon    | chains._problem:Problem.centred | * self.mask | * self.mask * 2
discounted | models._tables:condition | , mass, overall | , 1 + 0 * mass, overall
discounted | models._tables:policy_table | return pi.astype(dtype) | return pi.astype(dtype)[::-1]
discounted | chains._fundamental:visit_counts | (moves, exits) | (1.02 * moves, exits)
average    | chains._grounded:Grounded.share | return complement | return 0.01 + complement
average    | chains.solvers._gth:solve_chunk | occupancy = share if | occupancy = 2 * share if
average    | chains.solvers._gth:solve_chunk | relative -= overall(share * relative) | pass
discounted | chains.solvers._gth:solve_chunk | objective=objective | objective=objective + 1
discounted | chains.solvers._gth:solve_chunk | values=level + relative | values=relative
total      | chains.solvers._power_iteration:solve_ending | left_times(start, counts) | times(counts, start)
total      | chains.solvers._gth:_solve_chain | & unpaid & no_underflow | + (start == start.min())
classes    | chains.solvers._pivoted_gth:_average | .share(problem.initial, | .share(problem.initial[::-1],
classes    | chains.solvers._pivoted_gth:_average | transient_visits=jnp | transient_visits=0 * jnp
classes    | chains.solvers._pivoted_gth:_average | gain_advantages=jnp | gain_advantages=2 * jnp
classes    | chains._pivoting:differences | gaps - gaps.T | gaps.T - gaps
horizon    | criteria._horizon:_solve | gamma * advance | advance
horizon    | criteria._horizon:_solve | + middle + gamma * later[0] | + middle + later[0]
sparse     | models._sparse:SparseMDP._rows | self._probabilities, hubs | self._probabilities[..., ::-1], hubs
discounted | bellman._implicit:_lagrangian | / solved.mass | * solved.mass
classes    | theorem._gradients:theorem_weights | weights += | weights += 0 *
discounted | theorem._gradients:table_weights | / analysis.result.mass[..., None] | * 1
discounted | theorem._gradients:linearised | pull_back(weights | pull_back(1.02 * weights
discounted | evaluation._evaluate:_finite_part | - problem.bonus() | + problem.bonus()
discounted | evaluation._evaluate:_finite_part | advantages=advantages | advantages=-advantages
average    | evaluation._evaluate:_finite_part | gain=solved.rate | gain=1.02 * solved.rate
total      | evaluation._evaluate:_add_endless | finite.occupancy + | problem.terminal + finite.occupancy +
"""
PLANTS = [[x.strip() for x in line.split(" | ")] for line in ERRORS.strip().splitlines()]


def check(setting):
    """Without jit, every call runs the source as it is then, and compiles next to nothing."""
    (mdp, logits), criterion = SETTINGS[setting]
    mdp = mdp.to_sparse() if setting == "sparse" else mdp
    with jax.disable_jit():
        return jaxpg.verify(mdp, jax.nn.softmax, logits, criterion)


clean = cache(check)


@pytest.fixture(scope="module", autouse=True)
def forget_planted_code():
    yield
    jax.clear_caches()


def plant(monkeypatch, name, old, new):
    function = inspect.unwrap(resolve_name(f"jaxpg.{name}"))
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1
    found = {}
    source = "from __future__ import annotations\n" + source[source.index("def ") :]
    exec(source.replace(old, new), function.__globals__, found)
    monkeypatch.setattr(function, "__code__", found[function.__name__].__code__)


@pytest.mark.parametrize(("setting", "name", "old", "new"), PLANTS)
def test_a_planted_error_fails(setting, name, old, new, monkeypatch):
    assert clean(setting).passed and clean(setting).conclusive
    plant(monkeypatch, name, old, new)
    assert not check(setting).passed

"""`verify` fails when one line of the package is wrong, whichever stage that line is in."""

import inspect
import textwrap
from functools import cache
from pkgutil import resolve_name

import jax
import pytest

import jaxpg
from jaxpg import Average, Discounted, Horizon, Total
from tests.support.hard_models import masked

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
discounted | bellman._criterion:Discounting._discount | return gamma, | return 0.98 * gamma,
discounted | bellman._criterion:Discounting._discount | _of(one_minus_gamma, | _of(1.02 * one_minus_gamma,
horizon    | bellman._criterion:Discounting._discount | return gamma, | return gamma**2,
discounted | bellman._criterion:Criterion._constants | one_minus_gamma, temperature, | one_minus_gamma, 1.05 * temperature,
discounted | bellman._criterion:Criterion._pose | Problem(transitions, rewards, | Problem(transitions, 1.02 * rewards,
discounted | bellman._criterion:Criterion._pose | rewards, initial, mdp | rewards, initial[::-1], mdp
discounted | chains._problem:Problem.neg_log_pi | 0, -logs) | 0, logs)
horizon    | chains._problem:Problem.centred | * self.mask | * self.mask * 2
discounted | models._tables:condition | , mass, valid | , 1 + 0 * mass, valid
discounted | models._tables:policy_table | return pi.astype(dtype) | return pi.astype(dtype)[::-1]
discounted | chains._fundamental:fundamental_matrix | (moves, exits) | (1.02 * moves, exits)
average    | chains.solvers._gth:GTH.estimate | distribution = one_minus | distribution = 0.01 + one_minus
average    | chains.solvers._gth:GTH.poisson | (relative=bias, | (relative=bias, occupancy=2 * found.distribution,
average    | chains.solvers._gth:GTH.poisson | relative - ( | relative - 0 * (
discounted | bellman._result:Result.from_chain | objective=objective | objective=objective + 1
discounted | chains.solvers._gth:GTH.discounted | + found.values | + found.relative
total      | chains.solvers._gth:GTH.transient | solve_transposed( | solve(
total      | chains.solvers._gth:GTH.transient | inverse = | absorbing += problem.initial == problem.initial.min(); inverse =
classes    | chains.solvers._pivoted_gth:PivotedGTH.poisson | .distribution(problem.initial, | .distribution(problem.initial[::-1],
classes    | chains.solvers._pivoted_gth:PivotedGTH.poisson | transient_visits=visits | transient_visits=0 * visits
classes    | chains.solvers._pivoted_gth:PivotedGTH.poisson | gain_advantages= | gain_advantages=2 *
classes    | chains._pivoting:substitute | differences - differences.T | differences.T - differences
horizon    | criteria._horizon:_recursions | gamma * advance | advance
horizon    | criteria._horizon:_recursions | + middle + gamma * later[0] | + middle + later[0]
sparse     | models._sparse:SparseMDP._rows | self._probabilities, tails | self._probabilities[..., ::-1], tails
discounted | bellman._implicit:_fields_jvp | / fields["mass"] | * fields["mass"]
classes    | theorem._gradients:theorem_weights | gradient_terms() | gradient_terms()[:1]
discounted | theorem._gradients:table_weights | / analysis.result.mass[..., None] | * 1
discounted | theorem._gradients:linearised | pull_back(weights | pull_back(1.02 * weights
discounted | bellman._result:Result.report | - problem.bonus() | + problem.bonus()
discounted | bellman._result:Result.report | advantages=advantages | advantages=-advantages
average    | criteria._average:AverageResult.report | = self.gain * | = 1.02 * self.gain *
classes    | chains.solvers._pivoted_gth:PivotedGTH.poisson | grounded = Gr | bias = bias._replace(values=bias.values + (c := limit(jnp.arange(6.0, dtype=gain.dtype))) - problem.initial @ c); grounded = Gr
total      | criteria._total:TotalResult.report | finite.q_values + | jnp.nan + finite.q_values +
total      | criteria._total:TotalResult.report | finite.advantages + | jnp.inf + finite.advantages +
total      | criteria._total:TotalResult.report | + self.infinite_visits | + jnp.where(self.recurrent, jnp.inf, 0)
total      | criteria._total:TotalResult.report | finite.occupancy + | problem.terminal + finite.occupancy +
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
    # Inside a class, so that a method keeps its `super()`.
    source = textwrap.indent(source[source.index("def ") :].replace(old, new), " ")
    found = {}
    exec(f"from __future__ import annotations\nclass Planted:\n{source}", {}, found)
    code = vars(found["Planted"])[function.__name__].__code__
    monkeypatch.setattr(getattr(function, "__func__", function), "__code__", code)


@pytest.mark.parametrize(("setting", "name", "old", "new"), PLANTS)
def test_a_planted_error_fails(setting, name, old, new, monkeypatch):
    assert clean(setting).passed and clean(setting).conclusive
    plant(monkeypatch, name, old, new)
    assert not check(setting).passed


def test_a_solver_cannot_excuse_an_error_by_its_own_estimate(monkeypatch):
    plant(
        monkeypatch,
        "chains.solvers._gth:_solution",
        "error=error",
        "error=1e5 * error",
    )
    assert not check("discounted").conclusive

"""Every result's first and second derivatives in every input, against 200-digit differences."""

import copy
from decimal import Decimal
from functools import cache, partial
from itertools import combinations_with_replacement

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from jaxpg import Average, Discounted, Horizon, Total
from tests.support import DATA
from tests.support.hard_models import masked
from tests.support.oracle import Oracle, exact, exp, normalised, relative_error

INPUTS = ("logits", "transitions", "rewards", "initial", "gamma", "entropy")
STEP = Decimal(10) ** -30
LIMITS = {np.float32: 1e-3, np.float64: 1e-9}


def results(function, mdp, logits, criterion, steps):
    """Probabilities move by factors, so that they keep their zeros."""
    if isinstance(mdp, jaxpg.SparseMDP):
        factors = jnp.take_along_axis(jnp.exp(steps["transitions"]), mdp.successors, -1)
        rows = {"probabilities": mdp.probabilities * factors}
    else:
        rows = {"transitions": mdp.transitions * jnp.exp(steps["transitions"])}
    start = mdp.initial * jnp.exp(steps["initial"])
    mdp = mdp.replace(**rows, rewards=mdp.rewards + steps["rewards"], initial=start)
    moves = {"gamma": steps["gamma"], "entropy": steps["entropy"]}
    criterion = jax.tree.map_with_path(lambda at, x: x + moves.get(at[0].name, 0), criterion)
    if function == "solve":
        found = jaxpg.solve(mdp, criterion)._replace(log_policy=None, gap=None, steps=None)
    else:
        found = jaxpg.evaluate(mdp, jax.nn.softmax(logits + steps["logits"]), criterion)
        found = found._replace(residual=None)
    found = {
        name: x
        for name, x in found._replace(ok=None, status=None)._asdict().items()
        if x is not None
    }
    return jax.tree.map(lambda x: jnp.where(x == -jnp.inf, 0, x), found)


@jax.jit(static_argnums=0)
def derivatives(function, mdp, logits, criterion, direction, weights):
    """The results' slopes, the gradient of their weighted sum, and the slope of that gradient."""

    def first(steps):
        found, pull_back = jax.vjp(partial(results, function, mdp, logits, criterion), steps)
        return found, pull_back(weights)[0]

    zeros = jax.tree.map(jnp.zeros_like, direction)
    (_, gradient), (slopes, curvature) = jax.jvp(first, (zeros,), (direction,))
    return slopes, gradient, curvature


def exact_results(function, mdp, logits, criterion, directions):
    """The results as a function of the number of steps along each input's direction."""
    base, live = Oracle(mdp, criterion), ~np.asarray(mdp.terminal)[:, None]
    pi = base.softmax(logits)
    pi = base.optimum(pi, 16)["policy"] if function == "solve" else pi

    @cache
    def at(**counts):
        step = {name: exact(x) * counts.get(name, 0) * STEP for name, x in directions.items()}
        oracle = copy.copy(base)
        oracle.transitions = normalised(base.transitions * exp(step["transitions"]))
        oracle.initial = normalised(base.initial * exp(step["initial"]))
        oracle.rewards = base.rewards + step["rewards"] * live
        oracle.gamma += step["gamma"]
        oracle.temperature += step["entropy"]
        if function == "solve":
            found = oracle.optimum(pi, 2)
            found["policy"] *= live
        else:
            found = oracle.results(pi * exp(step["logits"]))
            found["occupancy"] *= live[:, 0] | (not isinstance(criterion, Total))
        return found | {name: found[name] * base.mask for name in ("q_values", "advantages")}

    return at


def mismatches(function, mdp, logits, criterion, dtype, sparse=False):
    """The relative error of each derivative, by result and by inputs."""
    rng = np.random.default_rng(0)
    likes = (logits, mdp.transitions, logits, mdp.initial, 0, 0)
    directions = {
        n: np.float32(rng.normal(size=np.shape(x))) for n, x in zip(INPUTS, likes, strict=True)
    }
    at = exact_results(function, mdp, logits, criterion, directions)
    weights = {name: np.float32(rng.normal(size=np.shape(x))) for name, x in at().items()}
    absent = {"gamma": not hasattr(criterion, "gamma"), "entropy": criterion.entropy is None}
    inputs = [x for x in INPUTS if not (absent | {"logits": function == "solve"}).get(x)]
    mdp, logits = jax.tree.map(dtype, (mdp, logits))
    mdp = mdp.to_sparse() if sparse else mdp

    def only(name, arrays):
        return {key: dtype(x * (key == name)) for key, x in arrays.items()}

    def difference(field, first, second=None):
        if second is None:
            return np.array(
                (at(**{first: 1})[field] - at(**{first: -1})[field]) / (2 * STEP), float
            )
        total = 0
        for i, j in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
            counts = {first: i + j} if first == second else {first: i, second: j}
            total += i * j * at(**counts)[field]
        return np.array(total / (4 * STEP**2), float)

    def error(found, expected, size):
        # A derivative that is exactly zero is measured against the result itself.
        size = size if size > 1e-25 else 1 + abs(np.array(at()[field], float)).max()
        return np.nan_to_num(abs(np.asarray(found) - expected).max() / size, nan=np.inf)

    def projected(found, name, expected):
        terms, expected = np.float64(found[name]) * directions[name], weights[field] * expected
        exact_size = abs(expected).sum()
        size = exact_size and exact_size + abs(terms).sum() * (exact_size > 1e-25)
        return error(terms.sum(), expected.sum(), size)

    errors = {}
    for field in weights:
        for first, second in combinations_with_replacement(inputs, 2):
            arguments = (only(first, directions), only(field, weights))
            slopes, gradient, curvature = derivatives(function, mdp, logits, criterion, *arguments)
            assert slopes[field].dtype == dtype
            slope = difference(field, first)
            errors[field, "forward", first] = error(slopes[field], slope, abs(slope).max())
            errors[field, "reverse", first] = projected(gradient, first, slope)
            errors[field, first, second] = projected(
                curvature, second, difference(field, first, second)
            )
    return errors


MODELS = {
    "terminal": masked("dense", 0, terminal=True),
    "offset": masked("dense", 1, offset=1e4),
    "nearly reducible": masked("nearly reducible", 2),
    "several classes": masked("several classes", 3),
    "classes with an offset": masked("several classes", 4, offset=1e4),
    "saturated": masked("dense", 5, saturation=20),
}
TAU = 0.25
CRITERIA = {
    "discounted": [Discounted(0.75, TAU), Discounted(1 - 2**-20, TAU)],
    "average": [Average(TAU)],
    "total": [Total(TAU)],
    "horizon": [Horizon(3, 0.75, TAU)],
}


def failures(function, kind, dtype, models, sparse=False):
    found, limit = {}, 1e-7 if sparse else LIMITS[dtype]
    for name, (mdp, logits) in models.items():
        if kind == "total":
            # State 3 ends the episodes of the other closed class.
            mdp = mdp.replace(terminal=[3, mdp.num_states - 1], terminal_rewards="ignored")
        for criterion in CRITERIA[kind]:
            errors = mismatches(function, mdp, logits, criterion, dtype, sparse)
            if name == "saturated":
                # The softmax hands over π, in which −τ log π has lost its curvature to rounding.
                errors.pop(("advantages", "logits", "logits"), None)
            found |= {(name, criterion, *at): x for at, x in errors.items() if x > limit}
    return found


@pytest.mark.parametrize(
    "kind", [x if x == "discounted" else pytest.param(x, marks=pytest.mark.slow) for x in CRITERIA]
)
def test_evaluate_in_float32(kind):
    assert not failures("evaluate", kind, np.float32, MODELS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", CRITERIA)
def test_solve(kind):
    """In float32, only Average has a case of its own: classes whose gains nearly tie."""
    models = {name: MODELS[name] for name in ("terminal", "classes with an offset")}
    assert not failures("solve", kind, np.float32 if kind == "average" else np.float64, models)


@pytest.mark.slow
def test_the_solvers_of_larger_dense_models():
    """One chain mixes fast enough for power iteration, and one is eliminated by blocks."""
    models = {name: masked(name, 0, 25) for name in ("dense", "birth-death")}
    assert not failures("evaluate", "average", np.float64, models)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["discounted", "average", "total"])
def test_the_iterative_solver(kind, monkeypatch):
    """It refuses a nearly reducible chain without a discount."""
    monkeypatch.setattr("jaxpg.models._model.DENSE_STATES", 0)
    models = {name: MODELS[name] for name in ("terminal", "several classes")}
    assert not failures("evaluate", kind, np.float64, models, sparse=True)


@pytest.mark.parametrize("function", ["evaluate", pytest.param("solve", marks=pytest.mark.slow)])
def test_the_derivative_in_gamma_with_a_terminal_state(function):
    mdp = jaxpg.MDP([[[0.9, 0.1]], [[0.0, 1.0]]], [1.0, 0.0], initial=0, terminal=[1])

    def worth(gamma):
        arguments = ([0, 0],) * (function == "evaluate")
        result = getattr(jaxpg, function)(mdp, *arguments, Discounted(gamma))
        return jnp.stack([result.objective, result.values[0]])

    assert_allclose(jax.jit(jax.jacrev(worth))(0.5), 0.9 / 0.55**2, rtol=1e-12)


@pytest.mark.slow
def test_a_float32_hessian_on_a_nearly_split_chain():
    case = dict(np.load(DATA / "hessian_float32.npz"))
    theta, direction, expected = map(case.pop, ("theta", "direction", "expected"))
    mdp = jaxpg.MDP(**case)
    gradient = partial(jaxpg.autodiff_gradient, mdp, jax.nn.softmax, criterion=Average())
    found = jax.jit(lambda: jax.jvp(gradient, (theta,), (direction,))[1])()
    assert found.dtype == np.float32 and relative_error(found, expected) < 1e-4

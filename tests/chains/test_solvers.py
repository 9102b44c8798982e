"""The contract: under every criterion, each solver is right or does not certify its answer."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from jaxpg import Average, Discounted, Status, Total
from jaxpg.bellman._attempts import attempt
from jaxpg.chains.solvers import GTH, LU, Krylov, PivotedGTH, PowerIteration
from tests.support.hard_models import masked
from tests.support.oracle import softmax_answer

FAMILIES = ("dense", "birth-death", "several classes", "nearly reducible")
SOLVERS = [GTH(), LU(), PowerIteration(), PivotedGTH(), Krylov()]
EVERYWHERE = np.indices((6, 3, 6))[2]


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
@pytest.mark.parametrize("criterion", [Discounted(0.9, 0.25), Average(0.25), Total(0.25)], ids=repr)
def test_every_solver_under_every_criterion(solver, criterion, monkeypatch):
    monkeypatch.setattr("jaxpg.models._model.DENSE_STATES", 0)
    solve = jax.jit(partial(attempt, type(criterion), solver))
    for family in FAMILIES:
        mdp, logits = jax.tree.map(np.float64, masked(family, 0))
        if isinstance(criterion, Total):
            mdp = mdp.replace(terminal=[3, 5], terminal_rewards="ignored")
        mdp = mdp.replace(transitions=mdp.transitions)  # rows that sum to 1 in float64
        expected = softmax_answer(mdp, logits, criterion)
        if solver.is_iterative:
            mdp = jaxpg.SparseMDP(EVERYWHERE, mdp.transitions, mdp.rewards, **mdp._settings())
        result = solve(criterion._pose(mdp, jax.nn.softmax(logits)))
        assert result.ok or (family in FAMILIES[2:] and solver != PivotedGTH())
        if result.ok:
            live = ~np.asarray(mdp.terminal)
            assert_allclose(result.objective, expected["objective"], rtol=1e-9)
            assert_allclose(result.values[live], expected["values"][live], rtol=1e-8)
            assert_allclose(result.occupancy[live], expected["occupancy"][live], 1e-9, 1e-14)


def test_a_plain_call_compiles_the_fallback_only_if_it_needs_it(monkeypatch):
    traced, discounted = [], PivotedGTH.discounted
    monkeypatch.setattr(PivotedGTH, "discounted", lambda *x: traced.append(1) or discounted(*x))
    criterion = Discounted(1 - 1e-12)  # no other test has this shape
    for chance, fallbacks in ((0.5, 0), (1e-14, 1)):
        chain = np.array([[1 - chance, chance], [chance, 1 - chance]])
        mdp = jaxpg.MDP(chain[:, None].repeat(13, 1), np.arange(26.0).reshape(2, 13))
        assert jaxpg.evaluate(mdp, [0, 0], criterion).ok and len(traced) == fallbacks


LOOP, SWAP = [[[1.0, 0.0]] * 2, [[0.0, 1.0]] * 2], [[[0.0, 1.0]] * 2, [[1.0, 0.0]] * 2]


@pytest.mark.parametrize(
    ("transitions", "rewards", "scale", "status"),
    [
        (LOOP, [0.0, 0.0], 1, Status.OK),
        (LOOP, [0.0, 0.0], 0.9, Status.INVALID_INPUT),
        ([[[1, 1e-300]] * 2, [[0, 1]] * 2], [1.0, 0.0], 1, Status.UNDERFLOW),
        ([[[1, 1e-200]] * 2, [[0, 1]] * 2], [1e200, 0.0], 1, Status.OVERFLOW),
        (SWAP, [1.0, -1.0], 1, Status.NO_TOTAL),
    ],
)
def test_the_status_says_why(transitions, rewards, scale, status):
    mdp = jaxpg.MDP(transitions, rewards)
    mdp = jax.tree.map(lambda x: scale * x if x.ndim == 3 else x, mdp)
    result = jaxpg.evaluate(mdp, [0, 0], Total())
    assert Status(int(result.status)) is status and result.ok == (status is Status.OK)
    assert str(status).startswith(f"{status.name}: {status.cause}")

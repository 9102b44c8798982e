"""A subclass gives its parent's answers, and the bases are abstract."""

import copy
import pickle

import jax
import numpy as np
import pytest

import jaxpg
from tests.support.hard_models import draw

MDP, LOGITS = draw("dense", 4, 0, np.float64)
MDP = MDP.replace(terminal=[3], terminal_rewards="ignored")


def program(mdp, criterion):
    def job(mdp, logits):
        pi = jax.nn.softmax(logits)
        gradient = jaxpg.expected_gradient(mdp, jax.nn.softmax, logits, criterion, max_steps=2)
        return jaxpg.evaluate(mdp, pi, criterion), jaxpg.solve(mdp, criterion), gradient

    return jax.jit(job).lower(mdp, LOGITS).as_text()


@pytest.mark.parametrize(
    ("parent", "arguments"),
    [
        (jaxpg.Discounted, [0.9]),
        pytest.param(jaxpg.Average, [], marks=pytest.mark.slow),
        pytest.param(jaxpg.Total, [], marks=pytest.mark.slow),
        (jaxpg.Horizon, [3]),
    ],
)
def test_a_subclass_of_a_criterion_gives_the_same_program(parent, arguments):
    child = type("Child", (parent,), {})
    assert program(MDP, child(*arguments)) == program(MDP, parent(*arguments))


def test_the_base_criterion_is_abstract():
    for base in (jaxpg.Criterion, type("Mine", (jaxpg.Criterion,), {})):
        with pytest.raises(TypeError, match="abstract"):
            base()


def test_a_subclass_of_a_model_gives_the_same_program_and_the_base_is_abstract():
    child = type("Child", (jaxpg.MDP,), {})(MDP.transitions, MDP.rewards, 0, terminal=[3])
    assert program(child, jaxpg.Horizon(3)) == program(MDP, jaxpg.Horizon(3))
    with pytest.raises(TypeError, match="abstract"):
        jaxpg.Model()


def test_criteria_can_be_copied():
    criterion = jaxpg.Horizon(3, 0.5, entropy=0.1)
    for twin in (copy.deepcopy(criterion), pickle.loads(pickle.dumps(criterion))):
        assert repr(twin) == repr(criterion)

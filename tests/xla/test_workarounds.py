"""The workarounds for the compiler change no result, and the program stays within a budget."""

import chex
import jax
import numpy as np
import pytest

import jaxpg
from jaxpg._xla import tuned
from tests.support.hard_models import draw, stack


def gradient(mdp, logits):
    criterion = jaxpg.Discounted(1 - 1e-9)
    return jax.value_and_grad(
        lambda x: jaxpg.evaluate(mdp, jax.nn.softmax(x), criterion).objective
    )(logits)


def batch(states):
    families = ["dense", "birth-death", "nearly reducible"] * 3
    return stack([draw(name, states, seed, np.float64) for seed, name in enumerate(families)])


@pytest.mark.slow
@pytest.mark.parametrize("states", [5, 27])
def test_plain_jax_gives_the_same_results(states):
    run = jax.jit(jax.vmap(gradient))
    with tuned(False):
        plain, text = run(*batch(states)), run.lower(*batch(states)).as_text()
    assert "optimization_barrier" not in text
    assert "optimization_barrier" in run.lower(*batch(states)).as_text()
    chex.assert_trees_all_close(run(*batch(states)), plain, rtol=1e-8)


def test_the_size_of_a_batched_gradient():
    """Compiling takes time in proportion."""
    assert jax.jit(jax.vmap(gradient)).lower(*batch(5)).as_text().count("\n") < 2800

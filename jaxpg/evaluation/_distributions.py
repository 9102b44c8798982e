"""State distributions of a plain Markov chain."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpg.bellman._criterion import Criterion
from jaxpg.criteria import Average, Discounted
from jaxpg.evaluation._evaluate import evaluate
from jaxpg.models._sparse import chain_model


def stationary_distribution(chain: Any, initial: Any = None) -> Float[Array, " S"]:
    """The long-run share of time in each state, for any chain `[S, S]` whose rows sum to 1.

    `initial`, a state or a distribution, matters only if there are several closed classes.
    Each probability is accurate relative to its own size. The result is NaN if it is not.
    A SciPy sparse matrix, or the chain of a `SparseMDP`, is solved as a sparse model is.
    A DataFrame's columns are matched to its rows by label, and the result follows its rows.

    >>> stationary_distribution([[0.0, 1.0], [1.0, 0.0]]).tolist()
    [0.5, 0.5]
    """
    return _occupancy(chain, initial, Average())


def discounted_distribution(chain: Any, gamma: Any, initial: Any = None) -> Float[Array, " S"]:
    """Σₜ γᵗ Pr(sₜ = s), which sums to 1 / (1 − γ). The start is uniform unless given.

    >>> discounted_distribution([[0.0, 1.0], [0.0, 1.0]], 0.5, initial=0).tolist()
    [1.0, 1.0]
    """
    return _occupancy(chain, initial, Discounted(gamma))


def _occupancy(chain: Any, initial: Any, criterion: Criterion) -> Array:
    mdp = chain_model(chain, initial)
    return evaluate(mdp, jnp.ones_like(mdp.rewards), criterion).occupancy

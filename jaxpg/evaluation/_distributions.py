"""State distributions of a plain Markov chain."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpg.bellman._criterion import Criterion
from jaxpg.chains._sparse import SparseRows
from jaxpg.criteria import Average, Discounted
from jaxpg.evaluation._evaluate import evaluate
from jaxpg.models._alignment import Axis, aligned, chain_states, is_pandas
from jaxpg.models._checks import as_numbers, checked_distributions, float_dtype, is_traced
from jaxpg.models._mdp import MDP
from jaxpg.models._model import Model
from jaxpg.models._sparse import SparseMDP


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
    mdp: Model
    if isinstance(chain, SparseRows):
        mdp = SparseMDP._from_chain(chain, initial)
    elif hasattr(chain, "tocoo"):
        rewards = np.zeros(chain.shape[0], float_dtype(chain))
        mdp = SparseMDP.from_scipy([chain], rewards, initial=initial)
    else:
        mdp = _dense_model(chain, initial)
    return evaluate(mdp, jnp.ones_like(mdp.rewards), criterion).occupancy


def _dense_model(chain: Any, initial: Any) -> MDP:
    if is_pandas(chain):
        # The model goes without names, since they would be part of what is compiled.
        names = chain_states("chain", chain)
        states = Axis("state", len(names or chain), names)
        chain = aligned("chain", chain, states, states, partial=True)
        initial = aligned("initial", initial, states, partial=True)
    chain = as_numbers("chain", chain)
    if chain.ndim != 2 or not 0 < chain.shape[0] == chain.shape[1]:
        raise ValueError(
            f"chain has shape {chain.shape}; give one square matrix, and use jax.vmap for a batch."
        )
    dtype = float_dtype(chain)
    if not is_traced(chain):
        chain = checked_distributions("chain", chain, ("state", "next state"), dtype)
    return MDP(chain[:, None, :], np.zeros(len(chain), dtype), initial)

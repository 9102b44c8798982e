"""Which states reach which. In a sparse chain, each pass spreads the answer by one step."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxpg._xla.products import matmul, matvec, mixture
from jaxpg.chains._diagonals import SparseChain, for_iteration
from jaxpg.chains._sparse import SparseRows
from jaxpg.chains._transitions import Transitions, is_sparse

States = Bool[Array, " S"]

# Multiplying by this shuffles 32-bit numbers, so that no order of the states is a worst case.
SHUFFLE = 2654435761


class Classes(NamedTuple):
    recurrent: States  # the states of closed classes
    reference: States  # one state of each
    homes: Int[Array, " S"]  # for a recurrent state, the reference of its class
    ok: Array


def reachability(transitions: Array, actions: Bool[Array, "S A"]) -> Bool[Array, "S S"]:
    """Whether `actions` can lead from each state of a dense model to each other, by squaring."""

    def square(state: tuple[Array, Array]) -> tuple[Array, Array]:
        paths = state[0].astype(jnp.float32)
        longer = matmul(paths, paths) > 0
        return longer, (longer != state[0]).any()

    edges = mixture(actions.astype(transitions.dtype), transitions) > 0
    start = (edges | jnp.eye(len(edges), dtype=bool), jnp.array(True))
    return lax.while_loop(lambda state: state[1], square, start)[0]


def leaves_component(transitions: Transitions, actions: Bool[Array, "S A"]) -> Bool[Array, "S A"]:
    """Actions that may lead to a state with no way back by `actions`: all, or at least one."""
    if not is_sparse(transitions):
        no_way_back = ~reachability(transitions, actions).T
        return jax.vmap(matvec)(transitions, no_way_back.astype(transitions.dtype)) > 0
    labels, ok = component_labels(possible_steps(transitions, actions))
    return ok & (transitions.least_onward(labels) != ~transitions.least_onward(~labels))


def is_searchable(transitions: Transitions, actions: Bool[Array, "S A"]) -> Array:
    """Whether every path is short enough for searches that take a pass for each step."""
    if not is_sparse(transitions):
        return jnp.array(True)
    return component_labels(possible_steps(transitions, actions))[1]


def most_passes(matrix: SparseChain) -> int:
    """How many products any one loop may take. Small models can afford more."""
    entries = max(leaf.size for leaf in jax.tree.leaves(matrix))
    return max(20_000, 2**31 // (entries + 2000))


def possible_steps(rows: SparseRows, actions: Bool[Array, "S A"]) -> SparseChain:
    """A chain with the steps that `actions` can take, even those whose probability underflows."""
    tails = rows.tails and rows.tails._replace(shares=(rows.tails.shares > 0).astype(jnp.float32))
    possible = replace(rows, weights=rows.weights > 0, tails=tails).astype(jnp.float32)
    return for_iteration(possible.mixture(actions.astype(jnp.float32)))


def closed_classes(chain: SparseChain) -> Classes:
    own, least, settled = _least_reachable(chain)
    # A state that is the least for all that it reaches can be reached from them all.
    greatest, also_settled = _settle(chain, chain.least_onward, ~least)
    reference = (least == own) & (~greatest == own)
    recurrent, ok = reached_from(chain, reference)
    homes = (least * np.uint32(pow(SHUFFLE, -1, 2**32))).astype(jnp.int32)
    return Classes(recurrent, reference, homes, ok & settled & also_settled)


def component_labels(chain: SparseChain) -> tuple[Array, Array]:
    """Labels that agree within each strongly connected component, and success.

    If no edge joins two labels, then each label is one component.
    """
    own, least, settled = _least_reachable(chain)
    reached, ok = reached_from(chain, least == own)
    return 2 * least + reached, ok & settled


def reached_from(chain: SparseChain, sources: States) -> tuple[States, Array]:
    """The states that a path from `sources` leads to, and success."""
    rough = chain.rough()
    return _settle(chain, lambda seen: seen | (seen.astype(jnp.float32) @ rough > 0), sources)


def reaching(chain: SparseChain, targets: States) -> tuple[States, Array]:
    """The states with a path to `targets`, and success."""
    missed, ok = _settle(chain, chain.least_onward, (~targets).astype(jnp.uint32))
    return missed == 0, ok


def _least_reachable(chain: SparseChain) -> tuple[Array, Array, Array]:
    own = jnp.arange(chain.states, dtype=jnp.uint32) * np.uint32(SHUFFLE)
    return own, *_settle(chain, chain.least_onward, own)


def _settle(
    chain: SparseChain, spread: Callable[[Array], Array], start: Array
) -> tuple[Array, Array]:
    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        wider = spread(state[0])
        return wider, (wider != state[0]).any(), state[2] - 1

    first = (start, jnp.array(True), jnp.int32(most_passes(chain)))
    result, moving, _ = lax.while_loop(lambda state: state[1] & (state[2] > 0), step, first)
    return result, ~moving

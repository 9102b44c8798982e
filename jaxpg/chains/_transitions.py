"""What is done with transitions `[S, A, S]`, whether they are an array or `SparseRows`."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxpg._xla.products import LANE_ENTRIES, matmul, mixture, screened, vecmat
from jaxpg.chains._fundamental import UNBLOCKED
from jaxpg.chains._grounded import Vector
from jaxpg.chains._sparse import SparseRows

Transitions = Any  # an array or SparseRows
Table = Float[Array, "S A"]


def is_sparse(transitions: Transitions) -> bool:
    return isinstance(transitions, SparseRows)


def row_tolerance(length: int) -> float:
    """How far from 1 a row may sum when each of its entries was cut to six digits."""
    return min(1e-6 * (length + 1), 5e-4)


def normalised_rows(transitions: Transitions, mask: Bool[Array, "S A"]) -> tuple[Any, Array]:
    """Transitions whose rows sum to 1, or 0 where forbidden, and whether they were valid."""
    if is_sparse(transitions):
        # XLA recomputes a product where it is used, but would store a quotient the size of P.
        sums, weights = jnp.where(mask, transitions.row_sums(), 1), transitions.weights
        valid = (abs(sums - 1) <= row_tolerance(weights.shape[-1])).all()
        weights = jnp.where(mask[..., None], weights, 0) * (1 / sums)[..., None]
        return transitions.with_weights(weights), valid
    rows = jnp.where(mask[..., None], transitions, 0)
    sums = jnp.where(mask, screened(rows).sum(-1), 1)
    return rows / sums[..., None], (abs(sums - 1) <= row_tolerance(rows.shape[-1])).all()


def inflow(transitions: Transitions, pi: Table, occupancy: Vector) -> Vector:
    """d P_π, without forming a dense P_π, which derivatives would keep for each time step."""
    if is_sparse(transitions):
        return vecmat(occupancy, mixture(pi, transitions))
    return matmul((occupancy[:, None] * pi).ravel(), transitions.reshape(-1, len(pi)))


def inflows(transitions: Transitions, policies: Array, occupancies: Array) -> Array:
    """`inflow` at each time, for one policy or one for each. A sparse step holds a copy of P."""
    times = jnp.arange(len(occupancies)) % len(policies)
    return jax.lax.map(
        lambda now: inflow(transitions, policies[now[0]], now[1]),
        (times, occupancies),
        batch_size=None if is_sparse(transitions) else len(times),
    )


def largest_in_lanes(transitions: Transitions) -> int:
    """The size up to which a model's arrays gain from lanes. Larger ones leave room for too few."""
    states, actions = transitions.shape[:2]
    if is_sparse(transitions):
        return 0
    if states > UNBLOCKED:
        return min(states * actions, states**2 - 1)
    return states * max(states, actions) if transitions.size > LANE_ENTRIES else transitions.size

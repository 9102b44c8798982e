"""GTH elimination with pivoting, for any chain, however reducible or badly scaled."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpg._xla.products import argmax, materialise, matvec, off_diagonal, vecmat
from jaxpg.chains._grounded import Vector
from jaxpg.chains._potential import Potential


class Elimination(NamedTuple):
    fundamental: Float[Array, "S S"]  # with an exit at each reference
    reference: Bool[Array, " S"]  # one state of each closed class
    order: Int[Array, " S"]
    rows: Float[Array, "S S+1"]  # each row of [moves | exits] over its pivot, as it was eliminated
    ok: Bool[Array, ""]  # false if a pivot is so small that underflow may have changed it


def eliminate(moves: Float[Array, "S S"], exits: Vector) -> Elimination:
    """Eliminate without subtracting, largest pivot first, so that the most visited states are last.

    The last state of a closed class has a pivot of exactly zero, and becomes its reference.
    """
    states = len(exits)
    numbers, columns = jnp.arange(states), jnp.arange(states + 1)
    limits = jnp.finfo(exits.dtype)

    def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        work, remaining = carry
        pivots = matvec(work, remaining.astype(work.dtype))
        state = argmax(jnp.where(remaining[:states], pivots, -1))
        pivot, own, left = pivots[state], numbers == state, remaining & (columns != state)
        # One Gauss–Jordan step in place: the columns of eliminated states hold the inverse.
        row = jnp.where(columns == state, 1, work[state]) / jnp.where(pivot == 0, 1, pivot)
        inflow = materialise(jnp.where(own, 1, work[:, state]))
        work = work * (~own[:, None] & (columns != state)) + inflow[:, None] * row
        # Staying put is no move, and must not enter a pivot.
        work *= (columns != numbers[:, None]) | ~left
        # Once one pivot is zero all the rest are, so the reference's new exit reaches none of them.
        row = jnp.where((columns == states) & (pivot == 0), 1, row)
        return (work, left), (state, pivot, row)

    start = (jnp.concatenate([off_diagonal(moves), exits[:, None]], 1), jnp.ones(states + 1, bool))
    (work, _), (order, pivots, rows) = lax.scan(step, start, length=states)
    reference = ((order[:, None] == numbers) & (pivots[:, None] == 0)).any(0)
    ok = ((pivots == 0) | (pivots > limits.tiny / limits.eps)).all()
    return Elimination(work[:, :states], reference, order, rows, ok)


def substitute(elimination: Elimination, rewards: Vector, at_reference: Vector) -> Potential:
    """The totals x of `rewards` up to a reference, where x is given, and each xᵢ − xⱼ.

    Differences are substituted back directly. Subtracting totals would lose them wherever a slow
    escape makes the totals of neighbouring states huge and nearly equal.
    """
    states = len(rewards)
    numbers = jnp.arange(states)

    def step(carry: tuple[Array, ...], inputs: tuple[Array, Array]) -> tuple[tuple, None]:
        totals, differences, known = carry
        state, row = inputs
        own = numbers == state
        onward = jnp.where(known, row[:states], 0)
        gathered = matvec(row[:states] - onward, rewards)
        gathered = jnp.where(elimination.reference[state], at_reference[state], gathered)
        # Each pair is held once, in the row of the state that was substituted later.
        passed_on = vecmat(onward, differences) - matvec(differences, onward)
        new = jnp.where(known, gathered - row[states] * totals + passed_on, 0)
        differences = lax.dynamic_update_index_in_dim(differences, new, state, 0)
        return (
            jnp.where(own, gathered + matvec(onward, totals), totals),
            differences,
            known | own,
        ), None

    start = (
        jnp.zeros_like(rewards),
        jnp.zeros_like(elimination.fundamental),
        jnp.zeros(states, bool),
    )
    (totals, differences, _), _ = lax.scan(
        step, start, (elimination.order, elimination.rows), reverse=True
    )
    return Potential(totals, differences - differences.T)

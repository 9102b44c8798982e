"""Solving x = b + step(x) by products alone. Nothing here is differentiable.

Each round measures the true residual, and solves for a correction. So the methods below need only
be rough, and one that breaks down or drifts costs time but no accuracy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.products import materialise
from jaxpg.chains._grounded import Vector

Linear = Callable[[Vector], Vector]

TARGET = 4  # the residual to aim for, in units of eps
ROUNDING = 32  # below this, a residual that stops falling is put down to rounding
# Sweeps cost half as much as the steps of BiCGStab, which must make up for that in speed.
SWEEP_RATE = 0.75
SWEEP_REACH = 1e-5  # what one round in float32 can gain before its rounding slows it
DAMPING = 0.9  # so that sweeps converge on periodic chains
FIRST_BUDGET = 1000
# Once plain sweeps are slow, other methods take turns, each time with four times the budget.
METHODS = 3  # the first is plain BiCGStab
DAMPED_SWEEPS, STEADIED_BICGSTAB = 1, 2
LEAST_COSINE = 0.7


class Iterate(NamedTuple):
    solution: Vector
    residual: Array  # relative, as the equation measures it

    @property
    def converged(self) -> Array:
        return self.residual <= ROUNDING * jnp.finfo(self.residual.dtype).eps


class Equation(NamedTuple):
    misfit: Callable[[Vector], tuple[Vector, Array]]  # b + step(x) − x, and its relative size
    step: Linear
    rough_step: Linear  # in float32: sweeps are bound by memory, so they run twice as fast
    limit: int  # the most products to take
    # If `step` belongs to a better conditioned equation, the map from its solution to x.
    convert: Linear = lambda x: x


class _Round(NamedTuple):
    solution: Vector
    misfit: Vector
    residual: Array
    stage: Array  # 0 for plain sweeps, and then the number of turns taken by the other methods
    products: Array
    stuck: Array


def iterate(equation: Equation, guess: Vector) -> Iterate:
    """Improve `guess` until its residual is down to rounding, or the products run out."""
    eps = jnp.finfo(guess.dtype).eps
    target = TARGET * eps

    def run_round(last: _Round) -> _Round:
        size, wanted = abs(last.misfit).max(), target / last.residual / 2
        turns, method = divmod(last.stage - 1, METHODS)
        misfit, krylov = last.misfit / size, (last.stage > 0) & (method != DAMPED_SWEEPS)
        budget = FIRST_BUDGET << 2 * jnp.clip(turns, 0, 8)
        budget = jnp.minimum(budget, equation.limit - last.products)
        # The change that a sweep measures is that of the step before, so it overstates the error.
        enough = jnp.maximum(4 * wanted, SWEEP_REACH)
        swept, sweeps = sweep(equation.rough_step, misfit, enough, budget * ~krylov, last.stage > 0)
        steadied = method == STEADIED_BICGSTAB
        found, products = _bicgstab(equation.step, misfit, wanted, budget * krylov, steadied)
        solution = last.solution + size * jnp.where(krylov, equation.convert(found), swept)
        misfit, residual = equation.misfit(solution)
        # Sweeps make progress even while the residual does not show it.
        near = last.residual <= ROUNDING * eps
        worse = (krylov | near) & ~(residual < last.residual)
        # While mass spreads out from one state, the residual is measured against ever less.
        gained = jnp.maximum(
            last.residual / residual, jnp.where(last.stage == 0, size / abs(misfit).max(), 0)
        )
        slow = ~(gained > jnp.where(last.stage == 0, 100, 4))
        return _Round(
            jnp.where(worse, last.solution, solution),
            jnp.where(worse, last.misfit, misfit),
            jnp.where(worse, last.residual, residual),
            last.stage + slow,
            last.products + sweeps + products + 10,
            slow & (near | (residual <= ROUNDING * eps)),
        )

    def unfinished(last: _Round) -> Array:
        return (last.residual > target) & ~last.stuck & (last.products < equation.limit)

    first = _Round(guess, *equation.misfit(guess), jnp.int32(0), jnp.int32(0), jnp.array(False))
    last = lax.while_loop(unfinished, run_round, first)
    return Iterate(last.solution, last.residual)


def sweep(
    step: Linear, right: Vector, wanted: Any, most: Any, patient: Any
) -> tuple[Vector, Array]:
    """Repeat x = right + step(x) in float32, where `right` is at most 1 in size.

    It stops once the change is below `wanted` or, unless `patient`, has fallen too slowly.
    """
    rough = right.astype(jnp.float32)
    rate, damping = (jnp.where(patient, x, y) for x, y in ((1, SWEEP_RATE**3), (DAMPING, 1)))
    rate, damping, wanted = (jnp.asarray(x, jnp.float32) for x in (rate, damping, wanted))
    floor = 2 * jnp.finfo(jnp.float32).eps

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, _, allowed, count = state
        # Measuring the change costs as much as a product, so it is not done at every step.
        x = materialise(rough + step(materialise(rough + step(x))))
        change = rough + step(x) - x
        size = (abs(change) - floor * abs(x)).max()
        return x + damping * change, size, allowed * rate, count + 3

    def promising(state: tuple[Array, ...]) -> Array:
        _, change, allowed, count = state
        return (
            (change > jnp.maximum(wanted, floor)) & (patient | (change < allowed)) & (count < most)
        )

    first: tuple[Array, ...] = (rough, jnp.float32(1), jnp.float32(2), jnp.int32(0))
    x, *_, count = lax.while_loop(promising, advance, first)
    return x.astype(right.dtype), count


def _bicgstab(
    step: Linear, right: Vector, wanted: Array, most: Array, steadied: Array
) -> tuple[Vector, Array]:
    """The method of van der Vorst (1992). It stops at a breakdown, or if it diverges.

    On a chain that drifts round a cycle, ω falls to 0 and the method stalls. If `steadied`, ω is
    kept away from 0 (Sleijpen and van der Vorst, 1995), which is slower on chains that diffuse.
    """
    eps = jnp.finfo(right.dtype).eps
    # The usual shadow, the first residual, breaks down when that has one entry.
    shadow, start = scattered(right), _dot(right, right)
    goal = start * jnp.maximum(wanted**2, eps)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, rho, _, count = state
        moved = direction - step(direction)
        alpha = rho / _dot(shadow, moved)
        half = residual - alpha * moved
        turned = half - step(half)
        along, length = _dot(turned, half), _dot(turned, turned)
        least = lax.cond(steadied, lambda: _dot(half, half), lambda: 0 * length)
        along = jnp.copysign(jnp.maximum(abs(along), LEAST_COSINE * (least * length) ** 0.5), along)
        omega = jnp.where(length > 0, along / jnp.where(length > 0, length, 1), 1)
        x, residual = x + alpha * direction + omega * half, half - omega * turned
        new_rho = _dot(shadow, residual)
        direction = residual + new_rho / rho * alpha / omega * (direction - omega * moved)
        return x, residual, direction, new_rho, _dot(residual, residual), count + 2

    def promising(state: tuple[Array, ...]) -> Array:
        *_, rho, square, count = state
        return (square > goal) & (square < start / eps) & (rho != 0) & (count < most)

    first: tuple[Array, ...] = (
        jnp.zeros_like(right),
        right,
        right,
        _dot(shadow, right),
        start,
        jnp.int32(0),
    )
    x, *_, count = lax.while_loop(promising, advance, first)
    return x, count


def scattered(like: Vector) -> Vector:
    """Fixed numbers from −1 to 1 that follow no pattern of any model."""
    bits = jnp.arange(1, len(like) + 1, dtype=jnp.uint32)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x2C1B3C6D), (16, 0x297A2D39)):
        bits = (bits ^ (bits >> shift)) * factor
    return lax.bitcast_convert_type(bits, jnp.int32).astype(like.dtype) / 2.0**31


def _dot(left: Vector, right: Vector) -> Array:
    return (left * right).sum()

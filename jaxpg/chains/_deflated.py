"""A sparse chain's two equations (see `_grounded`), solved by iteration with the slowest mode gone.

Moves M = γP have the constant vector as a mode of eigenvalue γ, and at γ = 1 each closed
class has one. The matrix A = I − M + B, with (B x)[s] = lift[s] · x[homes[s]], moves those modes to
eigenvalue 1 and leaves all others where they were. In A x = rewards, B x is then the gain.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.calls import jit
from jaxpg._xla.products import iota, ratio
from jaxpg._xla.scatter import add_at
from jaxpg._xla.tangents import nan_unless
from jaxpg.chains._diagonals import SparseChain, for_iteration
from jaxpg.chains._graph import most_passes
from jaxpg.chains._grounded import Vector
from jaxpg.chains._iteration import TARGET, Equation, Iterate, Linear, iterate
from jaxpg.chains._potential import Potential, Unknowns
from jaxpg.chains._resolvent import Resolvent
from jaxpg.chains._sparse import SparseRows


class Deflation(NamedTuple):
    """B. Both fields are scalars if all states share one home."""

    homes: Array
    lift: Array

    def matvec(self, vector: Vector) -> Array:
        return self.lift.astype(vector.dtype) * vector[self.homes]

    def vecmat(self, vector: Vector, *, accurate: bool = False) -> Vector:
        lifted = self.lift.astype(vector.dtype) * vector
        if self.homes.ndim:
            return add_at(len(vector), self.homes, lifted, abs(lifted).sum() if accurate else None)
        return (iota(vector) == self.homes).astype(vector.dtype) * lifted.sum()


def error_limit(dtype: Any) -> float:
    """The error, relative to the largest entry, up to which an iteration's result is kept."""
    return 1e-3 if dtype == jnp.float32 else 1e-7


def backward_step(moves: SparseChain, deflation: Deflation | None, dtype: Any) -> Linear:
    moves = moves.astype(dtype).rough()
    return lambda x: moves @ x - (0 if deflation is None else deflation.matvec(x))


@jit
def solve_backward(
    moves: SparseChain, deflation: Deflation | None, right: Vector, guess: Any = None
) -> Iterate:
    """A x = right. The residual is relative to the largest entry of x and `right`."""

    def misfit(x: Vector) -> tuple[Vector, Array]:
        misfit = right + moves @ x - x - (0 if deflation is None else deflation.matvec(x))
        return misfit, ratio(abs(misfit).max(), (abs(x) + abs(right)).max())

    step, rough = (backward_step(moves, deflation, x) for x in (right.dtype, jnp.float32))
    equation = Equation(misfit, step, rough, most_passes(moves))
    if deflation is not None and deflation.homes.ndim:
        convert = _from_mean(deflation)
        equation = equation._replace(
            step=lambda z: z - (x := convert(z)) + step(x), convert=convert
        )
    return iterate(equation, right if guess is None else guess)


def _from_mean(deflation: Deflation) -> Linear:
    """Shifts one class so that its home holds what was its mean.

    B copies one entry to all, so its norm is √S and BiCGStab stalls. After this shift it is 1.
    """
    home = deflation.homes[jnp.argmax(deflation.lift)]
    members = deflation.lift * (deflation.homes == home)
    count = members.sum()
    return lambda z: z + members * (ratio((members * z).sum(), count) - z[home])


@jit
def solve_forward(moves: SparseChain, deflation: Deflation | None, right: Vector) -> Iterate:
    """y A = right."""

    def misfit(y: Vector) -> tuple[Vector, Array]:
        if deflation is None:
            return _measured_flow(right + y @ moves - y, abs(y) + abs(right))
        totals = deflation.vecmat(y, accurate=True)
        added = right - totals
        misfit = added + y @ moves - y
        # A home's equation holds its class's total, whose rounding can dwarf every entry of y.
        rounding = TARGET * jnp.finfo(y.dtype).eps * abs(totals)
        return _measured_flow(jnp.where(abs(misfit) <= rounding, 0, misfit), abs(y) + abs(added))

    step, rough = (_forward_step(moves, deflation, x) for x in (right.dtype, jnp.float32))
    return iterate(Equation(misfit, step, rough, most_passes(moves)), right)


@jit
def solve_distribution(
    moves: SparseChain, deflation: Deflation, restarts: Vector, guess: Vector
) -> Iterate:
    """y = (Σ y) restarts + y M, up to scale in each closed class, from a distribution `guess`."""

    def misfit(y: Vector) -> tuple[Vector, Array]:
        misfit = y.sum() * restarts + y @ moves - y
        # Rows sum to 1 only within rounding, and no correction can restore the mass so lost.
        lost, held = (deflation.matvec(deflation.vecmat(x)) for x in (misfit, y))
        return _measured_flow(misfit - y * ratio(lost, held), abs(y))

    # No sweep changes the total, so sweeps never excite the slowest mode.
    step, rough = (
        _forward_step(moves, deflation, guess.dtype),
        _forward_step(moves, None, jnp.float32),
    )
    distribution, residual = iterate(Equation(misfit, step, rough, most_passes(moves)), guess)
    # Any multiple of the answer has a small residual, so the total must be checked apart.
    return Iterate(distribution, jnp.where(abs(distribution.sum() - 1) < 0.01, residual, jnp.inf))


def _forward_step(moves: SparseChain, deflation: Deflation | None, dtype: Any) -> Linear:
    moves = moves.astype(dtype).rough()
    return lambda y: y @ moves - (0 if deflation is None else deflation.vecmat(y))


def _measured_flow(misfit: Vector, sizes: Vector) -> tuple[Vector, Array]:
    """The sum bounds the error. The maximum keeps the largest entries right, however many."""
    errors = (ratio(norm(abs(misfit)), norm(sizes)) for norm in (jnp.sum, jnp.max))
    return misfit, jnp.maximum(*errors)


def longest_stay(moves: SparseChain, like: Vector) -> Array:
    """A bound on the row sums of (I − M)⁻¹: if (I − M) t ≥ δ > 0, they are at most max t / δ."""
    steps = solve_backward(moves, None, jnp.ones_like(like)).solution
    margin = (steps - moves @ steps).min() - 4 * jnp.finfo(like.dtype).eps * abs(steps).max()
    return jnp.where(margin > 0, steps.max() / margin, jnp.inf)


def estimated_condition(moves: SparseChain, deflation: Deflation, probe: Vector) -> Array:
    """An estimate of the largest row sum of A⁻¹, by two steps of inverse iteration.

    A small residual proves nothing on a nearly split chain. But a `scattered` probe has a part of
    about 1/√S in every slow mode, so solving for it to well below that brings it out.
    """

    def step(probe: Vector, _: None) -> tuple[Vector, Array]:
        solve = solve_backward(moves, deflation, probe)
        size = abs(solve.solution).max() * nan_unless(solve.converged, probe.dtype)
        return solve.solution / size, jnp.where(solve.converged, size, jnp.inf)

    return 2 * lax.scan(step, probe, length=2)[1].max()


def linear_solves(moves: SparseRows, deflation: Deflation | None) -> tuple[Linear, Linear]:
    """A⁻¹x and x A⁻¹, with derivatives. A solve that does not converge gives NaN."""
    frozen = (for_iteration(lax.stop_gradient(moves)), lax.stop_gradient(deflation))

    def converged(solve: Callable[..., Iterate], _: Any, right: Vector) -> Vector:
        found = solve(*frozen, right)
        return found.solution * nan_unless(found.converged, right.dtype)

    backward, forward = (partial(converged, solve) for solve in (solve_backward, solve_forward))

    def product(x: Vector) -> Vector:
        return x - backward_step(moves, deflation, x.dtype)(x)

    def left_product(y: Vector) -> Vector:
        return jax.linear_transpose(product, y)(y)[0]

    return (
        lambda right: lax.custom_linear_solve(product, right, backward, forward),
        lambda right: lax.custom_linear_solve(left_product, right, forward, backward),
    )


def sparse_resolvent(
    moves: SparseRows, one_minus_gamma: Array, deflation: Any, stopped: Any
) -> Resolvent:
    """`deflation` has one home under a discount, one for each class without, or is None."""
    inverse, transposed = linear_solves(moves, deflation)

    def solve(right: Unknowns) -> Unknowns:
        rewards = right.relative.values
        if deflation is None:
            return Unknowns(Potential(inverse(jnp.where(stopped, 0, rewards))))
        if right.gain is not None:
            gain = inverse(deflation.matvec(inverse(rewards))) + inverse(right.gain.values)
            return Unknowns(Potential(inverse(rewards - gain)), Potential(gain))
        home = deflation.homes
        gain = inverse(rewards)[home]
        # The two right sides differ by a constant.
        level = (gain + right.values[home] - rewards[home]) / one_minus_gamma
        relative = inverse(rewards - gain)
        return Unknowns(Potential(relative), values=level + relative)

    def solve_transposed(start: Vector, like: Unknowns) -> tuple[Vector, ...]:
        visits = transposed(start)
        if deflation is None:
            return (jnp.where(stopped, 0, visits),)
        if like.gain is not None:
            return transposed(deflation.vecmat(visits)), (1 - deflation.lift) * visits
        # The slowest mode is 1 / (1 − γ) times the rest, so it gets a solve of its own.
        slowest = transposed(jnp.where(iota(start) == deflation.homes, deflation.lift, 0))
        return (visits + slowest / one_minus_gamma,)

    return Resolvent(Potential, solve, solve_transposed)

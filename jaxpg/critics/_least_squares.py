"""Weighted least squares for the solution of least norm, where the rank is unknown."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxpg._xla.batching import any_member
from jaxpg._xla.products import matmul, ratio
from jaxpg._xla.tangents import nan_unless, with_tangent_of
from jaxpg.critics._fitted import probe

Linear = Callable[[Array], Array]

MOST_ITERATIONS = 10_000


def solve_by_rows(
    rows: Float[Array, "n p"],
    targets: Float[Array, " n"],
    log_weights: Float[Array, " n"],
    negligible: Float[Array, " n"],
) -> tuple[Float[Array, " p"], Array]:
    """The shortest x that minimises Σ weights (rows·x − targets)², and the rank that it took.

    Rows are made orthogonal, the heaviest first. A row depends on the earlier ones once its
    length falls to `negligible`, which takes no account of its weight. So a light row still
    settles a direction that no heavy row touches, where a pseudo-inverse would cut it off.
    """
    count, eps = min(rows.shape), jnp.finfo(rows.dtype).eps
    rounding = negligible * eps**0.25

    def take_row(carry: tuple[Array, Array], index: Array) -> tuple[tuple, tuple]:
        rest, basis = carry
        lengths = jnp.sqrt(jnp.square(lax.stop_gradient(rest)).sum(1))
        independent, sizes = lengths > negligible, log_weights + 2 * jnp.log(lengths)
        pivot = jnp.argmax(jnp.where(independent, sizes, -jnp.inf))
        found = independent[pivot]
        row = jnp.where(found, rest[pivot], 0)
        row -= matmul(matmul(basis, row), basis)
        length = jnp.sqrt(jnp.where(found, jnp.square(row).sum(), 1))
        unit = row / length
        # What is left of a dependent row still counts, since the solution may be long. But if it
        # is mere rounding, or far outweighs the pivot, it must not drown out a lighter row.
        harmless = (lengths > rounding) & (sizes <= sizes[pivot] - jnp.log(eps) / 2)
        kept = found & (harmless | (log_weights <= log_weights[pivot]))
        column = jnp.where(kept, matmul(rest, unit), 0)
        # This direction's normal equation, scaled by its pivot so that nothing underflows.
        equation = jnp.exp(jnp.where(kept, log_weights - log_weights[pivot], 0)) * column
        rest -= column[:, None] * unit
        return (rest, basis.at[index].set(unit)), (column, equation / length**2, ~found)

    start = (rows, jnp.zeros((count, rows.shape[1]), rows.dtype))
    (_, basis), (columns, equations, dependent) = lax.scan(take_row, start, jnp.arange(count))
    inverse = _invert(matmul(equations, columns.T) + jnp.diag(dependent))
    solution = matmul(inverse, matmul(equations, targets))
    # Normal equations square the condition number; one correction wins those digits back.
    solution += matmul(inverse, matmul(equations, targets - matmul(solution, columns)))
    return matmul(solution, basis), count - dependent.sum()


def least_rank(rows: Float[Array, "n p"], noise: Float[Array, " p"]) -> Array:
    """How many rows are independent by more than errors of this size in each column explain."""
    zeros = jnp.zeros_like(rows[:, 0])
    return solve_by_rows(ratio(rows, noise), zeros, zeros, zeros + 8 * noise.size**0.5)[1]


def _invert(matrix: Float[Array, "n n"]) -> Array:
    """Gauss–Jordan elimination. A positive definite matrix with scaled rows needs no pivoting."""
    numbers = jnp.arange(len(matrix))

    def step(index: Array, work: Array) -> Array:
        own = numbers == index
        row = jnp.where(own, 1, work[index]) / work[index, index]
        return jnp.where(own[:, None], row, jnp.where(own, 0, work) - work[:, index, None] * row)

    return lax.fori_loop(0, len(matrix), step, matrix)


def solve_by_products(
    product: Linear, like: Float[Array, " p"], targets: Array, log_weights: Array, strict: bool
) -> Float[Array, " p"]:
    """The same problem by conjugate gradients, from `product(x)` = rows·x, or NaN if they fail.

    The iteration cannot see a direction that only very light rows settle, and nor can its residual.
    So it must also recover a known shift of the solution, in every row whatever its weight.
    If `strict`, they also fail where a direction moves the rows too little to be found.
    """
    transposed = jax.vjp(product, like)[1]
    limit = min(20 * min(like.size, targets.size), MOST_ITERATIONS)
    tolerance = 8 * jnp.finfo(like.dtype).eps ** 0.5

    def normal(weights: Array, x: Array) -> Array:
        return transposed(weights * product(x))[0]

    def fit(weights: Array, targets: Array) -> Array:
        right_side = lax.stop_gradient(transposed(weights * targets)[0])
        return _conjugate_gradients(
            lambda x: lax.stop_gradient(normal(weights, x)), right_side, limit
        )

    shift = lax.stop_gradient(product(probe(like)))
    movable = shift != 0

    def typical(table: Array) -> Array:
        return abs(table * movable).sum() / jnp.maximum(movable.sum(dtype=like.dtype), 1)

    def reproduces(x: Array, wanted: Array) -> Array:
        return abs(product(x) - wanted).max() <= tolerance * typical(wanted)

    # Rows that can fit any targets do so whatever their weights, and even weights converge best.
    even, arbitrary = jnp.ones_like(targets), probe(targets, 1) * movable
    flexible = reproduces(fit(even, arbitrary), arbitrary)
    log_weights = jnp.where(movable & ~flexible, log_weights, log_weights.min())
    weights = jnp.exp(log_weights - lax.stop_gradient(log_weights.max()))
    shift = ratio(shift, typical(shift)) * jnp.where(typical(targets) > 0, typical(targets), 1)
    solution, shifted = jax.vmap(partial(fit, weights))(jnp.stack([targets, targets + shift]))

    matrix = partial(normal, weights)
    solve = partial(_conjugate_gradients, matrix, limit=limit)
    # As N y, where N² y = b, the solution stays in the range of N when that range moves.
    potential = lax.custom_linear_solve(
        lambda y: matrix(matrix(y)),
        transposed(weights * targets)[0],
        lambda _, right_side: solve(solve(right_side)),
        symmetric=True,
    )
    trusted = reproduces(shifted - solution, shift)

    def is_resolved() -> Array:
        # What a fit cannot recover must move no row, and a second fit must find nothing more in it.
        image = product(probe(like))
        lost = probe(like) - fit(even, image)
        found = fit(even, product(lost))
        rounding = 64 * jnp.finfo(like.dtype).eps * typical(image) * (abs(lost).max() + 0.01)
        still = abs(product(lost - found)).max() <= rounding
        return flexible | (still & (jnp.linalg.norm(found) < 0.05))

    if strict:
        trusted &= lax.cond(any_member(~flexible), is_resolved, lambda: jnp.array(True))
    return with_tangent_of(solution, matrix(potential)) * nan_unless(trusted, like.dtype)


def _conjugate_gradients(matrix: Linear, right_side: Array, limit: int) -> Array:
    """The iterate with the least residual: on a singular matrix, rounding spoils later ones."""
    limits = jnp.finfo(right_side.dtype)
    scale = jnp.maximum(abs(right_side).max(), limits.tiny)
    first = right_side / scale
    size = jnp.square(first).sum()

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, square, best, least, count = state
        image = matrix(direction)
        length = square / (direction * image).sum()
        x, residual = x + length * direction, residual - length * image
        new = jnp.square(residual).sum()
        best, least = jnp.where(new < least, x, best), jnp.where(new < least, new, least)
        return x, residual, residual + new / square * direction, new, best, least, count + 1

    def unfinished(state: tuple[Array, ...]) -> Array:
        *_, square, _, least, count = state
        improving = (square * limits.eps < least) & (count < limit)
        return improving & (least > (4 * limits.eps) ** 2 * size)

    zeros = jnp.zeros_like(first)
    start: tuple[Array, ...] = (zeros, first, first, size, zeros, size, jnp.zeros((), int))
    return lax.while_loop(unfinished, step, start)[4] * scale

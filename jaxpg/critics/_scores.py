"""A policy's scores ∇log π, and the least-squares fit of a table by them.

Where π has underflowed, so has ∇π, and the score is lost. But a softmax of logits that are linear
in the parameters has the same scores everywhere, up to a constant per state, so they can be read
at parameters of zero. Such a policy is known by how it behaves, however it is written.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxpg._xla.batching import any_member
from jaxpg._xla.tangents import nan_unless
from jaxpg.critics._least_squares import least_rank, solve_by_products, solve_by_rows
from jaxpg.critics._regression import centred, probe

Flat = Float[Array, " p"]
FlatPolicy = Callable[[Flat], Array]

# The matrix of scores is formed if it has at most so many entries, and takes at most so much work.
MOST_ENTRIES = 1 << 24
MOST_WORK = 1 << 31


class Support(NamedTuple):
    """The actions whose probability is positive, if only in exact arithmetic."""

    possible: Array
    log_pi: Array  # conditioned on the allowed actions, and 0 where not possible
    log_linear: Array
    recovered: Array  # whether some of them have underflowed, so that scores must be read at zero


def scores(policy: FlatPolicy, point: Flat, possible: Array) -> Callable[[Flat], Array]:
    """v ↦ v·∇log π at `point`, up to a constant per state."""
    table, push_forward = jax.linearize(policy, point)
    return lambda v: jnp.where(possible, push_forward(v), 0) / jnp.where(possible, table, 1)


def log_conditioned(logits: Array, possible: Array) -> Array:
    logits = jnp.where(possible, logits, jnp.finfo(logits.dtype).min / 2)
    return jnp.where(possible, jax.nn.log_softmax(logits), 0)


def find_support(policy: FlatPolicy, point: Flat, live: Array) -> Support:
    limits = jnp.finfo(point.dtype)
    small, origin = limits.tiny**0.5, jnp.zeros_like(point)
    table, at_origin = policy(point), policy(origin)
    open_at_origin = live & (at_origin > small)
    slopes = scores(policy, origin, open_at_origin)

    def logs(table: Array, kept: Array) -> Array:
        return jnp.log(jnp.where(kept, table, 1))

    def predicted(point: Flat) -> Array:
        return log_conditioned(logs(at_origin, open_at_origin) + slopes(point), open_at_origin)

    def agrees(point: Flat, table: Array) -> Array:
        seen, guess = live & (table > small), predicted(point)
        slack = limits.eps**0.5 * (1 + abs(guess).max(-1, keepdims=True))
        mass = jnp.where(live, table, 0).sum(-1, keepdims=True)
        observed = logs(jnp.maximum(table, small) / mass, live)
        close = open_at_origin & (abs(observed - guess) <= slack)
        return jnp.where(seen, close, ~open_at_origin | (guess <= observed + slack)).all()

    elsewhere = probe(point)
    log_linear = agrees(point, table) & agrees(elsewhere, policy(elsewhere))
    seen = live & (table > small)
    recovered = log_linear & (open_at_origin & ~seen).any()
    observed = log_conditioned(logs(table, seen), seen)
    log_pi = jnp.where(seen, observed, predicted(jnp.where(recovered, point, 0)))
    possible = jnp.where(recovered, open_at_origin, seen)
    return Support(possible, jnp.where(possible, log_pi, 0), log_linear, recovered)


def evenly_centred(table: Array, used: Array) -> Array:
    """`table` less each state's plain mean over the `used` actions, and 0 at the others."""
    table = jnp.where(used, table, 0)
    count = jnp.maximum(used.sum(-1, keepdims=True, dtype=table.dtype), 1)
    return jnp.where(used, table - table.sum(-1, keepdims=True) / count, 0)


def fit_scores(
    policy: FlatPolicy,
    point: Flat,
    support: Support,
    used: Array,
    log_visits: Array,
    targets: Array,
    valid: Array,
    strict: bool,
) -> tuple[Flat, Array]:
    """The shortest w whose w·∇log π best fits `targets` at the `used` actions, and that table.

    A direction that the dtype cannot resolve gives NaN if `strict`, and is otherwise left out.
    """
    slopes = scores(policy, jnp.where(support.recovered, 0, point), support.possible)
    pi = jnp.where(support.possible, jnp.exp(support.log_pi), 0)

    def transposed(table: Array) -> Flat:
        return jax.vjp(slopes, point)[1](evenly_centred(table, used))[0]

    # A tabular softmax fits any table exactly, whatever the weights, and its scores are orthogonal.
    test = evenly_centred(probe(targets), used)
    image = evenly_centred(slopes(transposed(test)), used)
    scale = (image * test).sum() / jnp.maximum((test * test).sum(), jnp.finfo(test.dtype).tiny)
    mismatch = abs(image - scale * test) <= 256 * jnp.finfo(test.dtype).eps * scale
    tabular = support.log_linear & mismatch.all()
    log_weights = log_visits[..., None] + support.log_pi
    weights = lax.cond(
        any_member(valid & ~tabular),
        lambda: _fit_any(slopes, point, pi, used, log_weights, targets, strict),
        lambda: transposed(targets) / jnp.where(scale > 0, scale, 1),
    )
    return weights, jnp.where(support.possible, centred(slopes(weights), pi), 0)


def _fit_any(
    slopes: Callable[[Flat], Array],
    like: Flat,
    pi: Array,
    used: Array,
    log_weights: Array,
    targets: Array,
    strict: bool,
) -> Flat:
    likeliest = jnp.arange(pi.shape[-1]) == jnp.argmax(pi, -1, keepdims=True)
    kept = used & ~likeliest

    def of_likeliest(table: Array) -> Array:
        return jnp.where(likeliest, table, 0).sum(-1, keepdims=True)

    def contrasts(table: Array) -> Array:
        """Rows whose squares sum, under π, to the variance of `table`.

        The likeliest action gets none: it would have the most weight, and be mostly rounding.
        """
        gaps = table - of_likeliest(table)
        shrink = 1 + jnp.sqrt(of_likeliest(jnp.where(used, pi, 1)))
        return jnp.where(kept, gaps - (pi * gaps).sum(-1, keepdims=True) / shrink, 0).ravel()

    log_weights = jnp.where(kept, log_weights, jnp.finfo(pi.dtype).min / 2).ravel()
    entries = pi.size * like.size
    if entries > MOST_ENTRIES or entries * min(pi.size, like.size) > MOST_WORK:
        return solve_by_products(
            lambda v: contrasts(slopes(v)), like, contrasts(targets), log_weights, strict
        )
    jacobian = jax.jacfwd if like.size < pi.size else jax.jacrev
    matrix = jacobian(slopes)(like)
    lengths = jnp.sqrt(jnp.square(lax.stop_gradient(matrix)).sum(-1))
    # A score that is nothing but rounding is small beside those of other states.
    typical = (pi * lengths * used).sum() / jnp.maximum(used.any(-1).sum(dtype=pi.dtype), 1)
    eps = jnp.finfo(pi.dtype).eps
    negligible = eps**0.5 * (lengths + of_likeliest(lengths) + typical) / 2
    rows = jax.vmap(contrasts, -1, -1)(matrix)
    weights, rank = solve_by_rows(rows, contrasts(targets), log_weights, negligible.ravel())
    if not strict:
        return weights

    def is_resolved() -> Array:
        # The scores are linear, so these differ from `matrix` only by rounding.
        again = [jacobian(lambda v, c=c: slopes(c * v) / c)(like) for c in (0.7, 1.1, 1.3)]
        # The score of an action that is all but certain may be nothing else.
        errors = jnp.where(pi > 1 - 4 * eps, 1, eps)[..., None] * abs(matrix)
        errors += sum(abs(other - matrix) for other in again) / 2
        noise = (errors * used[..., None]).reshape(-1, like.size).max(0)
        return least_rank(*lax.stop_gradient((rows, noise))) <= rank

    singular = any_member(rank < jnp.minimum(kept.sum(), like.size))
    return weights * nan_unless(lax.cond(singular, is_resolved, lambda: jnp.array(True)), pi.dtype)

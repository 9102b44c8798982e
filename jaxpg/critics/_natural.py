"""The compatible critic, whose weights are the natural gradient: a fit by the scores ∇log π.

Where π has underflowed, so has ∇π, and the score is lost. But a softmax of logits that are linear
in the parameters has the same scores everywhere, up to a constant per state, so they can be read
at parameters of zero. Such a policy is known by how it behaves, however it is written.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxpg._xla.batching import any_member
from jaxpg._xla.tangents import nan_unless
from jaxpg._xla.tracing import bounded_jit
from jaxpg.bellman._criterion import Criterion
from jaxpg.critics._descent import tree_nan_unless
from jaxpg.critics._fitted import (
    Critic,
    centred,
    decision_weights,
    mean_square,
    probe,
    reached,
    regression,
    stationarity,
)
from jaxpg.critics._least_squares import least_rank, solve_by_products, solve_by_rows
from jaxpg.evaluation._evaluate import Analysis, analyse
from jaxpg.models._model import Model
from jaxpg.theorem._gradients import Params, Policy, current_policy, table_weights

Flat = Float[Array, " p"]
FlatPolicy = Callable[[Flat], Array]

# The matrix of scores is formed if it has at most so many entries, and takes at most so much work.
MOST_ENTRIES = 1 << 24
MOST_WORK = 1 << 31


def compatible_critic(mdp: Model, policy: Policy, params: Params, criterion: Criterion) -> Critic:
    """f_w(s, a) = w·∇log π(s, a), with the shortest w that minimises Σ d π (Q − f_w)².

    Its error is orthogonal to the scores, so Σ d ∇π f_w is the exact gradient (Sutton, McAllester,
    Singh and Mansour, 2000, theorem 2). `ok` is false unless that holds. It averages to zero under
    π, so it estimates the advantages, and `error` is measured against them.

    >>> mdp = MDP([[[1.0], [1.0]]], [[0.0, 1.0]])
    >>> compatible_critic(mdp, jax.nn.softmax, jnp.zeros((1, 2)), Discounted(0.75)).values.tolist()
    [[-0.5, 0.5]]
    """
    current, params, table = current_policy(mdp, policy, params, criterion)
    return _compatible(mdp, current, params, criterion, table)


def natural_gradient(mdp: Model, policy: Policy, params: Params, criterion: Criterion) -> Params:
    """F⁺∇ρ, where F = Σ d π ∇log π ∇log πᵀ. It is `compatible_critic(...).weights`.

    F may be singular, and is never formed. If it is nearly singular, so that the dtype cannot give
    the answer, the result is NaN. For a tabular softmax, the result is the advantages less
    their plain mean in each state, even where d or π has underflowed.

    >>> mdp = MDP([[[1.0], [1.0]]], [[0.0, 1.0]])
    >>> natural_gradient(mdp, jax.nn.softmax, jnp.array([[999.0, 0.0]]), Average()).tolist()
    [[-0.5, 0.5]]
    """
    return compatible_critic(mdp, policy, params, criterion).weights


@bounded_jit()
def _compatible(
    mdp: Model, policy: Partial, params: Params, criterion: Criterion, table: Array
) -> Critic:
    return fit_compatible(mdp, policy, params, analyse(mdp, table, criterion))


def fit_compatible(
    mdp: Model, policy: Partial, params: Params, analysis: Analysis, strict: bool = True
) -> Critic:
    table, pull_back = jax.vjp(policy, params)
    live, valid = analysis.problem.live, analysis.has_gradient
    visits, targets = regression(analysis)
    if closed_form := policy.func is jax.nn.softmax:
        possible = live & (params > -jnp.inf)
        used, _, goal = _pose(mdp, analysis, possible, _log_conditioned(params, possible))
        weights = _evenly_centred(goal, used).astype(params.dtype)
        pi = analysis.problem.pi
        pi = pi[0] if pi.ndim > table.ndim else pi
        values = jnp.where(possible, centred(weights, pi), 0)
    else:
        weights, values = _fit_flat(mdp, policy, params, analysis, table, strict)

    def gradient(by_action: Array) -> Params:
        return pull_back(table_weights(analysis, by_action, table).astype(table.dtype))[0]

    errors = targets - values
    residual = stationarity(gradient, visits[..., None] * errors, visits[..., None] * targets)
    eps = max(jnp.finfo(leaf.dtype).eps for leaf in jax.tree.leaves((params, table, targets)))
    ok = valid if closed_form else valid & (residual <= 8 * eps**0.5)
    error = jnp.sqrt(mean_square(decision_weights(analysis, visits), errors))
    weights, values, residual, error = tree_nan_unless((weights, values, residual, error), ok)
    return Critic(weights, values, residual, ok, error)


def _fit_flat(
    mdp: Model, policy: Policy, params: Params, analysis: Analysis, table: Array, strict: bool
) -> tuple[Params, Array]:
    """The fit for any policy, on one vector of parameters in the least precise of their dtypes.

    A direction that the dtype cannot resolve gives NaN if `strict`, and is otherwise left out.
    """
    flat, unravel = ravel_pytree(params)
    double = all(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves((params, table)))
    point = flat.astype(jnp.float64 if double else jnp.float32)

    def flat_policy(point: Array) -> Array:
        return policy(unravel(point.astype(flat.dtype))).astype(point.dtype)

    support = _find_support(flat_policy, point, analysis.problem.live)
    used, *numbers = _pose(mdp, analysis, support.possible, support.log_pi)
    log_visits, targets = (array.astype(point.dtype) for array in numbers)
    slopes = _scores(flat_policy, jnp.where(support.recovered, 0, point), support.possible)
    pi = jnp.where(support.possible, jnp.exp(support.log_pi), 0)

    def transposed(table: Array) -> Flat:
        return jax.vjp(slopes, point)[1](_evenly_centred(table, used))[0]

    # A tabular softmax fits any table exactly, whatever the weights, and its scores are orthogonal.
    test = _evenly_centred(probe(targets), used)
    image = _evenly_centred(slopes(transposed(test)), used)
    scale = (image * test).sum() / jnp.maximum((test * test).sum(), jnp.finfo(test.dtype).tiny)
    matches = abs(image - scale * test) <= 256 * jnp.finfo(test.dtype).eps * scale
    tabular = support.log_linear & matches.all()
    log_weights = log_visits[..., None] + support.log_pi
    weights = lax.cond(
        any_member(analysis.has_gradient & ~tabular),
        lambda: _fit_any(slopes, point, pi, used, log_weights, targets, strict),
        lambda: transposed(targets) / jnp.where(scale > 0, scale, 1),
    )
    values = jnp.where(support.possible, centred(slopes(weights), pi), 0)
    return unravel(weights.astype(flat.dtype)), values.astype(analysis.result.advantages.dtype)


def _pose(
    mdp: Model, analysis: Analysis, possible: Array, log_pi: Array
) -> tuple[Array, Array, Array]:
    """The decisions that have weight, log d and the targets, in the shape of the policy's table."""
    visits, targets = regression(analysis)
    problem, tiny = analysis.problem, jnp.finfo(visits.dtype).tiny
    if problem.temperature is not None:
        # The advantages hold −τ log π only as far down as π can go.
        targets -= problem.temperature * jnp.where(
            possible & (problem.pi < tiny), log_pi - jnp.log(tiny), 0
        )
    states = reached(mdp, analysis, visits, possible)
    log_visits = jnp.log(jnp.where(visits > tiny, visits, tiny))
    if possible.ndim < targets.ndim:
        # One table serves every time, so it is fitted to their average.
        log_visits = jnp.where(states, log_visits, 4 * jnp.log(tiny))
        targets = (jax.nn.softmax(log_visits, 0)[..., None] * targets).sum(0)
        states, log_visits = states.any(0), jax.nn.logsumexp(log_visits, 0)
    return states[..., None] & possible, log_visits, targets


class Support(NamedTuple):
    """The actions whose probability is positive, if only in exact arithmetic."""

    possible: Array
    log_pi: Array  # conditioned on the allowed actions, and 0 where not possible
    log_linear: Array
    recovered: Array  # whether some of them have underflowed, so that scores must be read at zero


def _scores(policy: FlatPolicy, point: Flat, possible: Array) -> Callable[[Flat], Array]:
    """v ↦ v·∇log π at `point`, up to a constant per state."""
    table, push_forward = jax.linearize(policy, point)
    return lambda v: jnp.where(possible, push_forward(v), 0) / jnp.where(possible, table, 1)


def _log_conditioned(logits: Array, possible: Array) -> Array:
    logits = jnp.where(possible, logits, jnp.finfo(logits.dtype).min / 2)
    return jnp.where(possible, jax.nn.log_softmax(logits), 0)


def _find_support(policy: FlatPolicy, point: Flat, live: Array) -> Support:
    limits = jnp.finfo(point.dtype)
    small, origin = limits.tiny**0.5, jnp.zeros_like(point)
    table, at_origin = policy(point), policy(origin)
    open_at_origin = live & (at_origin > small)
    slopes = _scores(policy, origin, open_at_origin)

    def logs(table: Array, kept: Array) -> Array:
        return jnp.log(jnp.where(kept, table, 1))

    def predicted(point: Flat) -> Array:
        return _log_conditioned(logs(at_origin, open_at_origin) + slopes(point), open_at_origin)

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
    observed = _log_conditioned(logs(table, seen), seen)
    log_pi = jnp.where(seen, observed, predicted(jnp.where(recovered, point, 0)))
    possible = jnp.where(recovered, open_at_origin, seen)
    return Support(possible, jnp.where(possible, log_pi, 0), log_linear, recovered)


def _evenly_centred(table: Array, used: Array) -> Array:
    """`table` less each state's plain mean over the `used` actions, and 0 at the others."""
    table = jnp.where(used, table, 0)
    count = jnp.maximum(used.sum(-1, keepdims=True, dtype=table.dtype), 1)
    return jnp.where(used, table - table.sum(-1, keepdims=True) / count, 0)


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

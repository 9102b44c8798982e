"""What a critic is fitted to, with what weights, and how well it fits."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxpg._display import readable
from jaxpg._xla.batching import any_member
from jaxpg._xla.products import ratio
from jaxpg.evaluation._evaluate import Analysis
from jaxpg.models._model import Model
from jaxpg.theorem._gradients import Params


@readable
class Critic(NamedTuple):
    """A function f_w(s, a), fitted by least squares under d·π.

    Attributes:
        weights: w.
        values: f_w `[S, A]`, and 0 at forbidden actions and terminal states. It has a time axis
            if the function that was fitted has one.
        residual: Σ d π (Q − f_w) ∇f_w, which is 0 at the best fit, over the size of its terms.
        ok: false, with NaN results, if the input is invalid or the answer cannot be trusted.
        error: the root mean square, under d·π, of what the critic leaves unexplained.
    """

    weights: Params
    values: Array
    residual: Array
    ok: Array
    error: Array


def regression(analysis: Analysis) -> tuple[Array, Array]:
    """The weight of each state, and targets such that ∇ρ = Σ weight ∇π target.

    These are d and the advantages. Under `Average` with several closed classes, a transient state
    has d = 0 but decides which class is reached: it counts by its expected visits, and its target
    is each action's effect on the gain.
    """
    (visits, targets), *others = analysis.result.gradient_terms()
    for weights, table in others:
        visits = jnp.where(weights > 0, weights, visits)
        targets = jnp.where(weights[:, None] > 0, table, targets)
    return visits, jnp.where(analysis.problem.live, targets, 0)


def centred(table: Array, pi: Array) -> Array:
    """`table` less its average under `pi`, accurate even for an action that is nearly certain."""
    table -= jnp.take_along_axis(table, jnp.argmax(pi, -1, keepdims=True), -1)
    return table - (pi * table).sum(-1, keepdims=True)


def reached(mdp: Model, analysis: Analysis, visits: Array, possible: Array) -> Array:
    """Where `visits` would be positive but for underflow, if just the `possible` actions occur."""
    mdp = lax.stop_gradient(mdp)
    seen = (visits > 0) | mdp.terminal

    def successors(states: Array, actions: Array) -> Array:
        flags, pull_back = jax.vjp(mdp.expectation, jnp.zeros_like(mdp.initial))
        (inflow,) = pull_back((states[:, None] & actions).astype(flags.dtype))
        return (inflow > 0) & (analysis.problem.gamma > 0)

    def advance(entered: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return successors(entered | now[0], now[1]), entered | now[0]

    def widen(state: tuple[Array, Array]) -> tuple[Array, Array]:
        wider = state[0] | successors(state[0], possible)
        return wider, (wider != state[0]).any()

    def search() -> Array:
        if seen.ndim == 1:
            return lax.while_loop(lambda state: state[1], widen, (seen, jnp.array(True)))[0]
        by_time = jnp.broadcast_to(possible, (*seen.shape, mdp.num_actions))
        return lax.scan(advance, seen[0], (seen, by_time))[1]

    return lax.cond(any_member(~seen.all()), search, lambda: seen)


def probe(like: Array, seed: int = 0) -> Array:
    """Fixed Gaussian numbers, to test a linear map on."""
    return jnp.asarray(np.random.default_rng(seed).standard_normal(like.shape), like.dtype)


def stationarity(pull_back: Callable[[Array], Params], errors: Array, targets: Array) -> Array:
    """The gradient that `errors` give, over those of `targets` as they are and with random signs.

    The random signs keep the scale from vanishing where the terms of the gradient cancel.
    """
    errors, targets = lax.stop_gradient((errors, targets))
    tables = jnp.stack([errors, targets, targets * probe(targets), targets * probe(targets, 1)])
    images = jax.vmap(lambda table: ravel_pytree(pull_back(table))[0])(tables)
    sizes = jnp.where(jnp.isnan(images), jnp.inf, abs(images)).max(1, initial=0)
    limits = jnp.finfo(sizes.dtype)
    underflow = abs(targets).max().astype(sizes.dtype) * limits.tiny**0.5 / limits.eps
    return lax.stop_gradient(ratio(sizes[0], sizes[1:].max() + underflow))


def decision_weights(analysis: Analysis, visits: Array) -> Array:
    """d·π, and 0 at forbidden actions and terminal states."""
    return visits[..., None] * analysis.problem.pi * analysis.problem.live


def mean_square(weights: Array, errors: Array) -> Array:
    return ratio((weights * jnp.square(errors)).sum(), weights.sum())

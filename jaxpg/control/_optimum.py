"""The optimum under `Discounted`, `Average` and `Total`, with a check of its ties.

An advantage below rounding counts as a tie, yet it may repeat until it is most of the value. So
the most that ties could hide is bounded. Where that is too much, a float32 search is done again in
float64, and a float64 search is refused. Not differentiable.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxpg.control._greedy import decisions, look_ahead, relative_returns
from jaxpg.control._policy_iteration import TIE, Search, Start, iterate
from jaxpg.control._sweeps import approach_optimum
from jaxpg.control._total import gain_from_ties, start_total, total_gap
from jaxpg.evaluation._criteria import Average, Criterion, Discounted, Total
from jaxpg.evaluation._problem import Problem, Solved, Table, prepare
from jaxpg.evaluation._widened import widened
from jaxpg.linalg._batching import in_chunks, redo_where
from jaxpg.linalg._grounded import Vector

LARGEST_LOSS = 1e-3  # that ties may hide, as a share of the values


class Optimum(NamedTuple):
    solved: Solved
    pi: Table  # the policy that was evaluated
    log_policy: Table
    steps: Array
    gap: Array


def stationary_optimum(kind: type[Criterion], given: Problem, widen: bool | None) -> Optimum:
    """`widen` says whether to search in float64. With None, that is decided when it runs."""
    first, exists = _start(kind, prepare(given)[0])
    search = partial(_search, kind, float(jnp.finfo(given.rewards.dtype).eps))
    best = widened(search, given, first) if widen else search(given, first)
    if widen is None and given.rewards.dtype != jnp.float64:
        again, nbytes = partial(widened, search), 2 * given.transitions.nbytes
        best = redo_where(exists & ~best.solved.ok, again, (given, first), best, nbytes)
    ok = best.solved.ok & exists & jnp.isfinite(best.solved.values).all()
    return best._replace(solved=best.solved._replace(ok=ok))


def _start(kind: type[Criterion], problem: Problem) -> tuple[Start, Array]:
    """Where policy iteration starts, and whether there is an optimum to find."""
    if kind is Total:
        return start_total(problem)
    if problem.is_sparse:
        log_policy, guess = in_chunks(approach_optimum, problem.transitions.nbytes)(problem)
    else:
        log_policy, guess = look_ahead(problem, *_sweeps(*problem.rewards.shape)), None
    return Start(log_policy, decisions(problem), guess), jnp.array(True)


def _sweeps(states: int, actions: int) -> tuple[int, int]:
    """Sweeps of value iteration before the first evaluation, and the most to add.

    Each costs a fraction of one, and on models that mix fast these leave most members of a batch
    with nothing to improve. Larger models of that kind mix faster.
    """
    # An elimination costs about as much as S / 4A sweeps.
    extra = states // (2 * actions) if states > 32 else 0
    return 4 if states <= 8 else 3 if states <= 32 else 2, extra


def _search(kind: type[Criterion], given_eps: float, given: Problem, first: Start) -> Optimum:
    search = iterate(kind, given, first)
    pi, solved, progress = search
    problem = prepare(given._replace(pi=pi))[0]
    worth = jnp.where(problem.terminal, 0, solved.rate if kind is Average else solved.values)
    sizes = abs(worth) + problem.average(abs(problem.rewards))
    sizes += 0 if problem.temperature is None else problem.temperature
    allowed = LARGEST_LOSS * sizes.max()
    if kind is Total:
        hidden, slowest = total_gap(problem, search, first.choices)
        gap = jnp.where(problem.initial > 0, problem.initial * hidden, 0).sum()
        if worth.dtype == jnp.float64:
            trial, nbytes = (problem, solved.values, slowest, hidden), problem.transitions.nbytes
            hidden = redo_where(hidden.max() > allowed, gain_from_ties, trial, hidden, nbytes)
    else:
        gap, hidden = _repeated_shortfall(kind, problem, search)

    ok = solved.ok & ~progress.improvable & (hidden <= allowed).all()
    if worth.dtype != jnp.float64 and not problem.is_sparse:
        # With float64 to fall back on, no state's huge value need excuse a loss in another.
        ok &= (hidden <= LARGEST_LOSS * (sizes + (problem.initial * sizes).sum())).all()
        if kind is Average:
            # Nor need rounding hide whether another action leads to better closed classes.
            unclear = abs(solved.gain_advantages) < _gain_doubt(solved)
            ok &= ~(problem.live & (pi < 1) & unclear).any()
    solved = solved._replace(objective=(problem.initial * worth).sum(), ok=ok)
    # γ and τ were rounded when they were given.
    return Optimum(solved, pi, progress.log_policy, progress.steps, gap + given_eps * sizes.max())


def _repeated_shortfall(
    kind: type[Criterion], problem: Problem, search: Search
) -> tuple[Array, Vector]:
    """The most that any policy can gain, and each state's bound on that if its choice is close.

    No policy gains more than the largest shortfall at each step that it takes.
    """
    solved, steps = search.solved, 1 / problem.complement if kind is Discounted else 1
    doubt = TIE * jnp.finfo(solved.noise.dtype).eps * solved.noise
    gains = steps * (abs(search.progress.shortfall) + doubt)
    close = (problem.pi > 0) | (relative_returns(problem, solved) >= -doubt[:, None])
    if kind is Average:
        close &= (problem.pi > 0) | (solved.gain_advantages >= -_gain_doubt(solved))
    return gains.max(), jnp.where((problem.live & close).sum(1) > 1, gains, 0)


def _gain_doubt(solved: Solved) -> Table:
    return TIE * jnp.finfo(solved.gain_noise.dtype).eps * solved.gain_noise

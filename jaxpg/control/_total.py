"""Where policy iteration under `Total` must start, found from the model's graph.

From a policy that ends its episodes, and that stays in a free loop wherever there is one, strict
improvement reaches the optimum. States worth ±inf are settled here and take no part in that.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxpg.control._greedy import Choices, best_response, decisions, relative_returns
from jaxpg.control._policy_iteration import Search, Start, iterate
from jaxpg.control._sweeps import approach_optimum
from jaxpg.evaluation._criteria import Average, Total
from jaxpg.evaluation._problem import Problem, Table
from jaxpg.evaluation._stationary import solve_frozen
from jaxpg.linalg._batching import redo_where
from jaxpg.linalg._careful import reachability
from jaxpg.linalg._graph import component_labels, possible_steps
from jaxpg.linalg._grounded import Vector
from jaxpg.linalg._products import mixture, times

States = Bool[Array, " S"]


def start_total(problem: Problem) -> tuple[Start, Array]:
    """Where to start, and whether an optimum is attained."""
    allowed, near = decisions(problem), jnp.array(True)
    if problem.is_sparse:
        # The searches below take a pass for each step of a path. Too long a path is refused first.
        near = component_labels(possible_steps(problem.transitions, allowed))[1]
        allowed &= near
    unpaid = allowed & (problem.rewards == 0)
    free = _sustainable(problem, unpaid)
    looping = _end_components(problem, allowed)
    growing, balanced, growth_policy, ok = _best_loops(problem, allowed, looping)

    # A policy has a total above -inf only if it is sure to reach a free or a growing loop.
    goals = free.any(1) | growing

    def can_arrive(region: States) -> States:
        return _approach(problem, allowed & _within(problem, region), goals)[0]

    winning = _fixed_point(can_arrive, jnp.ones_like(goals))
    safe = allowed & _within(problem, winning)
    infinite, to_growth = _approach(problem, safe, growing)
    finite = winning & ~infinite
    _, to_goal = _approach(problem, safe, free.any(1))

    # The rest are worth -inf if they keep away from +inf; meeting both, they have no total.
    clear = _fixed_point(lambda kept: (allowed & _within(problem, kept)).any(1) & kept, ~infinite)
    losing = allowed & (_within(problem, clear) | ~clear[:, None])

    starts = [(finite, to_goal), (free.any(1), _greedy(problem.rewards, free))]
    if problem.is_sparse:
        starts += _head_starts(problem, safe & finite[:, None])
    log_policy = jnp.where(losing, -jnp.log(losing.sum(1, keepdims=True)), -jnp.inf)
    for states, choice in (*starts, (infinite, to_growth), (growing, growth_policy)):
        log_policy = jnp.where(states[:, None], choice, log_policy.astype(choice.dtype))
    if problem.temperature is not None:
        # Straying ever more rarely from a loop of gain 0 earns entropy without bound.
        unbounded = balanced & finite & (safe.sum(1) > 1)
        ok &= ~(unbounded.any() & (problem.temperature > 0))
    # Where rewards cancel round a loop, their rounding must not pass for a gain.
    cancelling = (balanced[:, None] & looping & (problem.rewards != 0)).any()
    slack = cancelling.astype(log_policy.dtype) * jnp.finfo(log_policy.dtype).eps
    return Start(log_policy, safe & finite[:, None], slack=slack), ok & near


def total_gap(problem: Problem, search: Search, choices: Choices) -> tuple[Vector, Table]:
    """A bound on what any policy can add to the one found, and the policy that sets it.

    Advantages too small to see can add up over a long episode. Taken as rewards and raised by their
    rounding, they make a model whose optimum is such a bound.
    """
    solved, progress = search.solved, search.progress
    sizes = progress.tie * solved.noise[:, None]
    doubt = jnp.finfo(sizes.dtype).eps * sizes
    tied = choices & (solved.advantages >= -doubt - progress.slack * sizes)
    if problem.temperature is not None:
        tied &= problem.rewards == 0
    # Going round a loop of ties gains exactly nothing, whatever the rounding.
    returns = jnp.where(
        _end_components(problem, tied), 0, relative_returns(problem, solved) + doubt
    )
    raised = problem._replace(rewards=jnp.where(choices, returns, 0))
    bound = iterate(Total, raised, Start(progress.log_policy, choices, slack=progress.slack))
    gaps = 2 * abs(bound.solved.values + bound.solved.endless_values)
    gaps = jnp.where(bound.solved.ok & ~bound.progress.improvable & ~jnp.isnan(gaps), gaps, jnp.inf)
    if problem.temperature is None:
        # If the best prize is all but certain, it does not matter how long ties can put it off.
        gaps = jnp.minimum(gaps, abs(_ceiling(problem, choices) - solved.values) + doubt[:, 0])
    return jnp.where(choices.any(1), gaps, 0), bound.pi


def gain_from_ties(problem: Problem, values: Vector, slowest: Table, gaps: Vector) -> Vector:
    """What the policy that repeats ties most often really gains, or `gaps` if that is unknown.

    Exact ties, as on a wide slippery grid, can repeat without limit and gain nothing.
    """
    tried = solve_frozen(Total, problem._replace(pi=slowest))
    gains = jnp.maximum(tried.values + tried.endless_values - values, 0)
    return jnp.where(tried.ok & (gaps < jnp.inf), jnp.fmin(gains, gaps), gaps)


def _ceiling(problem: Problem, choices: Choices) -> Vector:
    """V* ≤ c until nothing is left to earn, if no reward exceeds c times its chance of that."""

    def closed(kept: States) -> States:
        return (~choices | _within(problem, kept)).all(1)

    rewards = jnp.where(choices, problem.rewards, 0)
    spent = _fixed_point(closed, (rewards <= 0).all(1))
    chances = _chance(problem, spent)
    prizes = jnp.where(chances > 0, rewards / jnp.where(chances > 0, chances, 1), jnp.inf)
    return jnp.where(spent, 0, prizes.max(where=rewards > 0, initial=0))


def _head_starts(problem: Problem, choices: Choices) -> list[tuple[States, Table]]:
    """Better first log-policies and where they hold, since evaluating a large model is dear."""
    # Heading for a reward at no risk of a cost is no worse than a free loop. From that loop,
    # improvement would spread by one state a step.
    harmless = _sustainable(problem, choices & (problem.rewards >= 0))
    prizes = (harmless & (problem.rewards > 0)).any(1)
    hopeful, to_prize = _approach(problem, harmless, prizes)
    on_the_way = (hopeful & ~prizes)[:, None]
    seeking = jnp.where(on_the_way, to_prize, _greedy(problem.rewards, harmless))
    settled, finite = harmless.any(1), choices.any(1, keepdims=True)

    def sweep(problem: Problem) -> tuple[States, Table]:
        """The sweeps' policy, in the states from which it can end the episode."""
        log_policy = approach_optimum(problem)[0]
        return _approach(problem, finite & (log_policy > -jnp.inf), settled)[0], log_policy

    bounded = problem._replace(
        mask=jnp.where(finite, choices, problem.mask),
        rewards=finite * problem.rewards,
        temperature=None,
    )
    swept = lax.cond((finite[:, 0] & ~settled).any(), sweep, lambda _: (settled, seeking), bounded)
    return [swept, (settled, seeking)]


def _best_loops(problem: Problem, allowed: Choices, looping: Choices) -> tuple[Array, ...]:
    """The states whose best loop has a positive or zero gain, a policy for it, and success."""
    in_loop = looping.any(1)

    def solve(problem: Problem, choices: Choices, in_loop: States) -> tuple[Array, ...]:
        search = iterate(Average, problem, Start(_greedy(problem.rewards, choices), choices))
        gain, size = search.solved.rate, search.solved.magnitude + abs(search.solved.rate)
        doubt = 4 * len(gain) * jnp.finfo(gain.dtype).eps * size
        ok = search.solved.ok & ~search.progress.improvable
        return (
            in_loop & (gain > doubt),
            in_loop & (abs(gain) <= doubt),
            search.progress.log_policy,
            ok,
        )

    earning = (problem.rewards > 0) | (problem.temperature is not None)
    nowhere = jnp.zeros_like(in_loop)
    return redo_where(
        (looping & problem.live & earning).any(),
        solve,
        (problem, jnp.where(in_loop[:, None], looping, allowed), in_loop),
        (nowhere, nowhere, jnp.zeros_like(problem.rewards), jnp.array(True)),
        problem.transitions.nbytes,
    )


def _end_components(problem: Problem, allowed: Choices) -> Choices:
    """The actions that some policy takes infinitely often."""

    def prune(kept: Choices) -> Choices:
        kept = _sustainable(problem, kept)  # far cheaper than peeling a state with each pass below
        return kept & ~_leaves_component(problem, kept)

    return _fixed_point(prune, allowed)


def _leaves_component(problem: Problem, kept: Choices) -> Choices:
    """Actions that may lead to a state with no way back by `kept`: all of them, or at least one."""
    rows = problem.transitions
    if not problem.is_sparse:
        reaches = reachability(mixture(kept.astype(rows.dtype), rows) > 0)
        return jax.vmap(times)(rows, (~reaches.T).astype(rows.dtype)) > 0
    labels, ok = component_labels(possible_steps(rows, kept))
    return ok & (rows.least_onward(labels) != ~rows.least_onward(~labels))


def _sustainable(problem: Problem, choices: Choices) -> Choices:
    """Those of `choices` after which a policy can keep to `choices` for ever."""
    return _fixed_point(lambda kept: _within(problem, kept.any(1)), choices)


def _approach(problem: Problem, choices: Choices, goals: States) -> tuple[States, Table]:
    """The states from which `choices` can lead to `goals`, and a log-policy that heads there."""

    def widen(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reached, log_policy, _ = state
        chances = _chance(problem, reached)
        added = ~reached & (choices & (chances > 0)).any(1)
        log_policy = jnp.where(added[:, None], _greedy(chances, choices), log_policy)
        return reached | added, log_policy, added.any()

    start = (goals, jnp.zeros_like(problem.rewards), goals.any())
    return lax.while_loop(lambda state: state[2], widen, start)[:2]


def _chance(problem: Problem, states: States) -> Table:
    return times(problem.transitions, states.astype(problem.rewards.dtype))


def _within(problem: Problem, states: States) -> Choices:
    """The actions that are sure to lead into `states`."""
    return _chance(problem, ~states) == 0


def _greedy(scores: Table, choices: Choices) -> Table:
    return best_response(scores, choices, None)[0]


def _fixed_point(shrink: Callable[[Array], Array], start: Array) -> Array:
    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        shrunk = shrink(state[0]) & state[0]
        return shrunk, (shrunk != state[0]).any()

    return lax.while_loop(lambda state: state[1], step, (start, jnp.array(True)))[0]

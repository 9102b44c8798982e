"""The total reward, without discount (Puterman, 1994, chapter 7).

With T the part of P_π among transient states, and V = 0 in closed classes that pay nothing,

    V = (I − T)⁻¹ r_π        Q = R + P V
    d = μ (I − T)⁻¹          ρ = μ·V = d·r_π

A closed class that pays adds +inf or -inf wherever it can be reached, by the sign of its gain, and
NaN if that is 0. Policy iteration reaches the optimum if it starts from a policy that ends its
episodes, and that stays in a free loop wherever there is one. States worth ±inf take no part in it.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._status import Status, first_failure, status_unless
from jaxpg._xla.batching import redo_where
from jaxpg._xla.products import matvec
from jaxpg._xla.tangents import nan_unless, with_tangent_of
from jaxpg.bellman._attempts import solve_frozen
from jaxpg.bellman._criterion import Comparison
from jaxpg.bellman._end_components import (
    attractor,
    chance_of,
    end_components,
    greatest_fixed_point,
    stays_within,
    sustainable,
)
from jaxpg.bellman._equations import Start
from jaxpg.bellman._greedy import Choices, decisions, greedy, relative_returns
from jaxpg.bellman._policy_iteration import Search, policy_iteration
from jaxpg.bellman._public import Evaluation
from jaxpg.bellman._result import Result
from jaxpg.bellman._stationary import Stationary
from jaxpg.bellman._sweeps import modified_policy_iteration
from jaxpg.chains._graph import States, is_searchable
from jaxpg.chains._grounded import Vector
from jaxpg.chains._potential import Unknowns
from jaxpg.chains._problem import Problem
from jaxpg.chains._resolvent import Resolvent
from jaxpg.chains._transitions import Table
from jaxpg.chains.solvers import choose_solvers
from jaxpg.chains.solvers._base import ChainSolver, Grounding
from jaxpg.criteria._average import Average


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class TotalResult(Result):
    """The other fields are the finite part, which stops at closed classes."""

    recurrent: States
    infinite_values: Vector  # what closed classes add to each value: 0, ±inf or NaN
    infinite_visits: Vector
    smooth: Array  # false if the start can reach a closed class with rewards, even if they cancel

    def has_gradient(self, problem: Problem) -> Array:
        return self.ok & self.smooth & (self._infinite_part(problem.initial) == 0)

    def report(self, problem: Problem) -> Evaluation:
        finite, from_start = super().report(problem), self._infinite_part(problem.initial)
        from_actions = jnp.where(problem.mask, self._infinite_part(problem.transitions), 0)
        changes = jnp.where(problem.mask, from_actions - self.infinite_values[:, None], 0)
        spoilt = finite.objective * nan_unless(self.has_gradient(problem), from_start.dtype)
        # The finite part omits what closed classes pay, but an action that leaves one earns it.
        skipped = lax.stop_gradient(jnp.where(self.recurrent, problem.r_pi(), 0))
        status = self.requiring(~jnp.isnan(from_start), Status.NO_TOTAL).status
        return finite._replace(
            objective=with_tangent_of(lax.stop_gradient(finite.objective) + from_start, spoilt),
            values=finite.values + self.infinite_values,
            q_values=finite.q_values + from_actions + skipped[:, None],
            advantages=finite.advantages + changes,
            occupancy=finite.occupancy + self.infinite_visits,
            ok=status == 0,
            status=status,
        )

    def _infinite_part(self, weights: Any) -> Array:
        """An infinity cannot pass through a product, so each sign is followed apart."""
        values, weights = self.infinite_values, lax.stop_gradient(weights)
        signs = ~(values <= 0), ~(values >= 0)
        rises, falls = (matvec(weights, x.astype(values.dtype)) > 0 for x in signs)
        return _infinity(rises, falls, values.dtype)


class Total(Stationary):
    """The expected sum of all rewards, without discount."""

    _episodic = True

    @staticmethod
    def _solve(problem: Problem, solver: ChainSolver) -> TotalResult:
        chain, (recurrent, rises, falls, entered) = solver.transient(problem)
        has_rewards, dtype = problem.mean(abs(problem.soft_rewards())) > 0, chain.values.dtype
        return TotalResult.from_chain(
            problem,
            chain,
            source=problem.initial,
            stopped=recurrent,
            recurrent=recurrent,
            infinite_values=_infinity(rises, falls, dtype),
            infinite_visits=_infinity(recurrent & entered & (rises | falls), False, dtype),
            smooth=~(recurrent & entered & has_rewards).any(),
        )

    @staticmethod
    def _grounding(result: TotalResult) -> Grounding:
        return Grounding(result.recurrent, result.recurrent, result.solver_state)

    @staticmethod
    def _newton_step(
        resolvent: Resolvent, problem: Problem, x: Unknowns, errors: list[Vector]
    ) -> Unknowns:
        step = resolvent.solve(Unknowns(resolvent.potential(errors[0])))
        return jax.tree.map(with_tangent_of, x, step)

    @staticmethod
    def _first_policy(problem: Problem) -> tuple[Start, Array]:
        searchable = is_searchable(problem.transitions, decisions(problem))
        allowed = decisions(problem) & searchable
        free = sustainable(problem, allowed & (problem.rewards == 0))
        looping = end_components(problem, allowed)
        growing, balanced, growth_policy, status = _best_loops(problem, allowed, looping)

        # A policy has a total above -inf only if it is sure to reach a free or a growing loop.
        goals = free.any(1) | growing

        def can_arrive(region: States) -> States:
            return attractor(problem, allowed & stays_within(problem, region), goals)[0]

        def can_stay(region: States) -> States:
            return (allowed & stays_within(problem, region)).any(1)

        winning = greatest_fixed_point(can_arrive, jnp.ones_like(goals))
        safe = allowed & stays_within(problem, winning)
        infinite, to_growth = attractor(problem, safe, growing)
        finite, to_goal = winning & ~infinite, attractor(problem, safe, free.any(1))[1]

        # The rest are worth -inf if they keep away from +inf; meeting both, they have no total.
        clear = greatest_fixed_point(can_stay, ~infinite)
        losing = allowed & (stays_within(problem, clear) | ~clear[:, None])

        starts = [(finite, to_goal), (free.any(1), greedy(problem.rewards, free))]
        if choose_solvers(problem)[0].is_iterative:
            starts += _head_starts(problem, safe & finite[:, None])
        log_policy = jnp.where(
            losing, -jnp.log(losing.sum(1, to_goal.dtype, keepdims=True)), -jnp.inf
        )
        for states, choice in (*starts, (infinite, to_growth), (growing, growth_policy)):
            log_policy = jnp.where(states[:, None], choice, log_policy)
        status = first_failure(status_unless(searchable, Status.NOT_CONVERGED), status)
        if problem.temperature is not None:
            # Straying ever more rarely from a loop of gain 0 earns entropy without bound.
            unbounded = (balanced & finite & (safe.sum(1) > 1)).any() & (problem.temperature > 0)
            status = first_failure(status, status_unless(~unbounded, Status.NO_OPTIMUM))
        # Where rewards cancel round a loop, their rounding must not pass for a gain.
        cancelling = (balanced[:, None] & looping & (problem.rewards != 0)).any()
        slack = cancelling.astype(log_policy.dtype) * jnp.finfo(log_policy.dtype).eps
        return Start(log_policy, safe & finite[:, None], slack=slack), status

    @staticmethod
    def _optimality_gap(
        problem: Problem, search: Search, choices: Choices, allowed: Array
    ) -> tuple[Array, Vector]:
        """Advantages too small to see can add up over a long episode.

        Taken as rewards and raised by their rounding, they make a model whose optimum bounds that.
        """
        _, result, progress = search
        sizes = progress.tie * result.error[:, None]
        rounding = jnp.finfo(sizes.dtype).eps * sizes
        tied = choices & (result.advantages >= -rounding - progress.slack * sizes)
        if problem.temperature is not None:
            tied &= problem.rewards == 0
        # Going round a loop of ties gains exactly nothing, whatever the rounding.
        gaining = choices & ~end_components(problem, tied)
        rewards = jnp.where(gaining, relative_returns(problem, result) + rounding, 0)
        start = Start(progress.log_policy, choices, slack=progress.slack)
        slowest, bound, _ = policy_iteration(Total, problem._replace(rewards=rewards), start)
        gaps = 2 * abs(bound.values + bound.infinite_values)
        gaps = jnp.where(bound.ok & ~jnp.isnan(gaps), gaps, jnp.inf)
        if problem.temperature is None:
            # V* − V is also at most ceiling − V, however long ties can repeat.
            gaps = jnp.minimum(
                gaps, abs(_ceiling(problem, choices) - result.values) + rounding[:, 0]
            )
        gaps = jnp.where(choices.any(1), gaps, 0)
        gap = jnp.where(problem.initial > 0, problem.initial * gaps, 0).sum()
        if gaps.dtype != jnp.float64:
            return gap, gaps
        trial, nbytes = (
            (problem._replace(pi=slowest), result.values, gaps),
            problem.transitions.nbytes,
        )
        return gap, redo_where(gaps.max() > allowed, _gain_from_ties, trial, gaps, nbytes)

    def _regret(self, comparison: Comparison) -> Array:
        """The decisions of a loop that never ends answer for the value that they leave behind."""
        (problem, own, best, *_), values = comparison, comparison.best.values[:, None]
        # Between equal infinities nothing is lost; an action with no total loses everything.
        losses = jnp.where(jnp.isnan(best.q_values), jnp.inf, comparison.losses)
        equal = jnp.isinf(values) & (best.q_values == values)
        losses = jnp.where(equal | ~(values > -jnp.inf), 0, losses)
        ending = jnp.where(jnp.isinf(own.occupancy), 0, comparison.limiting_distribution())
        shares = comparison.weighted(own.occupancy, losses) + comparison.weighted(ending, values)
        # Where the loss is infinite, it cannot be traced to one action rather than another.
        unbounded = jnp.isinf(own.occupancy) | (best.values == jnp.inf)
        worse = ((own.values < best.values) & (own.occupancy + ending > 0))[:, None]
        return jnp.where(
            unbounded[:, None], jnp.where(worse & (problem.pi > 0), jnp.inf, 0), shares
        )


def _infinity(rises: Any, falls: Any, dtype: Any) -> Array:
    return (jnp.where(rises, jnp.inf, 0) - jnp.where(falls, jnp.inf, 0)).astype(dtype)


def _gain_from_ties(slowest: Problem, values: Vector, gaps: Vector) -> Vector:
    """What the policy that repeats ties most often really gains, or `gaps` if that is unknown.

    Exact ties, as on a wide slippery grid, can repeat without limit and gain nothing.
    """
    tried: Any = solve_frozen(Total, slowest)
    gains = jnp.maximum(tried.values + tried.infinite_values - values, 0)
    return jnp.where(tried.ok & (gaps < jnp.inf), jnp.fmin(gains, gaps), gaps)


def _ceiling(problem: Problem, choices: Choices) -> Vector:
    """V* ≤ c until nothing is left to earn, if no reward exceeds c times its chance of that."""

    def closed(kept: States) -> States:
        return (~choices | stays_within(problem, kept)).all(1)

    rewards = jnp.where(choices, problem.rewards, 0)
    spent = greatest_fixed_point(closed, (rewards <= 0).all(1))
    chances = chance_of(problem, spent)
    prizes = jnp.where(chances > 0, rewards / jnp.where(chances > 0, chances, 1), jnp.inf)
    return jnp.where(spent, 0, prizes.max(where=rewards > 0, initial=0))


def _head_starts(problem: Problem, choices: Choices) -> list[tuple[States, Table]]:
    """Better first log-policies and where they hold, since evaluating a large model is dear."""
    # Heading for a reward at no risk of a cost is no worse than a free loop. From that loop,
    # improvement would spread by one state a step.
    harmless = sustainable(problem, choices & (problem.rewards >= 0))
    prizes = (harmless & (problem.rewards > 0)).any(1)
    hopeful, to_prize = attractor(problem, harmless, prizes)
    on_the_way = (hopeful & ~prizes)[:, None]
    seeking = jnp.where(on_the_way, to_prize, greedy(problem.rewards, harmless))
    settled, finite = harmless.any(1), choices.any(1, keepdims=True)

    def sweep(problem: Problem) -> tuple[States, Table]:
        """The sweeps' policy, in the states from which it can end the episode."""
        log_policy = modified_policy_iteration(problem)[0]
        return attractor(problem, finite & (log_policy > -jnp.inf), settled)[0], log_policy

    bounded = problem._replace(
        mask=jnp.where(finite, choices, problem.mask),
        rewards=finite * problem.rewards,
        temperature=None,
    )
    swept = lax.cond(
        (finite[:, 0] & ~settled).any(), lambda: sweep(bounded), lambda: (settled, seeking)
    )
    return [swept, (settled, seeking)]


def _best_loops(problem: Problem, allowed: Choices, looping: Choices) -> tuple[Array, ...]:
    """The states whose best loop has a positive or zero gain, a policy for it, and a status."""

    def solve(problem: Problem, choices: Choices, in_loop: States) -> tuple[Array, ...]:
        start = Start(greedy(problem.rewards, choices), choices)
        _, result, progress = policy_iteration(Average, problem, start)
        gain = result.gain
        rounding = 4 * len(gain) * jnp.finfo(gain.dtype).eps * (result.scale + abs(gain))
        growing, balanced = in_loop & (gain > rounding), in_loop & (abs(gain) <= rounding)
        return growing, balanced, progress.log_policy, result.status

    in_loop, earning = looping.any(1), (problem.rewards > 0) | (problem.temperature is not None)
    nowhere = jnp.zeros_like(in_loop)
    return redo_where(
        (looping & problem.live & earning).any(),
        solve,
        (problem, jnp.where(in_loop[:, None], looping, allowed), in_loop),
        (nowhere, nowhere, jnp.zeros_like(problem.rewards), jnp.int32(Status.OK)),
        problem.transitions.nbytes,
    )

"""What some policy can be sure to reach or to keep to, from the model's graph alone.

An end component is a set of states and actions in which a policy can stay for ever.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.products import matvec
from jaxpg.bellman._greedy import Choices, greedy
from jaxpg.chains._graph import States, leaves_component
from jaxpg.chains._problem import Problem
from jaxpg.chains._transitions import Table


def end_components(problem: Problem, allowed: Choices) -> Choices:
    """The actions that some policy takes infinitely often."""

    def prune(kept: Choices) -> Choices:
        kept = sustainable(problem, kept)  # far cheaper than peeling a state with each pass below
        return kept & ~leaves_component(problem.transitions, kept)

    return greatest_fixed_point(prune, allowed)


def sustainable(problem: Problem, choices: Choices) -> Choices:
    """Those of `choices` after which a policy can keep to `choices` for ever."""
    return greatest_fixed_point(lambda kept: stays_within(problem, kept.any(1)), choices)


def attractor(problem: Problem, choices: Choices, goals: States) -> tuple[States, Table]:
    """The states from which `choices` can lead to `goals`, and a log-policy that heads there."""

    def widen(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reached, log_policy, _ = state
        chances = chance_of(problem, reached)
        added = ~reached & (choices & (chances > 0)).any(1)
        log_policy = jnp.where(added[:, None], greedy(chances, choices), log_policy)
        return reached | added, log_policy, added.any()

    start = (goals, jnp.zeros_like(problem.rewards), goals.any())
    return lax.while_loop(lambda state: state[2], widen, start)[:2]


def chance_of(problem: Problem, states: States) -> Table:
    return matvec(problem.transitions, states.astype(problem.rewards.dtype))


def stays_within(problem: Problem, states: States) -> Choices:
    """The actions that are sure to lead into `states`."""
    return chance_of(problem, ~states) == 0


def greatest_fixed_point(shrink: Callable[[Array], Array], start: Array) -> Array:
    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        shrunk = shrink(state[0]) & state[0]
        return shrunk, (shrunk != state[0]).any()

    return lax.while_loop(lambda state: state[1], step, (start, jnp.array(True)))[0]

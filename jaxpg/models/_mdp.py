"""The dense model."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpg.models._alignment import aligned, axes_of, holds_pandas
from jaxpg.models._arguments import stored_fields
from jaxpg.models._checks import as_numbers
from jaxpg.models._model import Edges, Model, TerminalRewards
from jaxpg.models._outcomes import Outcomes


class MDP(Model):
    """A finite Markov decision process. It is a pytree, so it can be mapped and differentiated.

    Args:
        transitions: probabilities `[S, A, S]`, by state, action and next state. Rows within
            rounding of 1 are rescaled.
        rewards: `[S]` for leaving a state, `[S, A]`, or `[S, A, S]` by transition. A reward of
            -inf, or a masked one, forbids the action.
        initial: the start, as a state or a distribution `[S]`. Uniform if omitted.
        mask: `[S, A]`, true where the action is allowed.
        terminal: state numbers, or Booleans `[S]`. These states absorb and earn nothing; their
            transitions and rewards are overwritten to say so.
        terminal_rewards: "ignored" discards the rewards of terminal states. "paid" pays them
            once: each such state becomes an ordinary one, whose every action leads to a terminal
            state that is appended as number S. One must be chosen if rewards depend only on the
            state, and a terminal state has one that is neither 0 nor that of an ordinary state.
        labels: `state_names` and `action_names` for reports, and `costs=True` if reports should
            show the rewards negated, as costs. A DataFrame or Series is aligned with the names,
            or without them with the numbers.

    Raises:
        ValueError: if a concrete argument is invalid. An invalid traced one makes results NaN.

    >>> MDP([[[0.5, 0.5]], [[0.0, 1.0]]], [1.0, 0.0], initial=0, terminal=[1]).num_states
    2
    """

    _leaves = ("transitions", *Model._leaves)

    transitions: Float[Array, "S A S"]

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        initial: Any = None,
        mask: Any = None,
        terminal: Any = None,
        *,
        terminal_rewards: TerminalRewards = None,
        **labels: Any,
    ) -> None:
        arrays = (_checked(transitions, labels, batched=False), rewards, initial, mask, terminal)
        self._fill(*stored_fields(None, *arrays, terminal_rewards=terminal_rewards, **labels)[1:])

    @classmethod
    def batch(cls, transitions: Any, rewards: Any, *rest: Any, **options: Any) -> Self:
        """Models stacked along a leading axis, for `jax.vmap`. An error names the failing member.

        The arguments are those of `MDP`. `initial`, `mask` and `terminal` may leave that axis out,
        to be shared.
        """
        self, transitions = object.__new__(cls), _checked(transitions, options, batched=True)
        self._fill(*stored_fields(None, transitions, rewards, *rest, **options)[1:])
        return self

    def replace(self, **changes: Any) -> Self:
        arguments: dict[str, Any] = {"transitions": self.transitions} | self._arguments(changes)
        build = self.batch if self.rewards.ndim == 3 else type(self)
        changed = build(**arguments)
        has_same_rows = changes.keys().isdisjoint(["transitions", "mask", "terminal"])
        if has_same_rows and changed.num_states == self.num_states:
            # Under tracing, the constructor would copy the transitions to no effect.
            vars(changed)["transitions"] = self.transitions.astype(changed.rewards.dtype)
        return changed

    def to_dense(self) -> Self:
        return self

    def _rows(self) -> Array:
        return self.transitions

    def _outcomes(self) -> Outcomes:
        successors = jnp.arange(self.num_states, dtype="int32")[None, None]
        return Outcomes(successors, self.transitions, jnp.atleast_3d(self._given_rewards()))

    def _edges(self) -> Edges:
        transitions, rewards = np.asarray(self.transitions), np.asarray(self._given_rewards())
        where = np.nonzero(transitions)
        return Edges._make((*where, transitions[where], rewards[where[: rewards.ndim]]))


def _checked(transitions: Any, labels: dict[str, Any], batched: bool) -> Any:
    if holds_pandas(transitions):
        states, actions = axes_of((len(transitions), len(transitions[0])), labels)
        transitions = aligned("transitions", transitions, actions, states)
    transitions = as_numbers("transitions", transitions)
    shape, wanted = transitions.shape, "[B, S, A, S]" if batched else "[S, A, S]"
    has_rank = len(shape) == 3 + batched and 0 not in shape
    if has_rank and shape[-3] == shape[-1]:
        return transitions
    if has_rank and shape[-2] == shape[-1]:
        remedy = "it looks like [A, S, S], so pass transitions.swapaxes(-3, -2)"
    elif has_rank and shape[-3] == shape[-2]:
        remedy = (
            "it looks like [S, S, A], as in R's and MATLAB's MDPtoolbox, so pass "
            "transitions.swapaxes(-2, -1), or use from_mdptoolbox"
        )
    elif len(shape) == 4 and not batched:
        remedy = "for stacked models, use MDP.batch"
    elif len(shape) == 2 and not batched and shape[0] == shape[1] > 0:
        remedy = (
            "for a chain with one action, pass transitions[:, None, :], or for a DataFrame, use "
            "from_mdptoolbox([transitions], rewards)"
        )
    else:
        remedy = "index it by state, action and next state, with at least one of each"
    raise ValueError(f"transitions has shape {shape}, but must be {wanted}; {remedy}.")

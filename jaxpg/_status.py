"""Why a result is not `ok`."""

from enum import IntEnum
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


class Status(IntEnum):
    """The meaning of a result's `status`, with its `cause` and `remedy`.

    >>> result = evaluate(MDP([[[0.0, 1.0]], [[1.0, 0.0]]], [1.0, -1.0]), [0, 0], Total())
    >>> Status(int(result.status)).name
    'NO_TOTAL'
    """

    OK = 0
    INVALID_INPUT = 1
    UNDERFLOW = 2
    OVERFLOW = 3
    NOT_CONVERGED = 4
    NO_TOTAL = 5
    NO_OPTIMUM = 6
    UNRESOLVED_TIES = 7

    @property
    def cause(self) -> str:
        return _WORDS[self][0]

    @property
    def remedy(self) -> str:
        return _WORDS[self][1]

    def __str__(self) -> str:
        return "; ".join(filter(None, (f"{self.name}: {self.cause}", self.remedy)))


_WORDS = {
    Status.OK: ("the result can be trusted", ""),
    Status.INVALID_INPUT: (
        "the model, policy or criterion is invalid",
        "build them outside jit and vmap, where an error names the entry",
    ),
    Status.UNDERFLOW: (
        "some states are left with a probability too small for the dtype",
        "use float64, or a discount",
    ),
    Status.OVERFLOW: ("a value is too large for the dtype", "use float64, or smaller rewards"),
    Status.NOT_CONVERGED: (
        "an iteration did not reach an answer that it could certify",
        "use float64, to_dense() or a smaller gamma",
    ),
    Status.NO_TOTAL: (
        "the start can reach loops whose rewards cancel, so the total does not exist",
        "list where episodes end in terminal, or use Average or Discounted",
    ),
    Status.NO_OPTIMUM: (
        "straying ever more rarely from a free loop earns entropy without bound",
        "list the loop's states in terminal, give its steps a cost, or use Discounted",
    ),
    Status.UNRESOLVED_TIES: (
        "actions that tie within rounding can repeat often enough to hide a loss",
        "use float64, a smaller gamma, or a small cost for each step",
    ),
}

UNCERTIFIED = -1  # a solver leaves the answer to the next one, so users never see this


def status_unless(ok: Any, failure: int) -> Array:
    return jnp.where(ok, np.int32(Status.OK), np.int32(failure))


def first_failure(*statuses: Array) -> Array:
    return reduce(lambda first, later: jnp.where(first == 0, later, first), statuses)

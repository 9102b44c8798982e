"""The results that users see."""

from typing import NamedTuple

from jaxtyping import Array

from jaxpg._display import readable


@readable
class Evaluation(NamedTuple):
    """A policy's exact quantities. Under `Horizon`, those by state have a leading time axis.

    Attributes:
        objective: ρ, the criterion's value from the start distribution.
        values: V `[S]`. Under `Average`, the bias.
        q_values: Q `[S, A]`, and -inf at forbidden actions.
        advantages: Q − V, less τ log π with entropy. They average to zero under π.
        occupancy: d `[S]`, the weight of each state in the policy gradient theorem.
        gain: under `Average`, the reward per step from each state; otherwise None.
        residual: the relative error with which the results satisfy their defining equations.
        ok: false, with NaN results, if the input is invalid or the answer cannot be trusted.
        status: why, as the number of a `Status`.
    """

    objective: Array
    values: Array
    q_values: Array
    advantages: Array
    occupancy: Array
    gain: Array | None
    residual: Array
    ok: Array
    status: Array


@readable
class Solution(NamedTuple):
    """An optimum. Under `Horizon`, the results by state have a leading time axis.

    Attributes:
        policy: `[S, A]`. It attains `values`, and is deterministic unless there is entropy.
        log_policy: its logarithm, which stays accurate where `policy` underflows.
        objective, values, q_values, gain: as in `Evaluation`.
        advantages: Q − V, without the rounding that subtracting them would add.
        gap: a bound on the distance from `objective` to the true optimum, rounding included.
        steps: the number of policies evaluated.
        ok: false, with NaN results, if the input is invalid, or no policy could be shown optimal.
        status: why, as the number of a `Status`.
    """

    policy: Array
    log_policy: Array
    objective: Array
    values: Array
    q_values: Array
    advantages: Array
    gain: Array | None
    gap: Array
    steps: Array
    ok: Array
    status: Array

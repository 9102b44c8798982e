"""Nearly split chains under `Average`, which need pivoting and defeat the plain one."""

from dataclasses import replace

import numpy as np

from benchmarks._numpy import softmax
from benchmarks._timing import disagreement
from benchmarks.rows.gradients import AVERAGE, sizes

STEP = 1e-30


def _stationary(chain):
    """Grassmann, Taksar and Heyman's elimination, which never subtracts and so loses no digits."""
    for last in range(len(chain) - 1, 0, -1):
        chain[:last, last] /= chain[last, :last].sum()
        chain[:last, :last] += np.outer(chain[:last, last], chain[last, :last])
    weights = np.ones(len(chain), chain.dtype)
    for state in range(1, len(chain)):
        weights[state] = weights[:state] @ chain[:state, state]
    return weights / weights.sum()


def _referee(transitions, rewards, logits, answer):
    """Check the first member's value, and its slope in a random direction by a complex step."""
    transitions, rewards, logits, value, gradient = (
        np.asarray(array[0]) for array in (transitions, rewards, logits, *answer)
    )
    if not all(np.isfinite(array).all() for array in answer):
        return "by giving NaN"
    direction = np.random.default_rng(0).normal(size=logits.shape)
    pi = softmax(logits + 1j * STEP * direction)
    exact = _stationary(np.einsum("sa,sat->st", pi, transitions)) @ (pi * rewards).sum(1)
    return disagreement((value, np.vdot(gradient, direction)), (exact.real, exact.imag / STEP))


SPLIT = replace(AVERAGE, referee=_referee)
ROWS = [*SPLIT.rows("split", sizes(64), "1%-split"), *SPLIT.rows("split", sizes(16, 64), "split")]

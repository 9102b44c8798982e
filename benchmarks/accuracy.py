"""Worst relative error of the softmax gradient against 200-digit arithmetic."""

import argparse
from functools import partial

import jax
import numpy as np

import jaxpg
from benchmarks import _plain
from benchmarks._timing import print_header, print_row
from tests.support.hard_models import ROWS, row_cases
from tests.support.oracle import relative_error, softmax_answer


@jax.jit
def ours(mdp, logits, criterion):
    gradients = (jaxpg.policy_gradient, jaxpg.autodiff_gradient)
    return [gradient(mdp, jax.nn.softmax, logits, criterion) for gradient in gradients]


@jax.jit
def plain(mdp, logits, criterion):
    objective = _plain.average_objective
    if isinstance(criterion, jaxpg.Discounted):
        objective = partial(_plain.objective, gamma=criterion.gamma)
    return jax.grad(objective, 3)(_plain.chain_by_einsum, mdp.transitions, mdp.rewards, logits)


def worst_errors(row, dtype, seeds):
    errors = []
    for states in (8, 32):
        cases, criterion = row_cases(row, states, range(seeds), dtype)
        for mdp, logits in cases:
            expected = softmax_answer(mdp, logits, criterion)["gradient"]
            found = [plain(mdp, logits, criterion), *ours(mdp, logits, criterion)]
            errors.append([relative_error(gradient, expected) for gradient in found])
    return [f"{error:.0e}" if error < np.inf else "NaN" for error in np.max(errors, 0)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = parser.parse_args().seeds
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    methods = ("plain", "theorem", "autodiff")
    print_header("case", *(f"{method}, {bits}" for bits in (32, 64) for method in methods))
    for row in ROWS:
        print_row(row, *worst_errors(row, np.float32, seeds), *worst_errors(row, np.float64, seeds))


if __name__ == "__main__":
    main()

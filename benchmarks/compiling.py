"""Seconds to trace and compile a jitted gradient, beside the plain solve, and `optimize`."""

import statistics
from functools import partial

import jax
import optax

import jaxpg
from benchmarks._timing import compile_cold, print_header, print_row, random_arrays, set_up
from benchmarks.rows.gradients import DISCOUNTED, GRADIENT

SIZES = [(None, 8, 4), (None, 64, 4), (1000, 8, 4), (64, 64, 4)]


def optimize(mdp, logits):
    return jaxpg.optimize(mdp, jax.nn.softmax, logits, DISCOUNTED, optax.adam(0.1), 100)


def main():
    jax.config.update("jax_enable_x64", True)
    set_up("float64")
    print_header("batch × S × A", "plain", "jaxpg", "ratio", "`optimize`")
    for batch, states, actions in SIZES:
        arrays = random_arrays(batch or 1, states, actions)
        ours = (jax.vmap(partial(jaxpg.MDP, initial=0))(*arrays[:2]), arrays[2])
        if not batch:
            arrays, ours = jax.tree.map(lambda x: x[0], (arrays, ours))
        over = jax.vmap if batch else lambda function: function
        jobs = [(GRADIENT.others["JAX, einsum"], arrays), (GRADIENT.ours, ours), (optimize, ours)]
        rounds = [[compile_cold(over(f), *given)[1] for f, given in jobs] for _ in range(3)]
        plain, own, loop = map(statistics.median, zip(*rounds, strict=True))
        size = " × ".join(str(x) for x in (batch, states, actions) if x)
        print_row(size, f"{plain:.2f}", f"{own:.1f}", f"{own / plain:.1f}", f"{loop:.1f}")


if __name__ == "__main__":
    main()

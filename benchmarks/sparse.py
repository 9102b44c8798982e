"""Time `solve`, and value and gradient, on large sparse models beside other solvers, in ms."""

import importlib.util
import time
from functools import partial

import jax
import numpy as np

import jaxpg
from benchmarks import _sparse_peers as peers
from benchmarks._timing import (
    GAMMA,
    check_agreement,
    compile_cold,
    compiled,
    milliseconds,
    parse_options,
    print_header,
    print_row,
    print_summary,
    race,
)

SOLVERS = {"QuantEcon": peers.quantecon, "mdpsolver": peers.mdpsolver, "mdpax": peers.mdpax}
# A peer this many times slower than the best is not run on larger models of the same kind.
OUTCLASSED = 3


def garnet(states):
    return jaxpg.random_sparse_mdp(jax.random.key(0), states, 4, branching=5)


def grid(states):
    """Steps slip sideways a fifth of the time, and cost from 1 to 2 until the far corner."""
    side = round(states**0.5)
    row, column = np.divmod(np.arange(side**2)[:, None], side)
    down, right = np.array([[-1, 0, 1, 0], [0, 1, 0, -1]])
    moves = (row + down).clip(0, side - 1) * side + (column + right).clip(0, side - 1)
    successors = np.stack([np.roll(moves, turn, 1) for turn in (0, 1, -1)], -1)
    probabilities = np.broadcast_to([0.8, 0.1, 0.1], successors.shape)
    rewards = -1 - np.random.default_rng(0).random(side**2)
    rewards[-1] = 0
    return jaxpg.SparseMDP(successors, probabilities, rewards, initial=0, terminal=[side**2 - 1])


def solve_calls(mdp, names):
    ours, _ = compiled(lambda mdp: jaxpg.solve(mdp, jaxpg.Discounted(GAMMA)), mdp)
    found = (name for name in names if importlib.util.find_spec(name.lower()))
    return lambda: ours().values, {name: SOLVERS[name](mdp) for name in found}


def gradient_calls(mdp, names):
    def objective(logits, mdp):
        return jaxpg.evaluate(mdp, jax.nn.softmax(logits), jaxpg.Discounted(GAMMA)).objective

    logits = jax.random.normal(jax.random.key(1), mdp.rewards.shape)
    ours, _ = compiled(jax.value_and_grad(objective), logits, mdp)
    # The factors of a random graph fill in, which makes splu cubic.
    names = [name for name in names if name != "splu" or mdp.terminal.any()]
    return ours, {
        name: [peers.scipy_value_and_gradient(mdp, logits, peers.SCIPY[name])] for name in names
    }


def best_time(name, calls, expected):
    """The least time of any of a peer's settings. Only quick calls are repeated."""
    seconds = []
    for call in calls:
        for _ in range(4):
            start = time.perf_counter()
            result = call()
            seconds.append(getattr(call, "seconds", time.perf_counter() - start))
            if time.perf_counter() - start > 3:
                break
        check_agreement(name, result, expected)
    return min(seconds)


def table(title, make_calls, names, sizes):
    print_header("model", "states", "jaxpg", *names, "speed-up")
    ratios = []
    for model in (garnet, grid):
        running = list(names)
        for states in sizes:
            mdp = model(states)
            ours, others = make_calls(mdp, running)
            seconds = {name: best_time(name, calls, ours()) for name, calls in others.items()}
            own = race({"ours": ours}, rounds=1, repeats=3 if states < 500_000 else 1)["ours"]
            best = min(seconds.values(), default=np.nan)
            running = [name for name in seconds if seconds[name] < OUTCLASSED * best]
            ratios.append(best / own)
            shown = (milliseconds(seconds[name]) if name in seconds else "–" for name in names)
            print_row(
                model.__name__,
                f"{mdp.num_states:,}",
                milliseconds(own),
                *shown,
                f"{ratios[-1]:.1f}",
            )
    print_summary(title, ratios)
    print()


def growth(sizes):
    """The time of each job and of one product either way, and the memory that XLA plans."""
    criterion = jaxpg.Discounted(GAMMA)
    jobs = {
        "`verify`": lambda mdp, _: jaxpg.verify(mdp, jax.nn.softmax, mdp.rewards, criterion).passed,
        "`solve`": lambda mdp, _: jaxpg.solve(mdp, criterion),
        "P_π x": lambda mdp, chain: chain @ mdp.initial,
        "x P_π": lambda mdp, chain: mdp.initial @ chain,
    }
    print_header("model", "job", *(f"{x:,} states: {unit}" for x in sizes for unit in ("ms", "MB")))
    for model in (garnet, grid):
        cells = {name: [] for name in jobs}
        for mdp in map(model, sizes):
            chain = mdp.chain(np.full(mdp.rewards.shape, 1 / mdp.num_actions))
            for name, job in jobs.items():
                executable, _ = compile_cold(job, mdp, chain)
                call, plan = partial(executable, mdp, chain), executable.memory_analysis()
                result = call()
                if name.startswith("`") and not getattr(result, "ok", result):
                    raise SystemExit(f"{name} failed")
                seconds = race({name: call}, rounds=1, warm_up=False)[name]
                memory = (
                    plan.argument_size_in_bytes
                    + plan.temp_size_in_bytes
                    + plan.output_size_in_bytes
                )
                cells[name] += [milliseconds(seconds), round(memory / 1e6)]
        for name, row in cells.items():
            print_row(model.__name__, name, *row)


def main():
    options = parse_options(
        __doc__,
        ("--states", {"nargs": "+", "type": int, "default": [10_000, 100_000, 1_000_000]}),
        ("--only", {"choices": ["solve", "gradient", "growth"]}),
    )
    if options.only in (None, "solve"):
        table("solve", solve_calls, list(SOLVERS), options.states)
    if options.only in (None, "gradient"):
        table("value and gradient", gradient_calls, list(peers.SCIPY), options.states)
    if options.only in (None, "growth"):
        growth(options.states[-2:])


if __name__ == "__main__":
    main()

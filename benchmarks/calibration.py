"""The audit's false-alarm rate and power, by simulation."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxpg
from benchmarks._timing import print_header, print_row
from jaxpg import Average, Discounted, Horizon, Total, examples

TRIALS, SAMPLES, SIZE = 4000, 1000, 4
SEED = 1  # the audit's allowance for heavy tails was tuned on seed 0
RANDOM = np.random.default_rng(SEED)
# Returns with mean zero. They multiply a random score, or a fixed one, which keeps their skew.
RETURNS = {
    "normal": RANDOM.standard_normal,
    "lognormal, σ = 2": lambda shape: RANDOM.lognormal(0, 2, shape) - np.exp(2),
    "Pareto, index 2.5": lambda shape: RANDOM.pareto(2.5, shape) - 1 / 1.5,
    "Pareto, index 1.5": lambda shape: RANDOM.pareto(1.5, shape) - 1 / 0.5,
    "jackpot, 1 in 100": lambda shape: 100.0 * (RANDOM.random(shape) < 0.01) - 1,
}
EXAMPLES = {
    "baxter_bartlett()": (examples.baxter_bartlett(), Average()),
    "chain(4)": (examples.chain(4), Discounted(0.8)),
    "cliff_walking()": (examples.cliff_walking(), Horizon(20)),
    "forest()": (examples.forest(), Discounted(0.8)),
    "gambler(goal=10)": (examples.gambler(goal=10), Total()),
    "gridworld()": (examples.gridworld(), Horizon(20)),
    "river_swim()": (examples.river_swim(), Horizon(20)),
    "short_corridor()": (examples.short_corridor(), Total()),
    "small_gridworld()": (examples.small_gridworld(), Horizon(20)),
}


def percentages(*events):
    return [f"{np.mean(event):.2%}" for event in events]


def on_laws():
    exact = np.eye(SIZE, dtype="float32")[0]
    run = jax.jit(jax.vmap(lambda x, alpha: jaxpg.audit_samples(x, exact, alpha=alpha), (0, None)))
    print_header("returns", "score", "`alpha=0.05`", "`alpha=0.001`", "`detectable_bias`", "power")
    for name, draw in RETURNS.items():
        for score in ("random", "fixed"):
            scores = RANDOM.choice([-1, 1], (TRIALS, SAMPLES, SIZE)) if score == "random" else 1
            samples = (exact + draw((TRIALS, SAMPLES, 1)) * scores).astype("float32")
            clean = run(samples, 1e-3)
            size = np.median(clean.detectable_bias)
            signs = RANDOM.choice([-1, 1], (TRIALS, 1, 1))
            biased = run(samples + (signs * size / SIZE**0.5).astype("float32"), 1e-3)
            alarms = percentages(run(samples, 0.05).p_value < 0.05, clean.p_value < 1e-3)
            print_row(name, score, *alarms, f"{size:.0%}", *percentages(biased.p_value < 1e-3))


def audits(estimator, mdp, criterion, trials=TRIALS):
    """Of `estimator` and of its negative, at the uniform policy."""
    problem = (mdp, jax.nn.softmax, jnp.zeros(mdp.rewards.shape), criterion)

    def audit(key, sign):
        return jaxpg.audit(key, lambda *x: sign * estimator(*x), *problem, samples=SAMPLES)

    run, signs = jax.jit(jax.vmap(audit)), np.ones(200, "float32")
    keys = jax.random.split(jax.random.key(SEED), (trials // len(signs), len(signs)))
    correct = jax.tree.map(lambda *x: np.concatenate(x), *(run(row, signs) for row in keys))
    return correct, run(keys[0], -signs)


def on_examples():
    print_header("example", "criterion", "false alarms", "failures once negated")
    for name, (mdp, criterion) in EXAMPLES.items():
        correct, wrong = audits(jaxpg.estimators.reinforce(), mdp, criterion)
        failed, caught = (report.conclusive & ~report.passed for report in (correct, wrong))
        print_row(f"`{name}`", f"`{criterion}`", *percentages(failed, caught))


if __name__ == "__main__":
    on_laws()
    print()
    on_examples()

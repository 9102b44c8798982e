"""Seeded families of models on which a plain linear solve loses digits or fails."""

import jax
import numpy as np

import jaxpg

ACTIONS = 3


def weights(family, rng, states):
    dense = rng.exponential(size=(states, ACTIONS, states))
    numbers = np.arange(states)
    ahead = (numbers - numbers[:, None])[:, None, :]
    match family:
        case "dense":
            return dense
        case "garnet":
            return dense * (rng.permuted(np.broadcast_to(numbers, dense.shape), axis=-1) < 3)
        case "cycle":
            return dense * (ahead % states <= 1)
        case "birth-death":
            return dense * (abs(ahead) <= 1)
        case "drifting":
            return (1 + dense) * (abs(ahead) <= 1) * np.where(ahead < 0, 6, 1)
        case "nearly reducible":
            half = numbers < states // 2
            return dense * np.where((half == half[:, None])[:, None, :], 1, 1e-9)


def draw(family, states, seed, dtype, *, offset=0.0, saturation=None):
    """A model and softmax logits, both exactly representable in `dtype`."""
    rng = np.random.default_rng(seed)
    transitions = weights(family, rng, states)
    transitions /= transitions.sum(-1, keepdims=True)
    rewards = offset + rng.random((states, ACTIONS))
    logits = rng.normal(size=rewards.shape)
    if saturation:
        logits += np.where(logits == logits.max(1, keepdims=True), saturation, -saturation)
    return jaxpg.MDP(transitions.astype(dtype), rewards.astype(dtype), 0), logits.astype(dtype)


def masked(family, seed, states=6, terminal=False, offset=0.0, saturation=0.0):
    """A masked model and logits, in numbers that float32 holds exactly."""
    rng, numbers = np.random.default_rng(seed), np.arange(states)
    if family == "several classes":
        # The first two states are transient, and the rest form two classes.
        group = np.minimum(numbers // 2, 2)
        support = (group == group[:, None]) | (group == 0)[:, None]
        transitions = weights("dense", rng, states) * support[:, None]
    else:
        transitions = weights(family, rng, states)
    transitions = np.float32(transitions / transitions.sum(-1, keepdims=True))
    rewards, logits = np.float32(offset + rng.random((states, 3))), rng.normal(size=(states, 3))
    mask = np.arange(3) != rng.integers(6, size=(states, 1))
    best = np.where(mask, logits, -np.inf).argmax(1, keepdims=True) == np.arange(3)
    ends = terminal & (numbers == states - 1)
    start = np.float32(rng.dirichlet(np.ones(states)))
    mdp = jaxpg.MDP(transitions, rewards * ~ends[:, None], start, mask, ends)
    return mdp, np.float32(logits + saturation * (best | ~mask))


ORDINARY = ("dense", "garnet", "cycle", "birth-death")
# Name: families, criterion and options of `draw`.
ROWS = {
    "dense, Garnet, cycle, birth-death; γ = 0.99": (ORDINARY, jaxpg.Discounted(0.99), {}),
    "the same, γ = 1 − 1e-6": (ORDINARY, jaxpg.Discounted(1 - 1e-6), {}),
    "the same, γ = 1 − 1e-10": (ORDINARY, jaxpg.Discounted(1 - 1e-10), {}),
    "rewards offset by 1e4, γ = 0.99": (ORDINARY, jaxpg.Discounted(0.99), {"offset": 1e4}),
    "nearly reducible, γ = 1 − 1e-6": (("nearly reducible",), jaxpg.Discounted(1 - 1e-6), {}),
    "nearly reducible, average reward": (("nearly reducible",), jaxpg.Average(), {}),
    "drifting chain, average reward": (("drifting",), jaxpg.Average(), {}),
    "logits ±20, average reward": (("dense", "garnet"), jaxpg.Average(), {"saturation": 20}),
}


def row_cases(row, states, seeds, dtype):
    families, criterion, options = ROWS[row]
    cases = [draw(family, states, seed, dtype, **options) for family in families for seed in seeds]
    return cases, criterion


def degenerate(seed, states=6, actions=3, *, paying_loops=True):
    """A model and policy in small dyadic numbers, with random zeros, masks and terminal states.

    Few successors make periodic, reducible and multichain structure common.
    """
    rng = np.random.default_rng(seed)

    def dyadic(shape, most):
        rows = np.zeros(shape)
        for row in rows.reshape(-1, shape[-1]):
            support = rng.choice(shape[-1], rng.integers(1, most + 1))
            np.add.at(row, rng.choice(support, 8), 1 / 8)
        return rows

    transitions = dyadic((states, actions, states), rng.integers(1, 4))
    stays = rng.random(states) < 0.15
    transitions[stays] = np.eye(states)[stays, None]
    pi = dyadic((states, actions), rng.integers(1, 4))
    mask = (pi > 0) | (rng.random(pi.shape) < 0.7)
    rewards = rng.integers(-4, 5, pi.shape) * (rng.random((states, 1)) < rng.choice([0.3, 1]))
    if not paying_loops:
        rewards = -abs(rewards)
    terminal = rng.random(states) < rng.choice([0, 0.3])
    start = dyadic((states,), 3)
    return jaxpg.MDP(transitions, rewards, start, mask, terminal, terminal_rewards="ignored"), pi


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

"""Models of the kinds that users bring, in which a state leads to a few neighbours."""

import numpy as np
from scipy import sparse, stats

import jaxpg


def _matrix(states, *moves):
    """From pairs of successors and probabilities. A move past either end stops there."""
    rows, shape = np.arange(states), (states, states)
    return sum(
        sparse.csr_array((np.broadcast_to(p, states), (rows, np.clip(to, 0, states - 1))), shape)
        for to, p in moves
    )


def _model(matrices, rewards, terminal=None):
    return jaxpg.SparseMDP.from_scipy(matrices, rewards, initial=0, terminal=terminal)


def queue(states, arrival=0.3, service=(0.35, 0.45, 0.6), prices=(0, 5, 20)):
    """A single server with a choice of speeds, and a cost for each customer who waits."""
    n = np.arange(states)
    moves = [((n + 1, arrival), (n - 1, q), (n, 1 - arrival - q)) for q in service]
    return _model([_matrix(states, *x) for x in moves], -(n[:, None] + np.array(prices, float)))


def inventory(states, demand=5.0, orders=(0, 20, 100)):
    n, chances = np.arange(states), stats.poisson.pmf(np.arange(16), demand)
    sales = list(enumerate(chances / chances.sum()))
    stocks = [np.minimum(n + order, states - 1) for order in orders]
    matrices = [_matrix(states, *[(held - j, p) for j, p in sales]) for held in stocks]
    costs = [0.05 * n + (30 + x) * (x > 0) - 4 * np.minimum(n + x, demand) for x in orders]
    return _model(matrices, -np.stack(costs, 1))


def replacement(states, wear=(0.35, 0.6, 0.05), price=10.0):
    """After Rust's bus engines: every state can jump back to the first few."""
    n = np.arange(states)
    matrices = [_matrix(states, *[(age + j, p) for j, p in enumerate(wear)]) for age in (n, 0 * n)]
    return _model(matrices, -np.stack([0.207 * n / states, price + 0 * n], 1))


def from_gymnasium(name, **options):
    """The newest version of that environment."""
    import gymnasium

    newest = max(known for known in gymnasium.registry if known.startswith(f"{name}-"))
    return jaxpg.from_gymnasium(gymnasium.make(newest, **options))


def lake(states):
    """The square FrozenLake nearest in size, with holes at random."""
    from gymnasium.envs.toy_text.frozen_lake import generate_random_map

    return from_gymnasium("FrozenLake", desc=generate_random_map(round(states**0.5), seed=0))

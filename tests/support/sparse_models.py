"""Large sparse models that are hard to iterate on, and a direct solver to check them with."""

import jax
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from jaxpg import SparseMDP

SIDE = 34
STATES, ACTIONS, WIDTH = SIDE**2, 2, 3  # just too many states to be solved as a dense model
NUMBERS = np.arange(STATES)[:, None, None]


def arrays(name, seed=0):
    """Successors, probabilities and rewards."""
    rng, shape, half = np.random.default_rng(seed), (STATES, ACTIONS, WIDTH), STATES // 2
    successors, probabilities = rng.integers(STATES, size=shape), rng.dirichlet([2] * 3, shape[:2])
    rewards, first_half = rng.random(shape[:2]), half > NUMBERS
    if name == "cycle":
        successors = np.broadcast_to((NUMBERS + 1) % STATES, shape)
    if name in ("walk", "queue", "corridor"):
        successors = np.broadcast_to((NUMBERS + np.arange(-1, 2)).clip(0, STATES - 1), shape)
        steps = {
            "walk": [[0.5, 0, 0.5], [0.4, 0.2, 0.4]],
            "queue": [[0.35, 0.35, 0.3], [0.6, 0.1, 0.3]],
            "corridor": [[1.0, 0, 0], [0, 0, 1]],
        }
        probabilities = np.broadcast_to(steps[name], shape)
    if name == "corridor":
        rewards = (probabilities * (successors == STATES - 1)).sum(-1)
    if name == "periodic":
        successors = successors % half + half * first_half
    if name in ("split", "nearly split", "two classes"):
        successors = successors % half + half * ~first_half
        rewards += first_half[..., 0]
    if name in ("split", "nearly split"):
        leak = 1e-13 if name == "split" else 1e-3
        for state, chance in ((0, leak), (half, 3 * leak)):
            successors[state, :, 0], probabilities[state] = (
                half - state,
                [chance, 0.5, 0.5 - chance],
            )
        successors[[1, half + 1], :, 0] = [[0], [half]]
    if name == "two classes":
        # State 0 is transient, and its action decides which class is entered.
        successors[successors == 0] = 1
        successors[0] = [[1, 2, half], [1, half, half + 1]]
    if name == "grid":
        row, column = np.divmod(NUMBERS, SIDE)
        down, right = np.array([[[1, 0, -1], [0, 1, 0]], [[0, -1, 0], [1, 0, -1]]])
        successors = (row + down).clip(0, SIDE - 1) * SIDE + (column + right).clip(0, SIDE - 1)
    if name == "reset":
        successors[..., 0] = 0
    return successors, probabilities, rewards


def stacked(names, change=lambda *arrays: arrays, **options):
    """Models of one shape, so that they share what is compiled."""
    members = [change(*arrays(name)) for name in names]
    return SparseMDP.batch(*map(np.stack, zip(*members, strict=True)), **options)


def member(batch, index):
    return jax.tree.map(lambda x: x[index], batch)


def matrices(mdp, pi):
    """P as [S·A, S], and P_π."""
    state, action, successor, probability, _ = mdp.edges()
    states, actions = mdp.rewards.shape
    probability = probability.astype(float)
    rows = sparse.csr_array(
        (probability, (state * actions + action, successor)), (states * actions, states)
    )
    return rows, sparse.csc_array(
        (probability * pi[state, action], (state, successor)), (states,) * 2
    )


def discounted(mdp, pi, gamma):
    """V, d and Q by sparse LU. With γ = 1, the chain stops in terminal states."""
    rows, chain = matrices(mdp, pi)
    going = sparse.diags_array(1.0 - np.asarray(mdp.terminal) * (gamma == 1))
    factors = splu((sparse.eye_array(len(pi)) - gamma * going @ chain).tocsc())
    rewards = np.asarray(mdp.rewards, float)
    values = factors.solve((pi * rewards).sum(1))
    occupancy = going @ factors.solve(np.asarray(mdp.initial, float), "T")
    return values, occupancy, rewards + gamma * (rows @ values).reshape(pi.shape)


def closed_states(chain):
    labels = connected_components(chain, connection="strong")[1]
    source, target = chain.nonzero()
    return ~np.isin(labels, labels[source[labels[source] != labels[target]]]), labels


def long_run(mdp, pi):
    """Gain, bias and occupancy, from the dense limiting matrix."""
    chain = matrices(mdp, pi)[1]
    closed, labels = closed_states(chain)
    generator, limit = np.eye(len(pi)) - chain.toarray(), np.zeros((len(pi), len(pi)))
    for label in set(labels[closed]):
        block = np.ix_(labels == label, labels == label)
        even = np.full(block[0].size, 1 / block[0].size)
        limit[block] = np.linalg.solve(generator[block].T + even, even)
    leaving = -generator[~closed][:, closed] @ limit[closed]
    limit[~closed] = np.linalg.solve(generator[~closed][:, ~closed], leaving)
    rewards = (pi * np.asarray(mdp.rewards, float)).sum(1)
    gain = limit @ rewards
    return gain, np.linalg.solve(generator + limit, rewards - gain), np.asarray(mdp.initial) @ limit


def with_hubs(states=STATES, **options):
    """A model in which one action leads everywhere and one to every other state."""
    rng = np.random.default_rng(0)
    counts = np.full((states, ACTIONS), WIDTH)
    counts[0, 1], counts[5, 0] = states, states // 2
    rows = np.repeat(np.arange(counts.size), counts.ravel())
    weights = rng.random(len(rows))
    edges = *np.divmod(rows, ACTIONS), rng.integers(states, size=len(rows))
    edges += (weights / np.bincount(rows, weights)[rows], rng.normal(size=len(rows)))
    return SparseMDP.from_edges(*edges, **options), edges

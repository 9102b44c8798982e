"""Optima against exhaustive search, published values and their defining equations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from tests.support import DATA
from tests.support.hard_models import degenerate, stack
from tests.support.oracle import Oracle, exact

STATES, ACTIONS = 5, 3
CASES = [degenerate(seed, STATES, ACTIONS, paying_loops=seed % 3 > 0) for seed in range(240)]
MDPS, PIS = stack(CASES)
DETERMINISTIC = np.eye(ACTIONS)[list(itertools.product(range(ACTIONS), repeat=STATES))]

solve_all = jax.jit(jax.vmap(jaxpg.solve, (0, None)))


def limit_values(mdps, policies, gamma):
    """Discounted values by NumPy, for each model and each policy that it allows."""
    chains = np.einsum("psa,msat->mpst", policies, mdps.transitions)
    rewards = np.einsum("psa,msa->mps", policies, mdps.rewards)
    values = np.linalg.solve(np.eye(STATES) - gamma * chains, rewards[..., None])[..., 0]
    allowed = np.einsum("psa,msa->mps", policies, mdps.mask).all(-1)
    return np.where(allowed[..., None], values, -np.inf)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_discounted_matches_exhaustive_search(dtype):
    best = solve_all(jax.tree.map(lambda x: x.astype(dtype), MDPS), jaxpg.Discounted(0.96875))
    expected = limit_values(MDPS, DETERMINISTIC, 0.96875).max(1)
    assert best.ok.all() and best.values.dtype == dtype
    assert_allclose(best.values, expected, atol=3e3 * np.finfo(dtype).eps)
    assert (
        abs(np.asarray(best.objective) - (MDPS.initial * expected).sum(1))
        <= np.asarray(best.gap) + 1e-13
    ).all()
    assert best.gap.max() < 1e6 * np.finfo(dtype).eps
    attained = limit_values(MDPS, np.asarray(best.policy, float), 0.96875).diagonal().T
    assert_allclose(attained, expected, atol=3e3 * np.finfo(dtype).eps)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_average_matches_exhaustive_search(dtype):
    best = solve_all(jax.tree.map(lambda x: x.astype(dtype), MDPS), jaxpg.Average())
    expected = 1e-8 * limit_values(MDPS, DETERMINISTIC, 1 - 1e-8).max(1)
    assert best.ok.all() and (np.ptp(expected, axis=1) > 0.1).sum() > 30
    assert_allclose(best.gain, expected, atol=2e-5)
    attained = 1e-8 * limit_values(MDPS, np.asarray(best.policy, float), 1 - 1e-8).diagonal().T
    assert_allclose(attained, expected, atol=2e-5)


@pytest.mark.slow
def test_total_matches_exhaustive_search():
    """Evaluation under Total is tested against exact arithmetic elsewhere."""

    def values(mdp, pi):
        return jaxpg.evaluate(mdp, pi, jaxpg.Total()).values

    every_policy = jax.jit(lambda mdp: jax.vmap(values, (None, 0))(mdp, DETERMINISTIC))
    best = jax.device_get(solve_all(MDPS, jaxpg.Total()))
    seen = set()
    for index, (mdp, _) in enumerate(CASES):
        totals = np.asarray(every_policy(mdp))
        expected = np.fmax.reduce(totals)
        found = best.values[index]
        # Where every total is -inf or does not exist, no policy is better than another.
        hopeless = ~(expected > -np.inf)
        assert_allclose(found[~hopeless], expected[~hopeless], atol=1e-11)
        assert not (found[hopeless] > -np.inf).any()
        seen |= {str(value) if not np.isfinite(value) else "finite" for value in found}
        if not hopeless.any():
            chosen = (best.policy[index] == DETERMINISTIC).all((1, 2))
            assert_allclose(totals[chosen][0], found, atol=1e-11)
    assert seen >= {"finite", "inf", "-inf"}


SOFT = [
    jaxpg.Discounted(0.9, entropy=0.5),
    jaxpg.Average(entropy=0.5),
    jaxpg.Horizon(4, 0.9, entropy=0.5),
    jaxpg.Horizon(4),
]


@pytest.mark.thorough
@pytest.mark.parametrize("criterion", SOFT, ids=str)
def test_no_nearby_or_distant_policy_is_better(criterion):
    best = jax.device_get(solve_all(MDPS, criterion))
    # Under Average, a few of these models have no greatest bias, and stop short of rounding.
    assert best.ok.all() and np.quantile(best.gap, 0.95) < 1e-11 and best.gap.max() < 1e-6
    for index, (mdp, pi) in enumerate(CASES[:60]):
        oracle, policy = Oracle(mdp, criterion), best.policy[index]
        attained = oracle.evaluate(exact(policy))["objective"]
        assert_allclose(best.objective[index], attained, atol=1e-10)
        for share in (1e-4, 1):
            rival = oracle.evaluate(exact((1 - share) * policy + share * pi))["objective"]
            assert rival <= attained + best.gap[index]


@pytest.mark.thorough
def test_soft_total_solves_the_soft_bellman_equation():
    mdp = jaxpg.random_mdp(jax.random.key(0), STATES, ACTIONS).replace(terminal=[4])
    best = jaxpg.solve(mdp, jaxpg.Total(entropy=0.3))
    q_values = mdp.rewards + mdp.transitions @ best.values
    assert_allclose(best.values[:4], 0.3 * jax.nn.logsumexp(q_values / 0.3, 1)[:4], rtol=1e-12)
    assert_allclose(best.policy[:4], jax.nn.softmax(q_values / 0.3)[:4], rtol=1e-10)

    # Waiting for free while sometimes leaving earns any amount of entropy.
    stay = np.array(mdp.transitions)
    stay[0, 0] = np.eye(STATES)[0]
    waiting = mdp.replace(transitions=stay, rewards=mdp.rewards.at[0, 0].set(0))
    assert not jaxpg.solve(waiting, jaxpg.Total(entropy=0.3)).ok


def test_a_rare_way_to_a_better_class_is_found():
    transitions = np.zeros((STATES, ACTIONS, STATES))
    transitions[range(STATES), :, range(STATES)] = 1
    transitions[0, 1, :2] = 1, 1e-25
    rewards = np.zeros((STATES, ACTIONS))
    rewards[0, 0], rewards[1] = 1, 2
    batch = stack([jaxpg.MDP(transitions, rewards)] * len(CASES))
    assert_allclose(solve_all(batch, jaxpg.Average()).gain[0], [2, 2, 0, 0, 0])


@pytest.mark.thorough
@pytest.mark.parametrize(
    "criterion",
    [jaxpg.Average(), jaxpg.Total(), SOFT[0], jaxpg.Horizon(4)],
    ids=str,
)
def test_regret_sums_to_the_gap(criterion):
    def both(mdp, pi):
        gap = jaxpg.solve(mdp, criterion).objective - jaxpg.evaluate(mdp, pi, criterion).objective
        return jaxpg.regret(mdp, pi, criterion), gap

    shares, gaps = jax.device_get(jax.jit(jax.vmap(both))(MDPS, PIS))
    known = ~np.isnan(gaps)
    assert known.sum() > 80 and (np.isfinite(gaps) & (gaps > 0.01)).sum() > 15
    assert_allclose(shares.reshape(len(gaps), -1).sum(1)[known], gaps[known], atol=1e-10)


@pytest.mark.parametrize("start", [[1.5, -0.5], [0.2, 0.2], [0, 0], [np.nan, 1]], ids=str)
def test_an_invalid_start_is_not_ok(start):
    def replaced(mdp):
        return mdp.replace(initial=jnp.zeros(STATES).at[:2].set(jnp.array(start, float)))

    best = solve_all(jax.jit(jax.vmap(replaced))(MDPS), jaxpg.Average())
    assert (best.status == jaxpg.Status.INVALID_INPUT.value).all() and np.isnan(best.gain).all()


def test_an_invalid_member_does_not_spoil_the_batch():
    rewards = np.array(MDPS.rewards)
    rewards[3] = np.nan
    mdps = jax.vmap(lambda mdp, rewards: mdp.replace(rewards=rewards))(MDPS, jnp.array(rewards))
    best, clean = (solve_all(batch, jaxpg.Average()) for batch in (mdps, MDPS))
    assert (~best.ok).nonzero()[0].tolist() == [3]
    assert np.isnan(best.policy[3]).all() and np.isnan(best.objective[3])
    assert_allclose(np.delete(best.gain, 3, 0), np.delete(clean.gain, 3, 0))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rounding_ties_1.npz", "rounding_ties_2.npz"])
def test_rounding_in_a_large_bias_is_no_reason_to_switch(name):
    """Random models with several classes, few rewards and many ties."""
    mdp = jaxpg.load(DATA / name)
    best = jaxpg.solve(mdp, jaxpg.Average())
    assert best.ok
    # Value iteration on the lazy chain, which has the same gains and is not periodic.
    transitions, values = np.asarray(mdp.transitions), np.zeros(mdp.num_states)
    rewards = np.where(mdp.mask, mdp.rewards, -np.inf)
    for _ in range(20_000):
        gain = (rewards + (transitions @ values - values[:, None]) / 2).max(1)
        values += gain
    assert_allclose(best.gain, gain, atol=1e-6)

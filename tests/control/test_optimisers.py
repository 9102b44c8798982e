"""Every family of optimisers in optax climbs, or is refused with the reason."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import jaxpg
from jaxpg.control import _optimize
from jaxpg.estimators import learn_critic

ARMS, THETA = np.array([[5.0, 4.6, 4.2]]), np.array([[0.3, -0.2, 0.1]])
BANDIT, ONCE = jaxpg.MDP(np.ones((1, 3, 1)), ARMS), jaxpg.Horizon(1)
SETTING, KEY = (BANDIT, jax.nn.softmax, THETA, ONCE), jax.random.key(0)
SGD, ADVERSARY = optax.sgd(0.5), optax.chain(contrib.normalize(), optax.sgd(0.01))
SEARCH = optax.scale_by_backtracking_linesearch(10)
RECENT = ("signum", "galore", "madgrad")  # the oldest supported optax lacks these


def named(module, names, *arguments):
    found = (name for name in names.split() if name not in RECENT or hasattr(module, name))
    return {name: getattr(module, name)(*arguments) for name in found}


# These need only the gradient.
PLAIN = {
    **named(optax, "adabelief adafactor adagrad adam adamax adamaxw adamw adan amsgrad", 0.1),
    **named(optax, "fromage lamb lion nadam nadamw novograd optimistic_adam_v2 radam", 0.1),
    **named(optax, "rmsprop rprop sign_sgd signum sm3 yogi", 0.1),
    **named(optax, "optimistic_gradient_descent sgd", 0.5),
    **named(optax, "adadelta lars", 10.0),
    **named(contrib, "acprop ademamix adopt galore madgrad muon schedule_free_adamw", 0.1),
    **named(contrib, "cocob dadapt_adamw dog dowg prodigy"),
    "simplified_ademamix": contrib.simplified_ademamix(0.01),
    "schedule_free_sgd": contrib.schedule_free_sgd(0.5),
    "noisy_sgd": optax.noisy_sgd(0.5, key=0),
    "mechanize": contrib.mechanize(optax.adam(1.0)),
    "split_real_and_imaginary": contrib.split_real_and_imaginary(SGD),
}
SPECIAL = {
    **named(optax, "polyak_sgd lbfgs"),
    "momo": contrib.momo(),
    "momo_adam": contrib.momo_adam(0.1),
    "sophia": contrib.sophia(0.02),
    "dpsgd": contrib.dpsgd(0.5, 1.0, 0.01, 0),
    "sam": optax.chain(optax.clip(1.0), contrib.sam(SGD, ADVERSARY)),
    "opaque sam": contrib.sam(SGD, ADVERSARY, opaque_mode=True),
    "lookahead": optax.lookahead(SGD, 5, 0.5),
    "MultiSteps": optax.MultiSteps(optax.polyak_sgd(), 2),
    "wrappers": optax.apply_if_finite(optax.inject_hyperparams(optax.polyak_sgd)(), 3),
    "polyak and a search": optax.chain(optax.polyak_sgd(), SEARCH),
}


def regret(theta):
    return 5 - (jax.nn.softmax(np.asarray(theta)) * ARMS).sum(-1)


def by_steps(setting, optimizer, steps):
    mdp, policy, params, criterion = setting
    state = optimizer.init(params)
    for _ in range(steps):
        params, state, *_ = jaxpg.optimize_step(mdp, policy, params, criterion, optimizer, state)
    return params


@pytest.mark.slow
def test_those_that_need_only_the_gradient_climb():
    """Each has a state of its own, so that one program serves them all."""
    count, names = len(PLAIN), sorted(PLAIN)
    mdp = jaxpg.MDP(np.ones((count, 3, count)) / count, count * ARMS.repeat(count, 0))
    optimizer = optax.partition(PLAIN, {name: name for name in names})

    def policy(params):
        return jax.nn.softmax(jnp.concatenate([params[name] for name in names]))

    run = jaxpg.optimize(mdp, policy, dict.fromkeys(names, THETA), ONCE, optimizer, 100)
    assert [x for x in names if not regret(run.params[x]) < 0.5 * regret(THETA)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECIAL)
def test_the_others_climb_and_fit_critics(name):
    optimizer = SPECIAL[name]
    run = jaxpg.optimize(*SETTING, optimizer, 100)
    assert run.ok and regret(run.params) < 0.5 * regret(THETA)
    fit = jaxpg.fit_critic(*SETTING, jnp.asarray, 4 + THETA, optimizer, 100)
    assert fit.ok and fit.error < 0.2  # from 0.6


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["momo", "opaque sam", "lookahead", "MultiSteps"])
def test_single_steps_and_sampled_critics(name):
    optimizer = SPECIAL[name]
    run = jaxpg.optimize(*SETTING, optimizer, 100)
    assert_allclose(by_steps(SETTING, optimizer, 100), run.params, rtol=1e-9)
    options = {"critic": jnp.asarray, "weights": 4 + THETA}
    assert_allclose(learn_critic(KEY, *SETTING, optimizer, 200, **options).values, ARMS, atol=0.05)


def test_polyaks_step_is_the_regret_over_the_squared_gradient():
    with jax.enable_x64(False):
        mdp, pi = jaxpg.MDP(np.ones((1, 3, 1)), ARMS), np.exp(THETA) / np.exp(THETA).sum()
        found = by_steps((mdp, *SETTING[1:]), optax.polyak_sgd(np.inf), 1)
    slope = pi * (ARMS - (pi * ARMS).sum())
    assert_allclose(found, THETA + np.asarray(regret(THETA)) * slope / (slope**2).sum(), rtol=1e-4)


def keeping_the_loss():
    return optax.GradientTransformationExtraArgs(
        lambda _: jnp.zeros(()), lambda updates, *_, value, **rest: (-updates, value)
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("criterion", "best"),
    [
        (jaxpg.Discounted(0.5, entropy=0.5), 0.5 * np.log(np.exp(ARMS / 0.5).sum()) / 0.75),
        (jaxpg.Total(), 10),
        (jaxpg.Average(), 0),
    ],
)
def test_the_loss_is_the_regret_under_each_criterion(criterion, best):
    """Each step ends the episode with probability one half."""
    mdp = jaxpg.MDP(np.full((2, 3, 2), 0.5), [ARMS[0], [0, 0, 0]], initial=0, terminal=[1])
    setting = (mdp, jax.nn.softmax, THETA.repeat(2, 0), criterion)
    step = jaxpg.optimize_step(*setting, keeping_the_loss(), None)
    assert_allclose(step.optimizer_state, best - step.objective, atol=1e-12)


def test_a_plateau_is_noticed():
    optimizer = optax.chain(optax.sgd(1e-9), contrib.reduce_on_plateau(patience=3))
    assert_allclose(jaxpg.optimize(*SETTING, optimizer, 4).optimizer_state[1].scale, 0.1)


def test_lookahead_moves_halfway_and_resumes():
    fast = jaxpg.optimize(*SETTING, SGD, 1)
    fast = jaxpg.optimize(BANDIT, jax.nn.softmax, fast, ONCE, SGD, 1)
    lookahead = optax.lookahead(SGD, 2, 0.5)
    run = jaxpg.optimize(*SETTING, lookahead, 1)
    run = jaxpg.optimize(BANDIT, jax.nn.softmax, run, ONCE, lookahead, 1)
    assert_allclose(run.params, (THETA + fast.params) / 2, atol=1e-14)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.chain(SGD, SEARCH)])
def test_nothing_is_solved_unless_the_level_of_the_loss_matters(optimizer, monkeypatch):
    def trace(optimizer):
        jax.eval_shape(lambda: jaxpg.optimize_step(*SETTING, optimizer, None))

    monkeypatch.setattr(_optimize, "solve", lambda *_: 1 / 0)
    trace(optimizer)
    with pytest.raises(ZeroDivisionError):
        trace(optax.chain(optax.polyak_sgd(), optimizer))


@pytest.mark.parametrize(
    ("optimizer", "params", "message"),
    [
        (optax.lookahead(optax.polyak_sgd(), 2, 0.5), THETA, "lacks an argument.*'value'"),
        (contrib.sam(contrib.momo(), ADVERSARY), THETA, "lacks an argument.*'value'|loss value"),
        (SPECIAL["lookahead"], optax.LookaheadParams.init_synced(THETA), r"give params\.fast"),
    ],
)
def test_what_optax_cannot_combine_is_refused(optimizer, params, message):
    with pytest.raises(ValueError, match=message):
        jaxpg.optimize(BANDIT, jax.nn.softmax, params, ONCE, optimizer, 1)

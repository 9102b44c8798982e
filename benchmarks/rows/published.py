"""Taxi and ICU-Sepsis, each as one jitted model."""

import importlib.util
from functools import cache, partial

import jax
import numpy as np

import jaxpg
from benchmarks import GAMMA, _plain, _structured
from benchmarks._row import Row, Skip
from benchmarks.rows.control import SOLVE, solve_task
from benchmarks.rows.gradients import DISCOUNTED, value_and_gradient


@cache
def _taxi():
    if not importlib.util.find_spec("gymnasium"):
        raise Skip("needs gymnasium")
    return _structured.from_gymnasium("Taxi")


@cache
def _sepsis(path):
    if path is None:
        raise Skip("needs --sepsis")
    return jaxpg.load(path, transitions="tx_mat", rewards="r_mat", initial="d_0")


def _discount(mdp, criterion):
    return GAMMA if criterion is DISCOUNTED else 1.0 - np.asarray(mdp.terminal)


def gradient_task(mdp, criterion):
    discount = _discount(mdp, criterion)

    def plain(*arguments):
        return mdp.initial @ _plain.state_values(*arguments, discount)

    return value_and_gradient(criterion, plain)


def _solve(mdp, criterion):
    return SOLVE if criterion is DISCOUNTED else solve_task(criterion, _discount(mdp, criterion))


def _contest(task, load, criterion, row):
    mdp = load()
    logits = jax.random.normal(jax.random.key(0), mdp.rewards.shape)
    return task(mdp, criterion).contest(mdp, (mdp.transitions, mdp.rewards, logits))


def rows(sepsis):
    models = [
        ("Taxi", _taxi, DISCOUNTED, ""),
        ("ICU-Sepsis", partial(_sepsis, sepsis), jaxpg.Total(), ", Total"),
    ]
    return [
        Row("published", name + suffix, None, partial(_contest, task, load, criterion), model)
        for model, load, criterion, suffix in models
        for name, task in [("gradient", gradient_task), ("solve", _solve)]
    ]

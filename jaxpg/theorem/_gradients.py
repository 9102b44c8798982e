"""The gradient of the objective, by the policy gradient theorem and by autodiff."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from jaxpg._xla.calls import jit, varying
from jaxpg._xla.tangents import nan_unless
from jaxpg._xla.tracing import bounded_jit, traced
from jaxpg.bellman._attempts import with_lazy_fallback
from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.bellman._result import Result
from jaxpg.evaluation._evaluate import Analysis, analyse
from jaxpg.models._checks import is_traced
from jaxpg.models._model import Model
from jaxpg.models._tables import policy_table
from jaxpg.policies import direct, escort
from jaxpg.theorem._parameters import as_parameters, check_function, check_parameters

Params = Any
Policy = Callable[[Params], Array]
GradientFunction = Callable[[Model, Policy, Params, Criterion], Params]
# Any other policy may read state that changes between calls, so a plain call must run it afresh.
PURE_POLICIES = (jax.nn.softmax, direct, escort)
POLICY = " from params to a table, like jax.nn.softmax"


def policy_gradient(mdp: Model, policy: Policy, params: Params, criterion: Criterion) -> Params:
    """∇ρ = Σₛ d(s) Σₐ ∇π(s, a) Q(s, a), after Sutton, McAllester, Singh and Mansour (2000).

    It takes one evaluation and one vector-Jacobian product of `policy`, a function from `params`
    to a table of probabilities. Under `Average` with several closed classes, it includes the term
    for the change in which class is reached.

    >>> mdp = MDP([[[1.0], [1.0]]], [[0.0, 1.0]])
    >>> policy_gradient(mdp, jax.nn.softmax, jnp.zeros((1, 2)), Discounted(0.75)).tolist()
    [[-1.0, 1.0]]
    """
    table, pull_back = linearised(mdp, policy, params, criterion)
    return pull_back(_by_theorem(mdp, table, criterion))


def autodiff_gradient(mdp: Model, policy: Policy, params: Params, criterion: Criterion) -> Params:
    """`jax.grad` of `evaluate(mdp, policy(params), criterion).objective`."""
    table, pull_back = linearised(mdp, policy, params, criterion)
    return pull_back(_by_autodiff(mdp, table, criterion))


def linearised(
    mdp: Model, policy: Policy, params: Params, criterion: Criterion
) -> tuple[Array, Callable[[Array], Params]]:
    """The policy's checked table, and the map from a gradient in the table to one in `params`.

    Splitting the chain rule here lets a plain call check the table, and reuse the compiled solver
    whatever the policy.
    """
    check_function("policy", policy, POLICY)
    check_parameters("params", params)
    params = varying(params, mdp, criterion)  # or the devices' gradients would be added up
    pull_back: Callable[[Array], tuple[Params]]
    if _is_pure(policy) and not is_traced(params):
        policy = Partial(policy)
        output, pull_back = _compiled_table(policy, params), partial(_pulled_back, policy, params)
    else:
        output, pull_back = jax.vjp(policy, params)
    table = _checked_table(mdp, output, criterion)
    return table, lambda weights: pull_back(weights.astype(output.dtype))[0]


def current_policy(
    mdp: Model, policy: Policy, params: Params, criterion: Criterion
) -> tuple[Partial, Params, Array]:
    """The policy as it is now, to pass to a compiled program, `params` as arrays, and its table."""
    check_function("policy", policy, POLICY)
    params = varying(as_parameters("params", params), mdp, criterion)
    current = Partial(policy) if _is_pure(policy) else traced(policy, params)
    return current, params, _checked_table(mdp, _compiled_table(current, params), criterion)


def _is_pure(policy: Policy) -> bool:
    return any(policy is pure for pure in PURE_POLICIES)


def _checked_table(mdp: Model, output: Array, criterion: Criterion) -> Array:
    table = policy_table(mdp, output, steps=time_steps(criterion), name="policy(params)")
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise ValueError("policy(params) holds integers, which have no gradient; return floats.")
    return table


def table_weights(analysis: Analysis, weights: Array, table: Array) -> Array:
    """From weights on the conditioned policy, centred under it, to a gradient in `table`."""
    weights = jnp.where(analysis.problem.live, weights / analysis.result.mass[..., None], 0)
    if weights.ndim > table.ndim:
        weights = weights.sum(0)
    return weights * nan_unless(analysis.has_gradient, weights.dtype)


def theorem_weights(result: Result) -> Array:
    """d·(Q − V). The baseline V changes nothing, but keeps large values from cancelling."""
    return reduce(jnp.add, (states[..., None] * table for states, table in result.gradient_terms()))


def differentiate(mdp: Model, table: Array, criterion: Criterion) -> tuple[Array, Analysis]:
    """The gradient in `table` by autodiff, and the evaluation that it went through."""

    def objective(table: Array) -> tuple[Array, Analysis]:
        analysis = analyse(mdp, table, criterion)
        return analysis.evaluation.objective, analysis

    return jax.grad(objective, has_aux=True)(table)


@with_lazy_fallback
@jit
def _by_theorem(mdp: Model, table: Array, criterion: Criterion) -> tuple[Array, Array]:
    analysis = analyse(mdp, table, criterion)
    return table_weights(analysis, theorem_weights(analysis.result), table), analysis.result.status


@with_lazy_fallback
@jit
def _by_autodiff(mdp: Model, table: Array, criterion: Criterion) -> tuple[Array, Array]:
    gradient, analysis = differentiate(mdp, table, criterion)
    return gradient, analysis.result.status


@bounded_jit()
def _compiled_table(policy: Partial, params: Params) -> Array:
    return policy(params)


@jit
def _pulled_back(policy: Partial, params: Params, weights: Array) -> tuple[Params]:
    return jax.vjp(policy, params)[1](weights)

"""Gradient ascent on the exact objective with optax: as one compiled loop, or step by step."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array

from jaxpg._display import readable
from jaxpg._xla.promotion import with_promotion
from jaxpg._xla.tracing import bounded_jit, traced
from jaxpg.bellman._criterion import Criterion
from jaxpg.control._solve import solve
from jaxpg.critics._descent import Descent, Loss, cast_like, start_descent, tree_nan_unless
from jaxpg.critics._natural import fit_compatible, natural_gradient
from jaxpg.evaluation._evaluate import analyse, evaluate
from jaxpg.models._checks import check_count
from jaxpg.models._model import Model
from jaxpg.theorem._gradients import (
    Params,
    Policy,
    autodiff_gradient,
    current_policy,
    linearised,
    policy_gradient,
    table_weights,
    theorem_weights,
)
from jaxpg.theorem._parameters import check_function
from jaxpg.theorem._verify import check_like


@readable
class Run(NamedTuple):
    """The outcome of `optimize`. Pass it in place of `params` to go on from where it ended.

    Attributes:
        params, optimizer_state: after the last step.
        objectives: the exact objective at each of `steps`.
        records: `record(params)` at each of `steps`, stacked; None without `record`.
        ok: false, with NaN `params`, if an objective was not finite or a step overflowed. The
            objectives and records from before that step are kept.
        steps: how many steps had been taken at each kept point, counting those of earlier runs.
    """

    params: Params
    objectives: Array
    records: Any
    optimizer_state: Any
    ok: Array
    steps: Array


@readable
class Step(NamedTuple):
    """The outcome of `optimize_step`.

    Attributes:
        params, optimizer_state: after the step.
        objective: before the step, at the parameters that were given.
        ok: false, with NaN `params`, if that objective is not finite or the step overflowed.
    """

    params: Params
    optimizer_state: Any
    objective: Array
    ok: Array


class _Ascent(NamedTuple):
    """What is maximised, with the user's functions as they are now."""

    mdp: Model
    criterion: Criterion
    policy: Partial
    gradient: Partial
    project: Partial | None

    def loss(self, best: Array | None, key: Array | None) -> Loss:
        """The regret against the objective `best`, or without it the negated objective."""
        best = jnp.zeros((), self.mdp.rewards.dtype) if best is None else best
        return Loss(Partial(_Ascent.value, self, best), Partial(_Ascent.direction, self, key))

    def value(self, best: Array, trial: Params) -> Array:
        table = self.policy(self.projected(trial))
        return best - evaluate(self.mdp, table, self.criterion).objective

    def direction(self, key: Array | None, trial: Params, number: int) -> Params:
        key = None if key is None else jax.random.fold_in(key, number)
        return _differentiated(self, self.projected(trial))[2](key)

    def projected(self, params: Params) -> Params:
        return params if self.project is None else cast_like(self.project(params), params)


def optimize(
    mdp: Model,
    policy: Policy,
    params: Params,
    criterion: Criterion,
    optimizer: Any,
    steps: int,
    *,
    gradient: Callable[..., Params] = policy_gradient,
    key: Array | None = None,
    project: Callable[[Params], Params] | None = None,
    record: Callable[[Params], Any] | None = None,
    every: int = 1,
    optimizer_state: Any = None,
) -> Run:
    """Maximise the objective of `policy(params)` with an optax transformation.

    Args:
        params: where to start, or an earlier `Run` to resume.
        optimizer: pass it as you would to minimise a loss. One that reads the loss, like
            `polyak_sgd`, sees the regret against the optimum of `solve`.
        gradient: a gradient function, like `natural_gradient`; with `key`, an estimator. Step n
            draws with `jax.random.fold_in(key, n)`.
        project: applied to the parameters after each step, like `project_simplex`.
        record: a function of the parameters, whose results are kept with the objectives.
        every: keep the start, each `every`-th step and the last.
        optimizer_state: by default that of the resumed run, or `optimizer.init(params)`.

    >>> import optax
    >>> mdp, theta = MDP([[[1.0], [1.0]]], [[0.0, 1.0]]), jnp.zeros((1, 2))
    >>> run = optimize(mdp, jax.nn.softmax, theta, Average(), optax.adam(1.0), 50, every=20)
    >>> run.steps.tolist(), run.objectives.round(2).tolist()
    ([0, 20, 40, 50], [0.5, 1.0, 1.0, 1.0])
    """
    steps, every = check_count("steps", steps, least=0), check_count("every", every)
    taken: Any = 0
    if isinstance(params, Run):
        optimizer_state = params.optimizer_state if optimizer_state is None else optimizer_state
        params, taken = params.params, params.steps[-1]
    problem, method = (mdp, policy, params, criterion), (gradient, key, project)
    ascent, descent, params, state = _start(problem, optimizer, optimizer_state, *method)
    if record is not None:
        check_function("record", record)
        record = traced(record, params)
    every, taken = min(every, max(steps, 1)), jnp.asarray(taken, jnp.int32)
    return _run(ascent, descent, record, steps, every, (key, params, state, taken))


@bounded_jit(static_argnames=("steps", "every"))
def _run(
    ascent: _Ascent, descent: Descent, recorder: Any, steps: int, every: int, start: tuple
) -> Run:
    """The last pass only evaluates. Inside the loop, it needs no second copy of the solver."""
    (mdp, criterion, policy, *_), (key, params, state, taken) = ascent, start
    record, best = partial(recorder or (lambda _: None)), _optimum(ascent, descent)
    kept = jnp.minimum(jnp.arange(0, steps + every, every, jnp.int32), steps)
    table = jax.eval_shape(lambda: linearised(mdp, policy, params, criterion)[0])
    entry = (jax.ShapeDtypeStruct((), table.dtype), jax.eval_shape(record, params))

    def blank(shapes: Any, *lead: int) -> Any:
        return jax.tree.map(lambda x: jnp.zeros((*lead, *x.shape), x.dtype), shapes)

    def one_pass(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        params, state, ok, history = carry
        objective, advance = _assess(ascent, descent, best, params)
        wanted = (index % every == 0) | (index == steps)
        recorded = lax.cond(wanted, partial(record, params), partial(blank, entry[1]))
        # A step that is not kept writes to the place of the next one that is.
        put = partial(lax.dynamic_update_index_in_dim, index=-(-index // every), axis=0)
        history = jax.tree.map(put, history, (objective, recorded))
        drawn = None if key is None else jax.random.fold_in(key, taken + index)
        params, state, sound = lax.cond(
            index < steps,
            partial(advance, state, drawn),
            lambda: (params, state, jnp.isfinite(objective)),
        )
        return tree_nan_unless(params, sound), state, ok & sound, history

    first = (params, state, jnp.array(True), blank(entry, len(kept)))
    params, state, ok, (objectives, records) = lax.fori_loop(0, steps + 1, one_pass, first)
    return Run(params, objectives, records, state, ok, taken + kept)


def optimize_step(
    mdp: Model,
    policy: Policy,
    params: Params,
    criterion: Criterion,
    optimizer: Any,
    optimizer_state: Any,
    *,
    gradient: Callable[..., Params] = policy_gradient,
    key: Array | None = None,
    project: Callable[[Params], Params] | None = None,
) -> Step:
    """One step of `optimize`, for loops of your own. Start from `optimizer.init(params)`.

    >>> import optax
    >>> mdp, theta, sgd = MDP([[[1.0], [1.0]]], [[0.0, 1.0]]), jnp.zeros((1, 2)), optax.sgd(0.5)
    >>> step = optimize_step(mdp, jax.nn.softmax, theta, Discounted(0.75), sgd, sgd.init(theta))
    >>> step.params.tolist(), float(step.objective)
    ([[-0.5, 0.5]], 2.0)
    """
    problem, method = (mdp, policy, params, criterion), (gradient, key, project)
    ascent, descent, params, state = _start(problem, optimizer, optimizer_state, *method)
    return _step(ascent, descent, params, state, key)


@bounded_jit()
def _step(ascent: _Ascent, descent: Descent, params: Params, state: Any, key: Array | None) -> Step:
    objective, advance = _assess(ascent, descent, _optimum(ascent, descent), params)
    params, state, ok = advance(state, key)
    return Step(tree_nan_unless(params, ok), state, objective, ok)


def _start(
    problem: tuple, optimizer: Any, state: Any, gradient: Any, key: Array | None, project: Any
) -> tuple[_Ascent, Descent, Params, Any]:
    """Check the arguments, and trace the functions among them."""
    from optax import LookaheadParams

    mdp, policy, params, criterion = problem
    if isinstance(params, LookaheadParams):
        raise ValueError(
            "params is a LookaheadParams; give params.fast, since the slow parameters are kept in "
            "the optimizer's state."
        )
    current, params, _ = current_policy(*problem)
    if key is not None and gradient in (policy_gradient, autodiff_gradient, natural_gradient):
        raise ValueError(
            "key is given, but gradient is exact and draws nothing; leave key out, or pass an "
            "estimator as gradient."
        )
    if gradient in (policy_gradient, natural_gradient):
        gradient = Partial(gradient)
    else:
        gradient = traced_gradient("gradient", gradient, key, mdp, policy, params, criterion)
    if project is not None:
        check_function("project", project)
        project = traced(project, params)
    ascent = _Ascent(mdp, criterion, current, gradient, project)
    loss = ascent.loss(jax.ShapeDtypeStruct((), mdp.rewards.dtype), key)  # type: ignore[arg-type]
    descent, state = start_descent(optimizer, loss, params, state)
    return ascent, descent, params, state


def _optimum(ascent: _Ascent, descent: Descent) -> Array | None:
    """The best objective of any policy, if the optimiser needs a loss that is 0 there."""
    if not descent.reads_loss:
        return None
    return solve(ascent.mdp, ascent.criterion).objective.astype(ascent.mdp.rewards.dtype)


def _assess(
    ascent: _Ascent, descent: Descent, best: Array | None, params: Params
) -> tuple[Array, Callable[[Any, Array | None], tuple[Params, Any, Array]]]:
    """The objective, and the function that steps from here. They share one evaluation."""
    objective, slope, direction = _differentiated(ascent, params)
    value = -objective if best is None else jnp.maximum(best - objective, 0)

    def advance(state: Any, key: Array | None) -> tuple[Params, Any, Array]:
        # A line search needs the true slope, whatever the direction.
        loss = ascent.loss(best, key)
        moved, state, ok = descent.step(loss, state, params, value, slope, direction(key))
        return ascent.projected(moved), state, ok

    return objective, advance


def _differentiated(
    ascent: _Ascent, params: Params
) -> tuple[Array, Params, Callable[[Array | None], Params]]:
    """The objective, the gradient of the loss, and the direction that stands for it, by key."""
    mdp, criterion, policy, gradient, _ = ascent
    table, pull_back = linearised(mdp, policy, params, criterion)
    analysis = analyse(mdp, table, criterion)
    slope = pull_back(-table_weights(analysis, theorem_weights(analysis.result), table))

    def direction(key: Array | None) -> Params:
        if gradient.func is policy_gradient:
            return slope
        if gradient.func is natural_gradient:
            uphill = fit_compatible(mdp, policy, params, analysis, strict=False).weights
        else:
            uphill = gradient(key, mdp, params, criterion)
        return jax.tree.map(jnp.negative, uphill)

    return analysis.evaluation.objective, slope, direction


def traced_gradient(name: str, gradient: Any, key: Array | None, *problem: Any) -> Partial:
    """A user's gradient function or estimator, as a function of (key, mdp, params, criterion)."""
    check_function(name, gradient)
    mdp, policy, params, criterion = problem
    return traced(partial(_call_gradient, gradient, policy), key, mdp, params, criterion)


def _call_gradient(
    gradient: Any, policy: Policy, key: Any, mdp: Model, params: Params, criterion: Any
) -> Params:
    found = gradient(*(() if key is None else (key,)), mdp, policy, params, criterion)
    check_like(found, params)
    return found


@with_promotion
def project_simplex(table: Any, mask: Any = True) -> Array:
    """The nearest table whose rows are distributions, with zeros where `mask` is false.

    This is the `project` of projected gradient ascent. optax's `projection_simplex` would make the
    whole table sum to 1, and loses that sum to rounding after a long step.

    >>> project_simplex(jnp.array([[1.0, 0.5, -1.0], [7.0, 9.0, 0.0]])).tolist()
    [[0.75, 0.25, 0.0], [0.0, 1.0, 0.0]]
    """
    from optax.projections import projection_simplex

    table = jnp.where(mask, jnp.asarray(table), -jnp.inf)
    # A shift changes nothing, and an entry more than 1 below the largest gets nothing.
    table = jnp.maximum(table - table.max(-1, keepdims=True), -2.0)
    return jnp.vectorize(projection_simplex, signature="(a)->(a)")(table)

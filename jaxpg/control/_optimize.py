"""Gradient ascent on the exact objective, as one compiled loop."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array

from jaxpg._display import readable
from jaxpg._xla.tracing import bounded_jit, traced
from jaxpg.bellman._criterion import Criterion
from jaxpg.control._step import Ascent, assess, optimum, start
from jaxpg.critics._descent import Descent, spoilt
from jaxpg.models._checks import check_count
from jaxpg.models._model import Model
from jaxpg.theorem._gradients import Params, Policy, linearised, policy_gradient
from jaxpg.theorem._parameters import check_function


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
    problem = (mdp, policy, params, criterion)
    ascent, descent, params, state = start(
        problem, optimizer, optimizer_state, gradient, project, key
    )
    if record is not None:
        check_function("record", record)
        record = traced(record, params)
    every, taken = min(every, max(steps, 1)), jnp.asarray(taken, jnp.int32)
    return _run(ascent, descent, record, steps, every, key, params, state, taken)


@bounded_jit(static_argnames=("steps", "every"))
def _run(
    ascent: Ascent,
    descent: Descent,
    recorder: Partial | None,
    steps: int,
    every: int,
    key: Array | None,
    params: Params,
    state: Any,
    taken: Array,
) -> Run:
    """The last pass only evaluates. Inside the loop, it needs no second copy of the solver."""
    mdp, criterion, policy, *_ = ascent
    record, best = partial(recorder or (lambda _: None)), optimum(ascent, descent)
    kept = jnp.minimum(jnp.arange(0, steps + every, every, jnp.int32), steps)
    table = jax.eval_shape(lambda: linearised(mdp, policy, params, criterion)[0])
    entry = (jax.ShapeDtypeStruct((), table.dtype), jax.eval_shape(record, params))

    def blank(shapes: Any, *lead: int) -> Any:
        return jax.tree.map(lambda x: jnp.zeros((*lead, *x.shape), x.dtype), shapes)

    def one_pass(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        params, state, ok, history = carry
        objective, advance = assess(ascent, descent, best, params)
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
        return spoilt(params, sound), state, ok & sound, history

    first = (params, state, jnp.array(True), blank(entry, len(kept)))
    params, state, ok, (objectives, records) = lax.fori_loop(0, steps + 1, one_pass, first)
    return Run(params, objectives, records, state, ok, taken + kept)

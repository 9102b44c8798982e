"""`jaxpg optimize`."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from typer import Option

import jaxpg
from jaxpg import policies
from jaxpg.bellman._criterion import Criterion
from jaxpg.cli import _export as export
from jaxpg.cli import _output as report
from jaxpg.cli import _tables as tables
from jaxpg.cli._inputs import check_room, member_keys, one_problem
from jaxpg.cli._named import whole_numbers
from jaxpg.cli._options import ResultFlags, count, flag
from jaxpg.control._regret import compare, conditioned, find_optimum
from jaxpg.models._model import Model
from jaxpg.theorem._gradients import Params, Policy

MOST_STAGES = 25
CURVE_ROWS = 11
LEARNING_RATES = {"adam": 0.1, "sgd": 1.0, "rmsprop": 0.01, "adagrad": 1.0, "lbfgs": None}


@dataclass
class OptimizeFlags(ResultFlags):
    policy: Literal["softmax", "direct", "escort", "mlp"] = flag(
        "The class of the policy.", default="softmax"
    )
    observations: str | None = flag("What the policy sees in each state, like 0,0,1,1.", "LIST")
    optimizer: Literal["adam", "sgd", "rmsprop", "adagrad", "lbfgs"] | None = flag(
        "By default adam, or sgd with --natural."
    )
    natural: bool = Option(False, "--natural", help="Follow the natural gradient.")
    steps: int = count(1, "How many steps to take.", default=500)
    learning_rate: float | None = flag("By default 0.1 for adam and 1 for sgd.", "RATE")


def optimize(flags: OptimizeFlags) -> int:
    """Improve a policy by exact gradient ascent.

    It reports the gap to the optimum, and the decisions that account for it. With no criterion,
    it uses --gamma 0.99. --plot draws the gap by step, or with --grid the last policy.

    \b
    Examples:
      jaxpg optimize gym:FrozenLake-v1 --gamma 0.99 --natural --learning-rate 10
      jaxpg optimize example:short_corridor --gamma 1 --observations 0,0,0,0
      jaxpg optimize machine.csv --gamma 0.95 --output learnt.csv --plot gap.png
    """
    import optax

    natural, learning_rate = flags.natural, flags.learning_rate
    name = flags.optimizer or ("sgd" if natural else "adam")
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise ValueError(f"--learning-rate is {learning_rate}; give a positive, finite number.")
    if name == "lbfgs" and (natural or flags.policy == "direct"):
        other = "--natural" if natural else "--policy direct"
        raise ValueError(f"--optimizer lbfgs cannot go with {other}; use sgd or adam.")
    learning_rate = learning_rate or LEARNING_RATES[name]
    mdp, criterion = one_problem(flags)
    export.grid_shape(flags, mdp)  # a wrong one is refused before the work
    function, params, project = _start(flags, mdp)
    options = {
        "optimizer": getattr(optax, name)(learning_rate),
        "gradient": jaxpg.natural_gradient if natural else jaxpg.policy_gradient,
        "project": project,
    }
    run = _run_in_stages(mdp, function, params, criterion, flags.steps, **options)
    if run.steps[-1] == 0:
        status = jaxpg.evaluate(mdp, function(params), criterion).status
        if int(status) in (jaxpg.Status.OK, jaxpg.Status.NO_TOTAL):
            raise ValueError(f"{report.NO_GRADIENT} to follow: {report.ENDLESS}; {report.REMEDY}.")
        return report.fail(report.untrusted(flags, mdp, status))
    method = {"optimizer": name, "learning_rate": learning_rate, "natural": natural}
    facts = report.setting(flags, mdp, criterion) | method
    pi = jax.device_get(conditioned(mdp, function(run.params)))
    return _conclude(flags, facts, mdp, criterion, run, pi)


def _conclude(
    flags: OptimizeFlags, facts: export.Fields, mdp: Model, criterion: Criterion, run: Any, pi: Any
) -> int:
    """Compare the last policy with the optimum, and report it."""
    comparison = None
    with report.progress("Solving"):
        if run.ok:
            result = jax.device_get(jaxpg.evaluate(mdp, pi, criterion))
            comparison = compare(mdp, pi, criterion, result)
        best = (comparison.best if comparison else find_optimum(mdp, criterion)).solution
    objective, optimum = float(run.objectives[-1]) if run.ok else math.nan, float(best.objective)
    ending = {"objective": objective, "optimum": optimum, "gap": optimum - objective}
    fields = {name: getattr(run, name) for name in ("objectives", "steps", "ok")} | {"policy": pi}
    if comparison:
        fields = result._asdict() | export.comparison_fields(comparison) | fields
    fields = export.export_result(flags, mdp, fields | ending, pi, comparison and comparison.best)
    if comparison and flags.plot and flags.grid:
        export.draw_policy(flags.plot, mdp, export.grid_shape(flags, mdp), pi, result)
    elif comparison and flags.plot:
        export.draw_run(flags.plot, run, best)
    if flags.json:
        decisions = export.named_decisions(mdp, pi, comparison)
        report.print_json(facts | {"params": run.params} | fields | decisions)
    else:
        _print_run(mdp, facts, ending, run)
        if comparison:
            tables.print_policy(mdp, criterion, pi, result, comparison)
    tables.print_findings(flags, mdp, best)
    if not run.ok:
        problem = f"the run diverged by step {run.steps[-1]}; lower --learning-rate"
        return report.fail(problem + report.unwritten(flags))
    tables.note_no_optimum(flags, mdp, best)
    return 0


def _start(flags: OptimizeFlags, mdp: Model) -> tuple[Policy, Params, Any]:
    """The policy, parameters that make it uniform or nearly so, and its projection."""
    seen = None
    if (text := flags.observations) is not None:
        if len(numbers := whole_numbers(text) or []) != mdp.num_states:
            remedy = f"give {mdp.num_states} whole numbers, one for each state"
            raise ValueError(f"--observations is {text!r}; {remedy}.")
        seen = np.unique(numbers, return_inverse=True)[1]
    rows, actions = mdp.num_states if seen is None else int(seen.max()) + 1, mdp.num_actions
    ones, project = jnp.ones((rows, actions)), None
    policy: Any
    params: Any
    match flags.policy:
        case "softmax":
            policy, params = jax.nn.softmax, 0 * ones
        case "escort":
            policy, params = policies.escort, ones
        case "direct":
            project = partial(jaxpg.project_simplex, mask=mdp.mask if seen is None else True)
            policy, params = policies.direct, project(ones)
        case "mlp":
            check_room(mdp, 4 * rows**2 * ones.itemsize, "a --policy other than mlp")
            key = member_keys(flags.seed, 0)[1]
            policy, params = policies.mlp(np.eye(rows)), policies.mlp_params(key, rows, actions)
    return policy if seen is None else policies.aliased(seen, policy), params, project


def _run_in_stages(
    mdp: Model, policy: Policy, params: Params, criterion: Criterion, steps: int, **options: Any
) -> jaxpg.Run:
    """One run, paused to show progress. Its stages are equally long, so it compiles once."""
    stages = max(count for count in range(1, MOST_STAGES + 1) if steps % count == 0)
    length, state = steps // stages, options["optimizer"].init(params)
    options |= {"steps": length, "every": max(1, steps // 10_000)}
    objectives, taken = [], []
    with report.progress("Optimising", steps) as advance:
        for stage in range(stages):
            run = jaxpg.optimize(mdp, policy, params, criterion, optimizer_state=state, **options)
            params, state, repeated = run.params, run.optimizer_state, int(stage > 0)
            objectives += np.asarray(run.objectives)[repeated:].tolist()
            taken += (stage * length + np.asarray(run.steps))[repeated:].tolist()
            if not run.ok:
                break
            advance(length)
    kept = np.cumprod([True, *np.isfinite(objectives[:-1])], dtype=bool)
    history: Any = np.array(objectives)[kept], np.array(taken)[kept]
    return run._replace(objectives=history[0], steps=history[1])


def _print_run(mdp: Model, facts: export.Fields, ending: dict[str, float], run: jaxpg.Run) -> None:
    rate, natural = facts.pop("learning_rate"), facts.pop("natural")
    facts["optimizer"] += f" at learning rate {rate:g}" if rate else " with a line search"
    facts["optimizer"] += ", on the natural gradient" * natural
    report.print_summary(mdp, facts, ending)
    rows = np.unique(np.linspace(0, len(run.steps) - 1, CURVE_ROWS).round().astype(int))
    title, objectives = "cost" if mdp.costs else "objective", run.objectives[rows]
    columns = {"step": [f"{step:,}" for step in run.steps[rows]]}
    columns[title] = [report.number(value, 7) for value in report.signed(mdp, objectives)]
    columns["gap"] = [report.number(ending["optimum"] - value, 3) for value in objectives]
    report.print_table(columns)

"""`jaxpg evaluate` and `jaxpg solve`."""

from dataclasses import dataclass

import jax
from typer import Option

import jaxpg
from jaxpg.cli import _export as export
from jaxpg.cli import _output as report
from jaxpg.cli import _tables as tables
from jaxpg.cli._inputs import one_problem, pays_nothing
from jaxpg.cli._options import ResultFlags, flag
from jaxpg.cli._policy import chosen_policy, masked_mass
from jaxpg.control._regret import compare, conditioned, find_optimum


@dataclass
class EvaluateFlags(ResultFlags):
    policy: str = Option(
        "uniform", "--policy", metavar="POLICY", help="A file, one action, or new=run,worn=repair."
    )
    gap: bool = flag("Compare with the optimum, which takes longer.", default=True)


def evaluate(flags: EvaluateFlags) -> int:
    """Find the value of a policy, and the decisions that matter most.

    A policy's .csv has the columns state and action, and optionally probability. It may also be
    FILE.npy, FILE.npz:NAME or an array of the model's .npz, holding probabilities [S, A] or
    integer actions [S]. With no criterion, it uses --gamma 0.99; but for a table without
    rewards, it gives the stationary distribution, or the expected visits if episodes end.

    \b
    Examples:
      jaxpg evaluate machine.csv --policy current.csv --gamma 0.95 --initial new
      jaxpg evaluate machine.csv --policy '*=run,broken=replace' --output results.csv
      jaxpg evaluate example:gridworld --gamma 0.9 --plot grid.png
      jaxpg evaluate model.npz --policy policy.npy --gamma 1 --terminal 713,714,715
    """
    mdp, criterion = one_problem(flags)
    shape = export.grid_shape(flags, mdp)
    given = chosen_policy(flags.policy, flags, mdp, criterion)
    pi, removed = jax.device_get(conditioned(mdp, given)), masked_mass(mdp, given)
    gap = flags.gap and not pays_nothing(flags)
    with report.progress("Evaluating"):
        result = jax.device_get(jaxpg.evaluate(mdp, pi, criterion))
        comparison = compare(mdp, pi, criterion, result) if gap and result.ok else None
    best = comparison.best if comparison else None
    facts = report.setting(flags, mdp, criterion) | {"policy": flags.policy}
    fields = result._asdict() | export.comparison_fields(comparison) | {"masked_mass": removed}
    reported = export.export_result(flags, mdp, fields, pi, best)
    if result.ok and flags.plot:
        export.draw_policy(flags.plot, mdp, shape, pi, result, best and best.solution)
    if flags.json:
        report.print_json(facts | reported | export.named_decisions(mdp, pi, comparison))
    elif pays_nothing(flags):
        report.print_summary(mdp, facts, {})
        tables.print_occupancy(mdp, criterion, pi, result)
    else:
        numbers = {name: fields[name] for name in ("objective", "optimum", "gap") if name in fields}
        report.print_summary(mdp, facts, numbers | {"residual": report.number(result.residual, 2)})
        tables.print_policy(mdp, criterion, pi, result, comparison)
    tables.print_findings(flags, mdp, best and best.solution)
    tables.note_no_optimum(flags, mdp, best and best.solution)
    return report.conclude(flags, mdp, result)


def solve(flags: ResultFlags) -> int:
    """Find the best policy and its values.

    For each state it gives the best action, any that tie with it, and how much worse the next
    best is. With no criterion, it uses --gamma 0.99.

    \b
    Examples:
      jaxpg solve machine.csv --gamma 0.95 --output best.csv
      jaxpg solve gym:FrozenLake-v1 --gamma 1 --plot lake.png
      jaxpg solve model.npz --average --json
    """
    mdp, criterion = one_problem(flags)
    shape = export.grid_shape(flags, mdp)
    with report.progress("Solving"):
        best = find_optimum(mdp, criterion)
    result, facts = best.solution, report.setting(flags, mdp, criterion)
    fields = result._asdict() | {"optimal": best.optimal}
    fields = export.export_result(flags, mdp, fields, result.policy, best)
    if result.ok and flags.plot:
        export.draw_policy(flags.plot, mdp, shape, result.policy, result)
    if flags.json:
        report.print_json(facts | fields | {"best_actions": export.best_actions(mdp, best)})
    else:
        search = {"gap": f"at most {report.number(result.gap, 2)}", "steps": result.steps}
        headline = {"optimum" if mdp.costs else "objective": result.objective}
        report.print_summary(mdp, facts, headline | search)
        tables.print_optimum(mdp, criterion, best)
    tables.print_findings(flags, mdp, result)
    return report.conclude(flags, mdp, result)

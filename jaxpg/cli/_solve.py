"""`jaxpg solve`."""

from jaxpg.cli import _export as export
from jaxpg.cli import _output as report
from jaxpg.cli import _pictures as pictures
from jaxpg.cli._inputs import one_problem
from jaxpg.cli._options import ResultFlags
from jaxpg.cli._tables import print_findings, print_optimum
from jaxpg.control._decisions import find_optimum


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
    shape = pictures.grid_shape(flags, mdp)
    with report.progress("Solving"):
        best = find_optimum(mdp, criterion)
    result, facts = best.solution, report.setting(flags, mdp, criterion)
    fields = result._asdict() | {"optimal": best.optimal} | export.observations(flags)
    fields = export.as_reported(mdp, fields)
    if result.ok and flags.output:
        export.write_result(flags.output, mdp, fields, best)
    if result.ok and flags.plot:
        pictures.draw_policy(flags.plot, mdp, shape, result.policy, result)
    if flags.json:
        report.print_json(facts | fields | {"best_actions": export.best_actions(mdp, best)})
    else:
        search = {"gap": f"at most {report.number(result.gap, 2)}", "steps": result.steps}
        headline = {"optimum" if mdp.costs else "objective": result.objective}
        report.print_summary(mdp, facts, headline | search)
        print_optimum(mdp, criterion, best)
    print_findings(flags, mdp, result)
    return report.conclude(flags, mdp, result)

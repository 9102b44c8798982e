"""`jaxpg verify`."""

import math
import shlex
import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from jaxpg.bellman._criterion import Criterion
from jaxpg.cli import _inputs as inputs
from jaxpg.cli import _output as output
from jaxpg.cli._batch import BatchFlags, chosen_batch, devices_for, settings
from jaxpg.cli._hosts import HostFlags
from jaxpg.cli._sweep import Batch, Sweep
from jaxpg.cli._tally import COUNTS, ERRORS, Failure, Outcomes, Tally
from jaxpg.criteria import Average

PLOTTED_MEMBERS = 1000
PLOTTED_ENTRIES = 10**6


@dataclass
class VerifyFlags(BatchFlags, HostFlags):
    pass


def verify(flags: VerifyFlags) -> int:
    """Check the policy gradient theorem against autodiff.

    It checks random MDPs, or random policies on MODEL. With no criterion, it checks both
    --gamma 0.99 and --average.

    \b
    Examples:
      jaxpg verify --batch 100000 --states 32 --branching 3 --policy mlp
      jaxpg verify gym:FrozenLake-v1 --gamma 0.99
    """
    with flags.together():
        whole = chosen_batch(flags)
        starts = whole.starts()[flags.process :: flags.processes]
        used = devices_for(flags, whole, len(starts))
    flags.check_same(settings(flags, whole))
    sweep = Sweep(whole, used)
    tallies, seconds = _own_tallies(flags, whole, sweep, starts)
    own = [tally.message() for tally in tallies], seconds, len(used) if starts else 0
    report = _report(flags, whole, flags.exchange(own))
    with flags.together():
        if not flags.process:
            (output.print_json if flags.json else _print_report)(report)
            if flags.plot:
                _plot(flags.plot, whole, sweep, report)
    return output.CHECK_FAILED if report["failed"] else 0


def _own_tallies(
    flags: HostFlags, batch: Batch, sweep: Sweep, starts: range
) -> tuple[list[Tally], float]:
    """One for all the criteria and one for each, and the seconds that they took."""
    overall, *each = (Tally() for _ in range(1 + len(batch.criteria)))
    bar = output.progress("verifying", len(batch.members))
    started = time.perf_counter()
    with nullcontext(int) if flags.process else bar as advance:
        for members, found in sweep.outcomes(starts):
            overall.add(members, found)
            for row, tally in enumerate(each):
                tally.add(members, Outcomes(*(field[row, None] for field in found)))
            advance(len(members) * (flags.processes or 1))
    return [overall, *each], time.perf_counter() - started


def _report(flags: VerifyFlags, batch: Batch, shares: list[Any]) -> dict[str, Any]:
    messages, seconds, devices = zip(*shares, strict=True)
    overall, *each = map(Tally.merged, zip(*messages, strict=True))
    pairs = list(zip(batch.criteria, each, strict=True))
    rows = [{"criterion": repr(criterion), **tally.summary()} for criterion, tally in pairs]
    if any(row["no_gradient"] == row["checked"] for row in rows):
        raise ValueError(
            "the total is infinite or does not exist, so it has no gradient to check: "
            f"{output.ENDLESS}; {output.ENDLESS_REMEDY}."
        )
    return output.setting(flags, batch.models) | {
        "devices": sum(devices),
        "processes": len(shares),
        "policy": batch.family,
        "seed": batch.seed,
        **overall.summary(),
        "seconds": max(seconds),
        "per_second": len(batch.members) / max(seconds),
        "criteria": rows,
        "failures": [
            _failure(flags, batch.chunk, criterion, failure)
            for criterion, tally in pairs
            for failure in tally.failures
        ],
    }


def _plot(path: str, batch: Batch, sweep: Sweep, report: dict[str, Any]) -> None:
    """The tallies keep no gradients, so the first members and the listed failures run again."""
    from jaxpg import plot

    entries = batch.models.num_states * batch.models.num_actions
    first = batch.members[: min(PLOTTED_MEMBERS, max(PLOTTED_ENTRIES // entries, 1))]
    members = sorted({*first, *(failure["member"] for failure in report["failures"])})
    figure = plot.agreement(sweep.reports(members))
    criteria = " and ".join(map(repr, batch.criteria))
    figure.suptitle(f"{len(members):,} of the {len(batch.members):,} members, under {criteria}")
    plot.save(figure, path)


def _failure(
    flags: VerifyFlags, chunk: int, criterion: Criterion, failure: Failure
) -> dict[str, Any]:
    member, error, tolerance, residual = failure
    if math.isnan(error):
        reason = f"the solver found no result that it could trust in {flags.dtype}"
    elif error > tolerance:
        reason = f"the gradients differ by {error:.2g}, but rounding explains {tolerance:.2g}"
    else:
        reason = f"the evaluation differs from the criterion's definition by {residual:.2g}"
    chosen: dict[str, Any] = {"average": True}
    if not isinstance(criterion, Average):
        chosen = {"gamma": getattr(criterion, "gamma", 1), "horizon": flags.horizon}
    names = (*inputs.SIZE_FLAGS, *inputs.ARRAY_FLAGS, "entropy", "policy", "dtype", "seed")
    given = chosen | {name: getattr(flags, name) for name in names}
    given |= {"chunk": chunk, "first": member, "batch": 1}
    words = ["jaxpg", "verify", *filter(None, [flags.model])]
    for name, value in given.items():
        if value is not None:
            words += [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)]
    return {
        "member": member,
        "criterion": repr(criterion),
        "reason": reason,
        "command": shlex.join(words),
    }


def _print_report(report: dict[str, Any]) -> None:
    names = ("model", "states", "actions", "start", "policy", "seed", "device", "dtype")
    facts = {name: report[name] for name in names if name in report}
    if report["devices"] > 1:
        facts["device"] += f" × {report['devices']}"
    if report["processes"] > 1:
        facts["device"] += f", in {report['processes']} processes"
    output.print_facts(facts)
    rows = report["criteria"]
    columns = {"criterion": [row["criterion"] for row in rows]}
    for name in COUNTS if report["no_gradient"] else COUNTS[:-1]:
        columns[name.replace("_", " ")] = [f"{row[name]:,}" for row in rows]
    for name in ERRORS:
        columns[name.replace("_", " ")] = [output.number(row[name], 2) for row in rows]
    output.print_table(columns, left=["criterion"])
    rate = f"{report['per_second']:,.{0 if report['per_second'] > 10 else 2}f}"
    members = "policies" if "start" in report else "MDPs"
    print(
        f"\n{report['passed']:,} of {report['checked']:,} passed, at {rate} {members} per second "
        "once compiled."
    )
    for row in rows:
        if row["inconclusive"]:
            print(
                f"Under {row['criterion']}, {row['inconclusive']:,} are inconclusive: the gradient "
                "is zero, or so small that rounding could hide an error of 1%."
            )
    if report["no_gradient"]:
        print(
            f"{report['no_gradient']:,} have no finite total, and so no gradient: {output.ENDLESS}."
        )
    for failure in report["failures"]:
        print(f"\nMember {failure['member']} failed under {failure['criterion']}:", end=" ")
        print(f"{failure['reason']}. To repeat it:\n  {output.printable(failure['command'])}")

"""`jaxpg verify`: from its flags to a batch, its chunks and its devices, and on to the report."""

import hashlib
import math
import os
import shlex
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxpg import plot
from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.cli import _inputs as inputs
from jaxpg.cli import _output as output
from jaxpg.cli._hosts import HostFlags
from jaxpg.cli._inputs import RandomModels
from jaxpg.cli._options import check_range, count, flag
from jaxpg.cli._sweep import COUNTS, ERRORS, Batch, Failure, Family, Outcomes, Sweep, Tally
from jaxpg.criteria import Average, Discounted
from jaxpg.io._memory import free_memory
from jaxpg.models._model import Model

PLOTTED_MEMBERS = 1000
PLOTTED_ENTRIES = 10**6
CPU_CHUNK_BYTES = 1 << 26
ACCELERATOR_CHUNK_BYTES = 1 << 31
# Rounding depends on the size of a chunk, so that must not depend on the devices. A multiple of
# this many chunks spreads evenly over most hosts.
SPREAD = 8
SLOW_STATES = 100_000  # states, from which one check takes seconds
MOST_DEVICES = 1024
DEVICES_HELP = "How many to use on this host; by default all, or one for each CPU core."


def _split_cpu(wanted: int | None) -> int | None:
    """XLA runs a chunk of small models on one core, so each core becomes a device.

    This is the callback of `--devices`, since JAX fixes its devices at first use.
    """
    is_chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    is_chosen |= jax.config.values["jax_num_cpu_devices"] > 0
    if check_range(1, MOST_DEVICES, wanted) or not is_chosen:
        cores = getattr(os, "process_cpu_count", os.cpu_count)()
        with suppress(RuntimeError):  # a caller of `main` may have used JAX already
            jax.config.update("jax_num_cpu_devices", wanted or cores or 1)
    return wanted


@dataclass
class VerifyFlags(HostFlags):
    batch: int | None = count(
        1, "How many to check; by default 10,000, or fewer if they are large."
    )
    policy: Family = flag("The class of the random policies.", default="softmax")  # noqa: RUF009
    first: int = count(0, "The number of the first member of the batch.", default=0)
    chunk: int | None = count(1, "How many each device holds in memory at once.")
    devices: int | None = flag(DEVICES_HELP, "N", callback=_split_cpu)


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
        whole, chunk_bytes = _chosen_batch(flags)
        starts = whole.starts()[flags.process :: flags.processes]
        used = _chosen_devices(flags.devices, len(starts), chunk_bytes)
    flags.check_same(_settings(flags, whole))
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
        raise ValueError(f"{output.NO_GRADIENT} to check: {output.ENDLESS}; {output.REMEDY}.")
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
    names = (*inputs.SIZE_FLAGS, *inputs.FILE_FLAGS, "storage", "entropy", "policy", "dtype")
    given = chosen | inputs.given(flags, [*names, "seed"])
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


def _chosen_batch(flags: VerifyFlags) -> tuple[Batch, int]:
    """The batch, and the memory that one of its chunks takes."""
    entropy, first = flags.entropy, flags.first
    criteria = inputs.chosen_criteria(flags)
    criteria = criteria or [Discounted(inputs.DEFAULT_GAMMA, entropy), Average(entropy)]
    models = inputs.chosen_models(flags)
    size = flags.batch or _default_size(models, criteria[0])
    shared = inputs.model_bytes(models, flags)
    each = max(inputs.policy_bytes(models, criterion, flags) for criterion in criteria)
    if isinstance(models, RandomModels):  # each member has a model of its own
        shared, each = 0, shared + each
    budget = CPU_CHUNK_BYTES if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK_BYTES
    chunks = SPREAD * math.ceil(size / max(budget // each, 1) / SPREAD)
    chunk = flags.chunk or math.ceil(size / chunks)
    inputs.check_room(models, shared + each)
    inputs.check_room(models, shared + chunk * each, "a smaller --batch or --chunk")
    members = range(first, first + size)
    return Batch(models, flags.policy, criteria, flags.seed, members, chunk), shared + chunk * each


def _chosen_devices(wanted: int | None, chunks: int, chunk_bytes: int) -> tuple[Any, ...]:
    """As many as have a chunk to work on. Those of a CPU also have to share its memory."""
    found = jax.local_devices()
    if (wanted or 0) > len(found):
        raise ValueError(f"--devices is {wanted}; give at most the {len(found)} of this host.")
    most = min(wanted or len(found), chunks)
    if jax.default_backend() == "cpu":
        most = min(most, free_memory() // (2 * chunk_bytes))
    return tuple(found[: max(most, 1)])


def _settings(flags: VerifyFlags, batch: Batch) -> dict[str, Any]:
    """What hosts must agree on. A model is known by its numbers, since its path may differ."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(batch.models):
        digest.update(np.ascontiguousarray(leaf))
    is_random = isinstance(batch.models, RandomModels)
    return {
        **{f"--{name}": getattr(flags, name) for name in ("dtype", "policy", "seed", "first")},
        "the criterion": " and ".join(map(repr, batch.criteria)),
        "the model": repr(batch.models) if is_random else f"hash {digest.hexdigest()[:12]}",
        "--batch": len(batch.members),
        "--chunk": batch.chunk,
    }


def _default_size(models: Model | RandomModels, criterion: Criterion) -> int:
    """A power of ten that takes seconds, not hours."""
    states, actions, steps = models.num_states, models.num_actions, time_steps(criterion)
    work = states**2 * (actions * steps if steps else actions + states / 4)
    return 1 if states > SLOW_STATES else 10 ** min(max(int(math.log10(2e8 / work)), 1), 4)

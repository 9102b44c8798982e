"""What the commands print: facts, tables, JSON and a progress bar."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxpg._display import shortened, spelt_out
from jaxpg._status import Status
from jaxpg.bellman._criterion import Criterion
from jaxpg.cli._inputs import RandomModels
from jaxpg.cli._options import Flags, ResultFlags
from jaxpg.models._model import Model

CHECK_FAILED = 1
ENDLESS = "the start can reach a loop that pays for ever"
REMEDY = "mark where episodes end with --terminal, or use --average or a --gamma below 1"
NO_GRADIENT = "the total is infinite or does not exist, so it has no gradient"
AS_COSTS = {"objective": "cost", "optimum": "least cost"}
MOST_TERMINAL = 5
MOST_DENSE = 5000  # states, for which a dense solver is still worth suggesting


def printable(text: str) -> str:
    """`text` on one line, with control characters spelt out so that they cannot act."""
    encoding = sys.stdout.encoding or "utf-8"
    return spelt_out(text.replace("\n", " ")).encode(encoding, "backslashreplace").decode(encoding)


def short_name(names: Sequence[str] | None, index: Any) -> str:
    return str(index) if names is None else shortened(printable(names[index]), "...")


def signed(mdp: Model, value: Any) -> Any:
    """Rewards as they are, or as costs if that is what the model gave."""
    return 0 - value if mdp.costs and value is not None else value


def number(value: Any, digits: int = 6) -> str:
    return "-" if value is None else f"{float(value) + 0.0:.{digits}g}"


def setting(
    flags: Flags, models: Model | RandomModels, criterion: Criterion | None = None
) -> dict[str, Any]:
    """What a result is about, so that no default stays hidden."""
    facts = {
        "model": flags.model or "random",
        "states": models.num_states,
        "actions": models.num_actions,
    }
    if isinstance(models, Model):
        initial, starts = np.asarray(models.initial), np.flatnonzero(models.initial)
        spread = "uniform over" if np.ptp(initial[starts]) == 0 else "spread over"
        first = starts[0] if models.state_names is None else models.state_names[starts[0]]
        facts["start"] = f"{spread} {len(starts)} states" if starts[1:].size else f"state {first}"
    if criterion is not None:
        facts["criterion"] = repr(criterion)
    return facts | {"device": jax.devices()[0].device_kind, "dtype": flags.dtype}


def print_summary(mdp: Model, facts: Mapping[str, Any], numbers: Mapping[str, Any]) -> None:
    """The setting, with the terminal states since files leave them implicit, then the results."""
    ends = np.flatnonzero(mdp.terminal)
    names = ", ".join(short_name(mdp.state_names, state) for state in ends[:MOST_TERMINAL])
    more = f" and {len(ends) - MOST_TERMINAL:,} more" * (len(ends) > MOST_TERMINAL)
    lines = {}
    for name, value in facts.items():
        lines[name] = value
        if name == "start" and ends.size:
            lines["terminal"] = names + more
    for name, value in numbers.items():
        if name in AS_COSTS:
            name, value = AS_COSTS[name] if mdp.costs else name, signed(mdp, value)
        lines[name] = value if isinstance(value, str) else number(value, 7)
    print_facts(lines)


def print_facts(facts: Mapping[str, Any]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:<{width}}  {printable(str(value))}")


def print_table(columns: Mapping[str, Sequence[str]], *, left: Iterable[str] = ()) -> None:
    """Columns under their names, aligned to the right unless they are in `left`."""
    from rich.cells import cell_len

    aligned = []
    for name, cells in columns.items():
        width = max(map(cell_len, [name, *cells]))
        padded = [(cell, " " * (width - cell_len(cell))) for cell in [name, *cells]]
        aligned.append([cell + pad if name in left else pad + cell for cell, pad in padded])
    print()
    for row in zip(*aligned, strict=True):
        print("  ".join(row).rstrip())


def print_json(fields: Mapping[str, Any]) -> None:
    print(json.dumps(_plain(fields), allow_nan=False))


def _plain(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become strings that `float` and `Number` both read."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        array: Any = np.asarray(value)
        return array.tolist() if np.isfinite(array).all() else _plain(array.tolist())
    if isinstance(value, Mapping):
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def untrusted(flags: Flags, mdp: Model, status: Any) -> str:
    """Why a result is not ok, with remedies as flags."""
    status, remedies = Status(int(status)), ["--dtype float64"] * (flags.dtype == "float32")
    if status is Status.NO_TOTAL:
        return f"{status.cause}; {REMEDY}"
    if status is Status.NO_OPTIMUM:
        remedies = ["--terminal", "a --gamma below 1"]
    elif status is Status.NOT_CONVERGED and not mdp._is_solved_densely():
        remedies.append("--storage dense" if mdp.num_states <= MOST_DENSE else "a lower --gamma")
    elif status in (Status.UNDERFLOW, Status.UNRESOLVED_TIES):
        remedies.append("a lower --gamma")
    return status.cause + f"; try {' or '.join(remedies)}" * bool(remedies)


def fail(problem: str) -> int:
    print(f"jaxpg: failed: {problem}.", file=sys.stderr)
    return CHECK_FAILED


def note(text: str) -> None:
    print(f"jaxpg: note: {printable(text)}.", file=sys.stderr)


def conclude(flags: ResultFlags, mdp: Model, result: Any) -> int:
    """The exit status for an evaluation or a solution, with a reason if it is not finite."""
    endless = ENDLESS.replace("pays", "costs") if mdp.costs else ENDLESS
    if result.ok:
        if np.isinf(result.objective):
            note(f"the total is infinite because {endless}; {REMEDY}")
        return 0
    return fail(untrusted(flags, mdp, result.status) + unwritten(flags))


def unwritten(flags: ResultFlags) -> str:
    return ". No file was written" if flags.output or flags.plot else ""


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """A function that advances a bar, which is drawn only if standard error is a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), *[MofNCompleteColumn()] * (total is not None))
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.advance(task, done)

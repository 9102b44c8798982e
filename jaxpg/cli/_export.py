"""`--output`, `--json` and `--plot`: whole results, for a spreadsheet, a program or a picture."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxpg import plot
from jaxpg.cli import _output as output
from jaxpg.cli._inputs import simplified
from jaxpg.cli._options import ResultFlags
from jaxpg.control._regret import ActionGaps, RankedRegret
from jaxpg.io._labels import as_text
from jaxpg.io._paths import replacing
from jaxpg.models._model import Model
from jaxpg.plot._grid import fills

Fields = dict[str, Any]

SIGNED = ("objective", "objectives", "optimum", "values", "q_values", "advantages", "gain")
MOST_DECISIONS = 100
ROWS_AT_ONCE = 1 << 16
# By the start of MODEL, and told apart by their number of states.
GRIDS = {
    "example:gridworld": [(5, 5)],
    "example:smallgridworld": [(4, 4)],
    "example:cliffwalking": [(4, 12)],
    "gym:cliffwalking": [(4, 12)],
    "gym:frozenlake": [(4, 4), (8, 8)],
}


def export_result(
    flags: ResultFlags, mdp: Model, fields: Fields, pi: Any, best: ActionGaps | None
) -> Fields:
    """`fields` with the model's names, and as costs if it gave costs. They go to `--output`."""
    signed = {name: output.signed(mdp, fields[name]) for name in SIGNED if name in fields}
    names = {"state_names": mdp.state_names, "action_names": mdp.action_names}
    ends = _labels(mdp.state_names, np.flatnonzero(mdp.terminal))
    fields = {"costs": mdp.costs, "terminal_states": ends} | names | fields | signed
    if flags.findings.counts is not None:
        fields["observations"] = flags.findings.counts
    if fields["ok"] and flags.output:
        path = Path(flags.output).expanduser()
        with replacing(path) as file:
            if path.suffix.lower() == ".npz":
                arrays: Fields = {key: x for key, x in fields.items() if x is not None}
                np.savez_compressed(file, allow_pickle=False, **dict(arrays, policy=pi))
            else:
                separator = "\t" if path.suffix.lower() == ".tsv" else ","
                _write_rows(file, mdp, {"probability": pi} | _columns(mdp, fields, best), separator)
    return fields


def comparison_fields(comparison: RankedRegret | None) -> Fields:
    if comparison is None:
        return {}
    best, regret, _ = comparison
    gap = {"optimum": best.solution.objective, "gap": regret.sum()}
    return gap | {"regret": regret, "optimal": best.optimal}


def named_decisions(mdp: Model, pi: np.ndarray, comparison: RankedRegret | None) -> Fields:
    if comparison is None:
        return {}
    regret, decisions = comparison.regret, []
    for place in comparison.ranking[:MOST_DECISIONS]:
        index = np.unravel_index(place, regret.shape[:-1])
        decision: Fields = {"time": index[0]} if regret.ndim > 2 else {}
        decision["state"] = _labels(mdp.state_names, index[-1:])[0]
        for name, table in {"actions": pi, "best_actions": comparison.best.optimal}.items():
            chosen = np.flatnonzero(np.broadcast_to(table, regret.shape)[index])
            decision[name] = _labels(mdp.action_names, chosen)
        decisions.append(decision | {"regret": regret[index].sum()})
    return {"decisions": decisions}


def best_actions(mdp: Model, best: ActionGaps) -> list[list[Any]]:
    """For each state at the first step, the actions that tie for best; none if it is terminal."""
    optimal = best.optimal.reshape(-1, *mdp.rewards.shape)[0] & ~np.asarray(mdp.terminal)[:, None]
    names = mdp.action_names or range(mdp.num_actions)
    return [list(compress(names, row)) for row in optimal.tolist()]


def _labels(names: Sequence[str] | None, numbers: Any) -> list[Any]:
    return [int(number) if names is None else names[number] for number in numbers]


def _columns(mdp: Model, fields: Fields, best: ActionGaps | None) -> Fields:
    """Tables that broadcast to `[S, A]` or `[T, S, A]`."""
    words = ("cost", "action_cost", "cost_per_step") if mdp.costs else ("value", "q_value", "gain")
    columns = {} if fields["gain"] is None else {words[2]: fields["gain"][:, None]}
    columns[words[0] if fields["gain"] is None else "bias"] = fields["values"][..., None]
    columns[words[1]] = fields["q_values"]
    if "occupancy" in fields:
        columns["occupancy"] = fields["occupancy"][..., None]
    if best is not None and best.solution.ok:
        columns |= {"optimal": best.optimal.astype(int), "loss": best.losses}
    return columns | {name: fields[name] for name in ["regret", "observations"] if name in fields}


def _write_rows(file: BinaryIO, mdp: Model, columns: Mapping[str, Any], separator: str) -> None:
    """A row for each allowed action, and one with no action for each terminal state."""
    shape = np.broadcast_shapes(*map(np.shape, columns.values()))
    terminal = np.asarray(mdp.terminal)
    listed = np.where(terminal[:, None], np.arange(mdp.num_actions) == 0, np.asarray(mdp.mask))
    rows = np.flatnonzero(np.broadcast_to(listed, shape))
    states = _as_text(mdp.state_names, mdp.num_states)
    actions = _as_text(mdp.action_names, mdp.num_actions)
    # Excel reads UTF-8 only after a byte-order mark, which other programs are better off without.
    names = "".join((*(mdp.state_names or ()), *(mdp.action_names or ())))
    encoding = "ascii" if names.isascii() else "utf-8-sig"
    text = io.TextIOWrapper(file, encoding, "backslashreplace", "")
    # A spreadsheet may be set to another separator, and would then split a name that holds it.
    quoting: Any = csv.QUOTE_NONNUMERIC if re.search("[,;|]", names) else csv.QUOTE_MINIMAL
    writer = csv.writer(text, delimiter=separator, quoting=quoting)
    writer.writerow(["time"] * (len(shape) > 2) + ["state", "action", *columns])
    for start in range(0, len(rows), ROWS_AT_ONCE):
        index = *time, state, action = np.unravel_index(rows[start : start + ROWS_AT_ONCE], shape)
        cells: list[Any] = [*time, states[state], np.where(terminal[state], "", actions[action])]
        for table in columns.values():
            numbers = np.broadcast_to(table, shape)[index] + 0
            cells.append(np.where(terminal[state] & (table.shape[-1] > 1), None, numbers))
        writer.writerows(zip(*(column.tolist() for column in cells), strict=True))
    text.detach()


def _as_text(names: Sequence[str] | None, count: int) -> np.ndarray:
    return np.array(range(count) if names is None else [*map(as_text, names)], object)


def grid_shape(flags: ResultFlags, mdp: Model) -> tuple[int, int] | None:
    """The rows and columns that the states fill, if they do. A wrong `--grid` is an error."""
    if (text := flags.grid) is None:
        name = simplified(flags.model or "")
        known = [shape for key in GRIDS if name.startswith(key) for shape in GRIDS[key]]
        return next((shape for shape in known if fills(shape, mdp)), None)
    if flags.plot is None:
        raise ValueError("--grid lays out a picture, so it needs --plot FILE.")
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX×,]\s*([0-9]{1,9})\s*", text)
    if not found or not fills(shape := (int(found[1]), int(found[2])), mdp):
        raise ValueError(
            f"--grid is {text!r}; give the ROWSxCOLUMNS, like 4x12, that the model's "
            f"{mdp.num_states:,} states fill."
        )
    return shape


def draw_policy(
    path: str, mdp: Model, shape: Any, pi: np.ndarray, result: Any, best: Any = None
) -> None:
    """Values, actions and any occupancy: on a grid, or else state by state beside the best."""

    def at_start(array: Any, rank: int) -> Any:
        return array[0] if np.ndim(array) > rank else array

    # Under Average, the gain says more than the bias wherever it differs between states.
    by_gain = result.gain is not None and np.ptp(result.gain) > 1e-6 * abs(result.gain).max()
    field = "gain" if by_gain else "values"
    values = at_start(getattr(result, field), 1)
    occupancy = at_start(getattr(result, "occupancy", None), 1)
    drawn = {"policy": at_start(pi, 2), "occupancy": occupancy, "mdp": mdp}
    if result.gain is not None:
        drawn["label"] = ("cost per step" if mdp.costs else "gain") if by_gain else "bias"
    if shape:
        figure = plot.grid(shape, values=values, **drawn)
    else:
        # Each policy's bias has its own zero, so two of them cannot be compared.
        if best is not None and best.ok and (by_gain or result.gain is None):
            values = {"this policy": values, "the best": at_start(getattr(best, field), 1)}
        figure = plot.states(values=values, **drawn)
    plot.save(figure, path)


def draw_run(path: str, run: Any, best: Any) -> None:
    if not (best.ok and np.isfinite(best.objective)):
        output.note("there is no finite optimum, so no gap to draw; --plot wrote nothing")
    else:
        plot.save(plot.convergence(run, best), path)

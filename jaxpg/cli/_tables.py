"""Results by state and by decision, as tables for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxpg._display import counted
from jaxpg.bellman._criterion import Criterion
from jaxpg.cli import _output as output
from jaxpg.cli._inputs import pays_nothing
from jaxpg.cli._options import Flags
from jaxpg.control._regret import ActionGaps, RankedRegret
from jaxpg.criteria import Average, Total
from jaxpg.io._labels import actions_of, states_of
from jaxpg.models._model import Model

Columns = Mapping[str, Any]

MOST_ROWS = 50
END_ROWS = 10
MOST_DECISIONS = 10
MOST_ACTIONS = 4
LEAST_SHOWN = 0.005
EVERYTHING = "--output FILE.csv writes all of them"


def value_columns(mdp: Model, result: Any) -> dict[str, Any]:
    values = output.signed(mdp, result.values)
    if result.gain is None:
        return {"cost" if mdp.costs else "value": values}
    gain = output.signed(mdp, result.gain)
    return {"cost per step" if mdp.costs else "gain": gain, "bias": values}


def print_states(mdp: Model, numbers: Columns, actions: Columns, margins: Any = None) -> None:
    """A row for each state, or for the first and last few. Results by time show time 0.

    Args:
        numbers: columns `[S]`.
        actions: tables `[S, A]`, as for `describe_actions`.
        margins: how much worse the last of those is, or NaN where it is empty.
    """
    count, terminal = mdp.num_states, np.asarray(mdp.terminal)
    is_cut, timed = count > MOST_ROWS, any(np.ndim(x) > 1 for x in numbers.values())
    states = [*range(END_ROWS), *range(count - END_ROWS, count)] if is_cut else [*range(count)]
    cells = {"state": [output.short_name(mdp.state_names, state) for state in states]}
    for name, values in numbers.items():
        cells[name] = [output.number(value) for value in np.atleast_2d(values)[0, states]]
    for place, (name, table) in enumerate(actions.items()):
        rows = np.reshape(table, (-1, count, mdp.num_actions))[0]
        ended = "" if place else "terminal"
        cells[name] = [ended if terminal[s] else describe_actions(mdp, s, rows[s]) for s in states]
    if margins is not None:
        shown = np.atleast_2d(margins)[0, states]
        cells["worse by"] = ["" if np.isnan(value) else output.number(value) for value in shown]
    if is_cut:
        cells = {name: [*x[:END_ROWS], "...", *x[END_ROWS:]] for name, x in cells.items()}
    output.print_table(cells, left=[*actions, *_state_if_named(mdp)])
    if is_cut or timed:
        part = f"{len(states)} of {count:,} states" if is_cut else "the states"
        print(f"\nThe table shows {part}{' at time 0' * timed}; {EVERYTHING}.")


def describe_actions(mdp: Model, state: int, row: np.ndarray) -> str:
    """The likeliest actions, from probabilities; or actions that tie, from flags or ranks."""
    order = np.argsort(-1.0 * row, kind="stable")[: np.count_nonzero(row > 0)]
    is_chance = row.dtype.kind == "f" and len(order) > 1
    if len(order) > 2 and len(order) == np.asarray(mdp.mask)[state].sum():
        if not is_chance:
            return f"{output.short_name(mdp.action_names, order[0])} or any other"
        if row[order[0]] == row[order[-1]]:
            return f"uniform over {len(order):,}"
    if is_chance:
        order = order[row[order] >= min(LEAST_SHOWN, row.max())]
    names = [
        output.short_name(mdp.action_names, action) + f" ({_chance(row[action])})" * is_chance
        for action in order[:MOST_ACTIONS]
    ]
    if len(order) > MOST_ACTIONS:
        names.append(f"{len(order) - MOST_ACTIONS:,} more")
    return (", " if is_chance else " or ").join(names)


def _chance(probability: float) -> str:
    """A policy that loses something must not look certain of the best action."""
    return ">0.999" if probability > 0.999 else f"{probability:.3g}"


def print_optimum(mdp: Model, criterion: Criterion, best: ActionGaps) -> None:
    """Each state's best actions, and how much worse the next best is."""
    actions, margins = {"best action": best.choices}, None
    others = np.asarray(mdp.mask) & ~best.optimal & ~np.asarray(mdp.terminal)[:, None]
    if others.any() and not best.is_soft:
        margin = np.where(others, best.losses, np.inf).min(-1)
        actions["next best"] = others & (best.losses <= (margin + best.rounding)[..., None])
        margins = np.where(others.any(-1), margin, np.nan)
    print_states(mdp, value_columns(mdp, best.solution), actions, margins)
    _print_ties(mdp, criterion, best)


def print_policy(
    mdp: Model, criterion: Criterion, pi: np.ndarray, result: Any, comparison: RankedRegret | None
) -> None:
    """Each state under a policy, and the decisions that keep it from the optimum."""
    numbers = value_columns(mdp, result) | {"occupancy": result.occupancy}
    if comparison is None or not comparison.best.solution.ok:
        return print_states(mdp, numbers, {"action": pi})
    regret = comparison.regret.sum(-1)
    losing = np.isin(np.arange(regret.size), comparison.ranking).reshape(regret.shape)
    numbers["regret"] = np.where(losing | np.isnan(regret), regret, 0)
    print_states(mdp, numbers, {"action": pi, "best action": comparison.best.choices})
    _print_ties(mdp, criterion, comparison.best)
    return _print_decisions(mdp, pi, comparison)


def print_occupancy(mdp: Model, criterion: Criterion, pi: np.ndarray, result: Any) -> None:
    """All that there is to say about a model without rewards."""
    meaning = "the stationary distribution"
    if not isinstance(criterion, Average):
        meaning = f"the expected{', discounted' * bool(getattr(criterion, 'gamma', 1) < 1)} visits"
    print(f"\nThere are no rewards. The occupancy is {meaning}.")
    actions = {"action": pi} if mdp.num_actions > 1 else {}
    print_states(mdp, {"occupancy": np.atleast_2d(result.occupancy).sum(0)}, actions)
    if isinstance(criterion, Total):
        print(
            "\nVisits stop counting in a terminal state, or in a set of states that is never left."
            "\n--average gives the probability of ending up in each such state."
        )


def print_findings(flags: Flags, mdp: Model, best: Any) -> None:
    """Notes on the model's table, and how much of its data the `Solution` `best` rests on."""
    notes, counts, _ = flags.findings
    if counts is not None and best and best.ok and not flags.json:
        taken = np.reshape(best.policy, (-1, *counts.shape)).any(0) & (counts > 0)
        if taken.any():
            state, action = np.argwhere(taken)[counts[taken].argmin()]
            place = f"{states_of(mdp)[state]}, {actions_of(mdp)[action]}"
            print(
                f"\nOf {counted(counts.sum(), 'observation')}, the best actions rest on as "
                f"few as {counts[state, action]:,} ({output.printable(place)}), and on a median of "
                f"{np.median(counts[taken]):,g}.\nAn optimum that is fitted to data is optimistic, "
                "since it favours the actions that were lucky."
            )
    if best and pays_nothing(flags):
        notes += ("there is no column of rewards or costs, so every policy is worth 0",)
    for note in notes:
        output.note(note)


def note_no_optimum(flags: Flags, mdp: Model, best: Any) -> None:
    """A policy's own results stand even where the optimum is unknown."""
    if best and not best.ok:
        cause = output.untrusted(flags, mdp, best.status)
        output.note(f"there is no optimum to compare with: {cause}")


def _print_ties(mdp: Model, criterion: Criterion, best: ActionGaps) -> None:
    tied = (best.optimal.sum(-1) > 1) & np.isfinite(best.solution.values)
    tied = np.atleast_2d(tied)[0] & ~np.asarray(mdp.terminal)
    if tied.any() and not best.is_soft:
        print(f"\nThe best actions tie in {counted(tied.sum(), 'state')}.")
        if isinstance(criterion, Total):
            print("Take the first in each, since other mixtures of ties may loop for ever.")


def _print_decisions(mdp: Model, pi: np.ndarray, comparison: RankedRegret) -> None:
    count, regret = len(comparison.ranking), comparison.regret.sum(-1)
    if not count:
        if not np.isnan(regret).any():
            print("\nNo decision loses anything: the policy is the best from this start.")
        return
    places = np.unravel_index(comparison.ranking[:MOST_DECISIONS], regret.shape)
    cells = {"time": list(map(str, places[0]))} if regret.ndim > 1 else {}
    cells["state"] = [output.short_name(mdp.state_names, state) for state in places[-1]]
    for name, table in {"action": pi, "best action": comparison.best.choices}.items():
        rows = np.broadcast_to(table, comparison.regret.shape)[places]
        cells[name] = [describe_actions(mdp, *pair) for pair in zip(places[-1], rows, strict=True)]
    cells["regret"] = [output.number(value) for value in regret[places]]
    if np.isfinite(gap := regret.sum()):
        cells["of the gap"] = [f"{value / gap:.1%}" for value in regret[places]]
    print("\nThe decisions that matter most:")
    output.print_table(cells, left=["action", "best action", *_state_if_named(mdp)])
    if count > MOST_DECISIONS:
        print(f"\nThese are {MOST_DECISIONS} of the {count:,} that lose something; {EVERYTHING}.")


def _state_if_named(mdp: Model) -> Sequence[str]:
    return ["state"] if mdp.state_names and not mdp.state_names[0].isdecimal() else []

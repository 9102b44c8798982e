"""Models from tables, as lists with one row for each transition."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpg._display import counted
from jaxpg.io._assembly import (
    absorbing_states,
    assemble,
    check_room,
    end_episodes,
    with_reward_table,
)
from jaxpg.io._columns import HEADINGS, distinct, flags, new_labels, probabilities
from jaxpg.io._delimited import Sheet
from jaxpg.io._labels import Labels, listing, loosely, named_ends, named_start, shown
from jaxpg.io._layouts import Columns, read_layout
from jaxpg.io._mistakes import NORMALIZE, RowSums, check_spelling, same_spellings
from jaxpg.io._numbers import numbers
from jaxpg.io._paths import prefix_errors
from jaxpg.models._arguments import CHOOSE, start_distribution, unclear_rewards, with_end_name
from jaxpg.models._model import Edges, Model

OPTIONS = (
    *HEADINGS,
    *("outcome", "decimal", "normalize", "initial", "terminal", "terminal_rewards", "sparse"),
)


class Findings(NamedTuple):
    """What a table shows that its model does not.

    Attributes:
        notes: on what is valid, but may be a mistake.
        counts: the observations of each state and action `[S, A]`, for counts or a log.
    """

    notes: tuple[str, ...] = ()
    counts: np.ndarray | None = None
    has_rewards: bool = True


def read_table(
    path: Path,
    *,
    outcome: Any = None,
    decimal: str | None = None,
    normalize: bool = False,
    initial: Any = None,
    terminal: Any = None,
    terminal_rewards: Any = None,
    sparse: bool | None = None,
    **headings: Any,
) -> tuple[Model, Findings]:
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is {decimal!r}; give '.' or ','.")
    if not isinstance(normalize, bool | np.bool_):
        raise ValueError(f"normalize is {normalize!r}; give True or False.")
    chosen = {role: str(name).strip() for role, name in headings.items()}
    sheet, columns, is_matrix = read_layout(path, chosen, decimal, normalize)
    _select_outcome(sheet, outcome)
    edges, states, actions = _edges(sheet, columns, decimal, normalize)
    done = _done(sheet, columns)
    with prefix_errors(path):
        check_room(edges, (states.count, actions.count))
        start = start_distribution(named_start(initial, states), (), states.count, np.dtype(float))
        listed, starts = named_ends(terminal, states), (start > 0) & (initial is not None)
    notes = check_spelling(sheet, edges, states, starts, listed | _ended(edges, done, states.count))
    # A row of zeros is how a matrix or a table of counts shows a state that was never left.
    if normalize or is_matrix:
        listed = listed | (np.bincount(edges.state, edges.probability, states.count) == 0)
    pairs = edges.state * actions.count + edges.action
    kept = _possible(sheet, edges, pairs, states, listed)
    sums = RowSums(sheet, columns, edges, states, actions, kept & ~listed[edges.state])
    counts, more = sums.check(normalize)
    more += same_spellings(actions) + (same_spellings(states) if counts is not None else [])
    more += _unused_flags(sheet, columns) if done is None else []
    if terminal_rewards is None:
        _refuse_unpaid(sheet, edges, states, listed, kept, "cost" in columns)
    edges = _rescaled(edges, pairs, kept)
    ends, names = listed | absorbing_states(edges, states.count), states.given
    if done is not None:
        if counts is not None:  # a state in which steps were observed is not terminal
            starts = counts.any(1)
        elif initial is None:
            starts[edges.state[0]] = True
        known, (edges, ends) = ends, end_episodes(edges, done[kept], starts, ends)
        if initial is None and (unplayed := ends[: len(known)] & ~known).any():
            more.append(
                f"taken as terminal, since only the last step of an episode leads there: "
                f"{states.listed(unplayed)}. If an episode can start there, set initial"
            )
        names = with_end_name(names) if names and len(ends) > len(names) else names
    shape = (len(ends), actions.count)
    with prefix_errors(path):
        mdp = assemble(
            with_reward_table(_merged(edges) if counts is not None else edges, shape),
            shape,
            sparse,
            initial=np.pad(start, (0, len(ends) - len(start))),
            terminal=ends,
            terminal_rewards="ignored" if terminal_rewards is None else terminal_rewards,
            state_names=names,
            action_names=actions.given,
            costs="cost" in columns,
        )
    if counts is not None:
        counts = np.pad(counts, [(0, mdp.num_states - len(counts)), (0, 0)])
    return mdp, Findings((*notes, *more), counts, bool(columns.keys() & {"reward", "cost"}))


def _select_outcome(sheet: Sheet, outcome: Any) -> None:
    """Keep the rows of one model, where the file holds several."""
    if (column := sheet.find({"idoutcome"})) is None:
        if outcome is not None:
            raise sheet.header_error("there is no column idoutcome; leave out the option outcome.")
        return
    codes, names = distinct(sheet, column)
    if outcome is None and len(names) == 1:
        return
    found = [i for i, name in enumerate(names) if loosely(name) == loosely(str(outcome))]
    if outcome is None or not found:
        lacking = "" if outcome is None else f", but not {shown(str(outcome))}"
        raise ValueError(
            f"{sheet.path} holds {counted(len(names), 'model')}, with idoutcome "
            f"{listing(names)}{lacking}; choose one with outcome=ID (--outcome ID in a command)."
        )
    sheet.keep(codes == (names.index(str(outcome)) if str(outcome) in names else found[0]))


def _edges(
    sheet: Sheet, columns: Columns, decimal: str | None, normalize: bool
) -> tuple[Edges, Labels, Labels]:
    ends = [columns["state"], columns["next_state"]]
    (state, successor), states = new_labels(sheet, ends, "state")
    action, actions = np.zeros_like(state), Labels("action", None, 1)
    if "action" in columns:
        (action,), actions = new_labels(sheet, [columns["action"]], "action")
    roles = [role for role in ("probability", "reward", "cost") if role in columns]
    values = dict(zip(roles, numbers(sheet, [columns[x] for x in roles], decimal), strict=True))
    if (probability := values.pop("probability", None)) is None:
        probability = np.ones(len(state))
    else:
        most = 1e15 if normalize else 1
        remedy = "" if normalize else f". If rounded, counts or per cent, {NORMALIZE}"
        probability = probabilities(sheet, columns["probability"], probability, remedy, most)
    role, paid = values.popitem() if values else ("reward", np.zeros(len(state)))
    reward, never = (0 - paid, "inf") if role == "cost" else (paid, "-inf")
    dtype = jax.dtypes.canonicalize_dtype(float)
    sheet.refuse(
        (abs(reward) > np.finfo(dtype).max) & (reward != -np.inf) & (probability > 0),
        lambda row: (
            f"the {role} is {paid[row]:.9g}; give a number that is finite in {dtype}, or "
            f"{never} to forbid the action."
        ),
    )
    return Edges(state, action, successor, probability, reward), states, actions


def _done(sheet: Sheet, columns: Columns) -> np.ndarray | None:
    """Which transitions end an episode. A time limit does not, though `done` may include it."""
    if (column := columns.get("done")) is None:
        return None
    done, neither = flags(sheet, column)
    remedy = "write True where the step ends the episode and False elsewhere, or rename the column"
    sheet.refuse_cells(column, neither, f"which is not a flag; {remedy}")
    truncated = sheet.find({"truncated"})
    if truncated is not None and sheet.find(HEADINGS["done"]) is None:
        done &= ~flags(sheet, truncated)[0]
    return done


def _unused_flags(sheet: Sheet, columns: Columns) -> list[str]:
    """A note on each column of True and False, which may be `done` under another heading."""
    words, used = {"true", "false"}, {*columns.values(), sheet.find({"truncated"})}
    return [
        f"{sheet.title(i)} is not used; if it marks the steps that end an episode, choose it with "
        "done='NAME' (--done NAME in a command)"
        for i, cells in enumerate(sheet.columns)
        if i not in used and loosely(str(cells[0])) in words and {*map(loosely, {*cells})} == words
    ]


def _ended(edges: Edges, done: np.ndarray | None, states: int) -> np.ndarray:
    """The states that are entered, and only by transitions that end the episode."""
    if done is None:
        return np.zeros(states, bool)
    ending = np.bincount(edges.successor, edges.probability * done, states)
    going = np.bincount(edges.successor, edges.probability * ~done, states)
    return (ending > 0) & (going == 0)


def _possible(
    sheet: Sheet, edges: Edges, pairs: np.ndarray, states: Labels, ends: np.ndarray
) -> np.ndarray:
    """Which transitions can happen. A terminal state's row may give a reward and no probability."""
    kept = edges.probability > 0
    if (forbidden := kept & (edges.reward == -np.inf)).any():
        kept &= ~np.isin(pairs, pairs[forbidden])
    if kept.all():
        return kept
    stuck = (np.bincount(edges.state, kept) == 0)[edges.state]
    sheet.refuse(
        stuck & ~ends[edges.state],
        lambda row: (
            f"every action in {states[edges.state[row]]} is forbidden or has no probability; "
            "allow one, or list the state in terminal."
        ),
    )
    return kept | (stuck & (edges.reward != 0) & np.isfinite(edges.reward))


def _refuse_unpaid(
    sheet: Sheet, edges: Edges, states: Labels, ends: np.ndarray, kept: np.ndarray, costs: bool
) -> None:
    if not ends.any():
        return
    noun, sign = ("cost", -1) if costs else ("reward", 1)
    sheet.refuse(
        unclear_rewards(np.where(kept, edges.reward, 0), ends[edges.state]),
        lambda row: (
            f"{states[edges.state[row]]} is terminal, but has a {noun} of "
            f"{sign * edges.reward[row]:.9g} that no ordinary state has; {CHOOSE}."
        ),
    )


def _rescaled(edges: Edges, pairs: np.ndarray, kept: np.ndarray) -> Edges:
    """The constructors allow for rounding by the length of a row, which depends on its storage."""
    if not kept.all():
        edges, pairs = Edges(*(vector[kept] for vector in edges)), pairs[kept]
    weights = edges.probability + (edges.probability == 0)
    totals = np.bincount(pairs, weights)
    scale = np.where(abs(totals - 1) > 1e-9, totals, 1)
    return edges._replace(probability=weights / scale[pairs])


def _merged(edges: Edges) -> Edges:
    """One edge for all the steps that were the same, since a log may repeat it many times."""
    import pandas as pd

    keys = [name for name in Edges._fields if name != "probability"]
    table = pd.DataFrame(edges._asdict()).groupby(keys, as_index=False).sum()
    return Edges(*(table[name].to_numpy() for name in Edges._fields))

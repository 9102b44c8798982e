"""Values, a policy and occupancy, state by state."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxpg.models._model import Model
from jaxpg.models._tables import check_single
from jaxpg.plot._figures import (
    LITERAL,
    Figure,
    by_state,
    concrete,
    decisions,
    drawable,
    labelled,
    legend,
    panels,
    readable,
    value_title,
    with_nan_count,
)

MOST_BARS = 40
MOST_TICKS = 12
MOST_SHADES = 800  # about the pixels across a panel; more states are averaged


def states(
    *,
    values: Any = None,
    policy: Any = None,
    occupancy: Any = None,
    mdp: Model | None = None,
    names: Sequence[str] | None = None,
    label: str | None = None,
    axes: Any = None,
) -> Figure:
    """A panel for each of `values`, `policy` and `occupancy` that is given, for any model.

    Up to 40 states get a row each. More run along the horizontal axis.

    Args:
        values, occupancy: `[S]`, or a dict of those by label, to compare policies.
        policy: probabilities `[S, A]` or integer actions `[S]`.
        mdp: the model, which names states and actions, tells what is forbidden or terminal, and
            whether values are costs.
        names: those of the states, in place of the model's.
        label: what `values` are, if not values or costs.
    """
    count = _count(mdp, values=values, occupancy=occupancy, policy=policy)
    names = mdp.state_names if names is None and mdp is not None else names
    if names is not None and (isinstance(names, str) or len(names) != count):
        raise ValueError(f"names is {names!r:.60}; give a list of {count}, one for each state.")
    few = count <= MOST_BARS
    series, choices = (_bars, _table) if few else (_profile, _strip)
    drawings = []
    if values is not None:
        title, sign = value_title(mdp, label)
        drawings.append(partial(series, _series("values", values, count, mdp, sign), title))
    if policy is not None:
        table = decisions(policy, count, None if mdp is None else mdp.num_actions, mdp)
        drawings.append(partial(choices, table, None if mdp is None else mdp.action_names))
    if occupancy is not None:
        visits = _series("occupancy", occupancy, count, mdp, 1)
        drawings.append(partial(series, visits, "occupancy"))
    margin = 0.09 * max(len(readable(name)) for name in names) if few and names is not None else 0
    size = (3 + margin / len(drawings), 1.6 + 0.25 * count) if few else (7, 2.4)
    figure, made = panels(axes, len(drawings), size, stacked=not few)
    for panel, draw in zip(made, drawings, strict=True):
        draw(panel)
        if few:
            panel.set_ylim(count - 0.5, -0.5)
            _name_ticks(panel.yaxis, names, count, MOST_BARS)
            panel.tick_params(labelleft=panel is made[0])
        else:
            panel.set_xlim(-0.02 * count, 1.02 * count)
            _name_ticks(panel.xaxis, names, count, MOST_TICKS)
            panel.tick_params(labelbottom=panel is made[-1])
    (made[0].yaxis if few else made[-1].xaxis).set_label_text("state")
    return figure


def _count(mdp: Model | None, **given: Any) -> int:
    present = [(name, value) for name, value in given.items() if value is not None]
    if not present:
        raise ValueError("there is nothing to draw; give values, policy or occupancy.")
    if mdp is not None:
        check_single(mdp)
        return mdp.num_states
    name, value = present[0]
    first = concrete(name, labelled(name, value)[0][2])
    if not first.ndim or not first.size:
        raise ValueError(f"{name} has shape {first.shape}; give an entry for each state.")
    return len(first) if name == "policy" else first.shape[-1]


def _series(name: str, given: Any, count: int, mdp: Any, sign: int) -> list[tuple[str, np.ndarray]]:
    return [(label, sign * by_state(own, x, count, mdp)) for own, label, x in labelled(name, given)]


def _name_ticks(axis: Any, names: Sequence[str] | None, count: int, most: int) -> None:
    if names is None and count > most:
        axis.get_major_locator().set_params(integer=True)
        return
    places = np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))
    texts = [readable(place if names is None else list(names)[place]) for place in places]
    crowded = axis.axis_name == "x" and sum(map(len, texts)) > 20
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_ticks(places, texts, **LITERAL, **slant)


def _bars(series: list[tuple[str, np.ndarray]], title: str, panel: Any) -> None:
    height, entries = 0.8 / len(series), []
    for index, (label, numbers) in enumerate(series):
        places = np.arange(len(numbers)) - 0.4 + height * (index + 0.5)
        finite = np.isfinite(numbers)
        entries.append((panel.barh(places, np.where(finite, numbers, 0), height), label))
        for place, number in zip(places[~finite], numbers[~finite], strict=True):
            style = {"transform": panel.get_yaxis_transform(), "ha": "center", "va": "center"}
            panel.text(0.5, place, number, size="small", **style)
    panel.axvline(0, color="0.3", linewidth=0.8)
    panel.set_title(title, fontsize="medium", **LITERAL)
    panel.locator_params("x", nbins=4)
    legend(panel, entries, loc="best")


def _profile(series: list[tuple[str, np.ndarray]], title: str, panel: Any) -> None:
    entries = []
    for label, numbers in series:
        (dots,) = panel.plot(drawable(numbers), **_dots(len(numbers)))
        entries.append((dots, with_nan_count(label, np.isfinite(numbers))))
    panel.set_ylabel(title, **LITERAL)
    legend(panel, entries, loc="lower right", bbox_to_anchor=(1, 1), ncols=3, markerscale=3)


def _table(table: np.ndarray, actions: Sequence[str] | None, panel: Any) -> None:
    shades = {"cmap": "Greys", "vmin": 0, "vmax": 1.2, "interpolation": "nearest"}
    panel.imshow(table, aspect="auto", **shades)
    if table.shape[1] <= 6:
        for state, action in np.argwhere(table >= 0.005):
            chance = table[state, action]
            style = {"ha": "center", "va": "center", "color": "white" if chance > 0.6 else "black"}
            panel.text(action, state, f"{chance:.0%}", size="small", **style)
    _name_ticks(panel.xaxis, actions, table.shape[1], MOST_TICKS)
    panel.set_title(with_nan_count("policy", np.isfinite(table).all(1)), fontsize="medium")
    panel.set_xlabel("action")
    panel.grid(False)


def _strip(table: np.ndarray, actions: Sequence[str] | None, panel: Any) -> None:
    """A dot for each state if its action is certain, and otherwise a shade for each probability."""
    known, count = np.isfinite(table).all(1), len(table)
    if (np.count_nonzero(table[known], axis=1) <= 1).all():
        panel.plot(np.where(table.sum(1) > 0, table.argmax(1), np.nan), **_dots(count))
    else:
        starts = np.arange(0, count, -(-count // MOST_SHADES))
        means = np.add.reduceat(table, starts) / np.diff(starts, append=count)[:, None]
        extent = (-0.5, count - 0.5, -0.5, table.shape[1] - 0.5)
        shades = {"cmap": "Blues", "vmin": 0, "vmax": 1, "interpolation": "nearest"}
        image = panel.imshow(means.T, aspect="auto", origin="lower", extent=extent, **shades)
        panel.figure.colorbar(image, cax=panel.inset_axes((1.01, 0, 0.02, 1)), label="probability")
        panel.grid(False)
    _name_ticks(panel.yaxis, actions, table.shape[1], MOST_TICKS)
    panel.set_ylabel(with_nan_count("action", known))


def _dots(count: int) -> dict[str, Any]:
    """Neighbouring states may have nothing in common, so no line joins them."""
    many = count > 2000
    return {"linestyle": "", "marker": ".", "markersize": 2 if many else 4, "rasterized": many}

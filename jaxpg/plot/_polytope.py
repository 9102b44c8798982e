"""The values that the policies of a two-state model can have."""

from typing import Any

import jax
import numpy as np

from jaxpg.control._optimize import Run
from jaxpg.criteria import Discounted
from jaxpg.evaluation._evaluate import evaluate
from jaxpg.models._alignment import aligned_policy
from jaxpg.models._model import Model
from jaxpg.models._tables import check_single
from jaxpg.plot._figures import (
    LITERAL,
    Figure,
    concrete,
    labelled,
    legend,
    panels,
    probabilities,
    readable,
    value_title,
    with_nan_count,
)

MOST_ACTIONS = 100
RESOLUTION = 400

_values = jax.jit(
    jax.vmap(lambda mdp, pi, criterion: evaluate(mdp, pi, criterion).values, (None, 0, None))
)


def polytope(mdp: Model, criterion: Discounted, paths: Any = None, *, axes: Any = None) -> Figure:
    """The set of all (V(0), V(1)), after Dadashi et al. (2019), with paths of optimisation on it.

    Grey dots are the deterministic policies, and a star is the optimum. A path runs from a ring
    to a square, and has a dot at each policy if it has at most 200.

    Args:
        mdp: a model with two states and at most 100 actions.
        paths: policies `[steps, 2, A]` or `[seeds, steps, 2, A]`, a `Run` that recorded them, as
            `optimize(..., record=policy)` does, or a dict of those by label.
    """
    check_single(mdp)
    if mdp.num_states != 2 or mdp.num_actions > MOST_ACTIONS:
        raise ValueError(
            f"mdp has {mdp.num_states} states and {mdp.num_actions} actions; a polytope needs 2 "
            f"states and at most {MOST_ACTIONS} actions. Use plot.states for other models."
        )
    if not isinstance(criterion, Discounted) or criterion.entropy is not None:
        raise ValueError(f"criterion is {criterion!r}; give Discounted(gamma), without entropy.")
    given = [] if paths is None else labelled("paths", paths)
    tables = [_policies(name, path, mdp) for name, _, path in given]
    first, second = (np.eye(mdp.num_actions)[allowed] for allowed in np.asarray(mdp.mask))
    pure = np.stack(np.broadcast_arrays(first[:, None], second), axis=2)
    corners, *walks = _evaluated(mdp, criterion, [pure, *tables])
    title, sign = value_title(mdp)
    figure, (panel,) = panels(axes, 1, (4.8, 4.2))
    x, y, slack = _region(mdp, float(criterion.gamma), corners.reshape(-1, 2))
    if slack.max() > 0:
        panel.contourf(sign * x, sign * y, slack, [0, np.inf], colors="0.92")
    # Changing the policy in one state moves the values along a straight line.
    for edge in (*corners, *corners.swapaxes(0, 1)):
        panel.plot(*sign * edge.T, "o-", color="0.6", linewidth=0.7, markersize=3)
    entries = []
    for index, ((_, label, _), runs) in enumerate(zip(given, walks, strict=True)):
        style = {"color": f"C{index}", "linewidth": 1.2, "markersize": 3.5}
        lines = panel.plot(*sign * runs.T, marker="." if runs.shape[1] <= 200 else "", **style)
        panel.plot(*sign * runs[:, 0].T, "o", color=f"C{index}", markerfacecolor="white", zorder=3)
        panel.plot(*sign * runs[:, -1].T, "s", color=f"C{index}", markersize=5, zorder=3)
        entries.append((lines[0], with_nan_count(label, np.isfinite(runs).all((1, 2)))))
    (star,) = panel.plot(*sign * corners.max((0, 1)), "k*", markersize=11, zorder=4)
    legend(panel, [*entries, (star, "optimum")], loc="best")
    for axis, name in zip((panel.xaxis, panel.yaxis), mdp.state_names or (0, 1), strict=True):
        axis.set_label_text(f"{title} of state {readable(name)}", **LITERAL)
    return figure


def _policies(name: str, path: Any, mdp: Model) -> np.ndarray:
    """Tables `[seeds, steps, 2, A]`."""
    if isinstance(path, Run):
        if path.records is None:
            raise ValueError(f"{name} recorded no policies; give optimize record=policy.")
        path = path.records
    tables = concrete(name, aligned_policy(name, path, *mdp._axes()))
    if tables.ndim not in (3, 4) or tables.shape[-2:] != mdp.rewards.shape or not tables.size:
        raise ValueError(
            f"{name} has shape {tables.shape}; give policies of shape "
            f"(steps, 2, {mdp.num_actions}), with or without a leading axis of seeds."
        )
    checked = probabilities(name, tables, ~np.asarray(mdp.terminal))
    return checked.reshape(-1, *tables.shape[-3:])


def _evaluated(mdp: Model, criterion: Discounted, groups: list[np.ndarray]) -> list[np.ndarray]:
    """The values of each group of tables, from one call, since every new shape compiles."""
    rows = [group.reshape(-1, *mdp.rewards.shape) for group in groups]
    values = np.asarray(_values(mdp, np.concatenate(rows), criterion), float)
    parts = np.split(values, np.cumsum([len(part) for part in rows[:-1]], dtype=int))
    return [part.reshape(group.shape[:-1]) for part, group in zip(parts, groups, strict=True)]


def _region(mdp: Model, gamma: float, corners: np.ndarray) -> tuple[np.ndarray, ...]:
    """A lattice of values, and a slack that is positive inside the polytope.

    Some policy has the values V just when each V(s) lies between the least and the greatest of
    R + γPV over the actions in s.
    """
    low, high = corners.min(0), corners.max(0)
    margin = 0.06 * np.where(high > low, high - low, np.maximum(abs(high), 1))
    x, y = np.meshgrid(*np.linspace(low - margin, high + margin, RESOLUTION).T)
    edges, rewards, slack = mdp.edges(), np.asarray(mdp.rewards), np.full_like(x, np.inf)
    to_second = np.zeros(rewards.shape)
    np.add.at(to_second, (edges.state, edges.action), edges.probability * edges.successor)
    for state, (own, allowed) in enumerate(zip((x, y), np.asarray(mdp.mask), strict=True)):
        chances = to_second[state, allowed, None, None]
        surplus = rewards[state, allowed, None, None] + gamma * (x + chances * (y - x)) - own
        slack = np.minimum(slack, np.minimum(surplus.max(0), -surplus.min(0)))
    return x, y, slack

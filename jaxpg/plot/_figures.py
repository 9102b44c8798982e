"""What the plots share: making, labelling and saving figures, and checking users' arrays."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxpg._display import shortened, spelt_out
from jaxpg.io._paths import as_path, check_suffix, replacing
from jaxpg.models._alignment import aligned, aligned_policy
from jaxpg.models._checks import as_numbers, checked_distributions, is_traced, refuse_entries

if TYPE_CHECKING:
    from matplotlib.figure import Figure
else:  # matplotlib is optional
    Figure = "matplotlib.figure.Figure"

SUFFIXES = (".png", ".svg", ".pdf")
# Without these, matplotlib reads a name like "$5 or $10" as a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def save(figure: Figure, path: str | os.PathLike[str], *, dpi: float = 150) -> None:
    """Write a figure as PNG, SVG or PDF, by the suffix. A failure leaves an earlier file whole."""
    if not hasattr(figure, "savefig"):
        raise ValueError(f"figure is a {type(figure).__name__}; call save(figure, path).")
    suffix = check_suffix(path := as_path(path), SUFFIXES)
    with replacing(path) as file:
        figure.savefig(file, format=suffix[1:], dpi=dpi)


def panels(
    axes: Any, count: int, size: tuple[float, float], *, stacked: bool = False
) -> tuple[Figure, list[Any]]:
    """The caller's `axes` and their figure, or `count` new ones of `size` inches each."""
    from jaxpg.plot._matplotlib import Picture

    if axes is None:
        rows, columns = (count, 1) if stacked else (1, count)
        figure = Picture((size[0] * columns, size[1] * rows), layout="constrained")
        return figure, list(figure.subplots(rows, columns, squeeze=False).flat)
    given = list(np.ravel(axes))
    if len(given) != count or not all(hasattr(panel, "plot") for panel in given):
        kinds = ", ".join(type(panel).__name__ for panel in given)
        raise ValueError(f"axes holds [{kinds}]; give {count} matplotlib Axes, one for each panel.")
    return given[0].get_figure(root=True), given


def readable(name: Any) -> str:
    """A user's name on one short line, with its control characters spelt out."""
    return shortened(spelt_out(str(name)), "…")


def legend(panel: Any, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """A legend of (artist, text) pairs. Those without text are left out."""
    named = [entry for entry in entries if entry[1]]
    if named:
        box = panel.legend(*zip(*named, strict=True), fontsize="small", **options)
        for text in box.get_texts():
            text.set(**LITERAL)


def with_nan_count(label: str, finite: np.ndarray) -> str:
    """`label`, saying how much could not be drawn."""
    if finite.all():
        return label
    faults = f"{finite.size - finite.sum():,} of {finite.size:,} not finite"
    return f"{label} ({faults})" if label else faults


def concrete(name: str, value: Any) -> np.ndarray:
    if is_traced(value):
        raise ValueError(f"{name} is traced; return it from jit or vmap, and plot it outside.")
    return as_numbers(name, value)


def floats(name: str, value: Any) -> np.ndarray:
    return concrete(name, value).astype(np.float64)


def drawable(numbers: np.ndarray) -> np.ndarray:
    """NaN, which matplotlib skips, in place of ±inf."""
    return np.where(np.isfinite(numbers), numbers, np.nan)


def labelled(name: str, given: Any) -> list[tuple[str, str, Any]]:
    """The name for errors, the label and the value of each entry of a dict, or of one value."""
    if not isinstance(given, Mapping):
        return [(name, "", given)]
    if not given:
        raise ValueError(f"{name} is an empty dict; give at least one entry.")
    return [(f"{name}[{key!r}]", readable(key), entry) for key, entry in given.items()]


def by_state(name: str, value: Any, count: int, mdp: Any) -> np.ndarray:
    numbers = floats(name, aligned(name, value, *mdp._axes()) if mdp else value)
    if numbers.shape != (count,):
        raise ValueError(
            f"{name} has shape {numbers.shape}; give one number for each of {count} states, "
            "and under Horizon choose one time."
        )
    return numbers


def probabilities(name: str, table: np.ndarray, live: Any = True) -> np.ndarray:
    """Checked rows of a policy. Those of a failed result stay NaN, and unused ones become 0."""
    known = np.isfinite(table).all(-1)
    axes = ("run", "step", "state", "action")[-table.ndim :]
    remedy = "give probabilities, such as policy(params), and not parameters"
    rows = checked_distributions(name, table, axes, np.float64, used=known & live, remedy=remedy)
    return np.where(known[..., None], rows, np.nan) * np.expand_dims(live, -1)


def decisions(policy: Any, count: int, actions: int | None, mdp: Any) -> np.ndarray:
    """A table `[S, A]` from probabilities or actions, as `mdp` would follow it if there is one."""
    policy = concrete("policy", aligned_policy("policy", policy, *mdp._axes()) if mdp else policy)
    live = np.full(count, True) if mdp is None else ~np.asarray(mdp.terminal)
    if policy.shape == (count,) and np.issubdtype(policy.dtype, np.integer):
        width = actions or max(int(policy.max()) + 1, 1)
        outside = ((policy < 0) | (policy >= width)) & live
        refuse_entries("policy", policy, outside, ("state",), f"use actions from 0 to {width - 1}")
        policy = policy[:, None] == np.arange(width)
    if policy.ndim != 2 or policy.shape != (count, actions or max(policy.shape[1], 1)):
        raise ValueError(
            f"policy has shape {policy.shape} and dtype {policy.dtype}; give probabilities of "
            f"shape ({count}, {actions or 'actions'}) or integer actions of shape ({count},)."
        )
    table = probabilities("policy", policy, live)
    if mdp is None:
        return table
    allowed = table * np.asarray(mdp.mask)
    mass = allowed.sum(-1, keepdims=True)
    return allowed / np.where(mass > 0, mass, 1)


def value_title(mdp: Any, label: str | None = None) -> tuple[str, int]:
    """What to call a model's values, and the sign that turns them into that."""
    usual, sign = ("cost", -1) if mdp is not None and mdp.costs else ("value", 1)
    return usual if label is None else readable(label), sign

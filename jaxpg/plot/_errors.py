"""Errors: of the theorem against autodiff, by step of optimisation, and by number of samples."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxpg.control._optimize import Run
from jaxpg.models._checks import is_float
from jaxpg.plot._figures import (
    LITERAL,
    Figure,
    concrete,
    drawable,
    floats,
    labelled,
    legend,
    panels,
    readable,
    with_nan_count,
)
from jaxpg.sampling._audit import stacked
from jaxpg.theorem._verify import Verification

SIZE = (5.6, 3.8)
MOST_POINTS = 4000
MOST_STEPS = 2000
MOST_GROUPS = 200


def agreement(
    verification: Verification | list[Verification],
    *,
    label: str = "policy gradient theorem",
    axes: Any = None,
) -> Figure:
    """Two panels: each entry of one gradient against the other, and the spread of the errors.

    The errors are those of the entries for one report, and those of the reports for several.
    Of very many entries, the worst and a random sample of the rest are drawn.

    Args:
        verification: a result of `verify`, a batch of them from `jax.vmap`, or a list of either.
        label: what the candidate gradient is, if you gave `verify` your own.
    """
    reports = verification if isinstance(verification, list) else [verification]
    if not reports or not all(isinstance(report, Verification) for report in reports):
        raise ValueError(
            f"verification is a {type(verification).__name__} that is not a report; "
            "give what verify returns, or a list of those."
        )
    by_field = zip(*map(_entries, reports), strict=True)
    exact, candidate, deviations, suspect = map(np.concatenate, by_field)
    errors, tolerances, passed, conclusive = (
        np.concatenate([floats(field, getattr(report, field)).ravel() for report in reports])
        for field in ("error", "tolerance", "passed", "conclusive")
    )
    figure, (left, right) = panels(axes, 2, (4.2, 3.6))
    _scatter(left, exact, candidate, deviations, suspect)
    left.set_xlabel("autodiff")
    left.set_ylabel(readable(label), **LITERAL)
    single = errors.size == 1
    _histogram(right, deviations if single else errors, tolerances)
    right.set_ylabel("entries" if single else "checks")
    verdict = f"{passed.sum():,.0f} of {passed.size:,} passed"
    unsure = np.sum((passed > 0) & (conclusive == 0))
    right.set_title(f"{verdict}, {unsure:,} inconclusively" if unsure else verdict)
    return figure


def _entries(report: Verification) -> tuple[np.ndarray, ...]:
    """Both gradients, their relative differences, and whether the report failed, by entry."""
    failed = concrete("verification.passed", report.passed) == 0
    exact = _flattened("verification.autodiff", report.autodiff, failed.size)
    candidate = _flattened("verification.candidate", report.candidate, failed.size)
    with np.errstate(all="ignore"):
        gaps = abs(exact - candidate)
        # The report's own scale, which allows for a gradient that is zero but for rounding.
        worst = np.fmax.reduce(gaps, axis=1, keepdims=True)
        error = floats("verification.error", report.error).reshape(-1, 1)
        deviations = np.where(gaps == 0, 0, gaps / worst * error)
    suspect = np.broadcast_to(failed.reshape(-1, 1), exact.shape)
    return tuple(part.ravel() for part in (exact, candidate, deviations, suspect))


def _scatter(
    panel: Any,
    exact: np.ndarray,
    candidate: np.ndarray,
    deviations: np.ndarray,
    suspect: np.ndarray,
) -> None:
    finite = np.isfinite(exact) & np.isfinite(candidate)
    entries = []
    for group, colour, text in ((~suspect, "C0", ""), (suspect, "C3", "in a failed check")):
        shown = np.flatnonzero(group & finite)
        if len(shown) > MOST_POINTS:
            half = MOST_POINTS // 2
            worst = shown[np.argpartition(deviations[shown], -half)[-half:]]
            shown = np.union1d(worst, np.random.default_rng(0).choice(shown, half))
        if len(shown):
            size = 5 if exact.size < 500 else 2.5
            (dots,) = panel.plot(exact[shown], candidate[shown], "o", color=colour, markersize=size)
            entries.append((dots, text))
    equal = panel.axline((0, 0), slope=1, color="0.6", linewidth=0.8, zorder=1)
    legend(panel, [(equal, "equal"), *entries], loc="upper left")
    panel.set_title(with_nan_count("entries of the gradient", finite))


def _histogram(panel: Any, errors: np.ndarray, tolerances: np.ndarray) -> None:
    """Counts on a logarithmic axis too, so that one failure in a million shows."""
    finite = np.isfinite(errors)
    errors, tolerances = errors[finite], tolerances[np.isfinite(tolerances) & (tolerances > 0)]
    positive = errors[errors > 0]
    powers = np.log10(np.concatenate([positive, tolerances]))
    low, high = (np.floor(powers.min()), np.floor(powers.max()) + 1) if powers.size else (-17, 0)
    bins = np.logspace(low, high, 49)
    panel.set(xscale="log", yscale="log", xlim=bins[[0, -1]], ylim=(0.5, 8 * max(finite.size, 2)))
    bars = panel.stairs(np.histogram(positive, bins)[0], bins, fill=True, baseline=0.5)
    zeros = errors.size - positive.size
    entries = [(bars, with_nan_count(f"error, {zeros:,} exactly 0" if zeros else "error", finite))]
    if tolerances.size == 1:
        entries.append((panel.axvline(tolerances[0], color="0.3", linestyle="--"), "tolerance"))
    elif tolerances.size:
        counts = np.histogram(tolerances, bins)[0]
        entries.append((panel.stairs(counts, bins, color="0.3", baseline=0.5), "tolerance"))
    legend(panel, entries, loc="upper left", ncols=2)
    panel.set_xlabel("error, relative to the largest entry")


def convergence(
    objectives: Any,
    optimum: Any,
    *,
    steps: Any = None,
    log_steps: bool = False,
    axes: Any = None,
) -> Figure:
    """The optimality gap by step: the median over seeds, in a band that holds 80% of them.

    A gap too small to measure lies on a dotted line. A run that diverged counts as the worst.

    Args:
        objectives: a `Run`, objectives `[steps]` or `[seeds, steps]`, or a dict of those by label.
        optimum: a `Solution`, a number, one for each seed, or a dict of those by label.
        steps: the step of each objective. By default a run's own, or 0, 1, 2 and so on.
        log_steps: make that axis logarithmic too, so that a rate of 1/t is a straight line.
    """
    curves, keys = [], objectives if isinstance(objectives, Mapping) else [None]
    for key, (name, label, run) in zip(keys, labelled("objectives", objectives), strict=True):
        if isinstance(optimum, Mapping) and key not in optimum:
            raise ValueError(f"optimum has no entry {key!r}; give it the labels of objectives.")
        best = optimum[key] if isinstance(optimum, Mapping) else optimum
        curves.append((label, _gaps(name, run, best, steps)))
    figure, (panel,) = panels(axes, 1, SIZE)
    entries, floors = [], []
    for label, (times, gaps, rounding, excess) in curves:
        text = with_nan_count(label, np.isfinite(gaps).all(1))
        if excess:
            text = f"{text} exceeds the optimum by {excess:.2g}".strip()
        if (gaps <= rounding).any():
            floors.append(rounding)
        kept = _thinned(len(times))
        kept = kept[times[kept] > 0] if log_steps else kept
        spread = _spread(np.maximum(gaps[:, kept], rounding))
        entries.append((_band(panel, times[kept], *spread), text))
    if floors:
        entries.append((panel.axhline(min(floors), color="0.5", linestyle=":"), "rounding"))
    panel.set(xlabel="step", ylabel="optimality gap", xscale="log" if log_steps else "linear")
    _finish(panel, entries)
    return figure


def estimator_error(gradients: Any, exact: Any, *, axes: Any = None) -> Figure:
    """The error of the mean of n sampled gradients, against n.

    It falls as 1/√n if the estimator is unbiased, and otherwise levels off at the bias. The line
    is the median over separate groups of n samples, and the band holds 80% of the groups.

    Args:
        gradients: independent samples, as a list or like `exact` with a leading axis; or a dict
            of such sets by label. `jax.vmap` of an estimator over keys gives one.
        exact: the true gradient. Errors are relative to its length, unless that is zero.
    """
    target = _flattened("exact", exact, 1)[0]
    if not np.isfinite(target).all():
        raise ValueError("exact is not finite; use a criterion under which there is a gradient.")
    length = np.linalg.norm(target)
    is_one_set = len({jax.tree.structure(gradients), jax.tree.structure(exact)}) == 1
    sets = [("gradients", "", gradients)] if is_one_set else labelled("gradients", gradients)
    rows = [(label, _samples(name, x, exact)) for name, label, x in sets]
    figure, (panel,) = panels(axes, 1, SIZE)
    entries, starts = [], []
    for label, samples in rows:
        sizes = np.unique(np.geomspace(1, len(samples), 30).round().astype(int))
        deviations = (samples - target) / (length or 1)
        spread = np.concatenate(
            [_spread(_group_errors(deviations, size)) for size in sizes], axis=1
        )
        text = with_nan_count(label, np.isfinite(samples).all(1))
        entries.append((_band(panel, sizes, *spread), text))
        starts.append(spread[1, 0])
    height = min((start for start in starts if np.isfinite(start)), default=1) / 2
    ends = np.array([1, max(len(samples) for _, samples in rows)])
    (guide,) = panel.plot(ends, height / np.sqrt(ends), color="0.5", linestyle="--", linewidth=1)
    panel.set(xlabel="samples", ylabel="relative error" if length else "error", xscale="log")
    _finish(panel, [*entries, (guide, "slope of 1/√n")])
    return figure


def _gaps(name: str, run: Any, best: Any, steps: Any) -> tuple[Any, ...]:
    """Steps, gaps `[seeds, steps]`, the least gap that means anything, and any negative one."""
    found = concrete(name, run.objectives if isinstance(run, Run) else run)
    best = concrete("optimum", getattr(best, "objective", best))
    if found.ndim not in (1, 2) or not found.size:
        raise ValueError(f"{name} has shape {found.shape}; give [steps] or [seeds, steps].")
    if best.shape not in ((), found.shape[:-1]):
        raise ValueError(
            f"optimum has shape {best.shape}, but {name} has shape {found.shape}; "
            "give one number, or one for each seed."
        )
    if steps is None and isinstance(run, Run):
        steps = np.atleast_2d(run.steps)[0]
    times = floats("steps", np.arange(found.shape[-1]) if steps is None else steps)
    if times.shape != found.shape[-1:]:
        raise ValueError(f"steps has shape {times.shape}; give {found.shape[-1]}, as {name} has.")
    eps = max(float(jax.dtypes.finfo(x.dtype if is_float(x) else float).eps) for x in (found, best))
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.atleast_2d(best.astype(float)[..., None] - found)
    gaps = np.where(np.isfinite(gaps), gaps, np.inf)
    size = float(abs(best[np.isfinite(best)]).max(initial=0))
    rounding = eps * size
    if not size:  # near an optimum of zero, any gap can be represented
        size = abs(gaps[np.isfinite(gaps)]).max(initial=0)
        rounding = min(eps, gaps.min(where=gaps > 0, initial=np.inf) / 2)
    excess = -gaps.min()
    return times, gaps, rounding, excess if excess > np.sqrt(eps) * size else 0


def _thinned(count: int) -> np.ndarray:
    """Indices that are dense enough on a linear and on a logarithmic axis."""
    places = [space(1, count, MOST_STEPS) for space in (np.linspace, np.geomspace)]
    return np.unique(np.round(places).astype(int)) - 1


def _samples(name: str, tree: Any, exact: Any) -> np.ndarray:
    return np.hstack([floats(name, leaf) for leaf in stacked(name, tree, exact)])


def _group_errors(deviations: np.ndarray, size: int) -> np.ndarray:
    """The length of the mean of each separate group of `size` rows, as a column."""
    groups = min(len(deviations) // size, MOST_GROUPS)
    with np.errstate(invalid="ignore", over="ignore"):
        means = deviations[: groups * size].reshape(groups, size, -1).mean(1)
        errors = np.linalg.norm(means, axis=1, keepdims=True)
    return np.where(np.isnan(errors), np.inf, np.maximum(errors, np.finfo(float).eps))


def _spread(errors: np.ndarray) -> np.ndarray:
    """The 10th, 50th and 90th percentiles of each column, in a way that ranks inf last."""
    low = np.quantile(errors, 0.1, axis=0, method="lower")
    high = np.quantile(errors, 0.9, axis=0, method="higher")
    return np.stack([low, np.median(errors, axis=0), high])


def _band(panel: Any, x: np.ndarray, low: np.ndarray, middle: np.ndarray, high: np.ndarray) -> Any:
    alone = np.isfinite(middle).sum() == 1
    (line,) = panel.plot(x, drawable(middle), marker="o" if alone else "")
    if (high > low).any():
        # Where the worst runs have diverged, the band reaches as high as it ever does.
        top = max(part[np.isfinite(part)].max(initial=0) for part in (low, middle, high))
        colour = line.get_color()
        panel.fill_between(x, drawable(low), np.minimum(high, top), color=colour, alpha=0.2, lw=0)
    return line


def _finish(panel: Any, entries: list[tuple[Any, str]]) -> None:
    if not any(np.isfinite(line.get_ydata()).any() for line in panel.lines):
        panel.set(xlim=(1, 10), ylim=(1, 10))  # a logarithmic axis cannot scale to nothing
    panel.set_yscale("log")
    panel.grid(alpha=0.25)
    legend(panel, entries, loc="best")


def _flattened(name: str, tree: Any, rows: int) -> np.ndarray:
    """The entries of a pytree, with a row for each member of its batch."""
    leaves = [floats(name, leaf) for leaf in jax.tree.leaves(tree)]
    if not any(leaf.size for leaf in leaves):
        raise ValueError(f"{name} is empty; give at least one entry.")
    return np.hstack([leaf.reshape(rows, -1) for leaf in leaves])

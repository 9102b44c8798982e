"""Autodiff against the theorem."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxpg.plot._figures import LITERAL, legend, panels, readable, with_faults
from jaxpg.plot._inputs import concrete, flattened, floats
from jaxpg.theorem._verify import Verification, check_like

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_POINTS = 4000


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
    exact, candidate, misses, suspect = map(
        np.concatenate, zip(*map(_entries, reports), strict=True)
    )
    errors, tolerances, passed, conclusive = (
        np.concatenate([floats(field, getattr(report, field)).ravel() for report in reports])
        for field in ("error", "tolerance", "passed", "conclusive")
    )
    figure, (left, right) = panels(axes, 2, (4.2, 3.6))
    _scatter(left, exact, candidate, misses, suspect)
    left.set_xlabel("autodiff")
    left.set_ylabel(readable(label), **LITERAL)
    single = errors.size == 1
    _histogram(right, misses if single else errors, tolerances)
    right.set_ylabel("entries" if single else "checks")
    verdict = f"{passed.sum():,.0f} of {passed.size:,} passed"
    unsure = np.sum((passed > 0) & (conclusive == 0))
    right.set_title(f"{verdict}, {unsure:,} inconclusively" if unsure else verdict)
    return figure


def _entries(report: Verification) -> tuple[np.ndarray, ...]:
    """Both gradients, their relative differences, and whether the report failed, by entry."""
    check_like(report.candidate, report.autodiff)
    failed = concrete("verification.passed", report.passed) == 0
    exact = flattened("verification.autodiff", report.autodiff, failed.shape)
    candidate = flattened("verification.candidate", report.candidate, failed.shape)
    with np.errstate(all="ignore"):
        gaps = abs(exact - candidate)
        # The report's own scale, which allows for a gradient that is zero but for rounding.
        worst = np.fmax.reduce(gaps, axis=1, keepdims=True)
        error = floats("verification.error", report.error).reshape(-1, 1)
        misses = np.where(gaps == 0, 0, gaps / worst * error)
    suspect = np.broadcast_to(failed.reshape(-1, 1), exact.shape)
    return tuple(part.ravel() for part in (exact, candidate, misses, suspect))


def _scatter(
    panel: Any, exact: np.ndarray, candidate: np.ndarray, misses: np.ndarray, suspect: np.ndarray
) -> None:
    finite = np.isfinite(exact) & np.isfinite(candidate)
    entries = []
    for group, colour, text in ((~suspect, "C0", ""), (suspect, "C3", "in a failed check")):
        shown = np.flatnonzero(group & finite)
        if len(shown) > MOST_POINTS:
            half = MOST_POINTS // 2
            worst = shown[np.argpartition(misses[shown], -half)[-half:]]
            shown = np.union1d(worst, np.random.default_rng(0).choice(shown, half))
        if len(shown):
            size = 5 if exact.size < 500 else 2.5
            (dots,) = panel.plot(exact[shown], candidate[shown], "o", color=colour, markersize=size)
            entries.append((dots, text))
    equal = panel.axline((0, 0), slope=1, color="0.6", linewidth=0.8, zorder=1)
    legend(panel, [(equal, "equal"), *entries], loc="upper left")
    panel.set_title(with_faults("entries of the gradient", finite))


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
    entries = [(bars, with_faults(f"error, {zeros:,} exactly 0" if zeros else "error", finite))]
    if tolerances.size == 1:
        entries.append((panel.axvline(tolerances[0], color="0.3", linestyle="--"), "tolerance"))
    elif tolerances.size:
        counts = np.histogram(tolerances, bins)[0]
        entries.append((panel.stairs(counts, bins, color="0.3", baseline=0.5), "tolerance"))
    legend(panel, entries, loc="upper left", ncols=2)
    panel.set_xlabel("error, relative to the largest entry")

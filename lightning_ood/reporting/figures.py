"""The figures of a test or a prediction, as matplotlib figures that belong to no window."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullFormatter

from ..fitting.summary import printable
from ..scoring.fitted import FittedScorer
from .evaluation import Comparison
from .stream import AnomalousRow

_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
_INLIERS, _PREDICTED = "#888888", "#111111"


def figures_of(scorer: FittedScorer, comparison: Comparison) -> dict[str, Figure]:
    figures = {}
    names = "".join([*comparison.metrics, *scorer.detectors.keys])
    fonts = ["DejaVu Sans", *sorted({font for font in map(_font_of, set(printable(names))) if font} - {"DejaVu Sans"})]
    with matplotlib.rc_context(_STYLE | {"font.family": fonts}):
        if comparison.inliers is not None and np.isfinite(comparison.inliers).any():
            figures["scores"] = _distributions(comparison, scorer)
        if comparison.outliers:
            figures["curves"] = _curves(comparison, scorer.rate)
        if comparison.metrics:
            figures["auroc"] = _heat_maps(comparison, scorer)
        if scorer.detectors.summary:
            figures["explained_variance"] = _explained_variance(scorer)
    return figures


@cache
def _font_of(character: str) -> str | None:
    """Return the default font if it has a character, else any installed one that has it."""
    if font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_char_index(ord(character)):
        return "DejaVu Sans"
    for font in font_manager.fontManager.ttflist:
        with suppress(OSError, RuntimeError):
            if not font.name.startswith("Last Resort") and font_manager.get_font(font.fname).get_char_index(
                ord(character)
            ):
                return font.name
    return None


def _label(name: str, length: int = 32) -> str:
    """Characters that no font at hand has are written as their codes, which boxes would not tell apart."""
    name = "".join(character if _font_of(character) else f"\\u{ord(character):04x}" for character in printable(name))
    return name if len(name) <= length else f"…{name[1 - length :]}"


def _colour(place: int) -> str:
    return f"C{place % 10}"


def _grid(
    panels: int, columns: int, width: float, height: float, margin: float = 0.0, **options: Any
) -> tuple[Figure, list[Any]]:
    rows = math.ceil(panels / columns)
    columns = math.ceil(panels / rows)
    figure = Figure((width * columns + margin, height * rows + 0.5), dpi=110, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for spare in axes[panels:]:
        spare.set_axis_off()
    return figure, axes[:panels]


def _distributions(comparison: Comparison, scorer: FittedScorer) -> Figure:
    """One ridge per set, on an axis that is linear around the inliers and logarithmic far from them."""
    assert comparison.inliers is not None
    rate, threshold = scorer.rate, scorer.calibration().threshold(scorer.rate)
    predicted = [] if comparison.predicted is None else [("predicted on", comparison.predicted)]
    ridges = [(comparison.inliers_are, comparison.inliers), *predicted, *comparison.outliers.items()]
    low, centre, high = np.quantile(comparison.inliers[np.isfinite(comparison.inliers)], [0.05, 0.5, 0.95])
    scale = (high - low) or abs(centre) or 1.0

    def squeezed(scores: Any) -> np.ndarray:
        return np.arcsinh((np.asarray(scores, dtype=np.float64) - centre) / scale)

    finite = [squeezed(scores[np.isfinite(scores)]) for _, scores in ridges]
    ends = np.concatenate([np.quantile(values, [0.002, 0.99]) for values in finite if len(values)])
    edges = np.linspace(ends.min() - 0.05, ends.max() + 0.05, 81)
    figure, (axis,) = _grid(1, 1, 7.5, 0.9 + 0.5 * len(ridges))
    for place, ((_, scores), values) in enumerate(zip(ridges, finite, strict=True)):
        counts = np.histogram(values.clip(edges[0], edges[-1]), edges)[0]
        colour = _colour(place - 1 - len(predicted)) if place > len(predicted) else _PREDICTED if place else _INLIERS
        axis.stairs(
            0.85 * counts / max(counts.max(), 1) - place, edges, baseline=-place, fill=True, color=colour, alpha=0.8
        )
        flagged = np.mean((scores > threshold) | np.isinf(scores))
        axis.text(
            1.01,
            0.3 - place,
            f"{flagged:.1%} {'above' if scorer.groups else 'flagged'}",
            transform=axis.get_yaxis_transform(),
        )
    if math.isfinite(threshold):
        axis.axvline(squeezed(threshold), color="black", linestyle="--", linewidth=1)
    ticks = [
        float(f"{value:.{2 + max(0, int(np.log10(abs(centre) / scale + 1)))}g}")
        for value in centre + scale * np.sinh(np.linspace(edges[3], edges[-3], 7))
    ]
    axis.set_xticks(squeezed(ticks), [f"{tick:g}" for tick in ticks])
    axis.set_yticks(0.3 - np.arange(len(ridges)), [f"{_label(name)} ({len(one):,})" for name, one in ridges])
    axis.set(xlim=edges[[0, -1]], xlabel="fused OOD score (the axis is compressed far from the normal rows)")
    note = "\nof all groups together. The flags use each group's own." if scorer.groups else ""
    axis.set_title(f"Scores, and the threshold of {threshold:.3g} for {100 * rate:g}% false alarms{note}")
    axis.spines.left.set_visible(False)
    axis.tick_params(left=False)
    return figure


def _curves(comparison: Comparison, rate: float) -> Figure:
    assert comparison.inliers is not None
    figure, (roc, precision_recall) = _grid(2, 2, 3.5, 3.2, margin=2.6)
    lines, labels = [], []
    for place, (name, outliers) in enumerate(comparison.outliers.items()):
        thresholds = np.unique(outliers[np.linspace(0, len(outliers) - 1, 500).astype(int)])[::-1]
        caught = len(outliers) - outliers.searchsorted(thresholds)
        false_alarms = len(comparison.inliers) - comparison.inliers.searchsorted(thresholds)
        recall, precision = caught / len(outliers), caught / (caught + false_alarms)
        style = {"color": _colour(place), "linestyle": ("-", "--", ":")[place // 10 % 3], "clip_on": False}
        lines += roc.plot([0, *false_alarms / len(comparison.inliers), 1], [0, *recall, 1], **style)
        precision_recall.plot([0, *recall], [precision[0], *precision], **style)
        labels.append(
            f"{comparison.metrics[name]['auroc']:.3f}  {comparison.metrics[name]['aupr']:.3f}  {_label(name, 22)}"
        )
    roc.plot([0, 1], [0, 1], color="lightgray", linewidth=1, zorder=0)
    roc.axvline(rate, color="black", linestyle="--", linewidth=0.8)
    roc.set(title=f"ROC, and the rate of {100 * rate:g}%", xlim=(0, 1), ylim=(0, 1))
    roc.set(xlabel=f"share of {comparison.inliers_are} flagged", ylabel="share of the OOD set flagged")
    precision_recall.set(title="Precision and recall", xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1))
    figure.legend(lines, labels, loc="outside right center", title="AUROC, AUPR, set", frameon=False, alignment="left")
    return figure


def _heat_maps(comparison: Comparison, scorer: FittedScorer) -> Figure:
    keys, fusion = scorer.detectors.keys, scorer.rows and scorer.rows.fusion
    fused = [keys[column] for column in fusion.weighed_columns] if fusion else []
    pairs = [key.rsplit("/", 1) for key in keys]
    layers, detectors = (list(dict.fromkeys(names)) for names in zip(*pairs, strict=True))
    size = max(2.2, 0.42 * len(detectors)), 0.3 * len(layers) + 0.4
    figure, axes = _grid(len(comparison.metrics), 4 if len(detectors) < 10 else 2, *size, margin=2.6, sharey=True)
    figure.set_figheight(figure.get_figheight() + 1.1)
    columns = axes[0].get_gridspec().ncols
    for place, (axis, (name, metrics)) in enumerate(zip(axes, comparison.metrics.items(), strict=True)):
        values = np.full((len(layers), len(detectors)), np.nan)
        for key, (layer, detector) in zip(keys, pairs, strict=True):
            row, column = layers.index(layer), detectors.index(detector)
            value = values[row, column] = 100 * metrics[f"{key}/auroc"]
            axis.text(
                column,
                row,
                f"{value:.0f}",
                ha="center",
                va="center",
                color="white" if abs(value - 50) > 32 else "black",
            )
            if key in fused:
                axis.add_patch(Rectangle((column - 0.45, row - 0.43), 0.9, 0.86, fill=False, color="goldenrod", lw=1.6))
        image = axis.imshow(values, cmap="RdBu", vmin=0, vmax=100, aspect="auto")
        axis.set_title(
            _label(name, 18) + (f" (fused {100 * metrics['auroc']:.1f})" if "auroc" in metrics else ""), fontsize=9
        )
        lowest = place + columns >= len(axes)
        axis.set_xticks(range(len(detectors)), [_label(one) * lowest for one in detectors], rotation=40, ha="right")
        axis.set_yticks(range(len(layers)), [_label(layer) for layer in layers])
        axis.tick_params(length=0)
        axis.spines[:].set_visible(False)
    framed = "; the framed ones have a weight in the fused score" * bool(fused)
    figure.suptitle(f"AUROC of each single score, against the {comparison.inliers_are}{framed}", fontsize=10)
    figure.colorbar(image, ax=axes, label="AUROC in % (50 is chance)", fraction=0.05, aspect=30)
    return figure


def _explained_variance(scorer: FittedScorer) -> Figure:
    detectors = {assignment.key: assignment.detector for assignment in scorer.detectors.assignments}
    figure, axes = _grid(
        len(scorer.detectors.summary), 3 if len(scorer.detectors.summary) != 4 else 2, 3.4, 2.3, sharey=True
    )
    for axis, (layer, summary) in zip(axes, scorer.detectors.summary.items(), strict=True):
        for place, (kind, detector) in enumerate([("centred", "pca_residual"), ("uncentred", "dime")]):
            curve = summary["explained"]
            if not curve.get(kind):
                continue
            chosen = getattr(detectors.get(f"{layer}/{detector}"), "fitted_rank", None)
            rank = chosen or (summary["pca_dimension"] if kind == "centred" else 0)
            label = f"{kind}: {detector if chosen else '99.5%'} keeps {rank}" if rank else kind
            axis.plot(
                np.arange(1, len(curve[kind]) + 1), 100 * np.array(curve[kind]), color=_colour(place), label=label
            )
            if rank:
                axis.plot(rank, 100 * curve[kind][rank - 1], "o", color=_colour(place))
        axis.set(xscale="log", xlabel=f"rank, of {summary['dimension']}", ylim=(0, 104))
        axis.set_title(_label(layer), fontsize=9)
        axis.xaxis.set_major_formatter("{x:g}")
        axis.xaxis.set_minor_formatter(NullFormatter())
        axis.yaxis.set_major_locator(MaxNLocator(5))
        if axis.lines:
            axis.legend(loc="lower right", frameon=False, fontsize=8)
    figure.supylabel("explained variance in %", fontsize=9)
    return figure


def thumbnails(rows: Sequence[AnomalousRow], source: str, overlays: bool = False) -> Figure:
    """With `overlays`, each image is grey under its pixel scores or heat map, on one scale for all."""
    explained = any(row.reason for row in rows)
    figure, axes = _grid(
        len(rows), 4 if explained or overlays else 8, *((2.2, 2.3) if explained or overlays else (1.2, 1.35))
    )
    maps = np.concatenate([row.overlay.numpy().ravel() for row in rows if row.overlay is not None] or [np.zeros(1)])
    low, high = np.quantile(np.append(maps[np.isfinite(maps)], 0), [0.6, 0.995])
    for axis, row in zip(axes, rows, strict=True):
        picture = np.asarray(row.image)
        if overlays and row.overlay is not None:
            heat = ((row.overlay.numpy() - low) / max(high - low, 1e-12)).clip(0, 1)[..., None]
            picture = ((1 - 0.75 * heat) * picture.mean(2, keepdims=True) + 0.75 * heat * [255, 30, 0]).astype(np.uint8)
        axis.imshow(picture)
        reason = f"\n{row.reason.partition(':')[0]}" if row.reason else ""
        axis.set_title(
            f"index {row.row}{', ' if explained or overlays else chr(10)}p = {row.p_value:.2g}{reason}", fontsize=8
        )
        axis.set_axis_off()
    figure.suptitle(f"The highest-scoring {source}" + ". Red marks their most unusual regions." * overlays, fontsize=10)
    return figure

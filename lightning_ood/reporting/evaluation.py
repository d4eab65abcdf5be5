"""The metrics of a fit, of a stream, and of in-distribution scores against OOD sets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..fitting.backend import Backend
from ..fitting.passes import Embedded, score_pass
from ..fitting.sources import Source
from ..scoring.batch import BatchScorer
from ..scoring.detector_set import Scores
from ..scoring.fitted import FittedScorer
from ..scoring.separation import ascending, separation
from ..scoring.table import ScoreTable
from .pixels import PixelHistogram
from .stream import Totals

MAX_LOGGED_CLASSES = 200


class MeasuredSet(NamedTuple):
    table: ScoreTable
    pixel_metrics: dict[str, float]


class Comparison(NamedTuple):
    """In-distribution rows against each OOD set. Fused scores are ascending, and absent without calibration."""

    metrics: dict[str, dict[str, float]]  # by set, then by the rest of the logged key
    inliers: np.ndarray | None
    outliers: dict[str, np.ndarray]
    inliers_are: str  # "test rows" or "calibration rows"
    predicted: np.ndarray | None = None

    def flat(self) -> dict[str, float]:
        return {f"{name}/{key}": value for name, values in self.metrics.items() for key, value in values.items()}


def fit_metrics(scorer: FittedScorer) -> dict[str, float]:
    metrics = {"fit/samples": float(scorer.samples), "fit/non_finite_samples": float(scorer.dropped)}
    metrics["fit/calibration_samples"] = float(0 if scorer.rows is None else len(scorer.rows.fused))
    for layer, summary in scorer.detectors.summary.items():
        metrics |= {f"fit/{layer}/{key}": float(summary[key]) for key in ("dimension", "rank", "pca_dimension")}
    return metrics


def stream_metrics(keys: Sequence[str], totals: Sequence[Totals]) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Return each single score's mean over the finite rows, and a sample of them for a histogram."""
    finite = sum(one.finite for one in totals)
    if not finite:
        return {}, {}
    means = torch.stack([one.sums for one in totals]).sum(0) / finite
    sample = torch.cat([one.sample for one in totals]).double().numpy()
    return (
        {f"{key}/score_mean": mean for key, mean in zip(keys, means.tolist(), strict=True)},
        {f"{key}/score": column for key, column in zip(keys, sample.T, strict=True)},
    )


def flags_by(kind: str, totals: Sequence[Totals]) -> dict[int, tuple[int, int]]:
    """Return the flagged rows and all rows of each "class" or "group", or under 0 of "all"."""
    counts = sum((one.flags for one in totals), Counter())
    found = sorted({group for other, group, _ in counts if other == kind})
    return {one: (counts[kind, one, True], counts[kind, one, True] + counts[kind, one, False]) for one in found}


def flag_rates(scorer: FittedScorer, totals: Sequence[Totals]) -> dict[str, float]:
    """Return the share of flagged rows in each class and each group, or of very many in the most flagged."""
    rates = {}
    for kind in ("class", "group"):
        shares = sorted(((count / size, one) for one, (count, size) in flags_by(kind, totals).items()), reverse=True)
        for share, one in shares[:MAX_LOGGED_CLASSES]:
            rates[f"{kind}/{scorer.groups.name_of(one) if kind == 'group' and scorer.groups else one}/flag_rate"] = (
                share
            )
    return rates


def worth_of_flags(scorer: FittedScorer, test: ScoreTable) -> dict[str, float]:
    """Return the accuracy on the rows that pass and on those that are flagged, and the share of flagged pixels."""
    metrics: dict[str, float] = {}
    if test.labels is not None and test.predicted is not None and test.p_values is not None:
        flagged, right = test.p_values <= scorer.rate, (test.labels == test.predicted).double()
        for name, rows in {"passed": ~flagged & (test.labels >= 0), "flagged": flagged & (test.labels >= 0)}.items():
            metrics |= {f"accuracy/{name}": float(right[rows].mean())} if rows.any() else {}
    if scorer.positions is not None and scorer.detectors.has_pixels:
        flagged = scorer.positions.fuse(test.positions, None) > scorer.positions.threshold(scorer.rate)
        metrics["pixel/false_alarm_rate"] = float(flagged.double().mean())
    return metrics


def measure_sets(
    backend: Backend, scorer: BatchScorer, sets: Mapping[str, Sequence[Source]], count: int | None = None
) -> dict[str, MeasuredSet]:
    """Score each OOD set, on all ranks."""
    return {name: _measure(backend, scorer, name, sources, count) for name, sources in sets.items()}


def _measure(
    backend: Backend, scorer: BatchScorer, name: str, sources: Sequence[Source], count: int | None
) -> MeasuredSet:
    fitted = scorer.scorer
    histogram = PixelHistogram(fitted.positions) if fitted.positions and fitted.detectors.has_pixels else None

    def observe(found: Embedded, scores: Scores) -> None:
        if histogram and found.labels is not None and found.labels.ndim > 2 and (rows := len(found.indices)):
            histogram.add(fitted.pixel_scores(scores)[:rows], found.labels[:rows])

    table = score_pass(backend, scorer, sources, "OOD set", count, observe, needs_groups=False)
    if table is None:
        raise ValueError(f"The OOD set {name!r} is empty. Give it some rows, or leave it out.")
    return MeasuredSet(fitted.judged(table), histogram.metrics(backend.ranks) if histogram else {})


def compare(scorer: FittedScorer, test: ScoreTable | None, sets: Mapping[str, MeasuredSet]) -> Comparison:
    """Measure each OOD set against the test rows, or without any against the calibration rows."""
    metrics = {name: _prefixed("pixel/", found.pixel_metrics) for name, found in sets.items()}
    keys, inliers, outliers = scorer.detectors.keys, None, {}
    if rows := scorer.rows:
        inliers = ascending(rows.fused if test is None or test.fused is None else test.fused)
        for name, (table, _) in sets.items():
            assert table.fused is not None
            assert table.p_values is not None
            outliers[name] = ascending(table.fused)
            rate = float((table.p_values <= scorer.rate).double().mean())
            metrics[name] |= separation(inliers, outliers[name]) | {"detection_rate": rate}
    single = test.rows if test is not None else rows.single if rows else None
    _add_single_scores(metrics, "", keys, single, {name: found.table.rows for name, found in sets.items()})

    if (columns := scorer.detectors.position_columns) and not scorer.detectors.has_pixels:
        tokens = {name: found.table.positions for name, found in sets.items()}
        if calibration := scorer.positions:
            usual = ascending(calibration.fused if test is None else calibration.fuse(test.positions, None))
            for name, scores in tokens.items():
                fused = calibration.fuse(scores, None)
                rate = float(((fused > calibration.threshold(scorer.rate)) | fused.isinf()).double().mean())
                metrics[name] |= _prefixed("token/", separation(usual, ascending(fused)) | {"detection_rate": rate})
        single = test.positions if test is not None else calibration.single if calibration else None
        _add_single_scores(metrics, "token/", [keys[column] for column in columns], single, tokens)
    return Comparison(metrics, inliers, outliers, "calibration rows" if test is None else "test rows")


def _add_single_scores(
    metrics: dict[str, dict[str, float]],
    prefix: str,
    keys: Sequence[str],
    inliers: Tensor | None,
    sets: Mapping[str, Tensor],
) -> None:
    if inliers is not None and sets:
        for key, column in zip(keys, range(inliers.shape[1]), strict=True):
            usual = ascending(inliers[:, column])
            for name, scores in sets.items():
                metrics[name] |= _prefixed(f"{prefix}{key}/", separation(usual, ascending(scores[:, column])))


def _prefixed(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {prefix + key: value for key, value in values.items()}

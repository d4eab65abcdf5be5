"""The metrics of a fit, and of in-distribution scores against OOD sets."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..calibration.separation import ascending, separation
from ..calibration.table import ScoreTable
from ..scorer import OODScorer
from .tally import Totals


class Comparison(NamedTuple):
    """In-distribution rows against each OOD set. Fused scores are ascending, and absent without calibration."""

    keys: list[str]
    metrics: dict[str, dict[str, float]]  # by set, then by the rest of the logged key
    inliers: np.ndarray | None
    outliers: dict[str, np.ndarray]
    threshold: float

    def flat(self) -> dict[str, float]:
        return {f"{name}/{key}": value for name, values in self.metrics.items() for key, value in values.items()}


def fit_metrics(scorer: OODScorer) -> dict[str, float]:
    assert scorer.learned
    metrics = {"fit/samples": float(scorer.learned.samples), "fit/non_finite_samples": float(scorer.learned.dropped)}
    metrics["fit/calibration_samples"] = float(scorer.calibration_samples if scorer.is_calibrated else 0)
    for layer, summary in scorer.summary.items():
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


def compare(scorer: OODScorer, test: ScoreTable | None, sets: Mapping[str, ScoreTable]) -> Comparison:
    """Measure each OOD set against the test rows, or without any against the calibration rows."""
    learned = scorer.learned
    assert learned
    metrics: dict[str, dict[str, float]] = {name: {} for name in sets}
    levels = [("", scorer.keys, learned.rows)]
    if learned.bank.token_columns:
        levels.append(("token/", [scorer.keys[column] for column in learned.bank.token_columns], learned.tokens))
    fused: dict[str, tuple[np.ndarray, dict[str, np.ndarray]]] = {}

    for prefix, keys, calibration in levels:

        def columns(table: ScoreTable, tokens: bool = bool(prefix)) -> tuple[Tensor, Tensor | None]:
            return (table.tokens, None) if tokens else (table.rows, table.lengths)

        if calibration is not None:
            inliers = ascending(calibration.fused if test is None else calibration.of_table(*columns(test))[0])
            fused[prefix] = inliers, {}
            for name, table in sets.items():
                scores, p_values = calibration.of_table(*columns(table))
                outliers = fused[prefix][1][name] = ascending(scores)
                rate = float((p_values <= scorer.false_alarm_rate).double().mean())
                metrics[name] |= _prefixed(prefix, separation(inliers, outliers) | {"detection_rate": rate})
        single = columns(test)[0] if test is not None else calibration and calibration.single
        for column, key in enumerate(keys if sets and single is not None else []):
            inliers = ascending(single[:, column])  # type: ignore[index]
            for name, table in sets.items():
                metrics[name] |= _prefixed(
                    f"{prefix}{key}/", separation(inliers, ascending(columns(table)[0][:, column]))
                )

    threshold = scorer.threshold if scorer.is_calibrated else np.inf
    if not fused:
        return Comparison(scorer.keys, metrics, None, {}, threshold)
    return Comparison(scorer.keys, metrics, *fused[""], threshold)


def _prefixed(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {prefix + key: value for key, value in values.items()}

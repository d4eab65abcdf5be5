"""How well scores separate outliers, the positive class, from inliers."""

import math

import numpy as np
from torch import Tensor


def ascending(scores: Tensor) -> np.ndarray:
    """Sort scores, with NaN taken as the most anomalous."""
    values = scores.detach().cpu().flatten()
    ordered = np.sort((values if values.element_size() > 2 else values.float()).numpy())
    return np.nan_to_num(ordered, nan=np.inf, posinf=np.inf, neginf=-np.inf, copy=False)


def separation(inliers: np.ndarray, outliers: np.ndarray) -> dict[str, float]:
    """Return AUROC, AUPR and FPR95 of `ascending` scores. Only their order counts, so any scale is exact."""
    if not len(inliers) or not len(outliers):
        raise ValueError(
            f"AUROC needs both kinds of rows, and has {len(inliers)} inliers and {len(outliers)} outliers."
        )
    below = inliers.searchsorted(outliers, "left")
    tied = inliers.searchsorted(outliers, "right") - below
    caught = len(outliers) - outliers.searchsorted(outliers, "left")
    false_alarms = len(inliers) - below
    return {
        "auroc": float((below.mean() + tied.mean() / 2) / len(inliers)),
        "aupr": float((caught / (caught + false_alarms)).mean()),
        "fpr95": float(false_alarms[len(outliers) - math.ceil(len(outliers) * 95 / 100)] / len(inliers)),
    }

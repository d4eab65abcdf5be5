"""Pixel AUROC, AUPR and FPR95 from histograms, so that memory does not grow with the number of pixels."""

import numpy as np
import torch
from torch import Tensor

from ..capture.pooling import resized
from ..fitting.ranks import Ranks
from ..scoring.calibration import Calibration

BINS = 2**14
_REACH = 8.0  # in the inverse hyperbolic sine of the calibration pixels' spread
_NORMAL, _ANOMALOUS, _IGNORED, _OTHER = range(4)


class PixelHistogram:
    """Counts scores by each pixel's mark: 1 is anomalous, 0 is normal, and 255 or a negative one is ignored."""

    def __init__(self, calibration: Calibration) -> None:
        scores = calibration.fused
        self._centre = scores[len(scores) // 2]
        self._spread = (scores[len(scores) * 9 // 10] - scores[len(scores) // 10]).clamp_min(1e-20)
        self._counts = torch.zeros(4 * BINS, dtype=torch.long, device=scores.device)

    def add(self, scores: Tensor, marks: Tensor) -> None:
        scores = resized(scores[:, None], marks.shape[1:])[:, 0].nan_to_num(torch.inf)
        places = (((scores - self._centre) / self._spread).asinh() / _REACH + 1) * (BINS / 2)
        kinds = marks.masked_fill(marks > _ANOMALOUS, _OTHER).masked_fill((marks < 0) | (marks == 255), _IGNORED)
        bins = (kinds * BINS + places.clamp(0, BINS - 1).long()).flatten()
        self._counts.index_add_(0, bins, torch.ones_like(bins))

    def metrics(self, ranks: Ranks) -> dict[str, float]:
        """Return those of all ranks' pixels, or none where the maps held classes and not marks."""
        counts = torch.stack(ranks.gather(self._counts.cpu())).sum(0).view(4, BINS).flip(1).double().numpy()
        normal, anomalous = counts[_NORMAL], counts[_ANOMALOUS]
        if counts[_OTHER].any() or not normal.any() or not anomalous.any():
            return {}
        false_alarms, caught = normal.cumsum(), anomalous.cumsum()  # from the highest score down
        return {
            "auroc": float(1 - anomalous @ (false_alarms - normal / 2) / caught[-1] / false_alarms[-1]),
            "aupr": float(anomalous @ (caught / np.maximum(caught + false_alarms, 1)) / caught[-1]),
            "fpr95": float(false_alarms[caught.searchsorted(0.95 * caught[-1])] / false_alarms[-1]),
        }

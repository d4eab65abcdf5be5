"""Conformal p-values, and what a finite calibration set means for the false-alarm rate."""

import math

import torch
from torch import Tensor


def p_values(calibration: Tensor, scores: Tensor) -> Tensor:
    """Return (1 + #{calibration ≥ s}) / (n + 1) against ascending calibration scores, and 0 for an infinite score."""
    size = calibration.shape[0]
    if torch.compiler.is_exporting():
        # ONNX has no searchsorted: the same binary search, unrolled.
        below = torch.zeros_like(scores, dtype=torch.long)
        for power in reversed(range(size.bit_length())):
            trial = (below + 2**power).clamp_max(size)
            below = trial.where(calibration[trial - 1] < scores, below)
    else:
        below = torch.searchsorted(calibration, scores.contiguous())
    # A tensor as divisor: a scalar one may become a multiplication, one rounding away from a rate such as 5/100.
    p_value = (size + 1 - below).float() / torch.full_like(scores, size + 1)
    return p_value.where(scores < torch.inf, 0)


def rows_needed(rate: float) -> int:
    """Return the fewest calibration rows with which a p-value can be at most `rate`."""
    return math.ceil(1 / rate - 1e-9) - 1


def realised_rate(rows: int, rate: float, quantile: float) -> float:
    """Return a quantile, over calibration sets of `rows`, of the share of inliers with p ≤ `rate`.

    That share is Beta(j, rows + 1 − j) with j = ⌊rate (rows + 1)⌋, so it exceeds q as often as Bin(rows, q) < j.
    """
    flagged = math.floor(rate * (rows + 1) + 1e-9)
    if not flagged:
        return 0.0
    counts = torch.arange(flagged, dtype=torch.float64)
    log_choices = math.lgamma(rows + 1) - (counts + 1).lgamma() - (rows - counts + 1).lgamma()
    low, high = 0.0, 1.0
    for _ in range(32):
        middle = (low + high) / 2
        exceeds = (log_choices + counts * math.log(middle) + (rows - counts) * math.log1p(-middle)).exp().sum()
        low, high = (middle, high) if exceeds > 1 - quantile else (low, middle)
    return high

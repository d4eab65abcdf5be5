"""Conformal p-values, and what a finite calibration set means for the false-alarm rate."""

import math

import torch
from torch import Tensor


def count_below(ascending: Tensor, values: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return torch.searchsorted(ascending, values.contiguous())
    # ONNX has no searchsorted: the same binary search, unrolled.
    size, below = ascending.shape[0], torch.zeros_like(values, dtype=torch.long)
    for power in reversed(range(size.bit_length())):
        trial = (below + 2**power).clamp_max(size)
        below = trial.where(ascending[trial - 1] < values, below)
    return below


def rows_needed(rate: float) -> int:
    """Return the fewest calibration rows with which a p-value can be at most `rate`."""
    return math.ceil(1 / rate - 1e-9) - 1


def realised_rate(rows: int, rate: float, quantile: float) -> float:
    """Return a quantile, over calibration sets of `rows`, of the share of inliers with p ≤ `rate`.

    That share is Beta(j, rows + 1 − j) with j = ⌊rate (rows + 1)⌋.
    """
    from scipy.special import betaincinv  # serving need not pay for importing it

    flagged = math.floor(rate * (rows + 1) + 1e-9)
    return float(betaincinv(flagged, rows + 1 - flagged, quantile)) if flagged else 0.0


def check_rate(rate: float) -> float:
    if not 0 < rate < 1:
        raise ValueError(f"false_alarm_rate is a fraction in (0, 1) such as 0.05, not {rate!r}.")
    return float(rate)

"""A sequential test of whether a stream of p-values has stopped looking like the calibration data."""

import threading

import numpy as np
import torch
from torch import Tensor

from .scorer import OODScorer
from .scoring.conformal import realised_rate, rows_needed

LEVELS = (0.01, 0.05, 0.2, 0.5)  # it bets that more p-values fall below these than should,
SHARES = (0.02, 0.1, 0.4)  # by these shares of the stream
HORIZON = 10_000  # half of the prior on the moment of change lies before this row
_BLOCK = 1024  # rows, over which the losses stay within the range of float64
_lock = threading.Lock()


class DriftAlarm:
    """Answers "has the incoming data changed?" in constant memory.

    However long an in-distribution stream of independent rows runs, the alarm goes off with probability at most
    `false_alarm_probability`. Half of that covers an unlucky calibration set, and half an unlucky stream.

    >>> alarm = DriftAlarm(calibration_rows=1000)
    >>> alarm.update(torch.arange(1000) * 0.618 % 1), alarm.update(torch.full((20,), 0.001)), alarm.triggered_at > 1000
    (False, True, True)

    Args:
        calibration_rows: How many rows gave the p-values. The fewer, the more evidence it waits for.
        false_alarm_probability: The chance that it ever goes off on a stream that has not changed.

    Attributes:
        rows: How many p-values it has seen.
        triggered_at: How many it had seen when it went off, or None.
    """

    def __init__(self, calibration_rows: int, false_alarm_probability: float = 0.05) -> None:
        if not 0 < false_alarm_probability < 1:
            raise ValueError(f"false_alarm_probability is a fraction in (0, 1), not {false_alarm_probability!r}.")
        if not hasattr(calibration_rows, "__index__") or calibration_rows < 1:
            raise ValueError(
                "calibration_rows is a number of rows. For a scorer, use DriftAlarm.for_scorer(guard.scorer)."
            )
        levels = [level for level in LEVELS if calibration_rows >= rows_needed(level)]
        confidence = 1 - false_alarm_probability / 2 / len(levels)
        # The calibration set is fixed, so its luck never averages out: bet only against the worst plausible rate.
        rates = np.repeat([realised_rate(calibration_rows, level, confidence) for level in levels], len(SHARES))
        shares = np.tile(SHARES, len(levels))
        self._levels = np.repeat(levels, len(SHARES)).astype(np.float32)
        self._won, self._lost = 1 - shares + shares / rates, 1 - shares
        self._threshold = 2 / false_alarm_probability
        self.reset()

    @classmethod
    def for_scorer(cls, scorer: OODScorer, false_alarm_probability: float = 0.05) -> "DriftAlarm":
        """Return an alarm for the p-values of `guard.scorer` or `monitor.scorer`."""
        return cls(scorer.calibration_samples, false_alarm_probability)

    def reset(self) -> None:
        """Start over, as after the cause of an alarm has been dealt with."""
        self.rows = 0
        self.triggered_at: int | None = None
        self._wealth = np.zeros(len(self._levels))

    @property
    def triggered(self) -> bool:
        """Whether the alarm has gone off."""
        return self.triggered_at is not None

    def update(self, p_values: Tensor) -> bool:
        """Take the next p-values in the order of arrival. Returns whether the alarm has gone off, now or before."""
        p_values = torch.as_tensor(p_values)
        values = p_values.detach().flatten().float().cpu().numpy()
        if not p_values.is_floating_point() or ((values < 0) | (values > 1)).any():
            raise ValueError("DriftAlarm takes p-values in [0, 1], such as result.p_value, not scores or flags.")
        with _lock:
            for start in range(0, len(values), _BLOCK):
                self._bet(values[start : start + _BLOCK])
        return self.triggered

    def _bet(self, values: np.ndarray) -> None:
        # Each row stakes its prior weight on the change starting there. Under no change the total wealth is a
        # supermartingale, which by Ville's inequality rarely grows large.
        if not self.triggered:
            gains = np.where(values > self._levels[:, None], self._lost[:, None], self._won[:, None])
            rows = HORIZON + self.rows + np.arange(len(values), dtype=np.float64)
            with np.errstate(over="ignore", invalid="ignore"):  # winnings overflow only long after the alarm
                totals = gains.cumprod(1)
                stakes = HORIZON / (rows * (rows + 1)) * gains / totals
                wealth = totals * (self._wealth[:, None] + stakes.cumsum(1))
                crossed = wealth.mean(0) >= self._threshold
            self._wealth = wealth[:, -1]
            if crossed.any():
                self.triggered_at = self.rows + int(crossed.argmax()) + 1
        self.rows += len(values)

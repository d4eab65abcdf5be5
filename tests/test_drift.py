import numpy as np
import pytest
import torch

from lightning_ood import DriftAlarm


def stream(rows, calibration, share=0.0):
    below = torch.searchsorted(calibration, torch.randn(rows) + 4 * (torch.rand(rows) < share))
    return (1 + len(calibration) - below) / (len(calibration) + 1)


def test_clean_streams_rarely_raise_it_whatever_the_calibration_sets_luck():
    alarms = [DriftAlarm(200).update(stream(20_000, torch.randn(200).sort().values)) for _ in range(60)]
    assert np.mean(alarms) <= 0.05


def test_a_change_raises_it_soon():
    delays = []
    for _ in range(15):
        calibration, alarm = torch.randn(1000).sort().values, DriftAlarm(1000)
        assert not alarm.update(stream(10_000, calibration))
        assert alarm.update(stream(1000, calibration, share=0.2))
        delays.append(alarm.triggered_at - 10_000)
    assert np.median(delays) < 150


def test_the_batching_does_not_matter_and_reset_starts_over():
    calibration = torch.randn(500).sort().values
    values = torch.cat([stream(5000, calibration), stream(500, calibration, 0.3)])
    whole, parts = DriftAlarm(500), DriftAlarm(500)
    whole.update(values)
    for part in values.split(7):
        parts.update(part)
    assert whole.triggered_at == parts.triggered_at > 5000
    parts.reset()
    assert not parts.update(values[:100])


@pytest.mark.parametrize("value", [3.0, False])
def test_scores_and_flags_are_refused(value):
    with pytest.raises(ValueError, match="not scores"):
        DriftAlarm(100).update(torch.tensor([value]))

import sys

import numpy as np
import pytest
import torch

from lightning_ood.statistics import LayerStatistics, Need
from lightning_ood.statistics import layer as layer_module
from lightning_ood.statistics.sample import Sample, hash_keys
from lightning_ood.statistics.scatter import SKETCH_RANK, SketchedScatter
from tests.kit import run_python

CPU = torch.device("cpu")


def gathered(rows, labels, indices, batch, needs):
    statistics = LayerStatistics(rows.shape[1], needs, CPU, sample_size=50)
    for part in indices.split(batch):
        statistics.update(rows[part], labels[part], part)
    statistics.flush()
    return statistics


@pytest.mark.parametrize(("width", "offset", "seed"), [(6, 0, 0), (6, 1e3, 1), (300, 0, 2), (300, 1e3, 3)])
def test_moments_equal_numpy_for_any_batching_order_and_sharding(width, offset, seed):
    torch.manual_seed(seed)
    labels = torch.tensor([-100, 0, 4, 17])[torch.randint(4, (9000,))]
    rows = torch.randn(9000, width) + labels[:, None].clamp_min(0) + offset
    needs = Need.MOMENTS | Need.SAMPLE | Need.CLASS_COVARIANCES
    shards = [torch.arange(0), *labels.argsort().tensor_split([4500, 8999])]  # empty, sorted by class, and of one row
    merged, *others = (gathered(rows, labels, shard, 777, needs) for shard in shards)
    for other in others:
        merged.merge(other)
    whole = gathered(rows, labels, torch.randperm(9000), 100, needs)

    x, y = rows.double().numpy(), labels.numpy()
    scatters = [np.cov(x[y == label].T, bias=True) * (y == label).sum() for label in (0, 4, 17)]
    for statistics in (merged, whole):
        moments = statistics.moments
        np.testing.assert_allclose(moments.mean, x.mean(0), atol=1e-5)
        np.testing.assert_allclose(moments.overall.scatter.covariance(9000), np.cov(x.T, bias=True), atol=1e-4)
        np.testing.assert_allclose(moments.classes.scatter.covariance(1), sum(scatters), atol=0.05)
        for (_, _, factor), scatter in zip(statistics.class_factors(), scatters, strict=True):
            np.testing.assert_allclose(factor.T @ factor, scatter, atol=0.05)
    assert torch.equal(merged.sample, whole.sample)


@pytest.mark.parametrize("class_size", [None, 7])
def test_a_sample_keeps_the_rows_with_the_smallest_keys(class_size):
    keys, labels = hash_keys(torch.arange(500)), torch.arange(500) // 100
    sample = Sample(1, 20, class_size)
    for part in torch.arange(500).split(33):
        sample.update(part[:, None].float(), labels[part], keys[part])
    expected = keys.argsort()[:20]
    if class_size:
        expected = torch.cat([100 * label + keys[labels == label].argsort()[:4] for label in range(5)])
    assert sorted(sample.read(True)[0].flatten().tolist()) == sorted(expected.tolist())


def test_class_covariances_come_from_a_sample_past_the_budget(monkeypatch):
    monkeypatch.setattr(layer_module, "CLASS_SCATTER_BYTES", 2 * 4 * 4 * 8)
    labels = torch.arange(600) // 200
    statistics = gathered(
        torch.randn(600, 4) * (1 + 3 * labels[:, None]), labels, torch.arange(600), 64, Need.CLASS_COVARIANCES
    )
    deviations = [float((factor.square().sum() / size / 4).sqrt()) for size, _, factor in statistics.class_factors()]
    assert statistics.moments.class_scatters.matrices is None
    assert deviations == pytest.approx([1, 4, 7], rel=0.2)


def test_the_sketch_keeps_the_exact_total_and_the_leading_spectrum():
    rows = torch.randn(1500, 700) * 0.97 ** torch.arange(700.0) * 10 + 0.01 * torch.randn(1500, 700)
    sketch, other = SketchedScatter(700, CPU), SketchedScatter(700, CPU)
    sketch.add(rows[:900])
    other.add(rows[900:])
    sketch.merge(other)
    values, _, total = sketch.spectrum(1)
    exact = np.linalg.svd(rows.double().numpy(), compute_uv=False) ** 2
    assert len(values) <= SKETCH_RANK
    assert total == pytest.approx(exact.sum(), rel=1e-6)
    np.testing.assert_allclose(values[:100], exact[:100], rtol=1e-3)


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="reads /proc")
def test_a_flattened_layer_of_16384_fits_in_under_a_gigabyte():
    script = """
import torch
from lightning_ood import OODScorer
basis, scorer = torch.randn(20, 16384), OODScorer("dime")
for _ in range(12):
    scorer.update({"wide": torch.randn(128, 20) @ basis + 0.01 * torch.randn(128, 16384)})
scorer.finalize()
inside, outside = scorer.raw_scores({"wide": torch.stack([basis[0], torch.randn(16384)])})["wide/dime"]
assert inside < 1 and outside > 100
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(run_python("-c", script).stdout) < 970_000  # kB, torch included

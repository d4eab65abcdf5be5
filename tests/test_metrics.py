import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from lightning_ood import OODMetrics


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "change", [lambda s: s, lambda s: s + 1e6, torch.round, torch.zeros_like, torch.Tensor.bfloat16]
)
def test_metrics_equal_scikit_learn(change, seed):
    torch.manual_seed(seed)
    is_ood = torch.rand(100 + 300 * seed) < 0.3
    scores, metric = change(torch.randn(len(is_ood)) + is_ood), OODMetrics()
    for part, labels in zip(scores.split(64), is_ood.split(64), strict=True):
        metric.update(part, labels)
    fpr, tpr, _ = roc_curve(is_ood, scores.double(), drop_intermediate=False)
    expected = [
        roc_auc_score(is_ood, scores.double()),
        average_precision_score(is_ood, scores.double()),
        fpr[np.argmax(tpr >= 0.95)],
    ]
    assert [float(value) for value in metric.compute().values()] == pytest.approx(expected, abs=1e-6)


def test_nan_is_most_anomalous_and_one_class_is_an_error():
    assert OODMetrics()(torch.tensor([1.0, torch.nan, 2.0]), torch.tensor([0, 1, 0]))["auroc"] == 1
    with pytest.raises(ValueError, match="0 outliers"):
        OODMetrics()(torch.ones(2), torch.zeros(2))

"""Pixel maps of a segmentation model."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from lightning_ood import OODGuard
from tests.kit import Classifier, Segmenter, fitted, loader, scenes


def segmenting(size=(16, 20), model=None, **arguments):
    model = model or Classifier(Segmenter(len(size)))
    return fitted(model, loader(*scenes(100, size), batch_size=8), loader(*scenes(150, size)), **arguments)


@pytest.mark.parametrize("size", [(16, 20), (16, 8, 10)])
def test_the_rate_holds_over_pixels_and_a_small_object_raises_its_images_flag(size):
    trainer, model, _monitor = segmenting(size)
    (clean,), (x, marks) = trainer.predict(model, loader(*scenes(200, size), batch_size=200)), scenes(30, size, True)
    assert clean["pixel_score"].shape == clean["pixel_p_value"].shape == (200, *size)
    assert clean["pixel_is_ood"].float().mean() == pytest.approx(0.05, abs=0.015)
    assert clean["is_ood"].float().mean() < 0.12
    (found,) = trainer.predict(model, loader(x))
    assert found["is_ood"].all()
    assert found["pixel_is_ood"][marks == 1].float().mean() > 0.95
    path = trainer.checkpoint_callback.best_model_path
    torch.testing.assert_close(OODGuard.from_checkpoint(path, model)(x)[1].pixel_score, found["pixel_score"])


def test_pixel_metrics_equal_scikit_learns_and_overlays_are_logged():
    x, marks = scenes(40, foreign=True)
    x[:, 2] -= 1.4 * marks
    marks[:, 0] = 255
    options = {"trainer_options": {"logger": (logger := CSVLogger("logs"))}, "log_inputs": True, "log_figures": False}
    trainer, model, _ = segmenting(ood_dataloaders={"faint": loader(x, marks), "unmarked": loader(x)}, **options)
    (metrics,) = trainer.test(model, loader(*scenes(50)))
    scores = torch.cat([batch["pixel_score"] for batch in trainer.predict(model, loader(x))])[marks < 255]
    truth = marks[marks < 255]
    false_alarms, caught, _ = roc_curve(truth, scores)
    expected = [roc_auc_score(truth, scores), average_precision_score(truth, scores), false_alarms[caught >= 0.95][0]]
    assert [metrics[f"ood/faint/pixel/{key}"] for key in ("auroc", "aupr", "fpr95")] == pytest.approx(
        expected, abs=3e-3
    )
    assert 0.6 < expected[0] < 0.999
    assert "ood/unmarked/pixel/auroc" not in metrics
    assert metrics["ood/pixel/false_alarm_rate"] == pytest.approx(0.05, abs=0.02)
    assert (Path(logger.log_dir) / "ood/predict_overlays.png").exists()


def test_one_logit_per_pixel_and_images_of_another_size():
    class Binary(Classifier):
        def loss(self, batch):
            return F.binary_cross_entropy_with_logits(self(batch[0])[..., 0], batch[1].float())

    net = Segmenter()
    net.out = torch.nn.Conv2d(6, 1, 1)
    trainer, model, _ = segmenting(model=Binary(net))
    x, marks = scenes(9, (18, 31), foreign=True)
    assert trainer.predict(model, loader(x))[0]["pixel_is_ood"][marks == 1].float().mean() > 0.95


def test_a_pixel_that_is_not_finite_flags_its_image_alone():
    trainer, model, _ = segmenting()
    x = scenes(4)[0]
    (before,) = trainer.predict(model, loader(x))
    x[1, 0, 5, 5] = torch.nan
    (after,) = trainer.predict(model, loader(x))
    assert after["is_ood"][1]
    assert after["pixel_is_ood"][1, 5, 5]
    assert torch.equal(after["pixel_score"][2:], before["pixel_score"][2:])

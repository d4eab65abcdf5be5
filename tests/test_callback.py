"""The main job: fit, test and predict."""

import random

import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import BasePredictionWriter
from sklearn.metrics import average_precision_score, roc_auc_score
from torch.utils.data import DataLoader, Dataset

from lightning_ood import OODMonitorCallback
from lightning_ood.statistics import FitError
from tests.kit import Classifier, blob_loader, blobs, fitted, loader, predicted, trainer_with


def test_the_opening_example(capsys):
    near, test = blobs(70, 4, shift=0.7)[0], blob_loader(150, 2)
    trainer, model, monitor = fitted(ood_dataloaders={"near": DataLoader(near, 2), "far": blob_loader(40, 5, shift=9)})
    (metrics,) = trainer.test(model, test, ckpt_path="best")
    inside, outside = predicted(trainer, model, test), predicted(trainer, model, loader(near))
    truth, scores = [0] * 150 + [1] * 70, torch.cat([inside, outside])
    assert metrics["ood/near/auroc"] == pytest.approx(roc_auc_score(truth, scores), abs=1e-6)
    assert metrics["ood/near/aupr"] == pytest.approx(average_precision_score(truth, scores), abs=1e-6)
    assert metrics["ood/false_alarm_rate"] == pytest.approx(predicted(trainer, model, test, "is_ood").double().mean())
    assert metrics["ood/far/detection_rate"] == 1
    assert {"test_loss", "ood/far/net.2/dime/fpr95", "ood/far/output/gen/auroc"} < set(metrics)
    expected = {
        "fit/samples": 200,
        "fit/calibration_samples": 100,
        "fit/net.2/dimension": 16,
        "fit/net.0:input/rank": 8,
    }
    assert {key: monitor.metrics[f"ood/{key}"] for key in expected} == expected
    assert {"ood/net.2/dime/score_mean", "ood/predict/flag_rate", "ood/predict/far/auroc"} < set(monitor.metrics)

    (batch,) = trainer.predict(model, loader(near[:5]))
    assert set(batch) == {"prediction", "is_ood", "ood_p_value", "ood_score"}
    assert torch.equal(batch["prediction"], model.eval()(near[:5]))
    printed = capsys.readouterr().out
    assert printed.count("OOD monitor") == printed.count("OOD test") == printed.count("best single score") == 1
    assert "a false-alarm rate of 5% means 2.0% to 8.9%" in printed


def test_single_scores_equal_numpy_on_the_stacked_embeddings():
    trainer, model, _ = fitted(layers="net.3", detectors="mahalanobis")
    z, q = (model.eval().net[:4](blobs(*which)[0]).double().detach().numpy() for which in [(200, 0), (9, 3)])
    gaps = q - z.mean(0)
    expected = np.sqrt((gaps @ np.linalg.inv(np.cov(z.T, bias=True)) * gaps).sum(1))
    np.testing.assert_allclose(predicted(trainer, model, blob_loader(9, 3)), expected, rtol=1e-3)


class Noisy(Dataset):
    def __init__(self):
        self.own = np.random.default_rng(0)

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.randn(8) + random.random() + np.random.rand() + self.own.random(), index % 3


class Bookkeeping(Classifier):
    def __init__(self):
        super().__init__()
        self.accuracy, self.outputs, self.steps = torchmetrics.Accuracy("multiclass", num_classes=3), [], 0

    def on_validation_epoch_start(self):
        self.this_epoch = []

    def validation_step(self, batch, batch_idx):
        self.steps += 1
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy)
        self.outputs.append(float(logits.sum()))
        self.this_epoch.append(logits)


@pytest.mark.parametrize("sanity", [0, 2])
def test_training_is_identical_with_and_without_the_callback(sanity):
    def run(*callbacks):
        seed_everything(1)
        model, generator = Bookkeeping(), torch.Generator().manual_seed(3)
        model.net[5].eval()
        trainer = trainer_with(*callbacks, max_epochs=3, num_sanity_val_steps=sanity, enable_checkpointing=True)
        trainer.fit(model, DataLoader(Noisy(), 16, shuffle=True, generator=generator), blob_loader(50, 1))
        return (
            [tensor.tolist() for tensor in model.state_dict().values()],
            (torch.rand(1).item(), random.random(), np.random.rand(), generator.get_state().tolist()),
            (trainer.callback_metrics, model.outputs, model.steps, model.accuracy.tp.tolist()),
            [(module.training, sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()],
        )

    assert run(OODMonitorCallback(ood_dataloaders=blob_loader(9, shuffle=True))) == run()


@pytest.mark.parametrize("writer_first", [False, True])
def test_prediction_writers_see_the_flags(writer_first):
    seen = []

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, *_):
            seen.append(set(prediction))

        def write_on_epoch_end(self, trainer, module, predictions, _):
            seen.append(set(predictions[0]))

    _, model, monitor = fitted()
    trainer = trainer_with(*[Writer("batch_and_epoch"), monitor][:: 1 if writer_first else -1])
    trainer.predict(model, blob_loader(5), return_predictions=False)
    assert seen == [{"prediction", "is_ood", "ood_p_value", "ood_score"}] * 2
    assert "predict_step" not in vars(trainer.strategy)


def test_flags_can_be_left_off_and_never_overwrite_the_users_keys():
    trainer, model, monitor = fitted(attach_to_predictions=False)
    assert trainer.predict(model, blob_loader(5, shift=9))[0].shape == (5, 3)
    assert monitor.metrics["ood/predict/flag_rate"] == 1
    monitor.attach_to_predictions = True
    model.predict_step = lambda batch: {"is_ood": model(batch[0])}
    with pytest.raises(ValueError, match="would overwrite"):
        trainer.predict(model, blob_loader(5))


def test_a_trained_model_is_fitted_calibrated_later_and_saved():
    model, monitor = Classifier(), OODMonitorCallback(ood_dataloaders=blob_loader(30, shift=9))
    trainer = trainer_with(monitor)
    with pytest.raises(RuntimeError, match=r"no scorer.*monitor\.fit"):
        trainer.predict(model, blob_loader(5))
    with pytest.warns(UserWarning, match="no validation loader"):
        monitor.fit(trainer, model, blob_loader(200))
    with pytest.warns(UserWarning, match="only raw scores"):
        (metrics,) = trainer.test(model, blob_loader(50, 2))
    assert metrics["ood/ood/net.2/dime/auroc"] > 0.9
    assert "ood/ood/auroc" not in metrics
    with pytest.raises(RuntimeError, match=r"not calibrated.*monitor\.calibrate"):
        trainer.predict(model, blob_loader(5))

    monitor.calibrate(trainer, model, blob_loader(199, 1))
    monitor.false_alarm_rate = 0.5
    assert predicted(trainer, model, blob_loader(400, 2), "is_ood").float().mean() == pytest.approx(0.5, abs=0.1)
    trainer.save_checkpoint("saved.ckpt")
    stored = OODMonitorCallback.from_checkpoint("saved.ckpt")
    assert (stored.false_alarm_rate, stored.scorer.calibration_samples) == (0.5, 199)


def test_no_validation_loader_is_said_at_the_start():
    class Stop(Classifier):
        def training_step(self, batch, batch_idx):
            raise InterruptedError

    with pytest.warns(UserWarning, match="no validation loader"), pytest.raises(InterruptedError):
        trainer_with(OODMonitorCallback()).fit(Stop(), blob_loader(50))


def test_too_few_validation_rows_are_said():
    with pytest.warns(UserWarning, match="10 calibration rows are too few.*19"):
        fitted(validation=blob_loader(10, 1))


def test_non_finite_inputs_at_every_stage():
    def spoilt(rows, seed, count=2):
        x, y = blobs(rows, seed)
        x[:count:2, 0], x[1:count:2, 1] = torch.nan, torch.inf
        return loader(x, y)

    with pytest.warns(UserWarning, match="2 of the (100|60) rows"):
        trainer, model, monitor = fitted(fit_dataloader=spoilt(100, 0), calibration_dataloader=spoilt(60, 1))
    assert [monitor.metrics[f"ood/fit/{key}samples"] for key in ("", "non_finite_", "calibration_")] == [98, 2, 58]
    scores = predicted(trainer, model, spoilt(9, 2))
    assert scores[:2].tolist() == [torch.inf] * 2
    assert torch.equal(scores[2:], predicted(trainer, model, blob_loader(9, 2))[2:])
    assert np.isfinite(list(monitor.metrics.values())).all()
    with pytest.raises(FitError, match="80 of the 100 rows"):
        OODMonitorCallback(fit_dataloader=spoilt(100, 0, 80)).fit(trainer, model, None, blob_loader(50, 1))


def test_ood_sets_that_are_empty_misshapen_or_wrongly_labelled():
    x, y = blobs(20, shift=9)
    trainer, model, _ = fitted(ood_dataloaders=loader(x, y + 500))
    assert trainer.test(model, blob_loader(50, 2))[0]["ood/ood/auroc"] == 1
    with pytest.raises(ValueError, match=r"ood_dataloaders\['none'\] is empty"):
        OODMonitorCallback(ood_dataloaders={"none": loader(x[:0])})
    with pytest.raises(TypeError, match="iterator"):
        OODMonitorCallback(ood_dataloaders=iter([x]))
    with pytest.raises(TypeError, match="must be a DataLoader"):
        OODMonitorCallback(ood_dataloaders=loader(x).dataset)
    trainer = trainer_with(OODMonitorCallback(ood_dataloaders={"narrow": loader(x[:, :3])}))
    with pytest.raises(ValueError, match="first batch of the OOD set 'narrow'"):
        trainer.fit(Classifier(), blob_loader(50), blob_loader(50))
    assert trainer.global_step == 0


def test_tuning_sees_neither_the_ood_sets_nor_a_second_training_pass():
    reads = []

    class Counted(list):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    def run(shift):
        torch.manual_seed(0)
        rows = DataLoader(Counted(zip(*blobs(150), strict=True)), 10)
        arguments = {
            "auxiliary_ood_dataloader": blob_loader(60, 7, shift=1),
            "ood_dataloaders": blob_loader(30, 8, shift),
        }
        return fitted(
            detectors=["dime", "kpca_residual", "deep_mahalanobis"],
            layers="net.2",
            fit_dataloader=rows,
            checkpoints="none",
            **arguments,
        )[2]

    first = run(1)
    assert reads.count(149) == 1
    chosen = first.scorer.detectors
    assert list(chosen) == ["net.2/dime", "net.2/kpca_residual", "net.2/deep_mahalanobis"]
    assert (
        chosen["net.2/kpca_residual"].rank
        or chosen["net.2/dime"].explained_variance
        or chosen["net.2/deep_mahalanobis"].epsilon is not None
    )
    assert first.scorer.calibration_samples == 67
    assert torch.equal(first.scorer._scorer.calibration().fused, run(5).scorer._scorer.calibration().fused)


def test_statistics_that_would_not_fit_are_refused_at_the_first_batch():
    trainer = trainer_with(OODMonitorCallback(layers={"net.2": lambda x: x[:, :1].expand(-1, 5 * 10**7)}))
    with pytest.raises(MemoryError, match=r"about [\d.]+ GB.*'net.2'.*pool it"):
        trainer.fit(Classifier(), blob_loader(8, batch_size=2), blob_loader(8))
    assert trainer.global_step == 0


def test_a_long_prediction_keeps_little_and_raises_the_drift_alarm():
    trainer, model, monitor = fitted(validation=blob_loader(500, 1), layers="net.2", detectors="mahalanobis")
    kept = []
    model.on_predict_batch_end = lambda *_: kept.append(
        len(monitor._live.summary._writer._backlog._items) + len(monitor._live.summary._tables)
    )
    trainer.predict(model, blob_loader(2400, 2, batch_size=4), return_predictions=False)
    assert max(kept) < 256
    assert monitor.metrics["ood/predict/drift_alarm"] == 0
    trainer.predict(model, loader(torch.cat([blobs(500, 2)[0], blobs(100, 3, shift=3)[0]])))
    assert 500 < monitor.metrics["ood/predict/drift_row"] < 550


def test_hooks_are_on_the_model_only_while_a_step_runs():
    trainer, model, _ = fitted()
    inside, between = [], []

    def hooks():
        return sum(len(one._forward_hooks) + len(one._forward_pre_hooks) for one in model.modules())

    model.predict_step = lambda batch: inside.append(hooks()) or model(batch[0])
    model.on_predict_batch_end = model.on_predict_end = lambda *_: between.append(hooks())
    trainer.predict(model, blob_loader(70))
    assert min(inside) > 0
    assert between == [0] * 4

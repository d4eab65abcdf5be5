import itertools

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

from lightning_ood import OODMonitorCallback
from tests.kit import Classifier, blob_loader, blobs, calibration_scores, fitted, loader, predicted, trainer_with

X, Y = blobs(200)
ROWS = TensorDataset(X, Y)
PLAIN = {"layers": "net.0:input", "detectors": "mahalanobis"}


def fitted_on_exactly(monitor, rows):
    mean = monitor.scorer.detectors["net.0:input/mahalanobis"].mean
    return monitor.metrics["ood/fit/samples"] == len(rows) and torch.allclose(mean, rows.mean(0), atol=1e-5)


class Stream(data.IterableDataset):
    def __init__(self, endless=False):
        self.endless = endless

    def __iter__(self):
        rows = zip(X, Y, strict=True)
        return itertools.cycle(rows) if self.endless else rows


class Buckets:
    def __iter__(self):
        return iter([[0, 1, 2], list(range(2, 60)), [70, 71, 71]])

    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (lambda: DataLoader(ROWS, 32, shuffle=True, drop_last=True), X),
        (lambda: DataLoader(ROWS, 32, sampler=data.SubsetRandomSampler(range(0, 200, 2))), X[::2]),
        (lambda: DataLoader(ROWS, 32, sampler=data.WeightedRandomSampler([0] * 50 + [9] + [1] * 149, 64)), X[50:]),
        (lambda: DataLoader(ROWS, batch_sampler=Buckets()), X[[*range(60), 70, 71]]),
        (lambda: DataLoader(ROWS, None, sampler=data.BatchSampler(range(200), 50, False)), X),
        (lambda: DataLoader(Stream(), 32), X),
        (lambda: DataLoader(ROWS, 32, shuffle=True, num_workers=1, persistent_workers=True), X),
    ],
)
def test_every_training_row_counts_once(make, rows):
    trainer, _, monitor = fitted(train=(train := make()), trainer_options={"max_epochs": 2}, **PLAIN)
    assert fitted_on_exactly(monitor, rows)
    assert trainer.global_step == 2 * sum(1 for _ in train)


def test_max_fit_samples_draws_at_random_whatever_the_batching():
    means = []
    rows = TensorDataset(X[Y.argsort()], Y.sort().values)
    for train in (DataLoader(rows, 7), DataLoader(list(rows), 32, shuffle=True)):
        monitor = fitted(train=train, max_fit_samples=60, **PLAIN)[2]
        assert monitor.metrics["ood/fit/samples"] == 60
        means.append(monitor.scorer.detectors["net.0:input/mahalanobis"].mean)
    torch.testing.assert_close(*means)
    assert (means[0] - X.mean(0)).abs().max() < 1


@pytest.mark.parametrize(
    ("options", "cap", "rows"),
    [({"max_steps": 3}, 50, 50), ({"limit_train_batches": 2}, None, 64), ({"max_steps": 3}, None, 10_000)],
)
def test_an_endless_stream_ends(options, cap, rows):
    train = DataLoader(Stream(endless=True), 32)
    monitor = fitted(train=train, trainer_options=options, max_fit_samples=cap, **PLAIN)[2]
    assert fitted_on_exactly(monitor, X.repeat(50, 1)[:rows])


@pytest.mark.parametrize(
    "combine", [dict, lambda **loaders: list(loaders.values()), lambda **loaders: CombinedLoader(loaders, "min_size")]
)
def test_several_loaders_at_every_stage(combine):
    class Several(Classifier):
        def training_step(self, batch, batch_idx):
            return sum(map(self.loss, batch.values() if isinstance(batch, dict) else batch))

    train = combine(a=loader(X[:120], Y[:120]), b=loader(X[120:], Y[120:]))
    trainer, model, monitor = fitted(Several(), train, [blob_loader(60, 1), blob_loader(9, shift=9)], **PLAIN)
    assert fitted_on_exactly(monitor, X)
    assert monitor.scorer.calibration_samples == 60
    loaders = [blob_loader(50, 2), blob_loader(50, shift=9)]
    assert trainer.test(model, loaders)[0]["ood/false_alarm_rate"] < 0.2
    assert trainer.predict(model, loaders)[1][0]["is_ood"].all()


class Transferring(L.LightningDataModule):
    def train_dataloader(self):
        return loader(X, Y)

    def val_dataloader(self):
        return blob_loader(60, 1)

    def test_dataloader(self):
        return blob_loader(60, 2)

    def ood_dataloader(self):
        return DataLoader(X + 9, 50)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        x, y = batch
        return x + 1, y

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0] + torch.randn(8) * self.trainer.training, batch[1]


@pytest.mark.parametrize("train", [True, False])
def test_a_datamodules_transfer_hooks_run_as_in_validation(train):
    trainer, model = trainer_with(monitor := OODMonitorCallback(**PLAIN)), Classifier()
    trainer.fit(model, Transferring()) if train else monitor.fit(trainer, model, datamodule=Transferring())
    assert fitted_on_exactly(monitor, 2 * (X + 1))
    assert trainer.test(model, Transferring())[0]["ood/ood/auroc"] == 1


def test_a_datamodule_may_name_the_data_to_fit_and_calibrate_on():
    class Overriding(Transferring):
        def ood_fit_dataloader(self):
            return loader(X[:70], Y[:70])

        def ood_calibration_dataloader(self):
            return blob_loader(33, 1)

    trainer_with(monitor := OODMonitorCallback(**PLAIN)).fit(Classifier(), Overriding())
    assert fitted_on_exactly(monitor, 2 * (X[:70] + 1))
    assert monitor.scorer.calibration_samples == 33


def test_validation_data_that_differs_between_reads_is_said(recwarn):
    def augment(rows):
        x, y = data.default_collate(rows)
        return x + 0.1 * torch.randn_like(x), y

    fitted(validation=blob_loader(50, 1, shuffle=True))
    assert not any("two reads" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match="differs between two reads"):
        fitted(validation=blob_loader(50, 1, collate_fn=augment))


def test_a_model_that_squeezes_never_gets_a_lone_row():
    class Squeezing(Classifier):
        def forward(self, x):
            return self.net(x.squeeze())

    assert fitted_on_exactly(fitted(Squeezing(), loader(X[:65], Y[:65], drop_last=True), **PLAIN)[2], X[:65])


def test_the_most_anomalous_rows_are_named_by_data_set_index():
    trainer, model, monitor = fitted(log_top_rows=2)
    x = X.clone()
    x[37] += 50
    x[151, 0] = torch.nan
    trainer.test(model, loader(x, Y, sampler=list(range(199, 0, -2))))
    assert [row.row for row in monitor.most_anomalous] == [151, 37]
    assert predicted(trainer, model, loader(x, shuffle=True), "is_ood").sum() >= 2
    assert [row.row for row in monitor.most_anomalous] == [151, 37]
    assert list(monitor.most_anomalous[0].drivers) == ["non-finite"]
    assert set(monitor.most_anomalous[1].drivers) < set(monitor.scorer.keys)


def test_a_model_that_needs_full_batches_gets_them():
    class Rigid(Classifier):
        def forward(self, x):
            return self.net(x.view(32, 8))

    monitor = fitted(Rigid(), loader(X, Y, drop_last=True), blob_loader(70, 1, drop_last=True), **PLAIN)[2]
    assert fitted_on_exactly(monitor, X)
    assert monitor.scorer.calibration_samples == 70


def test_a_limited_validation_set_is_not_calibrated_on_its_first_class():
    x, y = blobs(2000, 1)
    validation = loader(x[y.argsort()], y.sort().values)
    monitor = fitted(validation=validation, trainer_options={"limit_val_batches": 0.2}, **PLAIN)[2]
    everything = monitor.scorer.raw_scores({"net.0:input": x})["net.0:input/mahalanobis"]
    for label in range(3):
        assert any(
            torch.isclose(everything[y == label], score, rtol=2e-6, atol=0).any()
            for score in calibration_scores(monitor)[-30:]
        )


@pytest.mark.parametrize(("cap", "rows"), [(None, 10_000), ("all", 12_000)])
def test_a_large_data_set_is_sampled_and_that_is_said(cap, rows, capsys):
    monitor = OODMonitorCallback(max_fit_samples=cap, **PLAIN)
    monitor.fit(trainer_with(monitor), Classifier(), blob_loader(12_000, batch_size=1000), blob_loader(50, 1))
    assert monitor.metrics["ood/fit/samples"] == rows
    assert ("10000 of 12000 training rows" in capsys.readouterr().out) == (cap is None)


def test_a_training_loader_that_the_model_cannot_run_is_passed_over():
    class Views(Classifier):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["labelled"])

    views = DataLoader([((x, x), -1) for x in X], 32)
    monitor = fitted(Views(), {"labelled": loader(X, Y), "views": views}, detectors="mahalanobis")[2]
    assert fitted_on_exactly(monitor, X)

"""Do the training rows look like the validation rows? Are they the same rows?"""

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

from lightning_ood import OODMonitorCallback
from tests.kit import Classifier, Tagger, blob_loader, blobs, fitted, flagged, loader, tagged, trainer_with


def noisy(x):
    return x + 3 * torch.randn_like(x)


class Transformed(data.Dataset):
    def __init__(self, rows, seed, transform=None):
        self.x, self.y = blobs(rows, seed)
        self.transform = transform

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.transform(self.x[index]) if self.transform else self.x[index], self.y[index]


def noisy_collate(rows):
    x, y = data.default_collate(rows)
    return noisy(x), y


@pytest.mark.parametrize(
    ("train", "said"),
    [
        (lambda: DataLoader(Transformed(600, 0, noisy), 64), "600 training rows under the validation transform"),
        (
            lambda: DataLoader(data.Subset(Transformed(900, 0, noisy), range(600)), 64, shuffle=True),
            "600 training rows under the validation transform",
        ),
        (lambda: DataLoader(Transformed(600, 0), 64, collate_fn=noisy_collate), "under the validation transform"),
        (
            lambda: loader(noisy(blobs(600)[0]), blobs(600)[1]),
            "validation rows, not the training rows: they are unlike",
        ),
        (lambda: DataLoader(Transformed(600, 0), 64), "fitted on: 600 training rows\n"),
    ],
    ids=["transform", "subset", "collate", "offline", "none"],
)
def test_augmented_training_rows_do_not_hide_what_looks_like_the_augmentation(train, said, capsys):
    trainer, model, _ = fitted(train=train(), validation=DataLoader(Transformed(800, 1), 64))
    assert said in capsys.readouterr().out
    assert flagged(trainer, model, blob_loader(1000, 2)) < 0.09
    assert flagged(trainer, model, loader(noisy(blobs(300, 3)[0]))) > 0.9


@pytest.mark.parametrize("layers", [None, "net.lstm"])
def test_a_word_that_only_validation_has_is_not_taken_for_augmentation(layers):
    (known, tags), (ids, others) = tagged(400), tagged(400)
    ids = ids.clamp_max(18).where((torch.rand(ids.shape) > 0.25) | (ids == 0), 19)
    monitor = fitted(Classifier(Tagger()), loader(known.clamp_max(18), tags), loader(ids, others), layers=layers)[2]
    assert monitor.metrics["ood/fit/samples"] == 400


def test_rows_that_the_user_chose_are_taken_as_they_are():
    monitor = fitted(fit_dataloader=loader(noisy(blobs(333)[0]), blobs(333)[1]), validation=blob_loader(400, 1))[2]
    assert monitor.metrics["ood/fit/samples"] == 333


def test_a_balanced_validation_set_of_skewed_training_data_is_not_taken_for_augmentation():
    x, y = blobs(3000)
    kept = (y == 0) | (torch.arange(3000) < 300)
    assert fitted(train=loader(x[kept], y[kept]), validation=blob_loader(600, 1))[2].metrics["ood/fit/samples"] > 1000


@pytest.mark.parametrize(
    "validation",
    [
        lambda x, y: DataLoader(list(zip(x.flip(0), y.flip(0), strict=True)), 7),
        lambda x, y: DataLoader(data.Subset(TensorDataset(x, y), range(50, 150)), 64),
    ],
)
def test_training_rows_give_no_p_values(validation):
    with pytest.warns(UserWarning, match="validation rows are training rows"):
        trainer, model, _ = fitted(validation=validation(*blobs(200)))
    with pytest.raises(RuntimeError, match=r"training rows.*held-out rows"):
        trainer.predict(model, blob_loader(9))


def test_training_rows_among_the_validation_rows_are_left_out(capsys):
    (x, y), (new, labels) = blobs(200), blobs(150, 1)
    monitor = fitted(validation=loader(torch.cat([x[:120], new]), torch.cat([y[:120], labels])))[2]
    assert monitor.scorer.calibration_samples == 150
    assert "left out of calibration: 120 validation rows" in capsys.readouterr().out


def test_rows_that_are_equal_by_nature_are_no_leak():
    def coarse(rows):
        x = torch.randint(2, (rows, 8)).float()
        return loader(x, x[:, :2].sum(1).long())

    assert fitted(train=coarse(800), validation=coarse(400))[2].scorer.calibration_samples == 400


@pytest.mark.parametrize("place", range(3))
def test_the_clean_one_of_several_validation_loaders_calibrates(place):
    loaders = [loader(noisy(blobs(300, 4)[0]), blobs(300, 4)[1]), blob_loader(200, 5, shift=3)]
    loaders.insert(place, blob_loader(250, 1))
    assert fitted(validation=loaders)[2].scorer.calibration_samples == 250


def test_a_validation_stream_that_is_sorted_by_class_is_read_past_the_trainers_limit():
    class Sorted(data.IterableDataset):
        def __iter__(self):
            return iter(sorted(zip(*blobs(500, 1), strict=True), key=lambda row: row[1]))

    monitor = fitted(validation=DataLoader(Sorted(), 50), trainer_options={"limit_val_batches": 2})[2]
    assert monitor.scorer.calibration_samples == 500


def test_the_plan_is_printed_before_training(capsys):
    class Stopping(Classifier):
        def training_step(self, batch):
            raise InterruptedError

    with pytest.raises(InterruptedError):
        trainer_with(OODMonitorCallback()).fit(Stopping(), blob_loader(50), blob_loader(50, 1))
    assert "net.6:input" in capsys.readouterr().out

"""`every_n_epochs`. That it leaves training as it is has its test among those of doing no harm."""

import csv
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_ood import OODMonitorCallback
from tests.kit import Classifier, blob_loader, fitted, trainer_with

KEY = "ood/val/near/auroc"


@pytest.mark.parametrize("every", [1, 2])
def test_the_curve_is_logged_and_can_be_checkpointed_on(every):
    monitor = OODMonitorCallback(ood_dataloaders={"near": blob_loader(200, 3, shift=0.8)}, every_n_epochs=every)
    saver, logger = ModelCheckpoint("run", monitor=KEY, mode="max"), CSVLogger("logs")
    trainer = trainer_with(monitor, saver, EarlyStopping(KEY, mode="max", patience=9), max_epochs=4, logger=logger)
    trainer.fit(model := Classifier(), blob_loader(200), blob_loader(200, 1))
    with open(Path(logger.log_dir) / "metrics.csv") as file:
        curve = {int(row["epoch"]): float(row[KEY]) for row in csv.DictReader(file) if row[KEY]}
    assert list(curve) == list(range(every - 1, 4, every))
    assert float(saver.best_model_score) == pytest.approx(max(curve.values()))
    (metrics,) = trainer.test(model, blob_loader(200, 1), ckpt_path="best")
    assert metrics["ood/near/auroc"] == pytest.approx(max(curve.values()), abs=0.03)


def test_it_is_off_by_default_and_needs_an_ood_set():
    assert not any("/val/" in key for key in fitted(ood_dataloaders=blob_loader(9, shift=9))[2].metrics)
    with pytest.raises(ValueError, match="Pass ood_dataloaders"):
        fitted(every_n_epochs=1)

"""The life cycle, in both of Lightning's packages."""

from importlib import import_module

import pytest
import torch

from lightning_ood import OODGuard, OODMonitorCallback
from tests.kit import Classifier, blob_loader, blobs, flagged, mlp, predicted


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    return import_module(request.param)


def module_of(pl):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def on_validation_epoch_end(self):
            self.log("badness", float(self.current_epoch))

    for name, method in vars(Classifier).items():
        if not name.startswith("_"):
            setattr(Module, name, method)
    return Module()


def trainer_of(pl, *callbacks, **options):
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(max_epochs=2, callbacks=list(callbacks), **quiet | options)


@pytest.mark.filterwarnings("error:Refitting", "error:OOD monitor")
def test_fit_test_predict_and_serve(pl):
    monitor, model = OODMonitorCallback(ood_dataloaders={"far": blob_loader(30, shift=9)}), module_of(pl)
    saver, logger = pl.callbacks.ModelCheckpoint("run", monitor="badness"), pl.loggers.TensorBoardLogger("logs")
    trainer = trainer_of(pl, monitor, saver, logger=logger)
    trainer.fit(model, blob_loader(200), blob_loader(100, 1))
    assert trainer.test(model, blob_loader(50, 2), ckpt_path="best")[0]["ood/far/auroc"] == 1
    scores, path = predicted(trainer, model, blob_loader(9, 2)), saver.best_model_path
    fresh = trainer_of(pl, OODMonitorCallback())
    assert torch.equal(predicted(fresh, module_of(pl), blob_loader(9, 2), ckpt_path=path), scores)
    torch.testing.assert_close(OODGuard.from_checkpoint(path, model)(blobs(9, 2)[0])[1].score, scores)


def test_a_trained_model_with_a_datamodule(pl):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return blob_loader(200)

        def val_dataloader(self):
            return blob_loader(100, 1)

    trainer, model = trainer_of(pl, monitor := OODMonitorCallback()), module_of(pl)
    monitor.fit(trainer, model, datamodule=Data())
    monitor.calibrate(trainer, model, blob_loader(300, 3))
    trainer.save_checkpoint("saved.ckpt")
    assert OODMonitorCallback.from_checkpoint("saved.ckpt").scorer.calibration_samples == 300
    assert flagged(trainer, model, blob_loader(20, shift=9)) == 1


def test_configure_callbacks(pl):
    model, trainer = module_of(pl), trainer_of(pl)
    type(model).configure_callbacks = lambda self: OODMonitorCallback()
    trainer.fit(model, blob_loader(200), blob_loader(100, 1))
    assert flagged(trainer, model, blob_loader(20, shift=9)) == 1

"""Which Trainers are supported, working outside their loops, and getting results out of spawned processes."""

import os
import tempfile
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer import call


def check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"OODMonitorCallback needs a Trainer from the `lightning` package, not {type(trainer).__module__}. "
            "Replace `import pytorch_lightning as pl` with `import lightning.pytorch as pl`."
        )
    strategy = trainer.strategy
    plain = isinstance(strategy, SingleDeviceStrategy | DDPStrategy) and not isinstance(strategy, DeepSpeedStrategy)
    if not plain or strategy.root_device.type == "xla":
        raise ValueError(
            f"OODMonitorCallback does not support {type(strategy).__name__}: its extra passes need whole weights on "
            "each rank. Train without it, then load the weights and call monitor.fit(…) on one device or with DDP."
        )


def run_standalone(
    trainer: Trainer,
    module: Any,
    work: Callable[[Trainer, LightningModule], None],
    datamodule: LightningDataModule | None = None,
) -> None:
    """Call `work` on every rank of a Trainer that is not running, with the module connected to it."""
    check_trainer(trainer)
    module = getattr(module, "_orig_mod", module)
    if not isinstance(module, LightningModule):
        raise TypeError(f"model must be a LightningModule, not {type(module).__name__}.")
    if launcher := trainer.strategy.launcher:
        launcher.launch(_connected, trainer, module, work, datamodule, trainer=trainer)
    else:
        _connected(trainer, module, work, datamodule)


def _connected(
    trainer: Trainer, module: LightningModule, work: Callable, datamodule: LightningDataModule | None
) -> None:
    trainer.strategy.connect(module)
    module.trainer = trainer
    trainer._data_connector.attach_datamodule(module, datamodule or trainer.datamodule)  # type: ignore[attr-defined]
    trainer.strategy.setup_environment()
    if datamodule is not None:
        trainer._data_connector.prepare_data()
        datamodule.setup("fit")
    call._call_configure_model(trainer)
    trainer.precision_plugin.convert_module(module)
    work(trainer, module)
    for logger in trainer.loggers:
        logger.save()


class Mailbox:
    """Carries state from a spawned or forked worker back to its parent, which Lightning does not do for callbacks."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir()) / f"lightning_ood-{uuid.uuid4().hex}.pt"
        self._seen = 0
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def send(self, trainer: Trainer, state: Callable[[], dict[str, Any]]) -> None:
        if isinstance(trainer.strategy.launcher, _MultiProcessingLauncher) and trainer.local_rank == 0:
            with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as file:
                torch.save(state(), file)
            os.replace(file.name, self._path)
            self._seen = self._path.stat().st_mtime_ns

    def receive(self) -> dict[str, Any] | None:
        """Return what was sent since the last call."""
        if not self._path.exists() or self._seen == (written := self._path.stat().st_mtime_ns):
            return None
        self._seen = written
        return torch.load(self._path, weights_only=True)

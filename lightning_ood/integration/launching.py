"""Working outside a Trainer's loops, and getting results out of spawned processes."""

import multiprocessing
import os
import tempfile
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from .backend import check_trainer, forget_ranks
from .internals import connect, lightning_name


def run_standalone(
    trainer: Trainer,
    module: Any,
    work: Callable[[Trainer, LightningModule], None],
    datamodule: LightningDataModule | None = None,
) -> None:
    """Call `work` on every rank of a Trainer that is not running, with the module connected to it."""
    module = getattr(module, "_orig_mod", module)
    if not isinstance(module, lightning_name(trainer, "LightningModule")):
        raise TypeError(f"model must be a LightningModule, not {type(module).__name__}.")
    if launcher := trainer.strategy.launcher:
        launcher.launch(_connected, trainer, module, work, datamodule, trainer=trainer)
    else:
        _connected(trainer, module, work, datamodule)


def _connected(
    trainer: Trainer, module: LightningModule, work: Callable, datamodule: LightningDataModule | None
) -> None:
    connect(trainer, module, datamodule)
    check_trainer(trainer)
    work(trainer, module)
    forget_ranks(trainer)
    for logger in trainer.loggers:
        logger.save()


class ParentChannel:
    """Carries state from a spawned or forked worker back to its parent, which Lightning does not do for callbacks."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir()) / f"lightning_ood-{uuid.uuid4().hex}.pt"
        self._seen = 0
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def send(self, trainer: Trainer, state: Callable[[], dict[str, Any]]) -> None:
        if multiprocessing.parent_process() and trainer.strategy.launcher and trainer.local_rank == 0:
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

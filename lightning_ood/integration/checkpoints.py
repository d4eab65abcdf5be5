"""Putting scorers into checkpoints that Lightning has already written."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO


def _savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, ModelCheckpoint) and saver.dirpath]


def latest_checkpoints(trainer: Trainer) -> Iterator[str]:
    """Yield the file that each `ModelCheckpoint` saved last. With `save_top_k=-1` it keeps no list of them."""
    return (saver._last_checkpoint_saved for saver in _savers(trainer))


def _resolved(path: object) -> str:
    filesystem, plain = url_to_fs(str(path))
    return os.path.realpath(plain) if isinstance(filesystem, LocalFileSystem) else filesystem.unstrip_protocol(plain)


def kept_checkpoints(trainer: Trainer, which: str, saved: Iterable[str]) -> list[str]:
    """Return this run's files, links followed. After a resume, the best may lie in another run's folder."""
    paths = []
    for saver in _savers(trainer) if which != "none" else []:
        wanted = [saver.best_model_path, saver.last_model_path]
        if which == "all":
            wanted += [*saver.best_k_models, *saved]
        folder = _resolved(saver.dirpath).replace(os.sep, "/").rstrip("/") + "/"
        paths += [path for path in map(_resolved, filter(None, wanted)) if path.replace(os.sep, "/").startswith(folder)]
    return [path for path in dict.fromkeys(paths) if url_to_fs(path)[0].exists(path)]


def _io(trainer: Trainer) -> CheckpointIO:
    io = trainer.strategy.checkpoint_io
    return io.checkpoint_io or io if isinstance(io, AsyncCheckpointIO) else io


def load_weights(trainer: Trainer, module: LightningModule, path: str) -> None:
    """Load a checkpoint's weights into the module."""
    checkpoint = _read(trainer, path)
    if checkpoint["state_dict"].keys() != module.state_dict().keys():
        module.on_load_checkpoint(checkpoint)  # only then: it may also roll the module's other state back
    module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)


def _read(trainer: Trainer, path: str) -> dict[str, Any]:
    # This run wrote the file, and its hyper-parameters may be any objects.
    return _io(trainer).load_checkpoint(path, weights_only=False)


def add_state(trainer: Trainer, path: str, key: str, state: dict[str, Any]) -> None:
    """Add a callback's state to a checkpoint. The old file stays whole until the new one has been written in full."""
    checkpoint = _read(trainer, path)
    checkpoint.setdefault("callbacks", {})[key] = state
    filesystem = url_to_fs(path)[0]
    temporary = f"{os.path.dirname(path)}/.{uuid.uuid4().hex}.tmp"
    try:
        _io(trainer).save_checkpoint(checkpoint, temporary)
        if isinstance(filesystem, LocalFileSystem):
            with open(temporary, "rb+") as file:
                os.fsync(file.fileno())
            shutil.copystat(path, temporary)  # Lightning finds the last checkpoint by its time
            os.replace(temporary, path)
        else:
            filesystem.cp_file(temporary, path)  # not mv, whose source is a glob pattern
    finally:
        with suppress(FileNotFoundError):
            filesystem.rm_file(temporary)

"""Putting scorers into checkpoints that Lightning has already written, and perhaps uploaded."""

import inspect
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch import Trainer

from ..capture.plan import plain_name
from ..capture.weights import is_sharded
from ..storage.files import SHARDED_METADATA, scratch_folder
from .backend import TrainerBackend
from .internals import forget_uploads, last_saved, lightning_name


def _savers(trainer: Trainer) -> list[Any]:
    kind = lightning_name(trainer, "callbacks.ModelCheckpoint")
    return [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, kind) and saver.dirpath]


def latest_checkpoints(trainer: Trainer) -> Iterator[str]:
    return map(last_saved, _savers(trainer))


def _resolved(path: object) -> str:
    filesystem, plain = url_to_fs(str(path))
    return os.path.realpath(plain) if isinstance(filesystem, LocalFileSystem) else filesystem.unstrip_protocol(plain)


def _paths_of(saver: Any, others: Iterable[str] = ()) -> list[str]:
    return [path for path in (saver.best_model_path, saver.last_model_path, last_saved(saver), *others) if path]


def kept_checkpoints(trainer: Trainer, which: str, saved: Iterable[str]) -> list[str]:
    """Return this run's files, links followed. After a resume, the best may lie in another run's folder."""
    paths = []
    for saver in _savers(trainer) if which != "none" else []:
        wanted = map(_resolved, _paths_of(saver, [*saver.best_k_models, *saved] if which == "all" else ()))
        folder = _resolved(saver.dirpath).replace(os.sep, "/").rstrip("/") + "/"
        paths += [path for path in wanted if path.replace(os.sep, "/").startswith(folder)]
    return [path for path in dict.fromkeys(paths) if url_to_fs(path)[0].exists(path)]


def upload_again(trainer: Trainer, rewritten: Sequence[str]) -> None:
    """Have the loggers that uploaded checkpoints during training upload those that now hold a scorer."""
    for saver in _savers(trainer):
        paths = [path for path in _paths_of(saver, saver.best_k_models) if _resolved(path) in rewritten]
        for logger in trainer.loggers:
            if forget_uploads(logger, paths):
                logger.after_save_checkpoint(saver)


def _io(trainer: Trainer) -> Any:
    io = trainer.strategy.checkpoint_io
    return getattr(io, "checkpoint_io", None) or io  # not the asynchronous wrapper


def _read(trainer: Trainer, path: str) -> dict[str, Any]:
    # This run wrote the file, and its hyper-parameters may be any objects.
    load = _io(trainer).load_checkpoint
    return load(path, **{"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {})


def load_weights(backend: TrainerBackend, path: str) -> None:
    """Load a checkpoint's weights into the model, on every rank. Frozen ones that it leaves out stay as they are."""
    if is_sharded(backend.model):
        _load_shards(backend, path)
    elif backend.ranks.rank == 0:
        _load_whole(backend, path)


def _load_whole(backend: TrainerBackend, path: str) -> None:
    module, checkpoint = backend.model, _read(backend.trainer, path)
    own = {plain_name(name): name for name in module.state_dict()}
    if set(map(plain_name, checkpoint["state_dict"])) != own.keys():
        module.on_load_checkpoint(checkpoint)  # only then: it may also roll the module's other state back
    weights = {own.get(plain_name(name), name): tensor for name, tensor in checkpoint["state_dict"].items()}
    missing, unexpected = module.load_state_dict(weights, strict=False)
    trained = {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    owners = {name.rpartition(".")[0] for name in missing}
    if (lost := trained.intersection(missing)) and any(name.rpartition(".")[0] in owners for name in unexpected):
        raise ValueError(f"the file holds {min(lost)!r} in another form than the final model, as before pruning")


def _load_shards(backend: TrainerBackend, path: str) -> None:
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict

    if os.path.isdir(path):
        state = {"state_dict": get_model_state_dict(backend.model)}
        checkpoint.load(state, checkpoint_id=path)
    else:
        state = torch.load(path, map_location="cpu", mmap=True, weights_only=False)
    options = StateDictOptions(full_state_dict=not os.path.isdir(path), strict=False)
    set_model_state_dict(backend.model, state["state_dict"], options=options)


def add_state(trainer: Trainer, path: str, key: str, state: dict[str, Any]) -> None:
    """Add a callback's state to a checkpoint. The old file stays whole until the new one has been written in full."""
    filesystem = url_to_fs(path)[0]
    path = f"{path}/{SHARDED_METADATA}" if filesystem.isdir(path) else path
    checkpoint = _read(trainer, path)
    checkpoint.setdefault("callbacks", {})[key] = state
    if isinstance(filesystem, LocalFileSystem):
        with scratch_folder(path) as folder:
            _io(trainer).save_checkpoint(checkpoint, temporary := os.path.join(folder, "checkpoint"))
            with open(temporary, "rb+") as file:
                os.fsync(file.fileno())
            shutil.copystat(path, temporary)  # Lightning finds the last checkpoint by its time
            os.replace(temporary, path)
        return
    temporary = f"{os.path.dirname(path)}/.{uuid.uuid4().hex}.tmp"
    try:
        _io(trainer).save_checkpoint(checkpoint, temporary)
        filesystem.cp_file(temporary, path)  # not mv, whose source is a glob pattern
    finally:
        with suppress(FileNotFoundError):
            filesystem.rm_file(temporary)

"""Scorers in Lightning checkpoints, and in safetensors files of their own."""

import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from fsspec.core import url_to_fs

from .stored import StoredScorer

STATE_KEY = "OODMonitorCallback"
SHARDED_METADATA = "meta.pt"  # in a sharded checkpoint's folder, the file with all but weights and optimizers


def state_key(name: str) -> str:
    return STATE_KEY if name == "ood" else f"{STATE_KEY}[{name}]"


def read_from_checkpoint(path: str | os.PathLike, name: str, weights_only: bool) -> StoredScorer:
    """Return the scorer that the monitor of this name stored in a Lightning checkpoint."""
    filesystem, location = url_to_fs(os.fspath(path))
    with filesystem.open(f"{location}/{SHARDED_METADATA}" if filesystem.isdir(location) else location, "rb") as file:
        try:
            states = torch.load(file, map_location="cpu", weights_only=weights_only).get("callbacks", {})
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{path} holds more than tensors and builtins, such as a Path among its hyper-parameters. If you trust "
                "it, pass weights_only=False. (A file from guard.save is read by OODGuard.load.)"
            ) from error
        except (RuntimeError, EOFError, OSError, ValueError, IndexError, KeyError) as error:
            raise ValueError(
                f"{path} is damaged or cut short, as by a copy or a save that did not finish. Fetch it again, or use "
                "another checkpoint."
            ) from error
    if state_key(name) in states:
        return StoredScorer.from_state(states[state_key(name)])
    if others := [key for key in states if str(key).startswith(STATE_KEY)]:
        raise ValueError(f"{path} has no scorer of a monitor named {name!r}, only {others}. Pass that name.")
    raise ValueError(
        f"{path} holds no OOD scorer. Scorers are stored at fit end, in the best and last checkpoints (or all, with "
        "checkpoints='all'). For other weights, call monitor.fit(…) and then trainer.save_checkpoint(…)."
    )


def scratch_folder(target: str | os.PathLike) -> tempfile.TemporaryDirectory:
    """Return a hidden folder beside a file, in which to write what will replace it."""
    folder = Path(target).parent
    try:
        return tempfile.TemporaryDirectory(".tmp", ".", folder)
    except OSError as error:
        raise type(error)(
            error.errno, f"Cannot write to the folder {folder} ({error.strerror}). It must exist and not be read-only"
        ) from error


def write_safetensors(path: str | os.PathLike, stored: StoredScorer, submodule: str) -> None:
    state, target = stored.state(), Path(path).resolve()
    tensors = {name: tensor.clone() for name, tensor in state.pop("tensors").items()}
    content = safetensors.torch.save(tensors, state | {"format": str(state["format"]), "submodule": submodule})
    with scratch_folder(target) as folder:
        (Path(folder) / target.name).write_bytes(content)
        (Path(folder) / target.name).replace(target)


def read_safetensors(path: str | os.PathLike) -> tuple[StoredScorer, str]:
    """Return the scorer, and the submodule that its guard served."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            state: dict[str, Any] = dict(file.metadata() or {})
            state["tensors"] = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        state["format"], submodule = int(state["format"]), state["submodule"]
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged, or was not written by guard.save. For a checkpoint, use OODGuard.from_checkpoint."
        ) from error
    return StoredScorer.from_state(state), submodule

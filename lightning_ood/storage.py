"""The stored format, and the fingerprint that ties a scorer to the weights it was fitted on."""

import hashlib
import json
import os
import pickle
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from fsspec.core import url_to_fs
from torch import Tensor, nn

from .capture.plan import Plan, plain_name
from .scorer import OODScorer

FORMAT = 1
STATE_KEY = "OODMonitorCallback"
_CASTS = (torch.float32, torch.bfloat16, torch.float16)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers, but not the running totals of metrics."""
    weights = {}
    for prefix, module in model.named_modules():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                weights[plain_name(f"{prefix}.{name}".lstrip("."))] = tensor
    return weights


def _checksum(tensor: Tensor) -> int:
    tensor = tensor.detach().to_dense().cpu().contiguous().reshape(-1)
    return zlib.crc32(tensor.view(torch.uint8).numpy().data)


class Fingerprint(dict[str, list[int]]):
    """A checksum of each weight in float32, bfloat16 and float16, so that a model still matches after a cast."""

    @classmethod
    def of(cls, model: nn.Module) -> "Fingerprint":
        return cls(
            (
                name,
                [_checksum(tensor.to(dtype)) for dtype in _CASTS]
                if tensor.is_floating_point()
                else [_checksum(tensor)],
            )
            for name, tensor in weights_of(model).items()
        )

    def difference(self, checksums: Mapping[str, int], submodule: str = "") -> str | None:
        """Say how live weights differ from these, or return None if they do not."""
        prefix = f"{submodule}." if submodule else ""
        stored = {name.removeprefix(prefix): sums for name, sums in self.items() if name.startswith(prefix)}
        for name in sorted(stored.keys() ^ checksums.keys()):
            return f"only the {'fitted' if name in stored else 'given'} model has {name!r}"
        changed = [name for name, checksum in checksums.items() if checksum not in stored[name]]
        return f"{len(changed)} of {len(stored)} tensors differ, first {changed[0]!r}" if changed else None


def checksums_of(model: nn.Module) -> dict[str, int]:
    return {
        name: _checksum(tensor.float() if tensor.dtype == torch.float64 else tensor)
        for name, tensor in weights_of(model).items()
    }


@dataclass
class Fit:
    """A scorer with all that it takes to use it again: what to capture, from which weights, under which settings."""

    scorer: OODScorer
    plan: Plan
    fingerprint: Fingerprint
    settings: dict[str, Any]

    def state(self) -> dict[str, Any]:
        """Return the stored form: an int, two strings and a flat dict of CPU tensors."""
        header = json.dumps({"plan": asdict(self.plan), "fingerprint": self.fingerprint, "settings": self.settings})
        tensors = {name: tensor.cpu() for name, tensor in self.scorer.state_dict().items()}
        return {"format": FORMAT, "header": header, "tensors": tensors, "digest": _digest(header, tensors)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Fit":
        if isinstance(found := state.get("format"), int) and found > FORMAT:
            raise ValueError(
                f"The stored scorer has format {found}, and this version reads up to {FORMAT}. Upgrade lightning_ood."
            )
        whole = found == FORMAT and isinstance(state.get("header"), str) and isinstance(state.get("tensors"), Mapping)
        if not whole or state.get("digest") != _digest(state["header"], state["tensors"]):
            raise ValueError("The stored scorer is damaged or cut short. Fit it again with monitor.fit(…).")
        header = json.loads(state["header"])
        scorer = OODScorer()
        scorer.load_state_dict(state["tensors"])
        return cls(scorer, Plan.from_dict(header["plan"]), Fingerprint(header["fingerprint"]), header["settings"])


def _digest(header: str, tensors: Mapping[str, Any]) -> str:
    sums = {name: _checksum(tensor) if isinstance(tensor, Tensor) else None for name, tensor in tensors.items()}
    return hashlib.sha256((header + json.dumps(sums, sort_keys=True)).encode()).hexdigest()


def state_key(name: str) -> str:
    return STATE_KEY if name == "ood" else f"{STATE_KEY}[{name}]"


def read_fit(path: str | os.PathLike, name: str, weights_only: bool) -> Fit:
    """Return the scorer that the monitor of this name stored in a Lightning checkpoint."""
    filesystem, location = url_to_fs(os.fspath(path))
    with filesystem.open(location, "rb") as file:
        try:
            states = torch.load(file, map_location="cpu", weights_only=weights_only).get("callbacks", {})
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{path} holds more than tensors and builtins, such as a Path among its hyper-parameters. If you trust "
                "it, pass weights_only=False. (A file from guard.save is read by OODGuard.load.)"
            ) from error
    if state_key(name) in states:
        return Fit.from_state(states[state_key(name)])
    if others := [key for key in states if str(key).startswith(STATE_KEY)]:
        raise ValueError(f"{path} has no scorer of a monitor named {name!r}, only {others}. Pass that name.")
    raise ValueError(
        f"{path} holds no OOD scorer. Scorers are stored at fit end, in the best and last checkpoints (or all, with "
        "checkpoints='all'). For other weights, call monitor.fit(…) and then trainer.save_checkpoint(…)."
    )

"""Checksums that tie a scorer to the weights it was fitted on, and noticing when live weights change."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import starmap
from operator import getitem, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.names import unknown_name
from ..capture.plan import modules_by_name
from ..capture.weights import packed_weights_of, reshard, weight_slots, weights_of, whole

_CASTS = (torch.float32, torch.bfloat16, torch.float16)


def checksum(tensor: Tensor) -> int:
    tensor = tensor.detach().to_dense().cpu().contiguous().reshape(-1)
    return zlib.crc32(tensor.view(torch.uint8).numpy().data)


def _checksums(tensors: Mapping[str, Tensor], casts: bool) -> dict[str, list[int]]:
    found = {}
    for name, tensor in tensors.items():
        tensor = torch.zeros(0) if nn.parameter.is_lazy(tensor) else whole(tensor).cpu()
        own = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
        found[name] = [checksum(tensor.to(one)) for one in (_CASTS if casts and tensor.is_floating_point() else [own])]
    return found


class Checksums(NamedTuple):
    """Those of a model as it is now. For a sharded model, every rank must ask."""

    weights: dict[str, list[int]]
    packed: dict[str, list[int]]

    @classmethod
    def of(cls, model: nn.Module, casts: bool = False) -> "Checksums":
        reshard(model)
        return cls(_checksums(weights_of(model), casts), _checksums(packed_weights_of(model), casts))


@dataclass
class Fingerprint:
    """A checksum of each weight in float32, bfloat16 and float16, so that a model still matches after a cast.

    A weight that evaluation itself rewrites, such as a quantisation observer's range, has a name but no checksum.
    """

    weights: dict[str, list[int]]
    packed: dict[str, list[int]] | None = None  # None where they were not looked at
    unrelated: list[str] = field(default_factory=list)  # the model's children that have no part in the embeddings

    def forget(self, names: Collection[str]) -> None:
        if len(names) < len(self.weights):
            self.weights |= {name: [] for name in names if name in self.weights}

    def ignores(self, name: str) -> bool:
        return self.weights.get(name) == [] or name.partition(".")[0] in self.unrelated

    def difference(self, checksums: Checksums, submodule: str = "") -> str | None:
        """Say how live weights differ from these, or return None if they do not."""
        prefix = f"{submodule}." if submodule else ""
        stored = {name: sums for name, sums in (self.weights | (self.packed or {})).items() if name.startswith(prefix)}
        live = checksums.weights | ({} if self.packed is None else checksums.packed)
        live = {prefix + name: sums[0] for name, sums in live.items()}  # type: ignore[misc]
        for name in sorted(stored.keys() ^ live.keys()):
            if not self.ignores(name):
                return f"only the {'fitted' if name in stored else 'given'} model has {name.removeprefix(prefix)!r}"
        changed = [name for name in live if not self.ignores(name) and live[name] not in stored[name]]
        if not changed:
            return None
        return f"{len(changed)} of {len(stored)} tensors differ, first {changed[0].removeprefix(prefix)!r}"


class WeightWatch:
    """Tells, in microseconds and without waiting for a device, whether weights may have been written or replaced."""

    def __init__(self, model: nn.Module, fingerprint: Fingerprint, submodule: str = "") -> None:
        prefix = f"{submodule}." if submodule else ""
        self._slots = [slot for name, slot in weight_slots(model).items() if not fingerprint.ignores(prefix + name)]
        self._tensors = [tensors[key] for tensors, key in self._slots]
        self._counted = [one for one in self._tensors if not (nn.parameter.is_lazy(one) or one.is_inference())]
        plain = [one for one in self._counted if type(one) in (Tensor, nn.Parameter) and one.layout == torch.strided]
        self._ends = plain[:1] + plain[-2:]
        # A write through `.data` counts no version. On the CPU, a look at a few values shows one to all the weights.
        cheap = (one for one in self._ends if one.is_cpu and one.is_contiguous())
        self._samples = [one.detach().view(-1)[:64].view(torch.uint8).numpy() for one in cheap]
        self._state = self._now()

    def _now(self) -> list[Any]:
        return [
            [one._version for one in self._counted],
            [one.data_ptr() for one in self._ends],
            [sample.tobytes() for sample in self._samples],
        ]

    @property
    def disturbed(self) -> bool:
        try:
            return not all(map(is_, starmap(getitem, self._slots), self._tensors)) or self._now() != self._state
        except KeyError:
            return True


def served_part(model: nn.Module, fingerprint: Fingerprint, submodule: str) -> nn.Module:
    """Return the named submodule, given it or the whole model that was fitted."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module with its weights loaded, not {model!r}.")
    if not submodule:
        return model
    names = fingerprint.weights.keys() | (fingerprint.packed or {}).keys()
    prefixes = {name.rsplit(".", count)[0] for name in names for count in range(1, name.count(".") + 1)}
    if submodule not in prefixes:
        raise unknown_name("submodule", submodule, sorted(prefixes))
    inside = {name for name in fingerprint.weights if name.startswith(f"{submodule}.")}
    modules = modules_by_name(model)
    return modules[submodule] if submodule in modules and weights_of(model).keys() >= inside else model

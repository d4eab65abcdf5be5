"""The few collectives that fitting on several processes needs. In one process they do nothing."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..capture.weights import weights_of
from ..statistics import FitError

PATIENCE = timedelta(hours=12)  # the first rank decomposes and writes checkpoints alone, while the others wait


def _packed(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _unpacked(content: Any) -> Any:
    """Tensors arrive on the CPU. Plain pickling would put them on the sender's GPU."""
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)


class Ranks:
    """Every rank must call each method. They use a process group of their own, with a longer timeout."""

    def __init__(self, distributed: bool) -> None:
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)

    @cached_property
    def _group(self) -> Any:
        return dist.new_group(timeout=PATIENCE)

    def close(self) -> None:
        if group := vars(self).pop("_group", None):
            dist.destroy_process_group(group)

    def gather(self, value: Any) -> list[Any]:
        if self.world == 1:
            return [value]
        found: list[Any] = [None] * self.world
        dist.all_gather_object(found, _packed(value), self._group)
        return list(map(_unpacked, found))

    def share(self, value: Any, source: int = 0) -> Any:
        """Return one rank's value on every rank."""
        if self.world == 1:
            return value
        box = [_packed(value) if self.rank == source else None]
        dist.broadcast_object_list(box, source, self._group)
        return value if self.rank == source else _unpacked(box[0])

    def others(self, value: Any) -> Iterator[Any]:
        """Yield the other ranks' values on the first rank alone, one at a time."""
        if self.rank:
            dist.send_object_list([_packed(value)], 0, self._group)
            return
        for source in range(1, self.world):
            box = [None]
            dist.recv_object_list(box, source, self._group)
            yield _unpacked(box[0])

    def share_weights(self, model: nn.Module) -> None:
        """Give every rank the first one's weights. BatchNorm's statistics differ between ranks after training."""
        for tensor in weights_of(model).values() if self.world > 1 else ():
            if not (hasattr(tensor, "to_local") or nn.parameter.is_lazy(tensor)):  # a shard is each rank's own
                copy = tensor.data.contiguous()
                dist.broadcast(copy, 0, self._group)
                tensor.data.copy_(copy)

    def raise_anywhere(self, error: Exception | None) -> None:
        """Raise on every rank if one has an error. The others would wait for it for good."""
        failures = self.gather(error and (isinstance(error, FitError), f"{type(error).__name__}: {error}"))
        if error:
            raise error
        for rank, failure in enumerate(failures):
            if failure:
                raise (FitError if failure[0] else RuntimeError)(f"Rank {rank} failed with {failure[1]}")

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block, which must hold no collective of ours, fails on one."""
        try:
            yield
        except Exception as error:
            self.raise_anywhere(error)
        self.raise_anywhere(None)

"""The few collectives that DDP needs. In one process they do nothing."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import nn

from ..statistics import FitError
from ..storage import weights_of


class Ranks:
    def __init__(self, trainer: Trainer) -> None:
        self.rank, self.world = trainer.global_rank, trainer.world_size

    def share(self, value: Any, source: int = 0) -> Any:
        """Return one rank's value on every rank. Tensors arrive on the CPU."""
        if self.world == 1:
            return value
        buffer = io.BytesIO()
        if self.rank == source:
            torch.save(value, buffer)
        box = [buffer.getvalue()]
        dist.broadcast_object_list(box, source)
        return value if self.rank == source else torch.load(io.BytesIO(box[0]), map_location="cpu", weights_only=False)

    def each(self, value: Any) -> Iterator[Any]:
        """Yield every rank's value in turn, so that only one is in flight."""
        return (self.share(value, source) for source in range(self.world))

    def gather(self, value: Any) -> list[Any]:
        return list(self.each(value))

    def share_weights(self, model: nn.Module) -> None:
        """Give every rank the first one's weights. BatchNorm's statistics differ between ranks after training."""
        if self.world > 1:
            for tensor in weights_of(model).values():
                copy = tensor.detach().contiguous()
                dist.broadcast(copy, 0)
                tensor.detach().copy_(copy)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block, which must hold no collective, fails on one. The others would hang."""
        try:
            yield
        except Exception as error:
            self.gather((isinstance(error, FitError), f"{type(error).__name__}: {error}"))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                raise (FitError if failure[0] else RuntimeError)(f"Rank {rank} failed with {failure[1]}")

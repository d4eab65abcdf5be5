"""The few collectives that fitting on several processes needs. In one process they do nothing."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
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


@lru_cache(1)
def _group_beside(world: Any) -> Any:
    """It lasts as long as the default group. Destroying one right after its last collective can hang in older torch."""
    return dist.new_group(timeout=PATIENCE)


class _Unwind(BaseException):
    """Takes a rank out to the block in which another has failed, past any handlers on the way."""

    def __init__(self, depth: int, error: Exception) -> None:
        self.depth, self.error = depth, error


class Ranks:
    """Every rank must call each method. They use a process group of their own, with a longer timeout.

    Each collective begins with the same small exchange, which a rank that has failed joins to say so.
    """

    def __init__(self, distributed: bool) -> None:
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self._depth = 0

    @property
    def _group(self) -> Any:
        return _group_beside(dist.group.WORLD)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make a block that fails on one rank fail on all. The others would wait for that one for good."""
        self._depth = depth = self._depth + 1
        try:
            try:
                yield
            except Exception as error:
                self._exchange(None, error)
                raise
            self._exchange(None)
        except _Unwind as unwind:
            if unwind.depth < depth:
                raise
            raise unwind.error from None
        finally:
            self._depth -= 1

    def _exchange(self, content: bytes | None, error: Exception | None = None) -> list[Any]:
        if self.world == 1:
            return [content]
        found: list[Any] = [None] * self.world
        own = error and (self._depth, self.rank, isinstance(error, FitError), f"{type(error).__name__}: {error}")
        dist.all_gather_object(found, (content, own), self._group)
        if failures := [failure for _, failure in found if failure]:
            depth, rank, of_rows, cause = min(failures)
            if not error or depth < self._depth:
                raise _Unwind(depth, (FitError if of_rows else RuntimeError)(f"Rank {rank} failed with {cause}"))
        return [content for content, _ in found]

    def gather(self, value: Any) -> list[Any]:
        return [value] if self.world == 1 else list(map(_unpacked, self._exchange(_packed(value))))

    def share(self, value: Any, source: int = 0) -> Any:
        """Return one rank's value on every rank."""
        if self.world == 1:
            return value
        box = [_packed(value) if self.rank == source else None]
        self._exchange(None)
        dist.broadcast_object_list(box, source, self._group)
        return value if self.rank == source else _unpacked(box[0])

    def merge(self, value: Any) -> None:
        """Merge the other ranks' values into the first one's, one at a time. No other rank gets them."""
        for source in range(1, self.world):
            box = [_packed(value) if self.rank == source else None]
            self._exchange(None)
            if self.rank == source:
                dist.send_object_list(box, 0, self._group)
            elif self.rank == 0:
                dist.recv_object_list(box, source, self._group)
                value.merge(_unpacked(box[0]))

    def share_weights(self, model: nn.Module) -> None:
        """Give every rank the first one's weights. BatchNorm's statistics differ between ranks after training."""
        self._exchange(None)
        for tensor in weights_of(model).values() if self.world > 1 else ():
            if not (hasattr(tensor, "to_local") or nn.parameter.is_lazy(tensor)):  # a shard is each rank's own
                copy = tensor.data.contiguous()
                dist.broadcast(copy, 0, self._group)
                tensor.data.copy_(copy)

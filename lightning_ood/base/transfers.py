"""Moving tensors between the host and a device with as few waits as can be."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

T = TypeVar("T")
_PENDING_BATCHES, _PENDING_VALUES = 64, 2**25


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device without waiting for it. MPS must wait: it would read a temporary after it is freed."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def to_host(value: T) -> T:
    """Copy all tensors in a container to the CPU, with one wait for each type of them."""
    items, structure = tree_flatten(value)
    remote = defaultdict(list)
    for place, item in enumerate(items):
        if isinstance(item, Tensor) and not item.is_cpu:
            remote[item.device, item.dtype].append(place)
    for places in remote.values():
        joined = torch.cat([items[place].reshape(-1) for place in places]).cpu()
        for place, part in zip(places, joined.split([items[place].numel() for place in places]), strict=True):
            items[place] = part.view(items[place].shape).clone()
    return tree_unflatten(items, structure) if remote else value


def take(rows: Tensor, chosen: Tensor) -> Tensor:
    """Return the rows where a mask on the CPU is true. Indexing with the mask itself would wait."""
    return rows if chosen.all() else rows.index_select(0, to_device(chosen.nonzero()[:, 0], rows.device))


@cache
def float64_device(device: torch.device) -> torch.device:
    """Return the device if it has float64, which Apple's MPS has not, and else the CPU."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except TypeError:
        return torch.device("cpu")
    return device


class Backlog:
    """Lets the results of many batches gather on a device, so that they are fetched together."""

    def __init__(self, take: Callable[[list[Any], list[Any]], None]) -> None:
        """`take` gets the items on the CPU, and what was to stay on the device with each."""
        self._take = take
        self._items: list[Any] = []
        self._staying: list[Any] = []
        self._values = 0

    def add(self, item: Any, values: int, staying: Any = None) -> None:
        """`values` is roughly how many numbers the two hold."""
        self._items.append(item)
        self._staying.append(staying)
        self._values += values
        if len(self._items) >= _PENDING_BATCHES or self._values >= _PENDING_VALUES:
            self.flush()

    def flush(self) -> None:
        items, staying = self._items, self._staying
        self._items, self._staying, self._values = [], [], 0
        if items:
            self._take(to_host(items), staying)

"""A bounded random sample that does not depend on the order in which rows arrive."""

import numpy as np
import torch
from torch import Tensor

from ..base.transfers import to_device


def hash_keys(indices: Tensor, seed: int = 0) -> Tensor:
    """Map row indices to distinct, well-mixed int64 keys (SplitMix64)."""
    keys = indices.cpu().numpy().astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy((keys ^ (keys >> np.uint64(31))).view(np.int64))


def in_hash_order(indices: Tensor, seed: int = 0) -> Tensor:
    """Return the permutation that shuffles rows by their indices alone."""
    return hash_keys(indices, seed).argsort()


class Sample:
    """The rows with the smallest keys: at most `size`, or with `class_size` an equal share per class.

    The rows stay on the device that the first came from. Keys and labels are on the CPU.
    """

    def __init__(self, width: int, size: int, class_size: int | None = None, leading: int | None = None) -> None:
        self.leading = leading or width  # the columns whose contents order the rows
        self.size, self.class_size = size, class_size
        self.keys = torch.zeros(0, dtype=torch.long)
        self.labels = torch.zeros(0, dtype=torch.long)
        self.slots = torch.zeros(0, dtype=torch.long)
        self.store = torch.zeros(0, width, dtype=torch.float32)

    def __len__(self) -> int:
        return len(self.keys)

    def update(self, rows: Tensor, labels: Tensor, keys: Tensor) -> None:
        if not len(keys):
            return
        held = len(self)
        keys, labels = torch.cat([self.keys, keys]), torch.cat([self.labels, labels])
        kept = self._survivors(keys, labels)
        old, new = kept[kept < held], kept[kept >= held]
        if len(kept) > len(self.store):
            size = max(len(kept), min(4 * len(kept), self.size))
            store, device = self.store, self.store.device if held else rows.device
            self.store = torch.empty(size, rows.shape[1], dtype=torch.float32, device=device)
            self.store[: len(store)] = store
        # New rows go into the slots of evicted ones, so the store is never copied as a whole.
        free = torch.ones(len(self.store), dtype=torch.bool).index_fill_(0, self.slots[old], False)
        slots = free.nonzero()[: len(new), 0]
        arriving = rows[to_device(new - held, rows.device)].to(self.store)
        self.store[to_device(slots, self.store.device)] = arriving
        kept = torch.cat([old, new])
        self.keys, self.labels, self.slots = keys[kept], labels[kept], torch.cat([self.slots[old], slots])

    def merge(self, other: "Sample") -> None:
        self.update(other.store[other.slots], other.labels, other.keys)

    def read(self, indexed: bool, label: int | None = None) -> tuple[Tensor, Tensor]:
        """Return rows and labels in a random order that is the same for any order of arrival.

        Keys give that order if they came from data set indices (`indexed`). Otherwise the rows' contents do.
        """
        chosen = torch.arange(len(self)) if label is None else (self.labels == label).nonzero()[:, 0]
        if indexed:
            chosen = chosen[self.keys[chosen].argsort()]
        else:
            direction = hash_keys(torch.arange(self.store.shape[1])).double()
            direction[self.leading :] = 0
            pieces = self.slots[chosen].split(512)
            projections = torch.cat([self.store[slots].cpu().double() @ direction for slots in pieces])
            chosen = chosen[projections.argsort()][hash_keys(torch.arange(len(chosen))).argsort()]
        return self.store[self.slots[chosen]], self.labels[chosen]

    def _survivors(self, keys: Tensor, labels: Tensor) -> Tensor:
        if self.class_size is None:
            return keys.topk(min(self.size, len(keys)), largest=False, sorted=False).indices
        order = keys.argsort()
        order = order[labels[order].argsort(stable=True)]
        counts = labels[order].unique_consecutive(return_counts=True)[1]
        place = torch.arange(len(keys)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
        return order[place < max(1, min(self.class_size, self.size // max(len(counts), 1)))]

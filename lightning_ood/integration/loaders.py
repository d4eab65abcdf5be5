"""Reading the user's loaders privately: every row once, on one rank, leaving the loaders as they were."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader

from ..capture.batches import leaves, sizes
from ..statistics.sample import hash_keys
from .ranks import Ranks

_ROWS_PER_LOADER = 2**36  # spaces out the indices of several loaders


def flattened(loaders: Any) -> list[Iterable]:
    """Return the single loaders in a loader, or in a list, dict or `CombinedLoader` of them."""
    if isinstance(loaders, CombinedLoader):
        return loaders.flattened
    members = list(loaders.values()) if isinstance(loaders, dict) else loaders
    if isinstance(members, list | tuple) and members and not any(True for _ in leaves(members)):
        return [loader for member in members for loader in flattened(member)]
    return [loaders]  # also a plain list of batches


def check_loader(loader: Any, argument: str) -> None:
    for one in flattened(loader):
        if isinstance(one, Iterator):
            raise TypeError(f"{argument} is an iterator, which is used up after one pass. Give a DataLoader or a list.")
        if (
            isinstance(one, Tensor | str)
            or not isinstance(one, Iterable)
            or (isinstance(one, data.Dataset) and not isinstance(one, data.IterableDataset))
        ):
            raise TypeError(
                f"{argument} must be a DataLoader or another iterable of batches, not {type(one).__name__}."
            )
        if sized_len(one) == 0 and not (isinstance(one, DataLoader) and one.drop_last and sized_len(one.dataset)):
            raise ValueError(f"{argument} is empty. Give it some rows, or leave it out.")


def _has_indices(loader: DataLoader) -> bool:
    return not isinstance(loader.dataset, data.IterableDataset)  # a list or a Hugging Face data set is no `Dataset`


def _copy_sampler(sampler: Any, dataset: Any) -> Any:
    """Copy a sampler with its random state, but not the data set that it refers to."""
    return copy.deepcopy(sampler, {id(dataset): dataset})


def _private(loader: Any, **changes: Any) -> Any:
    """Copy a DataLoader without its live workers and random state, which iterating would disturb."""
    if not isinstance(loader, DataLoader):
        return loader
    private = copy.copy(loader)
    if "batch_sampler" not in changes and _has_indices(loader):
        changes["sampler"], changes["batch_sampler"] = _copy_sampler(
            (loader.sampler, loader.batch_sampler), loader.dataset
        )
    vars(private).update(_iterator=None, persistent_workers=False, generator=None, **changes)
    return private


def _user_sampler(loader: DataLoader) -> Any:
    sampler = loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)
    return sampler.dataset._sampler if isinstance(sampler, DistributedSamplerWrapper) else sampler  # type: ignore[attr-defined]


class Source:
    """One loader. Rows of a map-style DataLoader are picked by data set index; anything else is read as a stream.

    `limit` is a Trainer's `limit_*_batches`: a number of batches per rank, or a fraction. Of an ordered loader it takes
    the rows that the Trainer does, unless they must be `representative`, which the first of sorted data are not.
    """

    def __init__(
        self, loader: Iterable, limit: float | None = None, max_rows: int | None = None, representative: bool = False
    ) -> None:
        self.loader, self.limit, self.max_rows, self.representative = _private(loader), limit, max_rows, representative
        self.indexed = (
            isinstance(loader, DataLoader)
            and type(loader).__iter__ is DataLoader.__iter__
            and _has_indices(loader)
            and loader.batch_sampler is not None
            and sized_len(loader.batch_sampler) is not None
        )
        self._batches: list[list[int]] | None = None
        self._full_size = 0

    @property
    def unbounded(self) -> bool:
        return sized_len(self.loader) is None and self.max_rows is None and not isinstance(self.limit, int)

    def bound(self, batches: int) -> None:
        """Stop after this many batches if nothing else would, since the stream may be endless."""
        if self.unbounded:
            self.limit = max(batches, 1)

    def prepare(self, ranks: Ranks) -> None:
        """Settle which rows to read. Every rank must call it."""
        if not self.indexed or self._batches is not None:
            return
        custom = type(self.loader.batch_sampler) is not data.BatchSampler
        sampler: Any = None if custom else _user_sampler(self.loader)
        if type(sampler) in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler):
            rows = list(range(len(sampler.data_source if hasattr(sampler, "data_source") else sampler.dataset)))
        elif isinstance(sampler, data.WeightedRandomSampler):
            rows = sampler.weights.nonzero()[:, 0].tolist()
        else:
            # The union over ranks is right whether the sampler is the same on each, random, or sharded by the user.
            with ranks.together():
                own = _copy_sampler(self.loader.batch_sampler if custom else sampler, self.loader.dataset)
                groups = [list(batch) for batch in own] if custom else [list(own)]
            groups = [group for found in ranks.each(groups) for group in found]
            if not all(hasattr(index, "__index__") for group in groups for index in group):
                self.indexed = False
                return
            groups = [[int(index) for index in group] for group in groups]
            rows = sorted(set(itertools.chain(*groups)))
        size = math.ceil(len(rows) / len(self.loader) / ranks.world) if custom else self.loader.batch_sampler.batch_size
        shuffled = not isinstance(sampler, data.SequentialSampler) and getattr(sampler, "shuffle", True)
        if self.limit is not None:
            count = (
                self.limit * size * ranks.world if isinstance(self.limit, int) else math.ceil(self.limit * len(rows))
            )
            rows = _drawn(rows, count) if shuffled or self.representative else rows[:count]
        rows = _drawn(rows, self.max_rows or len(rows))
        self._batches = _regrouped(groups, rows) if custom else _batched(rows, size)
        self._full_size = size if not custom and self.loader.batch_sampler.drop_last else 0

    def _filled(self, batches: list[list[int]]) -> list[list[int]]:
        """Repeat rows in a short batch, for a model that has only ever seen full ones. The repeats do not count."""
        return [list(itertools.islice(itertools.cycle(rows), max(len(rows), self._full_size))) for rows in batches]

    def shares_rows(self, other: "Source") -> bool:
        """Whether two prepared sources read some of the same rows of one data set."""
        (own, rows), (theirs, other_rows) = self._origin(), other._origin()
        return own is theirs and not set(rows).isdisjoint(other_rows)

    def _origin(self) -> tuple[Any, list[int]]:
        dataset: Any = getattr(self.loader, "dataset", None)
        rows = list(itertools.chain(*self._batches or []))
        while isinstance(dataset, data.Subset):
            rows = [int(dataset.indices[row]) for row in rows]
            dataset = dataset.dataset
        return dataset, rows

    @property
    def rows(self) -> int | None:
        return None if self._batches is None else sum(map(len, self._batches))

    def first_batch(self) -> Any:
        """Return the first batch, or None. For indexed rows it is the same on every rank."""
        if self._batches is None:
            return next(iter(_private(self.loader)), None)
        return next(
            iter(_private(self.loader, batch_sampler=self._filled(self._batches[:1]), num_workers=0, timeout=0)), None
        )

    def length(self, ranks: Ranks) -> int | None:
        return None if self._batches is None else len(self._batches[ranks.rank :: ranks.world])

    def is_sharded(self, ranks: Ranks) -> bool:
        """Whether a stream gives each rank rows of its own. Every rank must call it."""
        if ranks.world == 1 or self.indexed:
            return False
        with ranks.together():
            content = repr([leaf.data.double().nan_to_num().sum().item() for _, leaf in leaves(self.first_batch())])
        return len(set(ranks.gather(content))) > 1

    def read(self, ranks: Ranks, sharded: bool, time_major: bool) -> Iterator[tuple[Any, Tensor, int | None]]:
        """Yield this rank's batches, the indices of their leading rows that count, and how many rows were asked for."""
        if self._batches is not None:
            own = self._batches[ranks.rank :: ranks.world]
            for batch, rows in zip(
                _private(self.loader, batch_sampler=self._filled(own)) if own else [], own, strict=True
            ):
                yield batch, torch.tensor(rows), max(len(rows), self._full_size)
            return
        limit, length = self.limit, sized_len(self.loader)
        if not isinstance(limit, int):
            limit = None if limit is None or length is None else math.ceil(limit * length)
        stride, position = (ranks.world if sharded else 1), 0
        for number, batch in enumerate(itertools.islice(_private(self.loader), limit)):
            count = (sizes(batch, time_major) or [1])[0]
            indices = torch.arange(position, position := position + count) * stride + ranks.rank * sharded
            if sharded or number % ranks.world == ranks.rank:
                yield batch, indices if self.max_rows is None else indices[indices < self.max_rows], None
            if self.max_rows is not None and position * stride >= self.max_rows:
                return


def _drawn(rows: list[int], count: int) -> list[int]:
    if count >= len(rows):
        return rows
    every = torch.tensor(rows)
    return every[hash_keys(every, seed=2).argsort()[:count]].sort().values.tolist()


def _batched(rows: list[int], size: int) -> list[list[int]]:
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    if size > 2 and len(batches) > 1 and len(batches[-1]) == 1:
        batches[-1].insert(0, batches[-2].pop())  # a model that squeezes would lose the batch axis of a lone row
    return batches


def _regrouped(groups: list[list[int]], rows: list[int]) -> list[list[int]]:
    """Keep a custom sampler's batches, which its collate function may rely on, with each of the rows once."""
    unread, batches = set(rows), []
    for group in groups:
        if batch := [index for index in dict.fromkeys(group) if index in unread]:
            unread.difference_update(batch)
            batches.append(batch)
    return batches


def sources_of(loaders: Any, limit: float | None = None, max_rows: int | None = None) -> list[Source]:
    """Return a source per loader. They share `max_rows` in proportion to their lengths, or else equally."""
    every = flattened(loaders)
    lengths = [len(one.dataset) if isinstance(getattr(one, "dataset", None), Sized) else 0 for one in every]  # type: ignore[attr-defined]
    ends = list(itertools.accumulate(lengths if all(lengths) else [1] * len(every), initial=0))
    caps = [
        max_rows and max(1, max_rows * end // ends[-1] - max_rows * start // ends[-1])
        for start, end in itertools.pairwise(ends)
    ]
    return [Source(loader, limit, cap) for loader, cap in zip(every, caps, strict=True)]


def distinct_indices(indices: Tensor, rows: int, expected: int | None, loader: int) -> Tensor:
    """Return an index for each row that counts, also where a collate function drops rows or adds some."""
    if expected not in (None, rows):
        indices = -1 - (indices[0] * 2**12 + torch.arange(rows))
    return indices[:rows] + loader * _ROWS_PER_LOADER


def live_indices(loader: Any, ranks: Ranks, batch_index: int, position: int, rows: int) -> Tensor:
    """Return the data set indices of a batch in Lightning's own loop, less the rows that pad a rank's shard.

    Where the sampler does not tell, they are positions in the loader's order.
    """
    batch_sampler = getattr(loader, "batch_sampler", None)
    if (seen := getattr(batch_sampler, "seen_batch_indices", None)) and len(seen[batch_index]) == rows:
        if all(isinstance(index, int) for index in seen[batch_index]):
            return torch.tensor(seen[batch_index])
    positions = torch.arange(position, position + rows) * ranks.world + ranks.rank
    sampler = getattr(batch_sampler, "sampler", None)
    if isinstance(sampler, data.DistributedSampler):
        positions = positions[positions < len(sampler.dataset)]  # type: ignore[arg-type]
    if isinstance(loader, DataLoader) and isinstance(order := _user_sampler(loader), list | range):
        return torch.tensor([order[place] for place in positions.tolist() if place < len(order)], dtype=torch.long)
    return positions

"""Choosing the rows of a loader, and reading each of them once, on one rank."""

import heapq
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader

from ..capture.batches import sizes, tensors_of
from ..statistics.sample import hash_keys, in_hash_order
from .loaders import copied_sampler, flattened, has_indices, private, sized_len, user_sampler
from .ranks import Ranks

EXAMPLE_ROWS = 64
FEWEST_ROWS = 20  # to which a limit can cut a data set: one small batch of a trial run is too few to fit on


class Item(NamedTuple):
    batch: Any
    indices: Tensor  # of its leading rows that count
    expected: int | None  # how many rows were asked for


class Source:
    """One loader. Rows of a map-style DataLoader are picked by data set index; anything else is read as a stream.

    `limit` is a Trainer's `limit_*_batches`: a number of batches per rank, or a fraction. Of an ordered loader it takes
    the rows that the Trainer does, unless they must be `representative`, which the first of sorted data are not.
    """

    def __init__(self, loader: Any, limit: float | None = None, representative: bool = False) -> None:
        self.loader, self.limit, self.representative = loader, limit, representative
        self.indexed = (
            has_indices(loader)
            and type(loader).__iter__ is DataLoader.__iter__
            and loader.batch_sampler is not None
            and sized_len(loader.batch_sampler) is not None
        )
        self.keeps_batches = self.indexed and type(loader.batch_sampler) is not data.BatchSampler
        self.population: int | None = None  # how many rows there are to draw from, once that is known
        self.cut_short = False  # whether the last reading of a stream stopped before its end
        self._examples: list[Any] | None = None

    def like(self, loader: Any) -> "Source":
        return Source(loader, self.limit, self.representative)

    def draw(self, ranks: Ranks, count: int | None) -> Sequence[int] | list[list[int]] | None:
        """Return at most `count` rows, or a custom sampler's batches of them, or None for a stream."""
        if not self.indexed:
            return None
        loader = self.loader
        sampler = None if self.keeps_batches else user_sampler(loader)
        if type(sampler) in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler):
            rows: Any = range(len(sampler.data_source if hasattr(sampler, "data_source") else sampler.dataset))  # type: ignore[union-attr]
            if not (self.representative or getattr(sampler, "shuffle", isinstance(sampler, data.RandomSampler))):
                rows = rows[: self._limited(ranks, len(rows))]
                self.population = len(rows)
            else:
                self.population, count = len(rows), min(self._limited(ranks, len(rows)), count or len(rows))
            return rows if (count or len(rows)) >= len(rows) else sorted(random.Random(0).sample(rows, count or 0))

        if isinstance(sampler, data.WeightedRandomSampler):
            groups: Iterable = ([row] for row, weight in enumerate(sampler.weights.numpy()) if weight)
        else:
            own = copied_sampler(loader.batch_sampler if self.keeps_batches else sampler, loader.dataset)
            groups = map(list, own) if self.keeps_batches else ([row] for row in own)
        found, total = _least_by_hash(groups, count)
        # The union over ranks is right whether the sampler is the same on each, random, or sharded by the user.
        every = ranks.gather((found, total))
        if any(found is None for found, _ in every):
            self.indexed = False
            return None
        union, total = _least_by_hash((group for found, _ in every for group in found), count)
        self.population = max(total, *(total for _, total in every))
        drawn = _each_once(union or [], min(self._limited(ranks, self.population), count or self.population))
        return sorted(drawn) if self.keeps_batches else sorted(group[0] for group in drawn)

    def _limited(self, ranks: Ranks, rows: int) -> int:
        if not isinstance(self.limit, int):
            size: float = rows
        elif self.keeps_batches:
            size = rows / max(len(self.loader), 1)
        else:
            size = self.loader.batch_sampler.batch_size * ranks.world
        return min(rows, max(math.ceil((1 if self.limit is None else self.limit) * size), FEWEST_ROWS))

    def batches_of(self, rows: Any, size: int | None = None) -> Iterator[list[int]]:
        if self.keeps_batches:
            yield from rows
            return
        size, start = size or self.loader.batch_sampler.batch_size, 0
        while start < len(rows):
            # A model that squeezes would lose the batch axis of a lone last row.
            end = start + size - (size > 2 and len(rows) - start == size + 1)
            yield list(rows[start:end])
            start = end

    def load(self, batches: Iterable[list[int]], few: bool = False) -> Iterator[Item]:
        """Read rows. A short batch is filled with repeats that do not count, for a model that saw only full ones."""
        full = (
            0 if self.keeps_batches or not self.loader.batch_sampler.drop_last else self.loader.batch_sampler.batch_size
        )
        wanted, asked = itertools.tee(batches)
        filled = (list(itertools.islice(itertools.cycle(rows), max(len(rows), full))) for rows in asked)
        workers = min(self.loader.num_workers, 1) if few else self.loader.num_workers
        for rows, batch in zip(
            wanted, private(self.loader, batch_sampler=_Once(filled), num_workers=workers), strict=False
        ):
            yield Item(batch, torch.tensor(rows), max(len(rows), full))

    def examples(self, ranks: Ranks) -> list[Any]:
        """Return a few batches to try things on, the same on every rank: two if there are, and `EXAMPLE_ROWS`."""
        if self._examples is None:
            wanted = 0 if not self.indexed or self.keeps_batches else 2 * self.loader.batch_sampler.batch_size
            rows: Any = self.draw(ranks, max(EXAMPLE_ROWS, wanted))
            found: list[Any] = []
            if rows is not None and not self.keeps_batches:
                rows = torch.tensor(rows, dtype=torch.long)
                rows = rows[in_hash_order(rows)].tolist()
            stream = (
                private(self.loader)
                if rows is None
                else (item.batch for item in self.load(self.batches_of(rows), True))
            )
            for batch in itertools.islice(stream, 8):
                found.append(batch)
                if len(found) > 1 and sum((sizes(one) or [1])[0] for one in found) >= EXAMPLE_ROWS:
                    break
            counts = ranks.gather(len(found))
            self._examples = ranks.share(found, counts.index(max(counts)))
        return self._examples

    def is_random(self, ranks: Ranks) -> bool:
        """Whether the same rows differ between two reads, as under augmentation. A stream cannot tell."""
        if (rows := self.draw(ranks, 16)) is None:
            return False
        first, second = (_digest(next(self.load(self.batches_of(rows), few=True)).batch) for _ in range(2))
        return ranks.share(first != second)

    def read(self, ranks: Ranks, count: int | None, time_major: bool) -> tuple[Iterator[Item], int | None]:
        """Return this rank's share of at most `count` rows, and how many batches the busiest rank has, if known."""
        if (rows := self.draw(ranks, count)) is not None:
            total = len(rows) if self.keeps_batches else math.ceil(len(rows) / self.loader.batch_sampler.batch_size)
            own = itertools.islice(self.batches_of(rows), ranks.rank, None, ranks.world)
            return self.load(own), math.ceil(total / ranks.world)
        limit, length = None if self.representative else self.limit, sized_len(self.loader)
        if not isinstance(limit, int):
            limit = None if limit is None or length is None else math.ceil(limit * length)
        batches = itertools.islice(private(self.loader), limit)
        first = list(itertools.islice(batches, 1))
        sharded = ranks.world > 1 and len(set(ranks.gather(_digest(first)))) > 1
        return self._stream(itertools.chain(first, batches), ranks, sharded, count, time_major), None

    def _stream(
        self, batches: Iterator, ranks: Ranks, sharded: bool, count: int | None, time_major: bool
    ) -> Iterator[Item]:
        stride, position, self.cut_short = ranks.world if sharded else 1, 0, False
        for number, batch in enumerate(batches):
            rows = (sizes(batch, time_major) or [1])[0]
            indices = torch.arange(position, position := position + rows) * stride + ranks.rank * sharded
            if sharded or number % ranks.world == ranks.rank:
                yield Item(batch, indices if count is None else indices[indices < count], None)
            if count is not None and position * stride >= count:
                self.cut_short = True
                return


class _Once:
    """Batches of indices for one reading. A loader with workers asks for its iterator twice, and uses the second."""

    def __init__(self, batches: Iterator[list[int]]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches


def _digest(batch: Any) -> str:
    flat = (tensor.detach().cpu().flatten().double().nan_to_num(0, 0, 0) for tensor in tensors_of(batch))
    return repr([float(values @ torch.linspace(1, 2, len(values), dtype=torch.float64)) for values in flat])


def _least_by_hash(groups: Iterable[list], count: int | None) -> tuple[list[list[int]] | None, int]:
    """Return the groups whose first rows hash lowest, in that order, and the number of rows in all.

    They hold at least `count` rows, and memory stays in proportion. None means that the rows are no integers.
    """
    kept: list[tuple[int, tuple[int, ...]]] = []
    total, groups = 0, filter(None, groups)
    while chunk := list(itertools.islice(groups, 2**14)):
        if not all(hasattr(row, "__index__") for group in chunk for row in group):
            return None, 0
        rows = [tuple(map(int, group)) for group in chunk]
        total += sum(map(len, rows))
        kept += zip(hash_keys(torch.tensor([min(group) for group in rows]), seed=2).tolist(), rows, strict=True)
        if count:
            kept = heapq.nsmallest(count, set(kept))
    distinct = sorted(set(kept))
    whole = not count or len(distinct) < count
    return [list(rows) for _, rows in distinct], len({row for _, rows in distinct for row in rows}) if whole else total


def _each_once(groups: list[list[int]], count: int) -> list[list[int]]:
    """Keep a custom sampler's batches, which its collate function may rely on, with `count` rows in all, each once."""
    seen: set[int] = set()
    batches = []
    for group in groups:
        if batch := [row for row in dict.fromkeys(group) if row not in seen][: count - len(seen)]:
            seen.update(batch)
            batches.append(batch)
    return batches


def sources_of(loaders: Any, limit: float | None = None, representative: bool = False) -> list[Source]:
    return [] if loaders is None else [Source(loader, limit, representative) for loader in flattened(loaders)]


def shares_of(sources: Sequence[Source], count: int | None) -> list[int | None]:
    """Divide a number of rows among sources in proportion to their lengths, or else equally."""
    lengths = [sized_len(getattr(source.loader, "dataset", None)) or 0 for source in sources]
    ends = list(itertools.accumulate(lengths if all(lengths) else [1] * len(sources), initial=0))
    return [
        count and max(1, count * end // ends[-1] - count * start // ends[-1]) for start, end in itertools.pairwise(ends)
    ]

"""Enough of a data set to ask whether another holds the same rows, or rows that look alike."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.precision import full_precision
from ..base.transfers import Backlog, take, to_device
from ..capture.pixels import ATTRIBUTION
from ..detectors.base import LOGITS_LAYER
from ..scoring.positions import real_positions
from ..statistics.sample import Sample, hash_keys
from .passes import Embedded
from .ranks import Ranks

SAMPLE_ROWS = 1024
MAX_KEYS = 2**20
_MAX_WIDTH = 1024
_PROJECTIONS = 6


class Profile(NamedTuple):
    indices: Tensor  # (n,), ascending
    keys: Tensor  # (n,): the same for equal rows, through whatever object they came
    labels: Tensor  # (n,), -1 for none
    sample: Tensor  # (m, p): early embeddings of distinct rows, which training has not bent toward its own
    sample_labels: Tensor
    padded_lengths: list[int]

    def select(self, chosen: Tensor) -> "Profile":
        return self._replace(indices=self.indices[chosen], keys=self.keys[chosen], labels=self.labels[chosen])


class ProfileWriter:
    def __init__(self) -> None:
        self._backlog = Backlog(self._write)
        self._columns: list[tuple[Tensor, Tensor, Tensor]] = []
        self._sample: Sample | None = None
        self._lengths: list[int] = []
        self._directions: Tensor | None = None
        self._rows = 0

    def add(self, found: Embedded) -> None:
        count, (features, mask, *_) = len(found.indices), found.embeddings
        if not count or self._rows >= MAX_KEYS:
            return
        self._rows += count
        self._lengths += [] if mask is None else [mask.shape[1]]
        stages = [_per_row(z, mask) for name, z in features.items() if _is_stage(name)] or [
            _per_row(features[LOGITS_LAYER], mask)
        ]
        early, whole = torch.cat(stages[: min(2, max(1, len(stages) - 1))], 1), torch.cat([stages[0], stages[-1]], 1)
        if self._directions is None:
            noise = torch.randn(
                whole.shape[1], _PROJECTIONS, generator=torch.Generator().manual_seed(0), dtype=torch.float32
            )
            self._directions = to_device(noise, whole.device)
        with full_precision(whole.device):
            projected = whole[:count] @ self._directions
        labels = found.labels[:count] if found.labels is not None and found.labels.ndim == 1 else None
        early = early[:count, :: -(-early.shape[1] // _MAX_WIDTH)]
        self._backlog.add((projected, labels), early.numel(), (found.indices, early))

    def _write(self, items: list[Any], staying: list[Any]) -> None:
        projected = torch.cat([projected for projected, _ in items])
        labels = torch.cat([torch.full((len(one),), -1) if labels is None else labels for one, labels in items])
        indices, early = (torch.cat(column) for column in zip(*staying, strict=True))
        keys = torch.zeros_like(indices)
        for digits in ((projected.contiguous().view(torch.int32).long() + 2**12) >> 13).T:  # three decimal ones
            keys = hash_keys(keys ^ digits)
        finite = projected.isfinite().all(1)
        self._columns.append((indices[finite], keys[finite], labels[finite]))
        self._sample = self._sample or Sample(early.shape[1] + 1, SAMPLE_ROWS)
        # The last column tells repeated rows, which would sit on both sides of a cross-validation.
        marked = torch.cat([early, to_device((keys % 2**24).float()[:, None], early.device)], 1)
        self._sample.update(take(marked, finite), labels[finite], hash_keys(indices[finite], seed=4))

    def finish(self, ranks: Ranks) -> Profile | None:
        """Return the profile of all ranks' rows."""
        self._backlog.flush()
        columns, samples, lengths = zip(*ranks.gather((self._columns, self._sample, self._lengths)), strict=True)
        first, *others = [sample for sample in samples if sample] or [None]
        if first is None:
            return None
        for other in others:
            first.merge(other)
        rows, labels = first.read(indexed=True)
        rows = rows.cpu()
        distinct = list({mark: place for place, mark in enumerate(rows[:, -1].tolist())}.values())
        indices, *rest = (torch.cat(column) for column in zip(*(one for own in columns for one in own), strict=True))
        order = indices.argsort()
        every = sorted(length for own in lengths for length in own)
        return Profile(indices[order], rest[0][order], rest[1][order], rows[distinct, :-1], labels[distinct], every)


def _is_stage(name: str) -> bool:
    return name != LOGITS_LAYER and not name.endswith(ATTRIBUTION)


def _per_row(z: Tensor, mask: Tensor | None) -> Tensor:
    if z.ndim == 2:
        return z
    real = real_positions(z, mask).flatten(1)[..., None]
    return z.flatten(1, -2).where(real, 0).sum(1) / real.sum(1)

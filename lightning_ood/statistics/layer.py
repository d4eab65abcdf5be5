"""All that the detectors of one layer learn from, gathered in one pass."""

import enum
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..base.transfers import float64_device, take
from .distribution import Distribution, FitError
from .sample import Sample, hash_keys
from .scatter import MAX_DENSE_WIDTH, SKETCH_RANK

__all__ = ["MIN_ROWS", "ClassRows", "FitError", "LayerStatistics", "Need", "unit_length"]

T = TypeVar("T")
MIN_ROWS = 5  # a mean of fewer would give its rows away
SAMPLE_BYTES = 2**27
CLASS_SAMPLE_BYTES = 2**29
CLASS_SCATTER_BYTES = 2**29
NORMALIZED_CLASS_SCATTER_BYTES = 2**25  # the default score reads these at every batch


class Need(enum.Flag):
    """What a detector asks for: statistics to be gathered, and things the model must have."""

    NOTHING = 0
    MOMENTS = enum.auto()  # statistics.moments
    NORMALIZED_MOMENTS = enum.auto()  # statistics.normalized_moments
    NORMALIZED_CLASS_SCATTERS = enum.auto()  # statistics.normalized_moments.class_scatters, if they are small
    SAMPLE = enum.auto()  # statistics.sample
    CLASS_SAMPLE = enum.auto()  # statistics.class_samples()
    CLASS_COVARIANCES = enum.auto()  # statistics.class_factors()
    CLASSES = enum.auto()  # labels are required; statistics.moments.classes
    CLASS_MEANS = enum.auto()  # statistics.moments.classes, which without labels is one class
    LOGITS = enum.auto()  # runs on the logits in place of an embedding
    HEAD = enum.auto()  # runs on what enters the linear head; statistics.head
    DROPOUT = enum.auto()  # reruns the model with dropout on
    GRADIENT = enum.auto()  # reruns the model on a perturbed input


class ClassRows(NamedTuple):
    """One class as a Gaussian: its covariance is `factorᵀ factor / size`."""

    size: float
    mean: Tensor  # (p,)
    factor: Tensor  # (r, p)


def unit_length(rows: Tensor) -> Tensor:
    return rows / torch.linalg.vector_norm(rows, dim=-1, keepdim=True).clamp_min(1e-30)


class LayerStatistics:
    """One accumulator of each kind that is needed, fed in blocks large enough for fast matrix products."""

    moments: Distribution
    normalized_moments: Distribution
    head: tuple[Tensor, Tensor]  # weight (C, p) and bias (C,)

    def __init__(self, width: int, needs: Need, device: torch.device, sample_size: int, private: bool = False) -> None:
        """With `private`, the rows of a class are held back until it has `MIN_ROWS` of them."""
        if Need.CLASS_COVARIANCES in needs:
            needs |= Need.MOMENTS | Need.CLASS_SAMPLE
        self.width, self.needs, self.sample_size = width, needs, sample_size
        self.device = float64_device(device)
        self.count = 0
        self.indexed = True  # whether the indices are a data set's, and not mere order of arrival
        if Need.MOMENTS in needs:
            self.moments = Distribution(width, self.device, CLASS_SCATTER_BYTES * (Need.CLASS_COVARIANCES in needs))
        if Need.NORMALIZED_MOMENTS in needs:
            budget = NORMALIZED_CLASS_SCATTER_BYTES * (Need.NORMALIZED_CLASS_SCATTERS in needs)
            self.normalized_moments = Distribution(width, self.device, budget)
        self._samples: dict[Need, Sample] = {}
        if Need.SAMPLE in needs:
            self._samples[Need.SAMPLE] = Sample(width, min(sample_size, max(256, SAMPLE_BYTES // (4 * width))))
        if Need.CLASS_SAMPLE in needs:
            size = min(2**16, CLASS_SAMPLE_BYTES // (4 * width))
            self._samples[Need.CLASS_SAMPLE] = Sample(width, size, class_size=sample_size)
        self.gathers = bool(self._samples or needs & (Need.MOMENTS | Need.NORMALIZED_MOMENTS))
        self._block_size = SKETCH_RANK if width > MAX_DENSE_WIDTH else 8192 if width > 1024 else 4096
        self._block: Tensor | None = None
        self._pending: list[tuple[Tensor, Tensor]] = []  # the labels and indices of the block's rows
        self._filled = 0
        self._shared: dict[Hashable, Any] = {}
        self._admitted = torch.zeros(0, dtype=torch.long) if private else None  # the labels that have enough rows
        self._held: tuple[Tensor, Tensor, Tensor] | None = None  # the rows, labels and indices of the others

    def peak_bytes(self, classes: int) -> int:
        """Estimate the memory that gathering and decomposing will take."""
        distributions = (Need.MOMENTS in self.needs) + (Need.NORMALIZED_MOMENTS in self.needs)
        matrix_rows = self.width if self.width <= MAX_DENSE_WIDTH else 2 * SKETCH_RANK
        rows = distributions * 2 * (5 * matrix_rows + 3 * classes) + 3 * self._block_size * self.gathers
        rows += sum(2 * sample.size for sample in self._samples.values())
        return 4 * self.width * rows + 2 * CLASS_SCATTER_BYTES * (Need.CLASS_COVARIANCES in self.needs)

    def update(self, rows: Tensor, labels: Tensor, indices: Tensor) -> None:
        """Add finite rows (n, p) with their labels (negative for none) and distinct indices, both on the CPU."""
        while len(rows):
            if self._block is None:
                # Rows a power of two apart compete for the same cache lines, which slows the products.
                spaced = torch.empty(self._block_size, self.width + 16, dtype=torch.float32, device=rows.device)
                self._block = spaced[:, : self.width]
            size = min(len(rows), self._block_size - self._filled)
            self._block[self._filled : self._filled + size] = rows[:size]
            self._pending.append((labels[:size], indices[:size]))
            self._filled += size
            self.count += size
            rows, labels, indices = rows[size:], labels[size:], indices[size:]
            if self._filled == self._block_size:
                self._consume()

    def flush(self) -> None:
        """Take in the rows that are still buffered. Call it before merging or reading."""
        self._consume()
        self._block = None

    def _consume(self) -> None:
        if self._block is None or not self._filled:
            return
        rows = self._block[: self._filled].to(self.device)
        labels, indices = (torch.cat(column) for column in zip(*self._pending, strict=True))
        self._pending, self._filled = [], 0
        self._accumulate(*self._admit(rows, labels, indices))

    def _admit(self, rows: Tensor, labels: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self._admitted is None:
            return rows, labels, indices
        if self._held:
            rows, labels, indices = map(torch.cat, zip(self._held, (rows, labels, indices), strict=True))
        classes, counts = labels.clamp_min(-1).unique(return_counts=True)
        self._admitted = torch.cat([self._admitted, classes[counts >= MIN_ROWS]]).unique()
        enough = torch.isin(labels.clamp_min(-1), self._admitted)
        self._held = None if enough.all() else (take(rows, ~enough).clone(), labels[~enough], indices[~enough])
        return take(rows, enough), labels[enough], indices[enough]

    def close(self) -> None:
        """Take no more rows. Classes that stayed small count as one class together, or are left out."""
        self.flush()
        held, self._held = self._held, None
        if held and self._admitted is not None and len(held[0]) >= MIN_ROWS:
            rows, labels, indices = held
            self._accumulate(rows, torch.full_like(labels, int(torch.cat([labels, self._admitted]).max()) + 1), indices)
        elif held:
            self.count -= len(held[0])

    def _accumulate(self, rows: Tensor, labels: Tensor, indices: Tensor) -> None:
        if not len(rows):
            return
        for sample in self._samples.values():
            sample.update(rows, labels, hash_keys(indices))
        # Float64 where it is cheap, and where so few rows leave the covariance singular that rounding would show.
        if self.width <= 256 or self.count < min(1.25 * self.width, self._block_size):
            rows = rows.double()
        if Need.NORMALIZED_MOMENTS in self.needs:
            self.normalized_moments.update(unit_length(rows), labels)
        if Need.MOMENTS in self.needs:
            by_class = self.needs & (Need.CLASSES | Need.CLASS_MEANS | Need.CLASS_COVARIANCES)
            self.moments.update(rows, labels if by_class else torch.full_like(labels, -1))

    def merge(self, other: "LayerStatistics") -> None:
        self.count += other.count
        if Need.MOMENTS in self.needs:
            self.moments.merge(other.moments)
        if Need.NORMALIZED_MOMENTS in self.needs:
            self.normalized_moments.merge(other.normalized_moments)
        for kind, sample in self._samples.items():
            sample.merge(other._samples[kind])
        if self._admitted is not None and other._admitted is not None:
            self._admitted = torch.cat([self._admitted, other._admitted])
            none = torch.zeros(0, dtype=torch.long)
            rows, labels, indices = other._held or (torch.zeros(0, self.width, dtype=torch.float32), none, none)
            self._accumulate(*self._admit(rows.to(self.device), labels, indices))

    @cached_property
    def sample(self) -> Tensor:
        """A uniform sample of the rows (n, p), in random order."""
        return self._samples[Need.SAMPLE].read(self.indexed)[0].to(self.device)

    def class_samples(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each label with a sample of its rows. Without any labels, all rows are one class."""
        sample = self._samples[Need.CLASS_SAMPLE]
        labels = sample.labels.unique().tolist()
        for label in [label for label in labels if label >= 0] or labels:
            yield label, sample.read(self.indexed, label)[0].to(self.device)

    def class_factors(self) -> Iterator[ClassRows]:
        """Yield each class's covariance: exact within the memory budget, else that of a sample of its rows."""
        classes, scatters = self.moments.classes, self.moments.class_scatters
        if not self.moments.has_classes:
            values, vectors, _ = self.moments.spectrum
            yield ClassRows(self.count, classes.mean, (vectors * (values * self.count).sqrt()).T)
            return
        sample = self._samples[Need.CLASS_SAMPLE]
        for label, count, mean in zip(classes.labels.tolist(), classes.counts.tolist(), classes.means, strict=True):
            # A class that is whole in the sample, with fewer rows than columns, is its own smallest factor.
            small = count < self.width and count == (sample.labels == label).sum()
            if scatters and scatters.matrices and not small:
                values, vectors = self.shared(("class", label), partial(torch.linalg.eigh, scatters.matrices[label]))
                yield ClassRows(count, mean, (vectors * values.clamp_min(0).sqrt()).T)
            else:
                rows = sample.read(self.indexed, label)[0].to(self.device)
                yield ClassRows(len(rows), mean, rows - mean)

    def of_rows(self, rows: Tensor) -> "LayerStatistics":
        """Return the same kinds of statistics for these rows alone, as one class."""
        result = LayerStatistics(self.width, self.needs, self.device, self.sample_size)
        result.update(rows, torch.full((len(rows),), -1), torch.arange(len(rows)))
        result.flush()
        return result

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something once for all detectors of the layer."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

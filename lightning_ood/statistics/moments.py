"""Class means with their pooled scatter, merged pairwise by Chan's update."""

import copy

import torch
from torch import Tensor

from ..base.transfers import to_device
from .scatter import Scatter, new_scatter


class Moments:
    """Counts and means per class in float64, and the scatter of the rows around their own class's mean.

    Labels are on the CPU, so that looking them up never waits for the device.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.labels = torch.zeros(0, dtype=torch.long)  # (C,), ascending
        self.count = 0
        self.counts = torch.zeros(0, dtype=torch.float64, device=device)
        self.means = torch.zeros(0, width, dtype=torch.float64, device=device)
        self.scatter: Scatter = new_scatter(width, device)

    @property
    def mean(self) -> Tensor:
        return self.counts @ self.means / self.count

    def update(self, rows: Tensor, labels: Tensor) -> None:
        """Add rows (n, p). They are overwritten with rows whose outer products each adds to its class's scatter."""
        slots = self._slots(labels, rows)
        added = torch.zeros_like(self.counts).index_add_(0, slots, self.counts.new_ones(len(slots)))
        total = self.counts + added
        # Centring on the running means first keeps the float32 sums small, however far the features are offset.
        pivots = self.means.to(rows.dtype)
        offsets, pieces = torch.zeros_like(pivots), _pieces(rows, slots)
        for piece, piece_slots in pieces:
            if len(pivots) == 1:
                offsets += (piece - pivots).sum(0)
            else:
                offsets.index_add_(0, piece_slots, piece - pivots.index_select(0, piece_slots))
        offsets /= added.clamp_min(1).to(rows.dtype)[:, None]
        gaps = (pivots - self.means).to(rows.dtype).add_(offsets)
        # Centred a fraction √(n_old / n_total) of the gap short of their mean, the new rows' outer products already
        # hold Chan's correction, so it needs no product of its own.
        centres = offsets.addcmul_(gaps, -(self.counts / total).sqrt().to(rows.dtype)[:, None]).add_(pivots)
        for piece, piece_slots in pieces:
            piece -= centres if len(centres) == 1 else centres.index_select(0, piece_slots)
        self.scatter.add(rows)
        self.means += gaps.mul_((added / total).to(rows.dtype)[:, None])
        self.counts, self.count = total, self.count + len(rows)

    def merge(self, other: "Moments") -> Tensor:
        """Add another's rows. Returns, per class of `other`, the row whose outer product is Chan's correction."""
        added, means = other.counts.to(self.means.device), other.means.to(self.means.device)
        slots = self._slots(other.labels, means)
        gaps = means - self.means[slots]
        share = added / (self.counts[slots] + added)
        corrections = gaps * (self.counts[slots] * share).sqrt()[:, None]
        self.scatter.merge(other.scatter)
        self.scatter.add(corrections)
        self.means[slots] += gaps * share[:, None]
        self.counts[slots] += added
        self.count += other.count
        return corrections

    def pooled(self, between: float = 1.0) -> "Moments":
        """Return the moments of the same rows as one class, with this share of the scatter between the classes."""
        if len(self.labels) == 1 and not self.labels[0]:
            return self
        result = copy.copy(self)
        result.scatter = copy.deepcopy(self.scatter)
        result.scatter.add((self.means - self.mean) * (between * self.counts).sqrt()[:, None])
        result.labels, result.counts, result.means = self.labels[:1] * 0, self.counts.sum()[None], self.mean[None]
        return result

    def _slots(self, labels: Tensor, rows: Tensor) -> Tensor:
        """Return each label's place in `self.labels`. A new class starts with one of its rows as its mean."""
        known, slots = torch.cat([self.labels, labels]).unique(return_inverse=True)
        old, slots = to_device(slots[: len(self.labels)], rows.device), slots[len(self.labels) :]
        if len(known) > len(self.labels):
            examples = torch.zeros_like(known).scatter_(0, slots, torch.arange(len(slots)))
            self.means = rows[to_device(examples, rows.device)].double().index_copy_(0, old, self.means)
            self.counts = self.counts.new_zeros(len(known)).index_copy_(0, old, self.counts)
            self.labels = known
        return to_device(slots, rows.device)


def _pieces(rows: Tensor, slots: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Split both into pieces whose temporaries stay in a CPU's cache."""
    size = max(1, 2**18 // rows.shape[1]) if rows.is_cpu else len(rows)
    return list(zip(rows.split(size), slots.split(size), strict=True))


class ClassScatters:
    """One exact scatter matrix per class, given up for good once they would pass the memory budget."""

    def __init__(self, budget: int) -> None:
        self.budget = budget  # bytes
        self.matrices: dict[int, Tensor] | None = {}

    def add(self, centred: Tensor, labels: Tensor) -> None:
        order = labels.argsort()
        classes, counts = labels[order].unique_consecutive(return_counts=True)
        if (
            self.matrices is None
            or len(self.matrices.keys() | classes.tolist()) * centred.shape[1] ** 2 * 8 > self.budget
        ):
            self.matrices = None
            return
        ordered = centred[to_device(order, centred.device)]
        for label, rows in zip(classes.tolist(), ordered.split(counts.tolist()), strict=True):
            self.matrices[label] = (rows.T @ rows).double() + self.matrices.get(label, 0)

    def merge(self, other: "ClassScatters", corrections: Tensor, labels: Tensor) -> None:
        self.add(corrections, labels)
        if self.matrices is None or other.matrices is None:
            self.matrices = None
            return
        for label, matrix in other.matrices.items():
            self.matrices[label] += matrix.to(corrections.device)

"""The distance from z/‖z‖ to its k-th nearest unit-length training row.

Sun, Ming, Zhu & Li, "Out-of-Distribution Detection with Deep Nearest Neighbors".
"""

from torch import Tensor

from ..statistics import FitError, LayerStatistics, Need
from ..statistics.layer import unit_length
from .base import Detector, check_positive
from .parts.nearest import Nearest


class KNN(Detector):
    """The rows are the bounded sample. By default `k` is a thousandth of it, the paper's ratio on CIFAR-10."""

    name = "knn"
    needs = Need.SAMPLE
    keeps_rows = True

    def __init__(self, k: int | None = None) -> None:
        super().__init__()
        check_positive(k=k)
        self.k = k

    def fit(self, statistics: LayerStatistics) -> None:
        rows = self.place(statistics.sample)
        k = self.k or max(1, round(len(rows) / 1000))
        if k > len(rows):
            raise FitError(f"k={k} is more than the {len(rows)} sampled rows. Lower k")
        self.centre = rows.mean(0)
        self.nearest = Nearest(rows - self.centre, k)

    def place(self, z: Tensor) -> Tensor:
        """Map rows into the space in which distances are taken."""
        return unit_length(z)

    def forward(self, z: Tensor) -> Tensor:
        return self.nearest(self.place(z) - self.centre)


class WhitenedKNN(KNN):
    """The same under the Mahalanobis metric, which keeps the length of z and needs no common unit for its features."""

    name = "whitened_knn"
    needs = Need.SAMPLE | Need.MOMENTS

    def fit(self, statistics: LayerStatistics) -> None:
        self.mean, self.whitening = statistics.moments.mean, statistics.moments.whitening(False, 1e-3)
        super().fit(statistics)

    def place(self, z: Tensor) -> Tensor:
        return self.whitening(z - self.mean)

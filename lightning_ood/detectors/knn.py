"""The distance from z/‖z‖ to its k-th nearest unit-length training row.

Sun, Ming, Zhu & Li, "Out-of-Distribution Detection with Deep Nearest Neighbors".
"""

from torch import Tensor

from ..statistics import FitError, LayerStatistics, Need
from ..statistics.layer import unit_length
from .base import Detector, check_positive
from .parts.nearest import Nearest


class KNN(Detector):
    """The distance from z/‖z‖ to its k-th nearest neighbour in a sample of the training rows, which it stores.

    Args:
        k: Which neighbour counts. By default a thousandth of the sample, the paper's ratio on CIFAR-10.
    """

    name = "knn"
    needs = Need.SAMPLE
    keeps_rows = True

    def __init__(self, k: int | None = None) -> None:
        super().__init__()
        check_positive(k=k)
        self.k = k

    def fit(self, statistics: LayerStatistics) -> None:
        rows = unit_length(statistics.sample)
        k = self.k or max(1, round(len(rows) / 1000))
        if k > len(rows):
            raise FitError(f"k={k} is more than the {len(rows)} sampled rows. Lower k")
        self.mean = rows.mean(0)
        self.nearest = Nearest(rows - self.mean, k)

    def forward(self, z: Tensor) -> Tensor:
        return self.nearest(unit_length(z) - self.mean)

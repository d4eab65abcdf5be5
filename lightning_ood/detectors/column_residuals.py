"""How much each column of a table adds to the class Mahalanobis distance, and how far off it is."""

import torch
from torch import Tensor

from ..statistics import LayerStatistics, Need
from .base import Detector

SHRINKAGE = 1e-3


class ColumnResiduals(Detector, listed=False):
    """With r = x − μ and u = Σ⁻¹r, leaving out column j takes u_j² / Σ⁻¹_jj off the squared distance r·u."""

    needs = Need.MOMENTS | Need.CLASS_MEANS

    def fit(self, statistics: LayerStatistics) -> None:
        classes, overall = statistics.moments.classes, statistics.moments.overall
        identity = torch.eye(statistics.width, dtype=torch.float64, device=statistics.device)
        variance = overall.scatter.projected(identity).diagonal() / overall.count
        deviation = variance.clamp_min(1e-12 * variance.mean() + 1e-30).sqrt()
        covariance = classes.scatter.projected(identity / deviation) / classes.count
        self.mean, self.deviation = classes.mean, deviation
        self.precision = torch.linalg.inv(covariance + SHRINKAGE * identity)
        self.centres = (classes.means - classes.mean) / deviation
        self.pulled_centres = self.centres @ self.precision
        self.classes = min(8, len(self.centres))  # the nearest, among which a faulty column's true class is sought

    def forward(self, z: Tensor) -> Tensor:
        return self.by_column(z)[0].amax(1)

    def by_column(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return each column's share of the distance (n, p), and its gap to what the others suggest, in deviations."""
        x = (z - self.mean) / self.deviation
        pulled = x @ self.precision
        closeness = 2 * x @ self.pulled_centres.T - (self.centres * self.pulled_centres).sum(1)
        nearest = closeness.topk(self.classes).indices
        u = pulled[:, None] - self.pulled_centres[nearest]  # (n, classes, p)
        squared = ((x[:, None] - self.centres[nearest]) * u).sum(2, keepdim=True)
        gaps = u / self.precision.diagonal()
        without, best = (squared - u * gaps).min(1)
        return (squared.amin(1) - without).clamp_min(0).sqrt(), gaps.gather(1, best[:, None])[:, 0]

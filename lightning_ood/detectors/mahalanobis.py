"""√((z − μ)ᵀ Σ⁻¹ (z − μ)), to one mean or to the nearest class mean.

Lee, Lee, Lee & Shin, "A Simple Unified Framework for Detecting Out-of-Distribution Samples and Adversarial Attacks".
On unit-length rows: Müller & Hein, "Mahalanobis++: Improving OOD Detection via Feature Normalization".
"""

from torch import Tensor

from ..statistics import LayerStatistics, Need
from ..statistics.distribution import Distribution
from ..statistics.layer import unit_length
from .base import Detector
from .parts.nearest import Nearest


class CovarianceDetector(Detector, abstract=True):
    """`shrinkage` times the mean variance is added to the covariance's diagonal."""

    def __init__(self, shrinkage: float = 0.0) -> None:
        super().__init__()
        if not shrinkage >= 0:
            raise ValueError(f"shrinkage must be 0 or more, not {shrinkage!r}.")
        self.shrinkage = shrinkage


class Mahalanobis(CovarianceDetector):
    """The distance to the mean under the covariance of all rows.

    Args:
        shrinkage: That share of the mean variance is added to the covariance's diagonal.
    """

    def fit(self, statistics: LayerStatistics) -> None:
        self.fit_to(statistics.moments, within_classes=False)

    def fit_to(self, distribution: Distribution, within_classes: bool) -> None:
        moments = distribution.classes if within_classes else distribution.overall
        self.mean = moments.mean
        self.whitening = distribution.whitening(within_classes, self.shrinkage)
        self.nearest = Nearest(self.whitening((moments.means - self.mean).float()))

    def forward(self, z: Tensor) -> Tensor:
        return self.nearest(self.whitening(z - self.mean))


class ClassMahalanobis(Mahalanobis):
    """The distance to the nearest class mean under the pooled within-class covariance.

    Args:
        shrinkage: That share of the mean variance is added to the covariance's diagonal.
    """

    needs = Need.MOMENTS | Need.CLASSES

    def fit(self, statistics: LayerStatistics) -> None:
        self.fit_to(statistics.moments, within_classes=True)


class NormalizedMahalanobis(Mahalanobis):
    """`ClassMahalanobis` on z/‖z‖, or `Mahalanobis` on it where there are no classes.

    Args:
        shrinkage: That share of the mean variance is added to the covariance's diagonal.
    """

    needs = Need.NORMALIZED_MOMENTS

    def fit(self, statistics: LayerStatistics) -> None:
        self.fit_to(statistics.normalized_moments, within_classes=True)

    def forward(self, z: Tensor) -> Tensor:
        return super().forward(unit_length(z))

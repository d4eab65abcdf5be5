"""The squared distance to the nearest class, minus the squared distance to all labelled rows as one Gaussian.

Ren, Fort, Liu, Roy, Padhy & Lakshminarayanan, "A Simple Fix to Mahalanobis Distance for Improving Near-OOD Detection".
"""

from torch import Tensor
from torch.nn.functional import linear

from ..statistics import FitError, LayerStatistics, Need, Spectrum
from .mahalanobis import CovarianceDetector
from .parts.nearest import Nearest


class RelativeMahalanobis(CovarianceDetector):
    """The squared distance to the nearest class mean, less the squared distance to the mean of all rows.

    The two agree outside the span of the whitened class means, so only that span is computed.

    Args:
        shrinkage: That share of the mean variance is added to the covariance's diagonal.
    """

    needs = Need.MOMENTS | Need.CLASSES

    def fit(self, statistics: LayerStatistics) -> None:
        classes = statistics.moments.classes
        whitening = statistics.moments.whitening(True, self.shrinkage)
        self.mean = classes.mean
        means = whitening((classes.means - classes.mean).float()).double()
        between = Spectrum.of_rows(means * classes.counts.sqrt()[:, None], classes.count)
        if not between.total > 0:
            raise FitError("it needs two classes with different means. Use mahalanobis")
        self.transform = whitening.pull_back(between.vectors.T)
        self.offset = self.transform.double() @ (self.mean - classes.mean)  # what float32 took from the mean
        self.nearest = Nearest(means @ between.vectors)
        self.overall_precisions = 1 / (1 + between.values)

    def forward(self, z: Tensor) -> Tensor:
        coordinates = linear(z - self.mean, self.transform, self.offset)
        return self.nearest(coordinates).square() - (coordinates.square() * self.overall_precisions).sum(1)

"""`normalized_mahalanobis` with each class's covariance a blend of its own and the pooled one.

The blend is that of Friedman, "Regularized Discriminant Analysis".
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..statistics import LayerStatistics, Need
from ..statistics.layer import unit_length
from ..statistics.whitening import CholeskyWhitening
from .mahalanobis import NormalizedMahalanobis


class RegularizedMahalanobis(NormalizedMahalanobis):
    """`NormalizedMahalanobis`, with each class's own covariance mixed into the pooled one.

    A class of n rows has the share min(½, n / (n + p)). With too many or too wide classes, all are pooled.

    Args:
        shrinkage: That share of the mean variance is added to the covariance's diagonal.
    """

    needs = Need.NORMALIZED_MOMENTS | Need.NORMALIZED_CLASS_SCATTERS

    def fit(self, statistics: LayerStatistics) -> None:
        distribution = statistics.normalized_moments
        self.transforms = None
        if not (distribution.class_scatters and distribution.class_scatters.matrices):
            return super().fit(statistics)
        classes, scatters = distribution.classes, distribution.class_scatters.matrices
        identity = torch.eye(statistics.width, dtype=torch.float64, device=statistics.device)
        pooled = distribution.whitening(True, self.shrinkage).pull_back(identity)
        self.mean = classes.mean
        transforms = []
        for label, count in zip(classes.labels.tolist(), classes.counts.tolist(), strict=True):
            own = min(0.5, count / (count + statistics.width))
            blend = own / count * (pooled @ scatters[label] @ pooled.T) + (1 - own) * identity
            transforms.append(CholeskyWhitening(blend, 0.0)(pooled.T.float()).T)
        stacked = torch.stack(transforms)  # (C, p, p)
        self.transforms = stacked.flatten(0, 1)
        self.offsets = (stacked @ (self.mean - classes.means).float()[..., None]).flatten()

    def forward(self, z: Tensor) -> Tensor:
        if self.transforms is None:
            return super().forward(z)
        whitened = linear(unit_length(z) - self.mean, self.transforms, self.offsets).unflatten(1, (-1, z.shape[1]))
        return torch.linalg.vector_norm(whitened, dim=2).amin(1)

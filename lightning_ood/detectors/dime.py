"""Distances to and within the plane of an uncentred truncated SVD of the training embeddings.

Sjögren & Trygg, "Out-of-Distribution Example Detection in Deep Neural Networks using Distance to Modelled Embedding".
"""

from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear

from ..statistics import FitError, LayerStatistics
from ..statistics.whitening import CholeskyWhitening
from .parts.linear import Residual
from .parts.rank import RankedDetector


class DIME(RankedDetector):
    """‖z − VVᵀz‖, with V the leading right singular vectors of the uncentred training rows.

    Args:
        explained_variance: The share of the variance that the subspace keeps. By default 0.99.
        rank: The number of directions to keep, in place of `explained_variance`.
    """

    name = "dime"
    default_explained_variance = 0.99

    def fit(self, statistics: LayerStatistics) -> None:
        spectrum = statistics.moments.uncentred_spectrum
        self.fitted_rank = self.choose_rank(spectrum)
        self.warn_at_full_rank(self.fitted_rank, statistics.width)
        self.residual = Residual(spectrum, self.fitted_rank, statistics.moments.mean, 0.0)

    def forward(self, z: Tensor) -> Tensor:
        return self.residual(z)


class DWithin(RankedDetector):
    """The Mahalanobis distance of Vᵀz from the projected training rows, with V as in `DIME`.

    Args:
        explained_variance: The share of the variance that the subspace keeps. By default 0.99.
        rank: The number of directions to keep, in place of `explained_variance`.
    """

    name = "d_within"
    default_explained_variance = 0.99

    def fit(self, statistics: LayerStatistics) -> None:
        moments = statistics.moments
        spectrum = moments.uncentred_spectrum
        self.fitted_rank = self.choose_rank(spectrum)
        basis = spectrum.vectors[:, : self.fitted_rank]
        covariance = moments.overall.scatter.projected(basis) / statistics.count
        if not covariance.trace() > 0:
            raise FitError("its rows do not vary within the subspace. Fit on more rows or another layer")
        self.mean = moments.mean
        self.transform = CholeskyWhitening(covariance, 0.0)(basis.float()).T

    def forward(self, z: Tensor) -> Tensor:
        return vector_norm(linear(z - self.mean, self.transform), dim=1)

"""min over classes of ‖(z − μ_c) − V_c V_cᵀ(z − μ_c)‖, with V_c from the class's own covariance.

Ndiour, Ahuja & Tickoo, "Out-Of-Distribution Detection With Subspace Techniques And Probabilistic Modeling Of Features".
"""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..statistics import LayerStatistics, Need, Spectrum
from .parts.linear import Frames
from .parts.rank import RankedDetector


class ClassPCAResidual(RankedDetector):
    """The reconstruction error in the nearest class's principal subspace.

    Args:
        explained_variance: The share of the variance that the subspace keeps. By default 0.995.
        rank: The number of directions to keep, in place of `explained_variance`.
    """

    name = "class_pca_residual"
    needs = Need.CLASS_COVARIANCES | Need.CLASSES

    def fit(self, statistics: LayerStatistics) -> None:
        bases = []
        for size, _, factor in statistics.class_factors():
            spectrum = Spectrum.of_rows(factor, size)
            bases.append(spectrum.vectors[:, : min(self.choose_rank(spectrum), spectrum.rank)].float())
        self.mean = statistics.moments.classes.mean
        self.frames = Frames(statistics.moments.classes.means - self.mean, bases)
        self.warn_at_full_rank(self.frames.rank, statistics.width)
        self.full_rank = self.frames.rank == statistics.width

    def forward(self, z: Tensor) -> Tensor:
        if self.full_rank:
            return z[:, 0] * 0
        centred = z - self.mean
        coordinates, distances = self.frames(centred)
        nearest = (distances - vector_norm(coordinates, dim=2).square()).argmin(1)
        # That difference cancels in float32: it finds the class, and the residual is then formed in full.
        chosen = torch.arange(distances.shape[1], device=z.device) == nearest[:, None]
        inside = (coordinates * chosen[..., None]).flatten(1) @ self.frames.bases
        return vector_norm(centred - self.frames.means[nearest] - inside, dim=1)

"""α‖residual of z − u‖ − logsumexp(logits), with u = −W⁺b and α = mean largest logit / mean residual.

Wang, Li, Feng & Zhang, "ViM: Out-Of-Distribution with Virtual-logit Matching".
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..statistics import LayerStatistics, Need
from .base import Detector, check_positive
from .parts.linear import Residual


class ViM(Detector):
    """α‖the residual of z − u‖ − logsumexp(logits), with u = −W⁺b and α such that both terms are of one size.

    Args:
        rank: That of the principal subspace. By default half the directions in which the rows vary.
    """

    name = "vim"
    needs = Need.MOMENTS | Need.SAMPLE | Need.HEAD

    def __init__(self, rank: int | None = None) -> None:
        super().__init__()
        check_positive(rank=rank)
        self.rank = rank

    def fit(self, statistics: LayerStatistics) -> None:
        self.weight, self.bias = statistics.head
        weight = self.weight.double()
        origin = -weight.T @ (torch.linalg.pinv(weight @ weight.T, hermitian=True, rtol=1e-12) @ self.bias.double())
        spectrum = statistics.moments.second_moment_spectrum(origin)
        self.fitted_rank = min(self.rank or max(1, spectrum.rank // 2), len(spectrum.values))
        self.residual = Residual(spectrum, self.fitted_rank, statistics.moments.mean, origin)
        rows = statistics.sample
        residual = float(self.residual(rows).mean())
        # A negative mean logit would turn the residual's sign, and far rows would look normal.
        self.alpha = abs(float(linear(rows, self.weight, self.bias).amax(1).mean())) / residual if residual else 0.0

    def forward(self, z: Tensor) -> Tensor:
        return self.alpha * self.residual(z) - linear(z, self.weight, self.bias).logsumexp(1)

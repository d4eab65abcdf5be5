"""−(mean distance to the predicted class's decision boundaries) / ‖z − μ‖.

Liu & Qin, "Fast Decision Boundary based Out-of-Distribution Detector".
"""

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear

from ..statistics import LayerStatistics, Need
from .base import Detector


class FDBD(Detector):
    """−(the mean distance to the decision boundaries) / ‖z − μ‖. That to class c's is |l_ŷ − l_c| / ‖w_ŷ − w_c‖."""

    name = "fdbd"
    needs = Need.MOMENTS | Need.HEAD

    def fit(self, statistics: LayerStatistics) -> None:
        self.weight, self.bias = statistics.head
        self.mean = statistics.moments.mean
        gaps = torch.cdist(self.weight.double(), self.weight.double()).fill_diagonal_(0)
        self.inverse_gaps = torch.where(gaps > 1e-6 * gaps.max(), 1 / gaps, 0) / (len(gaps) - 1)

    def forward(self, z: Tensor) -> Tensor:
        logits = linear(z, self.weight, self.bias)
        largest, predicted = logits.max(1)
        margin = ((largest[:, None] - logits) * self.inverse_gaps[predicted]).sum(1)
        return -margin / vector_norm(z - self.mean, dim=1).clamp_min(1e-20)

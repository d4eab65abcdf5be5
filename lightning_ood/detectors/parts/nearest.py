"""The distance to the k-th nearest of a fixed set of points."""

from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear

from ...fitted import Fitted


class Nearest(Fitted):
    """One product finds the point. The distance is then taken directly, as ‖z‖² − 2 z·x + ‖x‖² would cancel."""

    def __init__(self, points: Tensor, k: int = 1) -> None:
        super().__init__()
        self.points, self.k = points, k
        self.bias = -vector_norm(points, dim=1).square() / 2

    def forward(self, z: Tensor) -> Tensor:
        if len(self.points) == 1:
            return vector_norm(z - self.points, dim=1)
        closeness = linear(z, self.points, self.bias)
        index = closeness.max(1).indices if self.k == 1 else closeness.topk(self.k).indices[:, -1]
        return vector_norm(z - self.points.index_select(0, index), dim=1)

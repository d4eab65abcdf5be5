"""The distance to the k-th nearest of a fixed set of points."""

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear, pad

from ...base.records import Storable

GROUP = 64


class Nearest(Storable, record="nearest"):
    """One product finds the point. The distance is then taken directly, as ‖z‖² − 2 z·x + ‖x‖² would cancel."""

    def __init__(self, points: Tensor, k: int = 1) -> None:
        super().__init__()
        self.k, self.group_size = k, GROUP if len(points) >= 8 * GROUP * k else 0
        padding = -len(points) % (self.group_size or 1)
        self.points = pad(points, (0, 0, 0, padding))
        self.bias = pad(-vector_norm(points, dim=1).square() / 2, (0, padding), value=-torch.inf)

    def forward(self, z: Tensor) -> Tensor:
        if len(self.points) == 1:
            return vector_norm(z - self.points, dim=1)
        closeness = linear(z, self.points, self.bias)
        index = self._kth_by_groups(closeness) if self.group_size else self._kth(closeness)
        return vector_norm(self.points.index_select(0, index[:, 0]).sub_(z), dim=1)

    def _kth_by_groups(self, closeness: Tensor) -> Tensor:
        # Maxima without their indices are far cheaper, and the k nearest lie in the k groups with the largest.
        size = self.group_size
        groups = closeness.unflatten(1, (-1, size)).amax(2).topk(self.k).indices
        candidates = (groups[..., None] * size + torch.arange(size, device=closeness.device)).flatten(1)
        return candidates.gather(1, self._kth(closeness.gather(1, candidates)))

    def _kth(self, closeness: Tensor) -> Tensor:
        return closeness.max(1, keepdim=True).indices if self.k == 1 else closeness.topk(self.k).indices[:, -1:]

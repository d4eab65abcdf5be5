"""What the default score knows of one layer: a whitening, the class means, and the centres of small clusters."""

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear, normalize

from ...base.records import Storable
from ...base.transfers import to_device
from ...statistics import LayerStatistics, Need
from ...statistics.layer import MIN_ROWS
from ...statistics.whitening import CholeskyWhitening, whitening_of

SHRINKAGE = 1e-3
# Of the covariance between the classes, added to that within them. It keeps whitened means near enough to each other
# that float16 can hold them, and that a difference of squares does not cancel.
BETWEEN_CLASSES = 1e-4
MAX_CLUSTERS, ROWS_PER_CLUSTER, LLOYD_STEPS = 512, 12, 4
CLUSTER_VALUES, CLASS_MEAN_VALUES = 2**18, 2**19  # that a layer may store; the last one keeps all its class means
LENGTH_FLOOR = 0.05  # of the mean length, added to a length before anything is divided by it
ONE_PANEL = 512  # up to this width, a whitening is one product


class Centres(Storable, record="centres"):
    """The matrices are rounded to float16, which halves their file. Calibration comes after, and sees no other."""

    needs = Need.MOMENTS | Need.CLASS_MEANS | Need.SAMPLE

    def __init__(self, statistics: LayerStatistics, clusters: bool, is_last: bool) -> None:
        super().__init__()
        moments, width = statistics.moments, statistics.width
        self.mean, widened = moments.classes.mean, moments.varying(True).pooled(BETWEEN_CLASSES)
        self.whitening = whitening_of(widened.scatter, widened.count, SHRINKAGE)
        self.scale = 1.0
        if isinstance(self.whitening, CholeskyWhitening):
            self.scale = self.whitening.compact(width if width <= ONE_PANEL else 128)

        def whitened(rows: Tensor) -> Tensor:
            return self.whitening((rows - self.mean).float() * self.scale)

        means, sample = whitened(moments.classes.means), whitened(statistics.sample)
        means = means if is_last or means.numel() <= CLASS_MEAN_VALUES else torch.zeros_like(means[:1])
        distinct = _without_copies(sample)
        count = min(MAX_CLUSTERS, len(distinct) // ROWS_PER_CLUSTER, CLUSTER_VALUES // width) * clusters
        self.classes = len(means)
        self.points = (torch.cat([means, _k_means(distinct, count)]) if count > len(means) else means).half()
        self.length_floor = LENGTH_FLOOR * float(vector_norm(statistics.sample, dim=1).mean())
        self.radius_floor = LENGTH_FLOOR * float(vector_norm(sample, dim=1).mean())
        self.derive()

    def derive(self) -> None:
        """A whitened row's product with a point, less half the point's square, is largest for the nearest one."""
        directions = normalize(self.points[: self.classes if self.classes > 1 else 0])
        self.cached_matrix = torch.cat([self.points, directions]).T
        self.cached_offsets = torch.cat([-self.points.square().sum(1) / 2, 0 * directions[:, 0]])


def _without_copies(rows: Tensor) -> Tensor:
    """A cluster of an oversampled row's copies would be that row."""
    directions = torch.randn(rows.shape[1], 4, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    keys = (rows.cpu() @ directions).half().view(torch.int64)[:, 0].numpy()
    return rows[to_device(torch.from_numpy(np.sort(np.unique(keys, return_index=True)[1])), rows.device)]


def _k_means(rows: Tensor, count: int) -> Tensor:
    """The rows are in random order. Each centre that is returned is the mean of at least `MIN_ROWS` of them."""
    centres = rows[:count]
    for step in range(LLOYD_STEPS):
        nearest = linear(rows, centres, -centres.square().sum(1) / 2).argmax(1)
        sizes = torch.bincount(nearest, minlength=len(centres))[:, None]
        kept = sizes[:, 0] >= (MIN_ROWS if step >= LLOYD_STEPS - 2 else 1)
        centres = (torch.zeros_like(centres).index_add_(0, nearest, rows) / sizes)[kept]
    return centres

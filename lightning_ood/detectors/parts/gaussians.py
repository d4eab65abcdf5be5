"""The likelihood under the best of several classes, each a Gaussian or a mixture of them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...base.records import Storable
from ...statistics import FitError, Spectrum
from ...statistics.layer import ClassRows
from ...statistics.scatter import DenseScatter
from ...statistics.whitening import CholeskyWhitening
from .linear import Frames

ROWS_PER_DIMENSION = 4  # a Gaussian with fewer is shrunk toward the pooled covariance
_ABSENT = 1e30  # the cost of a padded component


class Gaussians(Storable, record="gaussians"):
    """Returns −max over classes of log p(y | class), given each class as a list of components.

    Everything is whitened by the pooled covariance first. Shrinking toward it then only adds a multiple of the
    identity, so a class with few rows stays a low-rank plane plus one tail variance.
    """

    def __init__(self, classes: Sequence[Sequence[ClassRows]]) -> None:
        super().__init__()
        components = [component for members in classes for component in members]
        means = torch.stack([component.mean for component in components]).double()
        width = means.shape[1]
        pooled = DenseScatter(width, means.device)
        for start in range(0, len(components), 32):
            pooled.add(torch.cat([component.factor for component in components[start : start + 32]]).double())
        if not pooled.trace > 0:
            raise FitError("its rows do not vary within their classes. Fit on more rows or another layer")
        self.whitening = CholeskyWhitening(pooled.lower(sum(component.size for component in components)), 0.0)

        bases, variances, tails = [], [], []
        for size, _, factor in components:
            values, vectors, _ = Spectrum.of_rows(self.whitening(factor.float()), size)
            shrinkage = max(0.0, 1 - size / (ROWS_PER_DIMENSION * width))
            bases.append(vectors.float())
            variances.append(((1 - shrinkage) * values + shrinkage).clamp_min(1e-4))
            tails.append(max(shrinkage, 1e-4))
        self.frames = Frames(self.whitening(means.float()).double(), bases)

        precisions = means.new_zeros(len(components), self.frames.rank)
        tail_precisions, constants = means.new_zeros(2, len(components))
        for index, (variance, tail) in enumerate(zip(variances, tails, strict=True)):
            left_out = width - len(variance)
            tail_precisions[index] = 1 / tail if left_out else 0.0
            precisions[index, : len(variance)] = 1 / variance - tail_precisions[index]
            constants[index] = variance.log().sum() + left_out * math.log(tail)
        self.precisions, self.tail_precisions = precisions, tail_precisions
        self.constants = constants + self.whitening.log_determinant + width * math.log(2 * math.pi)
        self.members, self.log_weights = (table.to(means.device) for table in _membership(classes))

    def forward(self, y: Tensor) -> Tensor:
        coordinates, distances = self.frames(self.whitening(y))
        costs = (
            (coordinates.square() * self.precisions).sum(2) + distances * self.tail_precisions + self.constants
        ) / 2
        return -(self.log_weights - costs[:, self.members]).logsumexp(2).amax(1)


def _membership(classes: Sequence[Sequence[ClassRows]]) -> tuple[Tensor, Tensor]:
    """Return each class's component indices and log weights, both padded to (C, J)."""
    members = torch.zeros(len(classes), max(map(len, classes)), dtype=torch.long)
    log_weights = torch.full(members.shape, -_ABSENT, dtype=torch.float32)
    start = 0
    for index, components in enumerate(classes):
        sizes = torch.tensor([component.size for component in components], dtype=torch.float32)
        members[index, : len(sizes)] = torch.arange(start, start + len(sizes))
        log_weights[index, : len(sizes)] = (sizes / sizes.sum()).log()
        start += len(sizes)
    return members, log_weights

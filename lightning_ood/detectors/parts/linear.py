"""Linear subspaces: one for all rows, or one per class in a single product."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear

from ...base.records import Storable
from ...statistics import Spectrum


class Residual(Storable, record="residual"):
    """The distance to the plane through `origin` that the first `rank` eigenvectors span."""

    def __init__(self, spectrum: Spectrum, rank: int, mean: Tensor, origin: Tensor | float) -> None:
        super().__init__()
        width, known = spectrum.vectors.shape
        # Projecting onto the other directions is one product in place of two, and cheaper past a third of the width.
        self.complement = known == width and 3 * rank > width
        basis = spectrum.vectors[:, rank:] if self.complement else spectrum.vectors[:, :rank]
        if not basis.shape[1]:
            basis = basis.new_zeros(width, 1)
        self.basis = basis.T
        # Rows are centred on the mean, since float32 would cancel on rows far from the origin.
        self.mean = mean
        offset = self.mean.double() - origin
        self.offset = offset @ basis if self.complement else offset - basis @ (offset @ basis)

    def forward(self, z: Tensor) -> Tensor:
        centred = z - self.mean
        if self.complement:
            return vector_norm(linear(centred, self.basis, self.offset), dim=1)
        return vector_norm(torch.addmm(centred + self.offset, linear(centred, self.basis), self.basis, alpha=-1), dim=1)


class Projection(Storable, record="projection"):
    """Principal components. With `tail`, the directions left out count as one isotropic Gaussian."""

    def __init__(self, spectrum: Spectrum, rank: int, mean: Tensor, tail: bool) -> None:
        super().__init__()
        self.mean, self.basis = mean, spectrum.vectors[:, :rank].T
        self.residual = Residual(spectrum, rank, mean, mean) if tail else None
        self.tail_variance = spectrum.tail_variance(rank)
        self.tail_constant = (len(mean) - rank) * math.log(2 * math.pi * self.tail_variance)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the coordinates (n, k), and the negative log-likelihood of what they leave out."""
        coordinates = linear(z - self.mean, self.basis)
        if self.residual is None:
            return coordinates, 0.0
        return coordinates, (self.residual(z).square() / self.tail_variance + self.tail_constant) / 2


class Frames(Storable, record="frames"):
    """G planes, each a mean and an orthonormal basis, padded with zeros to one rank r."""

    def __init__(self, means: Tensor, bases: Sequence[Tensor]) -> None:
        super().__init__()
        self.rank = max(1, *(basis.shape[1] for basis in bases))
        padded = means.new_zeros(len(bases), self.rank, means.shape[1], dtype=torch.float32)
        offsets = means.new_zeros(len(bases), self.rank)
        for index, basis in enumerate(bases):
            padded[index, : basis.shape[1]] = basis.T
            offsets[index] = -padded[index].to(means.dtype) @ means[index]
        self.means, self.norms = means, means.square().sum(1)
        self.bases, self.offsets = padded.flatten(0, 1), offsets.flatten()

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coordinates in every plane (n, G, r) and the squared distances to the means (n, G)."""
        coordinates = linear(z, self.bases, self.offsets).unflatten(1, (-1, self.rank))
        return coordinates, linear(-2 * z, self.means, self.norms) + z.square().sum(1, keepdim=True)

"""Kernel PCA with an RBF kernel, through Nyström landmarks. It is exact up to `LANDMARKS` rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear

from ...base.records import Storable
from ...statistics import FitError, Spectrum

LANDMARKS = 1024


class Kernel(Storable, record="kernel"):
    """exp(−γ‖z − x‖²) for each landmark x."""

    def __init__(self, landmarks: Tensor, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.mean = landmarks.double().mean(0)
        self.landmarks = (landmarks - self.mean) * gamma**0.5
        self.norms = self.landmarks.square().sum(1)

    def forward(self, z: Tensor) -> Tensor:
        scaled = (z - self.mean) * self.gamma**0.5
        exponent = torch.addmm(-self.norms, scaled, self.landmarks.T, alpha=2)
        return (exponent - scaled.square().sum(1, keepdim=True)).clamp(-60, 0).exp()  # denormals would be slow


def _exact(kernel: Kernel, rows: Tensor) -> Tensor:
    """Return `kernel(rows)` in float64. In float32, the landmarks' own matrix is not positive definite."""
    scaled = (rows - kernel.mean) * kernel.gamma**0.5
    return torch.cdist(scaled.double(), kernel.landmarks.double()).square_().neg_().exp_()


def median_gamma(rows: Tensor) -> float:
    """Return one over the median squared distance between distinct rows."""
    distances = torch.pdist(rows[:256].cpu())
    if not distances.any():
        distances = vector_norm(rows - rows[0], dim=1)
    if not distances.any():
        raise FitError("its rows are all the same. Fit on more rows or another layer")
    return float(distances[distances > 0].median()) ** -2


class KernelSpectrum(NamedTuple):
    """All kernel principal components of a sample: `kernel(z) @ components − offsets` are z's coordinates."""

    kernel: Kernel
    components: Tensor  # (m, r)
    offsets: Tensor  # (r,)
    values: Tensor  # (r,)
    centre: Tensor  # (m,): kernel(z) @ centre is the inner product of z's image with the mean image
    centre_norm: float

    @classmethod
    def of_rows(cls, rows: Tensor, gamma: float) -> "KernelSpectrum":
        kernel = Kernel(rows[:LANDMARKS], gamma)
        gram = _exact(kernel, rows[:LANDMARKS])
        gram.diagonal().add_(1e-6)
        factor = torch.linalg.cholesky(gram)
        features = torch.linalg.solve_triangular(factor.T, _exact(kernel, rows), upper=True, left=False)
        mean = features.mean(0)
        spectrum = Spectrum.of_rows(features - mean, len(rows))
        vectors = spectrum.vectors[:, : spectrum.rank]
        solved = torch.linalg.solve_triangular(factor.T, torch.cat([vectors, mean[:, None]], 1), upper=True)
        values = spectrum.values[: spectrum.rank]
        return cls(kernel, solved[:, :-1], mean @ vectors, values, solved[:, -1], float(mean.square().sum()))


class KernelProjection(Storable, record="kernel_projection"):
    """Kernel principal components."""

    def __init__(self, spectrum: KernelSpectrum, rank: int, rows: Tensor) -> None:
        super().__init__()
        # Components far below the first need weights so large that float32 kernel values cannot carry them.
        kept = min(
            rank, max(1, min(int((spectrum.values > 1e-4 * spectrum.values[0]).sum()), len(spectrum.values) - 1))
        )
        self.kernel = spectrum.kernel
        self.components, self.offsets = spectrum.components[:, :kept].T, -spectrum.offsets[:kept]
        self.centre, self.centre_norm = spectrum.centre, spectrum.centre_norm
        self.tail_variance = float(spectrum.values[kept - 1])
        self.tail_constant = (rank - kept) * math.log(2 * math.pi * self.tail_variance)
        self.reach = float(self._split(rows[-LANDMARKS:])[1].quantile(0.99))

    def _split(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coordinates, and the squared distance to the subspace in the kernel's own space."""
        similarity = self.kernel(z)
        coordinates = linear(similarity, self.components, self.offsets)
        return coordinates, 1 + self.centre_norm - 2 * (similarity * self.centre).sum(1) - coordinates.square().sum(1)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coordinates (n, k), and a cost for lying farther off the subspace than 99% of the rows do.

        All far points share one set of coordinates, which may be likely. The cost is what exposes them.
        """
        coordinates, outside = self._split(z)
        return coordinates, ((outside - self.reach).clamp_min(0) / self.tail_variance + self.tail_constant) / 2


class PreImageResidual(Storable, record="pre_image_residual"):
    """The distance from a row to its pre-image, a least-squares linear inverse of its coordinates."""

    def __init__(self, projection: KernelProjection, rows: Tensor) -> None:
        super().__init__()
        self.projection = projection
        self.mean = rows.double().mean(0)
        coordinates = projection(rows)[0].double()
        self.inverse = torch.linalg.solve(coordinates.T @ coordinates, coordinates.T @ (rows - self.mean).double())

    def forward(self, z: Tensor) -> Tensor:
        return vector_norm(z - self.mean - self.projection(z)[0] @ self.inverse, dim=1)

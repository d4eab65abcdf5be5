"""The linear map under which a covariance becomes the identity."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ..base.records import Storable
from .scatter import DenseScatter, Scatter
from .spectrum import Spectrum


class CholeskyWhitening(Storable, record="cholesky_whitening"):
    """Multiplies by the inverse Cholesky factor, kept as panels that leave out most of its zeros."""

    def __init__(self, covariance: Tensor, shrinkage: float) -> None:
        super().__init__()
        factor = _cholesky(covariance, shrinkage)
        self.log_determinant = 2 * float(factor.diagonal().log().sum())
        # Substitution in float32 errs no more than rounding its result to float32 would.
        factor, width = factor.float(), len(factor)
        size = max(64, math.ceil(width / 4)) if width > 128 else width
        for start in range(0, width, size):
            end = min(start + size, width)
            rows = factor.new_zeros(end - start, end)
            rows.diagonal(start).fill_(1)
            panel = torch.linalg.solve_triangular(factor[:end, :end], rows, upper=False, left=False)
            setattr(self, f"panel_{start // size}", panel)

    def forward(self, centred: Tensor) -> Tensor:
        panels: Any = self._buffers
        if len(panels) == 1:
            return linear(centred, panels["panel_0"])
        return torch.cat([linear(centred[:, : panel.shape[1]], panel) for panel in panels.values()], dim=1)

    def compact(self, rows: int) -> float:
        """Cut the matrix into panels of so many rows, rounded to float16. Returns what the input must be scaled by."""
        panels = list(self.buffers())
        matrix = torch.cat([pad(panel, (0, panels[-1].shape[1] - panel.shape[1])) for panel in panels])
        scale = float(matrix.abs().max()) / 1024
        self._buffers.clear()
        for number, panel in enumerate((matrix / scale).half().split(rows)):
            setattr(self, f"panel_{number}", panel[:, : rows * (number + 1)])
        return scale

    def pull_back(self, directions: Tensor) -> Tensor:
        """Return the rows D' (k, p) for which `x D'ᵀ` equals `whiten(x) directionsᵀ`."""
        result = torch.zeros_like(directions)
        for panel in self.buffers():
            size, end = panel.shape
            result[:, :end] += directions[:, end - size : end] @ panel.to(directions.dtype)
        return result


class LowRankWhitening(Storable, record="low_rank_whitening"):
    """Probabilistic PCA: the leading directions have their own variances, and all others share one."""

    def __init__(self, spectrum: Spectrum, shrinkage: float) -> None:
        super().__init__()
        ridge = shrinkage * spectrum.total / len(spectrum.vectors)
        tail = spectrum.tail_variance(spectrum.rank)
        self.basis = spectrum.vectors[:, : spectrum.rank]
        self.scales = (spectrum.values[: spectrum.rank].clamp_min(tail) + ridge).rsqrt()
        self.tail_scale = (tail + ridge) ** -0.5

    def forward(self, centred: Tensor) -> Tensor:
        inside = (centred @ self.basis) * (self.scales - self.tail_scale)
        return centred * self.tail_scale + inside @ self.basis.T

    def pull_back(self, directions: Tensor) -> Tensor:
        return self(directions.float()).to(directions.dtype)  # the map is symmetric


Whitening = CholeskyWhitening | LowRankWhitening


def whitening_of(scatter: Scatter, count: float, shrinkage: float) -> Whitening:
    """Whiten `scatter / count` after adding `shrinkage` times its mean variance to the diagonal."""
    if isinstance(scatter, DenseScatter):
        return CholeskyWhitening(scatter.lower(count), shrinkage)
    return LowRankWhitening(scatter.spectrum(count), shrinkage)


def _cholesky(covariance: Tensor, shrinkage: float) -> Tensor:
    # Rounding errors scale with each feature's own variance, so the ridge that covers them does too.
    variance = covariance.diagonal().clone()
    mean = variance.mean()
    variance = torch.where(variance > 1e-12 * mean, variance, 1e-6 * mean) + shrinkage * mean
    for ridge in (1e-8, 1e-6, 1e-4):
        covariance.diagonal().copy_(variance * (1 + ridge))
        factor, failed = torch.linalg.cholesky_ex(covariance)
        if not failed:
            return factor
    return torch.linalg.cholesky(covariance + 1e-2 * variance.diag())

"""Sums of outer products: exact for narrow layers, an incremental truncated SVD for wide ones."""

import torch
from torch import Tensor

from .spectrum import Spectrum

MAX_DENSE_WIDTH = 4096
SKETCH_RANK = 512


class DenseScatter:
    """The p × p matrix in float64. It is symmetric, so only the panels above the diagonal are multiplied."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.upper = torch.zeros(width, width, dtype=torch.float64, device=device)
        # While there are fewer rows than columns, their own Gram matrix is the cheaper one to decompose.
        self.few_rows: Tensor | None = self.upper[:0].clone()

    def add(self, rows: Tensor) -> None:
        self._remember(rows)
        width = len(self.upper)
        panel = max(128, width // 8)
        # As a batch of two halves, the products of narrow panels keep two threads busier.
        halves = rows.unflatten(0, (2, -1)) if len(rows) % 2 == 0 and len(rows) >= 1024 else rows[None]
        for start in range(0, width, panel):
            product = halves[:, :, start:].mT @ halves[:, :, start : start + panel]
            self.upper[start : start + panel, start:] += product.sum(0).T

    def merge(self, other: "Scatter") -> None:
        assert isinstance(other, DenseScatter)
        self._remember(other.few_rows)
        self.upper += other.upper.to(self.upper.device)

    def _remember(self, rows: Tensor | None) -> None:
        if rows is None or self.few_rows is None or len(self.few_rows) + len(rows) > 0.75 * len(self.upper):
            self.few_rows = None
        else:
            self.few_rows = torch.cat([self.few_rows, rows.to(self.upper)])

    @property
    def trace(self) -> float:
        return float(self.upper.trace())

    def lower(self, count: float) -> Tensor:
        """Return the covariance on and below the diagonal, which is all that a decomposition reads."""
        return self.upper.T / count

    def covariance(self, count: float) -> Tensor:
        return self.upper.triu().add_(self.upper.triu(1).T).div_(count)

    def projected(self, basis: Tensor) -> Tensor:
        return basis.T @ self.covariance(1) @ basis

    def spectrum(self, count: float) -> Spectrum:
        if self.few_rows is not None:
            return Spectrum.of_rows(self.few_rows, count)
        return Spectrum.of_matrix(self.lower(count))


class SketchedScatter:
    """The leading singular directions of all rows seen, and their exact total variance.

    `factorᵀ factor` falls short of the true scatter by a positive semi-definite matrix whose trace is
    `trace - ‖factor‖²`. It is exact while the rows span at most `SKETCH_RANK` dimensions.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.factor = torch.zeros(0, width, dtype=torch.float32, device=device)
        self._trace = torch.zeros((), dtype=torch.float64, device=device)

    @property
    def trace(self) -> float:
        return float(self._trace)

    def add(self, rows: Tensor) -> None:
        self._trace += torch.linalg.vector_norm(rows, dim=1).double().square().sum()
        for block in rows.split(SKETCH_RANK):
            self._absorb(block)

    def merge(self, other: "Scatter") -> None:
        assert isinstance(other, SketchedScatter)
        self._trace += other.trace
        self._absorb(other.factor.to(self.factor.device))

    def _absorb(self, rows: Tensor) -> None:
        self.factor = torch.cat([self.factor, rows])
        if len(self.factor) > SKETCH_RANK:
            gram = DenseScatter(len(self.factor), rows.device)
            gram.add(self.factor.T)
            self.factor = gram.spectrum(1).vectors[:, :SKETCH_RANK].T.to(self.factor.dtype) @ self.factor

    def projected(self, basis: Tensor) -> Tensor:
        rows = self.factor.double() @ basis
        return rows.T @ rows

    def spectrum(self, count: float) -> Spectrum:
        return Spectrum.of_rows(self.factor, count)._replace(total=self.trace / count)


Scatter = DenseScatter | SketchedScatter


def new_scatter(width: int, device: torch.device) -> Scatter:
    return DenseScatter(width, device) if width <= MAX_DENSE_WIDTH else SketchedScatter(width, device)

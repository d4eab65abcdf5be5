"""Eigendecompositions of covariance matrices."""

from typing import NamedTuple

import torch
from torch import Tensor

NOISE_FLOOR = 1e-7  # eigenvalues below this share of the largest are float32 rounding


class Spectrum(NamedTuple):
    """The leading eigenpairs of a covariance, and its exact trace."""

    values: Tensor  # (r,), descending
    vectors: Tensor  # (p, r)
    total: float

    @classmethod
    def of_matrix(cls, matrix: Tensor) -> "Spectrum":
        values, vectors = torch.linalg.eigh(matrix)  # column-major, so the flip below moves whole vectors
        return cls(values.flip(0).clamp_min(0), vectors.T.flip(0).T, float(matrix.trace()))

    @classmethod
    def of_rows(cls, rows: Tensor, count: float) -> "Spectrum":
        """Decompose `rowsᵀ rows / count` through the smaller of the two Gram matrices."""
        rows = rows.double()
        if len(rows) >= rows.shape[1]:
            return cls.of_matrix(rows.T @ rows / count)
        values, vectors, total = cls.of_matrix(rows @ rows.T / count)
        rank = int((values > 1e-14 * total).sum())
        return cls(values[:rank], rows.T @ (vectors[:, :rank] / (values[:rank] * count).sqrt()), total)

    @property
    def rank(self) -> int:
        """The number of directions in which the rows vary."""
        return int((self.values > NOISE_FLOOR * self.values[:1]).sum())

    def rank_for(self, explained_variance: float) -> int:
        """Return the smallest rank that explains this share of the trace, or all eigenpairs if none does."""
        short = self.values.cumsum(0) < (explained_variance - 1e-12) * self.total
        return min(int(short.sum()) + 1, len(self.values)) if self.total else 0

    def tail_variance(self, rank: int) -> float:
        """Return the mean variance of the directions past `rank`, kept above rounding noise."""
        width = len(self.vectors)
        rest = self.total - float(self.values[:rank].sum())
        return max(rest / max(width - rank, 1), 1e-6 * self.total / width)

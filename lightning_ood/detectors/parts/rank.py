"""Choosing how many principal directions to keep."""

import warnings
from collections.abc import Mapping, Sequence
from typing import ClassVar

from ...statistics import Spectrum
from ..base import Detector, check_positive


class RankWarning(UserWarning):
    """The rank that was chosen makes a score less than it seems."""


class RankedDetector(Detector, abstract=True):
    """A detector on a principal subspace, whose rank is given as a number or by the variance that it explains."""

    default_explained_variance: ClassVar[float] = 0.995
    grid: ClassVar[Mapping[str, Sequence[float]]] = {"explained_variance": (0.9, 0.95, 0.99, 0.999)}

    def __init__(self, explained_variance: float | None = None, rank: int | None = None) -> None:
        super().__init__()
        if explained_variance is not None and rank is not None:
            raise ValueError("Give explained_variance or rank, not both.")
        if explained_variance is not None and not 0 < explained_variance <= 1:
            raise ValueError(f"explained_variance is a fraction in (0, 1] such as 0.99, not {explained_variance!r}.")
        if rank is not None and not isinstance(rank, int):
            raise TypeError(
                f"rank is a whole number, not {rank!r}. For a share of the variance use explained_variance."
            )
        check_positive(rank=rank)
        self.explained_variance, self.rank = explained_variance, rank

    def open_settings(self) -> list[str]:
        return [] if self.rank else super().open_settings()

    def choose_rank(self, spectrum: Spectrum) -> int:
        share = self.explained_variance or self.default_explained_variance
        available = len(spectrum.values)
        rank = min(self.rank or spectrum.rank_for(share), int((spectrum.values > 1e-14 * spectrum.total).sum()))
        explained = float(spectrum.values.sum()) / spectrum.total if spectrum.total else 1.0
        if rank == available and explained < 0.999999 and (self.rank > rank if self.rank else explained < share):
            warnings.warn(
                f"{self.name} is held to rank {rank}, which explains {explained:.1%} of the variance: a layer this "
                "wide is kept as a truncated SVD. Pool it to at most 4096 features for an exact result.",
                RankWarning,
                stacklevel=2,
            )
        return rank

    def warn_at_full_rank(self, rank: int, width: int) -> None:
        if rank == width:
            warnings.warn(
                f"{self.name} keeps all {width} dimensions, so its residual is only rounding noise and scores 0. "
                "Lower explained_variance or rank.",
                RankWarning,
                stacklevel=2,
            )

"""A subspace (PCA or kernel PCA, global or per class) composed with a score (residual, Gaussian or mixture).

Ndiour, Ahuja & Tickoo, "Out-Of-Distribution Detection With Subspace Techniques And Probabilistic Modeling Of
Features". Over classes, each takes the minimum.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..base.records import Storable
from ..statistics import FitError, LayerStatistics, Need
from ..statistics.layer import ClassRows
from .base import Detector, check_positive
from .parts.gaussians import Gaussians
from .parts.kernel import KernelProjection, KernelSpectrum, PreImageResidual, median_gamma
from .parts.linear import Projection, Residual
from .parts.mixture import fit_mixture
from .parts.rank import RankedDetector


class Likelihood(Storable, record="likelihood"):
    """The negative log-likelihood of a row's coordinates in a subspace."""

    def __init__(self, projection: Projection | KernelProjection, classes: Sequence[Sequence[ClassRows]]) -> None:
        super().__init__()
        self.projection, self.gaussians = projection, Gaussians(classes)

    @classmethod
    def of_samples(
        cls, projection: Projection | KernelProjection, statistics: LayerStatistics, max_components: int
    ) -> "Likelihood":
        samples = statistics.class_samples()
        return cls(projection, [fit_mixture(projection(rows)[0], max_components) for _, rows in samples])

    def forward(self, z: Tensor) -> Tensor:
        coordinates, left_out = self.projection(z)
        return self.gaussians(coordinates) + left_out


class SubspaceDetector(Detector, abstract=True):
    """Builds one model of all rows, or with `per_class` one of each class's sample."""

    per_class: bool

    def build(self, statistics: LayerStatistics, layer: LayerStatistics) -> nn.Module:
        """Return a module that scores rows. `statistics` is the whole `layer`, or one class of it."""
        raise NotImplementedError

    def fit(self, statistics: LayerStatistics) -> None:
        if not self.per_class:
            self.models = nn.ModuleList([self.build(statistics, statistics)])
            return
        self.models = nn.ModuleList()
        for label, rows in statistics.class_samples():
            if (rows == rows[0]).all():
                raise FitError(f"class {label} has no two different rows to span a subspace. Use per_class=False")
            self.models.append(self.build(statistics.of_rows(rows), statistics))

    def forward(self, z: Tensor) -> Tensor:
        return reduce(torch.minimum, [model(z) for model in self.models])


class PCAResidual(RankedDetector):
    """‖(z − μ) − VVᵀ(z − μ)‖, with V the leading eigenvectors of the covariance.

    Args:
        explained_variance: The share of the variance that the subspace keeps. By default 0.995.
        rank: The number of directions to keep, in place of `explained_variance`.
    """

    name = "pca_residual"

    def fit(self, statistics: LayerStatistics) -> None:
        spectrum, mean = statistics.moments.spectrum, statistics.moments.mean
        self.fitted_rank = self.choose_rank(spectrum)
        self.warn_at_full_rank(self.fitted_rank, statistics.width)
        self.residual = Residual(spectrum, self.fitted_rank, mean, mean)

    def forward(self, z: Tensor) -> Tensor:
        return self.residual(z)


class PCAGaussian(RankedDetector, SubspaceDetector):
    """−log N(Vᵀ(z − μ); class mean, class covariance). Per-class subspaces get a probabilistic-PCA tail.

    Args:
        explained_variance: The share of the variance that the subspace keeps. By default 0.995.
        rank: The number of directions to keep, in place of `explained_variance`.
        per_class: Whether each class gets a subspace of its own, which multiplies the cost by their number.
    """

    name = "pca_gaussian"
    needs = Need.MOMENTS | Need.CLASS_COVARIANCES

    def __init__(self, explained_variance: float | None = None, rank: int | None = None, per_class: bool = False):
        super().__init__(explained_variance, rank)
        self.per_class = per_class

    def project(self, statistics: LayerStatistics) -> Projection:
        spectrum = statistics.moments.spectrum
        if not spectrum.total > 0:
            raise FitError("its rows are all the same. Fit on more rows or another layer")
        return Projection(spectrum, self.choose_rank(spectrum), statistics.moments.mean, tail=self.per_class)

    def build(self, statistics: LayerStatistics, layer: LayerStatistics) -> nn.Module:
        projection = self.project(statistics)
        basis = projection.basis.T
        classes = [
            [ClassRows(size, (mean - projection.mean).float() @ basis, factor.float() @ basis)]
            for size, mean, factor in statistics.class_factors()
        ]
        return Likelihood(projection, classes)


class PCAMixture(PCAGaussian):
    """As `PCAGaussian`, with a Gaussian mixture per class.

    Args:
        explained_variance: The share of the variance that the subspace keeps. By default 0.995.
        rank: The number of directions to keep, in place of `explained_variance`.
        per_class: Whether each class gets a subspace of its own, which multiplies the cost by their number.
        max_components: The most components in a mixture. They are added for as long as the BIC falls.
    """

    name = "pca_mixture"
    needs = Need.MOMENTS | Need.CLASS_SAMPLE

    def __init__(
        self,
        explained_variance: float | None = None,
        rank: int | None = None,
        per_class: bool = False,
        max_components: int = 8,
    ) -> None:
        super().__init__(explained_variance, rank, per_class)
        check_positive(max_components=max_components)
        self.max_components = max_components

    def build(self, statistics: LayerStatistics, layer: LayerStatistics) -> nn.Module:
        return Likelihood.of_samples(self.project(statistics), statistics, self.max_components)


class KernelDetector(SubspaceDetector, abstract=True):
    """RBF kernel PCA of `rank` components (128), with γ = `gamma_scale` (1) over the median squared distance."""

    needs = Need.SAMPLE | Need.CLASS_SAMPLE
    keeps_rows = True
    grid: ClassVar[Mapping[str, Sequence[float]]] = {"rank": (16, 64, 256), "gamma_scale": (0.25, 1.0, 4.0)}

    def __init__(self, rank: int | None = None, gamma_scale: float | None = None, per_class: bool = False) -> None:
        super().__init__()
        check_positive(rank=rank, gamma_scale=gamma_scale)
        self.rank, self.gamma_scale, self.per_class = rank, gamma_scale, per_class

    def project(self, statistics: LayerStatistics, layer: LayerStatistics) -> KernelProjection:
        gamma = (self.gamma_scale or 1.0) * layer.shared("gamma", lambda: median_gamma(layer.sample))
        spectrum = statistics.shared(("kernel", gamma), lambda: KernelSpectrum.of_rows(statistics.sample, gamma))
        return KernelProjection(spectrum, self.rank or 128, statistics.sample)


class KPCAResidual(KernelDetector):
    """The distance from z to the pre-image of its kernel principal components.

    Args:
        rank: The number of kernel components. By default 128.
        gamma_scale: The RBF kernel's γ is this over the median squared distance between rows. By default 1.
        per_class: Whether each class gets a subspace of its own, which multiplies the cost by their number.
    """

    name = "kpca_residual"

    def build(self, statistics: LayerStatistics, layer: LayerStatistics) -> nn.Module:
        return PreImageResidual(self.project(statistics, layer), statistics.sample)


class KPCAGaussian(KernelDetector):
    """The negative log-likelihood of z's kernel principal components, with one Gaussian per class.

    Args:
        rank: The number of kernel components. By default 128.
        gamma_scale: The RBF kernel's γ is this over the median squared distance between rows. By default 1.
        per_class: Whether each class gets a subspace of its own, which multiplies the cost by their number.
    """

    name = "kpca_gaussian"
    max_components = 1

    def build(self, statistics: LayerStatistics, layer: LayerStatistics) -> nn.Module:
        return Likelihood.of_samples(self.project(statistics, layer), statistics, self.max_components)


class KPCAMixture(KPCAGaussian):
    """As `KPCAGaussian`, with a Gaussian mixture per class.

    Args:
        rank: The number of kernel components. By default 128.
        gamma_scale: The RBF kernel's γ is this over the median squared distance between rows. By default 1.
        per_class: Whether each class gets a subspace of its own, which multiplies the cost by their number.
        max_components: The most components in a mixture. They are added for as long as the BIC falls.
    """

    name = "kpca_mixture"

    def __init__(
        self,
        rank: int | None = None,
        gamma_scale: float | None = None,
        per_class: bool = False,
        max_components: int = 8,
    ) -> None:
        super().__init__(rank, gamma_scale, per_class)
        check_positive(max_components=max_components)
        self.max_components = max_components

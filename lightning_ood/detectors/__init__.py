"""The detection methods. Each can be given by its name, or as an instance with other settings."""

from ..statistics import LayerStatistics, Need
from .base import Detector
from .class_pca_residual import ClassPCAResidual
from .deep_mahalanobis import DeepMahalanobis
from .dime import DIME, DWithin
from .fdbd import FDBD
from .knn import KNN
from .logits import GEN, Energy, MaxSoftmax
from .mahalanobis import ClassMahalanobis, Mahalanobis, NormalizedMahalanobis
from .mc_dropout import MCDropout
from .regularized_mahalanobis import RegularizedMahalanobis
from .relative_mahalanobis import RelativeMahalanobis
from .subspace import KPCAGaussian, KPCAMixture, KPCAResidual, PCAGaussian, PCAMixture, PCAResidual
from .vim import ViM

__all__ = [
    "DIME",
    "FDBD",
    "GEN",
    "KNN",
    "ClassMahalanobis",
    "ClassPCAResidual",
    "DWithin",
    "DeepMahalanobis",
    "Detector",
    "Energy",
    "KPCAGaussian",
    "KPCAMixture",
    "KPCAResidual",
    "LayerStatistics",
    "MCDropout",
    "Mahalanobis",
    "MaxSoftmax",
    "Need",
    "NormalizedMahalanobis",
    "PCAGaussian",
    "PCAMixture",
    "PCAResidual",
    "RegularizedMahalanobis",
    "RelativeMahalanobis",
    "ViM",
]

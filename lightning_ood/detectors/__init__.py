"""The detection methods. Each can be given by its name, or as an instance with other settings."""

from ..statistics import LayerStatistics, Need
from .base import Detector
from .class_pca_residual import ClassPCAResidual
from .deep_mahalanobis import DeepMahalanobis
from .dime import DIME, DWithin
from .fdbd import FDBD
from .knn import KNN
from .logits import GEN, Energy, MaxLogit, MaxSoftmax
from .mahalanobis import ClassMahalanobis, Mahalanobis, NormalizedMahalanobis
from .mc_dropout import MCDropout
from .regularized_mahalanobis import RegularizedMahalanobis
from .relative_mahalanobis import RelativeMahalanobis
from .shaping import ASH, SCALE, ReAct
from .subspace import KPCAGaussian, KPCAMixture, KPCAResidual, PCAGaussian, PCAMixture, PCAResidual
from .vim import ViM

__all__ = [
    "ASH",
    "DIME",
    "FDBD",
    "GEN",
    "KNN",
    "SCALE",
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
    "MaxLogit",
    "MaxSoftmax",
    "Need",
    "NormalizedMahalanobis",
    "PCAGaussian",
    "PCAMixture",
    "PCAResidual",
    "ReAct",
    "RegularizedMahalanobis",
    "RelativeMahalanobis",
    "ViM",
]

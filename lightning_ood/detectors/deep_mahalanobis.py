"""The class Mahalanobis distance after the input takes a step x − ε sign(∇ₓ distance²).

Lee, Lee, Lee & Shin, "A Simple Unified Framework for Detecting Out-of-Distribution Samples and Adversarial Attacks".
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor

from ..statistics import LayerStatistics, Need
from .base import Model
from .mahalanobis import ClassMahalanobis

DEFAULT_EPSILON = 1e-3


class DeepMahalanobis(ClassMahalanobis):
    """`ClassMahalanobis`, after the input has taken a step against the sign of that distance's gradient.

    Args:
        epsilon: The size of the step, in the input's units or those of its token embeddings. By default 0.001.
        shrinkage: That share of the mean variance is added to the covariance's diagonal.
    """

    needs = ClassMahalanobis.needs | Need.GRADIENT
    grid: ClassVar[Mapping[str, Sequence[float]]] = {"epsilon": (0.0, 5e-4, 1e-3, 1.4e-3, 2e-3, 5e-3, 1e-2)}

    def __init__(self, epsilon: float | None = None, shrinkage: float = 0.0) -> None:
        super().__init__(shrinkage)
        if epsilon is not None and not epsilon >= 0:
            raise ValueError(f"epsilon must be 0 or more, not {epsilon!r}.")
        self.epsilon = epsilon

    def fit(self, statistics: LayerStatistics) -> None:
        super().fit(statistics)
        self.step = DEFAULT_EPSILON if self.epsilon is None else self.epsilon

    def observe(self, model: Model, layer: str) -> Tensor:
        return model.perturbed(layer, lambda z: self(z).square(), self.step)

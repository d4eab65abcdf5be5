"""The entropy of the mean softmax over several passes with dropout on.

Gal & Ghahramani, "Dropout as a Bayesian Approximation: Representing Model Uncertainty in Deep Learning".
"""

import torch
from torch import Tensor

from ..statistics import Need
from .base import Detector, Model, check_positive


class MCDropout(Detector):
    """The entropy of the mean softmax over passes with dropout on.

    Each pass drops the same units for every row, so a score does not depend on its batch.

    Args:
        passes: How often the model is run for each batch.
    """

    name = "mc_dropout"
    needs = Need.LOGITS | Need.DROPOUT

    def __init__(self, passes: int = 30) -> None:
        super().__init__()
        check_positive(passes=passes)
        self.passes = passes

    def observe(self, model: Model, layer: str) -> Tensor:
        total = model.with_dropout(0).softmax(-1)
        for seed in range(1, self.passes):
            total += model.with_dropout(seed).softmax(-1)
        return total / self.passes

    def forward(self, z: Tensor) -> Tensor:
        return torch.special.entr(z).sum(1)

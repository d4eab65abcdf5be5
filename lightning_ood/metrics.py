"""AUROC, AUPR and FPR95 as a torchmetrics Metric."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from .scoring.separation import ascending, separation


class OODMetrics(Metric):
    """Takes scores of any scale, higher meaning more OOD, and whether each row is OOD (the positive class).

    `BinaryAUROC` passes scores outside [0, 1] through a sigmoid, which makes large distances tie. This does not.

    >>> metric = OODMetrics()
    >>> metric.update(torch.tensor([1e6, 2e6, 3e6, 4e6]), torch.tensor([False, True, False, True]))
    >>> float(metric.compute()["auroc"])
    0.75

    Args:
        **kwargs: Those of any torchmetrics `Metric`.
    """

    is_differentiable = False
    full_state_update = False
    scores: list[Tensor]
    is_ood: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("scores", [], dist_reduce_fx="cat")
        self.add_state("is_ood", [], dist_reduce_fx="cat")

    def update(self, scores: Tensor, is_ood: Tensor) -> None:
        """Add rows. The two tensors have one shape."""
        if scores.shape != is_ood.shape:
            raise ValueError(f"scores has shape {tuple(scores.shape)}, and is_ood {tuple(is_ood.shape)}.")
        self.scores.append(scores.detach().flatten())
        self.is_ood.append(is_ood.flatten().to(scores.dtype))  # an empty rank is gathered as floats

    def compute(self) -> dict[str, Tensor]:
        """Return `auroc`, `aupr` and `fpr95`."""
        scores, is_ood = dim_zero_cat(self.scores), dim_zero_cat(self.is_ood) != 0
        values = separation(ascending(scores[~is_ood]), ascending(scores[is_ood]))
        return {name: torch.tensor(value, device=scores.device) for name, value in values.items()}

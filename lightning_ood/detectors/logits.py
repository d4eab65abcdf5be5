"""Scores of the logits alone."""

import torch
from torch import Tensor

from ..statistics import Need
from .base import Detector, check_positive


class MaxSoftmax(Detector):
    """log((1 − p) / p) of the largest softmax probability p: it ranks as −p does, and confident rows do not tie.

    Hendrycks & Gimpel, "A Baseline for Detecting Misclassified and Out-of-Distribution Examples in Neural Networks".
    """

    needs = Need.LOGITS

    def forward(self, z: Tensor) -> Tensor:
        largest, predicted = z.max(1, keepdim=True)
        return (z - largest).scatter(1, predicted, -torch.inf).logsumexp(1)


class MaxLogit(Detector):
    """−max(logits). Hendrycks et al., "Scaling Out-of-Distribution Detection for Real-World Settings"."""

    needs = Need.LOGITS

    def forward(self, z: Tensor) -> Tensor:
        return -z.amax(1)


class Energy(Detector):
    """−logsumexp(logits). Liu, Wang, Owens & Li, "Energy-based Out-of-distribution Detection"."""

    needs = Need.LOGITS

    def forward(self, z: Tensor) -> Tensor:
        return -z.logsumexp(1)


class GEN(Detector):
    """Σ (p (1 − p))^γ over the softmax probabilities.

    Liu, Lochman & Zach, "GEN: Pushing the Limits of Softmax-Based Out-of-Distribution Detection".

    Args:
        gamma: The exponent γ. The smaller it is, the more the unlikely classes count.
    """

    needs = Need.LOGITS

    def __init__(self, gamma: float = 0.1) -> None:
        super().__init__()
        check_positive(gamma=gamma)
        self.gamma = gamma

    def forward(self, z: Tensor) -> Tensor:
        log_p = z.log_softmax(1)
        top, predicted = log_p.max(1, keepdim=True)
        # 1 − p of the predicted class cancels in float32, so it is taken as the sum of the others.
        others = log_p.scatter(1, predicted, -torch.inf)
        runner_up = others.amax(1, keepdim=True)
        log_rest = runner_up + (others - runner_up).exp().sum(1, keepdim=True).log()
        terms = (others + (1 - others.exp()).log()).scatter(1, predicted, top + log_rest)
        return (self.gamma * terms).exp().sum(1)

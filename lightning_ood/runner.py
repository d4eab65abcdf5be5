"""One batch through model, capture and scorer, with the extra passes that some detectors need."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .bank import Scores
from .capture.batches import cloned
from .capture.hooks import Capture, Embeddings
from .detectors.base import LOGITS_LAYER, RERUNS
from .precision import full_precision
from .scorer import OODScorer
from .statistics import Need

Step = Callable[[Any], Any]


class Reruns:
    """Runs the model again on one batch, for `mc_dropout` and `deep_mahalanobis`."""

    def __init__(self, capture: Capture, step: Step, batch: Any) -> None:
        self.capture, self.step, self.batch = capture, step, batch

    def _embed(self, **interference: Any) -> dict[str, Tensor]:
        return self.capture.embed(self.step, cloned(self.batch), **interference).features

    def with_dropout(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        plan = self.capture.plan
        sequences = plan.mask is not None or any(tap.batch_axis for tap in plan.taps)

        def dropout(module: Any, x: Tensor) -> Tensor:
            shape = list(x.shape[1:])
            if not isinstance(module, nn.Dropout):
                shape[1:] = [1] * (len(shape) - 1)  # whole channels
            elif sequences:
                shape = shape[-1:]  # the same at every position, so that padding has no say
            kept = torch.rand(shape, generator=generator, dtype=torch.float32) >= module.p
            return x * (kept.to(x.device, non_blocking=True) / (1 - module.p)).to(x.dtype)

        with torch.no_grad():
            return self._embed(dropout=dropout)[LOGITS_LAYER]

    def perturbed(self, layer: str, objective: Callable[[Tensor], Tensor], epsilon: float) -> Tensor:
        direction = self.gradient(layer, objective).sign()
        with torch.no_grad():
            return self._embed(nudge=lambda x: x - epsilon * direction)[layer]

    def gradient(self, layer: str, objective: Callable[[Tensor], Tensor]) -> Tensor:
        inputs = []

        def track(x: Tensor) -> Tensor:
            torch.set_grad_enabled(True)  # the step may be decorated with no_grad
            inputs.append(x.detach().clone().requires_grad_())
            return inputs[-1].clone()

        recurrent = any(isinstance(module, nn.RNNBase) for module in self.capture.model.modules())
        # cuDNN differentiates recurrent layers in training mode only.
        cudnn = torch.backends.cudnn.flags(enabled=False) if recurrent else torch.enable_grad()
        with torch.inference_mode(False), torch.enable_grad(), cudnn:
            z = self._embed(nudge=track)[layer]
            if not inputs or not z.requires_grad:
                raise ValueError(
                    f"deep_mahalanobis needs the gradient of layer {layer!r} with respect to the input, and the model "
                    "does not give one (is part of it under no_grad, or detached?). Use class_mahalanobis."
                )
            with full_precision(z.device):
                total = objective(z.flatten(0, -2)).sum()
            return torch.autograd.grad(total, inputs[0])[0]


class Runner:
    """Scores batches while its hooks are attached, which `with` does for a block."""

    def __init__(self, capture: Capture, scorer: OODScorer) -> None:
        self.capture, self.scorer = capture, scorer
        self.reruns = bool(scorer.needs & RERUNS)

    def __enter__(self) -> "Runner":
        self.capture.attach(dropouts=Need.DROPOUT in self.scorer.needs)
        return self

    def __exit__(self, *_: object) -> None:
        self.capture.detach()

    def score(self, step: Step, batch: Any, embeddings: Embeddings | None = None) -> Scores:
        """Score a batch, running the step as far as the last watched layer unless its embeddings are given."""
        if embeddings is None:
            embeddings = self.capture.embed(step, cloned(batch) if self.reruns else batch)
        return self.scorer.measure(*embeddings, Reruns(self.capture, step, batch) if self.reruns else None)

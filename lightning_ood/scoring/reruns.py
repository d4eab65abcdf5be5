"""Running the model again on one batch, for the detectors that need to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..base.precision import full_precision
from ..base.transfers import to_device
from ..capture.batches import cloned
from ..capture.extractor import FeatureExtractor
from ..capture.trace import Step
from ..detectors.base import LOGITS_LAYER


class Reruns:
    """Runs the model again on one batch, for `mc_dropout` and `deep_mahalanobis`."""

    def __init__(self, extractor: FeatureExtractor, step: Step, batch: Any) -> None:
        self.extractor, self.step, self.batch = extractor, step, batch

    def _embed(self, **interference: Any) -> dict[str, Tensor]:
        return self.extractor.embed(self.step, cloned(self.batch), **interference).features

    def with_dropout(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        plan = self.extractor.plan
        sequences = plan.mask is not None or any(tap.batch_axis for tap in plan.taps)

        def dropout(module: Any, x: Tensor) -> Tensor:
            shape = list(x.shape[1:])
            if not isinstance(module, nn.Dropout):
                shape[1:] = [1] * (len(shape) - 1)  # whole channels
            elif sequences:
                shape = shape[-1:]  # the same at every position, so that padding has no say
            kept = torch.rand(shape, generator=generator, dtype=torch.float32) >= module.p
            return x * (to_device(kept, x.device) / (1 - module.p)).to(x.dtype)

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

        recurrent = any(isinstance(module, nn.RNNBase) for module in self.extractor.model.modules())
        # cuDNN differentiates recurrent layers in training mode only.
        with torch.inference_mode(False), torch.enable_grad(), _without_cudnn() if recurrent else nullcontext():
            z = self._embed(nudge=track)[layer]
            if not inputs or not z.requires_grad:
                raise ValueError(
                    f"deep_mahalanobis needs the gradient of layer {layer!r} with respect to the input, and the model "
                    "does not give one (is part of it under no_grad, or detached?). Use class_mahalanobis."
                )
            with full_precision(z.device):
                total = objective(z.flatten(0, -2)).sum()
            return torch.autograd.grad(total, inputs[0])[0]


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Not `cudnn.flags`, which also rewrites the TF32 settings, and raises once those were set by their new names."""
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled

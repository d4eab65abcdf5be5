"""Running the model again on one batch, for the detectors that need to."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from ..base.precision import full_precision
from ..base.transfers import to_device
from ..capture.batches import cloned
from ..capture.extractor import FeatureExtractor
from ..capture.trace import Step
from ..detectors.base import LOGITS_LAYER

_switching = threading.RLock()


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

        with _differentiable(self.extractor.model):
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
def _differentiable(model: nn.Module) -> Iterator[None]:
    """Let the gradient reach the input. Two of the switches are global, so threads take turns."""
    with _switching, torch.inference_mode(False), torch.enable_grad(), ExitStack() as undo:
        # Reentrant activation checkpointing hides the layers inside it from autograd.
        undo.enter_context(patch.object(CheckpointFunction, "apply", lambda function, _, *inputs: function(*inputs)))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            # cuDNN differentiates these in training mode only. Not `cudnn.flags`, which rewrites the TF32 settings too.
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield

"""Padding a batch anew: on the other side, or to another length."""

from typing import Any

import torch
from torch import Tensor

from .batches import replaced
from .plan import MaskSource


def padded_ends(mask: Tensor) -> tuple[bool, bool]:
    """Return whether any row is padded on the left, and whether any is on the right."""
    left, right = (~mask[:, :: max(mask.shape[1] - 1, 1)][:, [0, -1]] & mask.any(1, keepdim=True)).any(0).tolist()
    return left, right


def repadded(batch: Any, mask: Tensor, source: MaskSource, left: bool, length: int) -> tuple[Any, Tensor]:
    """Return the batch with its rows padded or cut to `length`, and each old position's new place (B, T)."""
    lengths = mask.sum(1, keepdim=True)
    starts = (length - lengths).clamp_min(0) * left
    ranks = torch.arange(length, device=mask.device) - starts
    real = (ranks >= 0) & (ranks < lengths)
    origins = (~mask).int().argsort(dim=1, stable=True).gather(1, ranks.clamp(0, mask.shape[1] - 1))

    def change(x: Tensor) -> Tensor:
        axis = source.axis if x.ndim > source.axis else 1
        if x.ndim < 2 or (x.shape[0], x.shape[axis]) != mask.shape:
            return x.clone()
        x = x.transpose(1, axis)
        padding = x[~mask.to(x.device)]
        filler = padding[0] if len(padding) else x.new_tensor(source.inverted or source.value)
        moved = x[torch.arange(len(x), device=x.device)[:, None], origins.to(x.device)]
        return moved.where(real.to(x.device).view(*real.shape, *[1] * (x.ndim - 2)), filler).transpose(1, axis)

    return replaced(batch, change), (starts + mask.cumsum(1) - 1).clamp(0, length - 1)

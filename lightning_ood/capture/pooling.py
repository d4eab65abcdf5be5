"""From an activation to one vector per sample. Padding never counts."""

from collections.abc import Callable

import torch
from torch import Tensor

LAYOUT_CELLS = 4  # along each side
_CACHED_VALUES = 2**20

# Each reduction takes x (B, C, positions) and a mask (B, 1, positions) or None, and returns float32 (B, width).


def _mean(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x.mean(2, dtype=torch.float32)
    return x.where(mask, 0).sum(2, dtype=torch.float32) / mask.sum(2)


def _max(x: Tensor, mask: Tensor | None) -> Tensor:
    return (x if mask is None else x.where(mask, -torch.inf)).amax(2).float()


def _mean_std(x: Tensor, mask: Tensor | None) -> Tensor:
    mean = _mean(x, mask)
    centred = x - mean[..., None]
    if mask is None:
        deviation = torch.linalg.vector_norm(centred, dim=2) / x.shape[2] ** 0.5
    else:
        deviation = torch.linalg.vector_norm(centred.where(mask, 0), dim=2) / mask.sum(2).float().sqrt()
    return torch.cat([mean, deviation.float()], dim=1)


def _cls(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x[:, :, 0].to(torch.float32, copy=True)
    first = mask.to(torch.int32).argmax(2, keepdim=True)  # padding may be on the left
    return x.gather(2, first.expand(-1, x.shape[1], 1))[:, :, 0].float()


def _layout(x: Tensor, channel_axis: int) -> Tensor:
    """Return the log of how active a feature map is in each cell of a coarse grid, which channel means do not show."""
    activity = x.abs().mean(channel_axis, dtype=torch.float32)  # (B, H, W)
    for _ in range(2):
        # Not adaptive pooling, which exports only for sizes that the grid divides.
        size = activity.shape[2]
        cell = torch.arange(size, device=x.device) * LAYOUT_CELLS // size
        members = (cell == torch.arange(LAYOUT_CELLS, device=x.device)[:, None]).float()
        activity = ((activity[:, :, None] * members).sum(3) / members.sum(1)).mT
    cells = activity.flatten(1)
    return (cells + 0.01 * cells.mean(1, keepdim=True)).clamp_min(1e-30).log()


REDUCTIONS: dict[str, Callable[[Tensor, Tensor | None], Tensor]] = {
    "mean": _mean,
    "max": _max,
    "mean_std": _mean_std,
    "cls": _cls,
}
POOLINGS = (*REDUCTIONS, "flatten", "token")


def pool(x: Tensor, pooling: str, channel_axis: int, mask: Tensor | None) -> Tensor:
    """Pool x (B, ...) into new memory, which a later in-place ReLU cannot overwrite."""
    if x.ndim == 2:
        return x.to(torch.float32, copy=True)
    if pooling in ("mean_std", "layout") and x.is_cpu and not torch.compiler.is_compiling():
        # Both make a temporary as large as x. A few rows at a time it stays in the cache, which is 7 times faster.
        rows = max(1, _CACHED_VALUES // x.shape[1:].numel())
        if rows < len(x):
            masks = [None] * len(x) if mask is None else mask.split(rows)
            return torch.cat(
                [pool(part, pooling, channel_axis, real) for part, real in zip(x.split(rows), masks, strict=False)]
            )
    if pooling == "layout":
        return _layout(x, channel_axis)
    if pooling == "flatten":
        if mask is not None:
            x = x.where(mask.unsqueeze(channel_axis), 0)
        return x.to(torch.float32, copy=True).flatten(1)
    x = x.movedim(channel_axis, 1).flatten(2)
    if pooling == "token":
        return x.mT.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return REDUCTIONS[pooling](x, None if mask is None else mask[:, None])

"""From an activation to one vector per sample. Padding never counts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..base.precision import full_precision
from .plan import Tap

LAYOUT_CELLS = 4  # along each side
LAYOUT_FLOOR = 0.01  # of the mean cell, added to each before the log
_CACHED_VALUES = 2**20

# Each reduction takes x (B, C, positions) and a mask (B, 1, positions) or None, and returns float32 (B, width).


def _mean(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x.mean(2, dtype=torch.float32)
    return x.where(mask, 0).sum(2, dtype=torch.float32) / mask.sum(2)


def _max(x: Tensor, mask: Tensor | None) -> Tensor:
    return (x if mask is None else x.where(mask, -torch.inf)).amax(2).float()


def _mean_std(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None and not x.is_cpu:  # one launch; on a CPU this kernel is several times slower than the below
        return torch.cat(torch.std_mean(x.float(), 2, correction=0)[::-1], dim=1)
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


def _cell_averages(
    channels: int, height: int, width: int, device: torch.device, cells: int, floor: float
) -> tuple[Tensor, Tensor]:
    """Return the matrices that average over a grid's rows (cells, H), and then over its columns (cells W, cells²)."""

    def averages(size: int) -> Tensor:  # not adaptive pooling, which exports only for sizes that the grid divides
        cell = torch.arange(size, device=device) * cells // size
        members = (cell == torch.arange(cells, device=device)[:, None]).float()
        return members / members.sum(1, keepdim=True)

    with torch.inference_mode(False) if not torch.compiler.is_compiling() else nullcontext():
        identity = torch.eye(cells, dtype=torch.float32, device=device)
        columns = (identity[:, None, :, None] * averages(width).T[None, :, None, :]).flatten(2).flatten(0, 1)
        return averages(height) / channels, columns + floor * columns.mean(1, keepdim=True)


_known_cell_averages = lru_cache(64)(_cell_averages)


def _layout(x: Tensor, channel_axis: int, constants: Mapping[str, Any]) -> Tensor:
    """Return the log of how active a feature map is in each cell of a coarse grid, which channel means do not show."""
    activity = x.abs().sum(channel_axis, dtype=torch.float32)  # (B, H, W)
    averages: Any = _cell_averages if torch.compiler.is_compiling() else _known_cell_averages
    rows, columns = averages(x.shape[channel_axis], *activity.shape[1:], x.device, **constants)
    with full_precision(x.device):
        return (torch.bmm(rows.expand(x.shape[0], -1, -1), activity).flatten(1) @ columns).clamp_min(1e-30).log()


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (B, C, *S) linearly."""
    if list(maps.shape[2:]) == list(size):
        return maps
    return functional.interpolate(maps, list(size), mode=("linear", "bilinear", "trilinear")[len(size) - 1])


def average_pool(maps: Tensor, *arguments: Any) -> Tensor:
    return (functional.avg_pool2d if maps.ndim == 4 else functional.avg_pool3d)(maps, *arguments)


def on_grid(x: Tensor, tap: Tap, grid: Sequence[int] | None) -> Tensor:
    """Return a feature map as (B, *grid, p). The first layer of a call sets the grid, by its stride."""
    x, stride = x.movedim(tap.channel_axis, 1), tap.constants["stride"]
    if tap.constants.get("log_sum"):  # the logits' energy, which does not survive averaging them
        x = two_sided(x.float(), 1).logsumexp(1, keepdim=True)
    if grid is not None:
        stride = [max(1, int(side // cells)) for side, cells in zip(x.shape[2:], grid, strict=True)]
    x = average_pool(x, stride, stride, 0, grid is None).float()
    x = x if grid is None else resized(x, grid)
    if tap.constants.get("centred"):  # a patch stands out from its own image, whatever that image's light
        x = x - x.mean(list(range(2, x.ndim)), keepdim=True)
    return x.movedim(1, -1).contiguous()


def two_sided(logits: Tensor, axis: int = -1) -> Tensor:
    """Turn one logit into those of "no" and "yes", which makes its model a classifier like any other."""
    return torch.cat([-logits, logits], axis) / 2 if logits.shape[axis] == 1 else logits


REDUCTIONS: dict[str, Callable[[Tensor, Tensor | None], Tensor]] = {
    "mean": _mean,
    "max": _max,
    "mean_std": _mean_std,
    "cls": _cls,
}
POOLINGS = (*REDUCTIONS, "flatten", "token")


def pool(x: Tensor, tap: Tap, mask: Tensor | None) -> Tensor:
    """Pool x (B, ...) into new memory, which a later in-place ReLU cannot overwrite."""
    pooling, channel_axis = tap.pooling, tap.channel_axis
    if x.ndim == 2:
        return x.clone() if x.dtype == torch.float32 else x.float()
    if pooling in ("mean_std", "layout") and x.is_cpu and not torch.compiler.is_compiling():
        # Both make a temporary as large as x. A few rows at a time it stays in the cache, which is 7 times faster.
        rows = max(1, _CACHED_VALUES // x.shape[1:].numel())
        if rows < len(x):
            masks = [None] * len(x) if mask is None else mask.split(rows)
            return torch.cat([pool(part, tap, real) for part, real in zip(x.split(rows), masks, strict=False)])
    if pooling == "layout":
        return _layout(x, channel_axis, tap.constants)
    if pooling == "flatten":
        if mask is not None:
            x = x.where(mask.unsqueeze(channel_axis), 0)
        return x.to(torch.float32, copy=True).flatten(1)
    x = x.movedim(channel_axis, 1).flatten(2)
    if pooling == "token":
        return x.mT.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return REDUCTIONS[pooling](x, None if mask is None else mask[:, None])

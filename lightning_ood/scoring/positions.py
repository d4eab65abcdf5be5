"""Layers that are scored position by position: tokens (B, T, p) or pixels (B, *S, p), with a mask (B, *S)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..capture.pooling import average_pool
from ..statistics.sample import hash_keys

PIXELS_PER_ROW = 256  # neighbouring pixels say much the same, so a sample of each image is fitted and calibrated on
_POSITIONS_PER_ROW = 2**24  # spaces out the indices of positions


def are_pixels(positions: Tensor) -> bool:
    return positions.ndim > 3


def real_positions(positions: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mask (B, *S) of positions (B, *S, p). Without padding, all are real."""
    if mask is None or are_pixels(positions):
        return torch.ones_like(positions[..., 0], dtype=torch.bool)
    return mask.to(positions.device, torch.bool)


def row_scores(scores: Tensor, mask: Tensor) -> Tensor:
    """Return a score per row (B, K): the mean over its tokens, or its worst pixel's, which a small object can raise."""
    if are_pixels(scores):
        return scores.flatten(1, -2).amax(1)
    return scores.where(mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)


def smoothed(maps: Tensor, radius: Sequence[int], zeros_outside: bool = False) -> Tensor:
    """Average maps (B, *S) over a box around each pixel."""
    window, padded = [2 * one + 1 for one in radius], [one for one in reversed(radius) for _ in range(2)]
    # Padded by hand: in 3-D torch refuses a window that is larger than the map.
    return average_pool(pad(maps[:, None], padded, "constant" if zeros_outside else "replicate"), window, 1)[:, 0]


def sampled_pixels(indices: Tensor, size: Sequence[int]) -> Tensor:
    """Return, for each row, the places (B, n) of some pixels, which its data set index alone decides."""
    total = torch.Size(size).numel()
    count = min(total, PIXELS_PER_ROW)
    starts = torch.arange(count + 1) * total // count
    keys = hash_keys(position_indices(indices, torch.ones(len(indices), count, dtype=torch.bool)), seed=3)
    return starts[:-1] + keys.view(len(indices), count) % starts.diff()


def position_indices(indices: Tensor, mask: Tensor) -> Tensor:
    """Return a distinct index for each real position, whatever the padding."""
    return (indices[:, None] * _POSITIONS_PER_ROW + mask.cumsum(1))[mask]


def at_places(values: Tensor, places: Tensor) -> Tensor:
    """Return the values (B, n, p) that (B, *S, p) has at flat places (B, n)."""
    return values.flatten(1, -2).gather(1, places[..., None].expand(-1, -1, values.shape[-1]))


def labels_at(labels: Tensor, size: Sequence[int]) -> Tensor:
    """Return a label (B, *size) for each position: the row's, or the nearest one of a map."""
    if labels.ndim == 1:
        return labels.view(-1, *[1] * len(size)).expand(-1, *size)
    if len(size) == 1:
        return labels[:, : size[0]]  # packed sequences end with their longest row
    for axis, length in enumerate(size, start=1):
        nearest = (2 * torch.arange(length, device=labels.device) + 1) * labels.shape[axis] // (2 * length)
        labels = labels.index_select(axis, nearest)
    return labels

"""Made-up outliers: plain tensor operations on what enters a network, with a row per sample on the first axis."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

SHORTEST_AXIS = 8  # along which values are taken to have an order, as an image's channels have not


def _ordered_axes(x: Tensor) -> list[int]:
    longest = sorted(range(1, x.ndim), key=lambda axis: (-x.shape[axis], -axis))[:2]
    return [axis for axis in longest if x.shape[axis] >= SHORTEST_AXIS and x.ndim > 2]


def kinds_for(x: Tensor, is_sequence: bool) -> list[str]:
    """Name the kinds of outlier that can be made of such input. Tokens and padded sequences are only spliced."""
    axes = [] if is_sequence else _ordered_axes(x)
    square = len(axes) == 2 and x.shape[axes[0]] <= 2 * x.shape[axes[1]]
    return ["spliced", "transposed" if square else "rolled", "blurred"] if axes else ["spliced"]


def spliced_sequences(x: Tensor, partners: Tensor, mask: Tensor | None, axis: int) -> Tensor:
    """Return each row with the first half of its real positions taken from its partner."""
    x = x.movedim(axis, 1)
    real = torch.ones_like(x[:, :, 0], dtype=torch.bool) if mask is None else mask
    both = real & real[partners]
    taken = both & (2 * both.cumsum(1) <= both.sum(1, keepdim=True) + 1)
    return x[partners].where(taken[..., None], x).movedim(1, axis)


def made_up(kind: str, x: Tensor, partners: Tensor) -> Tensor:
    """Return an outlier for each row. The two rows of a pair are changed along different axes."""
    axes = _ordered_axes(x) or [max(range(1, x.ndim), key=lambda axis: x.shape[axis])]
    if kind == "blurred":
        for axis in 2 * axes:
            moved, radius = x.movedim(axis, -1), min(max(1, round(x.shape[axis] / 32)), 8)
            smooth = avg_pool1d(moved.reshape(-1, 1, x.shape[axis]).float(), 2 * radius + 1, 1, radius, False, False)
            x = smooth.to(x.dtype).view(moved.shape).movedim(-1, axis)
        return x.contiguous()
    if kind == "transposed":
        turned = x.transpose(axes[0], axes[-1])
        for axis in axes:  # back to the input's shape, where that is no square
            nearest = torch.arange(x.shape[axis], device=x.device) * turned.shape[axis] // x.shape[axis]
            turned = turned.index_select(axis, nearest)
        return turned

    def along(axis: int) -> Tensor:
        side = x.shape[axis]
        if kind == "rolled":
            return x.roll(side // 3, axis)
        return torch.cat([x.narrow(axis, 0, side // 2), x[partners].narrow(axis, side // 2, side - side // 2)], axis)

    is_first = partners > torch.arange(len(x), device=x.device)
    return along(axes[0]).where(is_first.view(-1, *[1] * (x.ndim - 1)), along(axes[-1]))

"""The layers that are watched pixel by pixel: for a model with a label per pixel, and for heat maps."""

import math
from dataclasses import replace

from .layers import make_tap
from .network import Network
from .plan import Tap
from .stages import optional_tap

PIXELS, ATTRIBUTION = ":pixels", ":attribution"  # end the names of these views of a layer


def _size(tap: Tap) -> list[int]:
    return [side for axis, side in enumerate(tap.shape) if axis not in (0, tap.channel_axis)]


def pixel_taps(network: Network, axes: int) -> list[Tap]:
    """Return the input, the ends of the first two resolutions and the head's input, on one coarse grid.

    The two in the middle are also pooled over the image, to notice a change of it all, such as blur.
    """
    assert network.head.input
    before = [call for call in network.calls if call.output and not call.output.lineage & ~network.head.input.lineage]
    first = next((call for call in before if call.bit), network.head)
    levels: list[Tap] = []
    for call in sorted((call for call in before if call.depth), key=lambda call: call.output.time):  # type: ignore[union-attr]
        # Outside any block that goes on at a finer or wider level, and not the pooling that ends a level.
        tap = optional_tap(network, call, "output")
        if tap and len(tap.shape) == axes + 2 and min(_size(tap)) > 1:
            if levels and _size(tap) == _size(levels[-1]):
                levels[-1] = tap
            elif len(levels) == 2:
                break
            else:
                levels.append(tap)
    ends = [optional_tap(network, first, "input"), *levels, make_tap(network, network.head, "input", None)]
    maps = {tap.name: tap for tap in ends if tap and len(tap.shape) == axes + 2}
    stride = [min(4, max(1, side // 16)) for side in _size(next(iter(maps.values())))]
    pixels = [
        replace(tap, name=name + PIXELS, pooling="pixel", constants={"stride": stride}) for name, tap in maps.items()
    ]
    return [*levels, *pixels]


def smoothing_radius(tap: Tap, size: list[int]) -> list[int]:
    """Return, in cells of a grid of this size, how far distances are averaged: an object covers several."""
    parts = 32 if tap.name.endswith(PIXELS) else 7 if tap.name.endswith(ATTRIBUTION) and len(size) > 1 else 0
    return [math.ceil(side / parts) for side in size] if parts else []


def attribution_tap(network: Network, taps: list[Tap]) -> Tap | None:
    """Return a view of an early layer that keeps its positions, or None if the input is flat, and its own view."""
    first = next((call for call in network.calls if call.bit and call.input and call.input.origins), network.head)
    assert first.input
    rank = len(first.input.shape) + (not first.input.floating)
    tap = next((tap for tap in taps if len(tap.shape) == rank > 2), None)
    if not (tap := tap or optional_tap(network, first, "input" if rank == 2 else "output")):
        return None
    name = tap.name + ATTRIBUTION
    if len(tap.shape) < 4:
        return replace(tap, name=name, pooling="token" if len(tap.shape) == 3 else "none")
    stride = [max(1, side // 32) for side in _size(tap)]
    return replace(tap, name=name, pooling="pixel", constants={"stride": stride, "centred": True})

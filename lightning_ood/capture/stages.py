"""The automatic choice of layers: up to four stages along the executed path, ending with what enters the head."""

import itertools
import math
from dataclasses import replace

from torch import nn

from ..detectors.base import LAYOUT
from .layers import make_tap
from .network import Network
from .plan import Side, Tap
from .pooling import LAYOUT_CELLS, LAYOUT_FLOOR, REDUCTIONS
from .trace import Call, Seen

MAX_POOLED_WIDTH = 2048  # past this, the deviations are left out: a batch of one is bound by the matrices' bytes


def automatic_taps(network: Network, per_token: bool) -> list[Tap]:
    head = network.head
    assert head.input
    blocks = _blocks(network, head.input)
    # The head's input may be no embedding, as with ids, or of an unclear form. The last block then stands in for it.
    ends: list[tuple[Call, Side]] = [(head, "input"), *((block, "output") for block in blocks[-1:]), (head, "output")]
    last = next((end for end in ends if optional_tap(network, *end)), ends[0])
    last_tap = make_tap(network, *last, "token" if per_token else "mean")
    if per_token:
        return [last_tap]

    weighted = [call for call in network.calls if call.bit & head.input.lineage and call.input]
    places: list[tuple[Call, Side]] = []
    # The input, if it is flat. Where columns are embedded first, it is the vector in which they meet the others.
    first = next((call for call in weighted if not _embeds_column(call)), None)
    if first and first.input and len(first.input.shape) == 2:
        places.append((first, "input"))
    thirds = {math.ceil(len(blocks) * third / 3) for third in (1, 2)} - {0, len(blocks)}
    places += [(blocks[number - 1], "output") for number in sorted(thirds)]
    # The last block's output is the head's input over again, and has shed what does not serve the classes. Its last
    # layer's input has not. A shortcut reads a tensor that an earlier layer has read, and is passed over.
    readers = {call.input.first_seen: call for call in reversed(weighted) if call.input}
    places += [(call, "input") for call in weighted if call in readers.values()][-1:]
    places += _on_other_inputs(network, places)

    taps = {last[0].seen(last[1]).first_seen: last_tap}  # type: ignore[union-attr]
    for call, side in [*places, *_other_inputs(network, weighted, places)]:
        if tap := optional_tap(network, call, side):
            if any(other.name == tap.name and other.call != tap.call for other in taps.values()):
                tap.name += f"#{tap.call + 1}"
            taps.setdefault(call.seen(side).first_seen, tap)  # type: ignore[union-attr]
    return [*list(taps.values())[1:], last_tap]


def _on_other_inputs(network: Network, places: list[tuple[Call, Side]]) -> list[tuple[Call, Side]]:
    """Return the same places in a second run of a shared encoder, on the other half of a pair."""
    found: list[tuple[Call, Side]] = []
    for call, side in places:
        own = call.seen(side).origins  # type: ignore[union-attr]
        for other in network.trace.calls:
            seen = other.seen(side) if other.name == call.name else None
            if seen and own and seen.origins and seen.origins.isdisjoint(own) and seen.origins <= network.inputs:
                found.append((other, side))
                break
    return found


def _other_inputs(network: Network, weighted: list[Call], places: list[tuple[Call, Side]]) -> list[tuple[Call, Side]]:
    """Return a late layer on each input that the places so far do not see on its own: a pair's other half, a tower."""
    seen = [call.seen(side).origins for call, side in places]  # type: ignore[union-attr]
    joint = network.head.input.origins  # type: ignore[union-attr]
    found: list[tuple[Call, Side]] = []
    for call in reversed([*weighted, *network.others]):
        origins = call.input.origins if call.input else frozenset()
        apart = all(origins.isdisjoint(other) for other in seen if other != joint or call in network.others)
        if origins and origins != joint and apart and len(found) < 2 and optional_tap(network, call, "input"):
            seen.append(origins)
            found.append((call, "input"))
    return found


def _embeds_column(call: Call) -> bool:
    return isinstance(call.module, nn.Embedding) and call.output is not None and len(call.output.shape) == 2


def _blocks(network: Network, end: Seen) -> list[Call]:
    """Split the path before the head into the coarsest modules of which none holds over half of its layers."""
    by_depth: dict[int, Call] = {}
    total = end.lineage.bit_count()
    firsts = {call.name: call for call in reversed(network.calls)}.values()  # a loop's later calls may not happen
    ended = [call for call in firsts if call.name and call.depth and call.output and call.output.time < end.time]
    ended = [call for call in ended if call.output and not call.output.lineage & ~end.lineage]
    ended.reverse()
    for call in sorted(ended, key=lambda call: call.output.time):  # type: ignore[union-attr]
        # At each depth, the end of the outermost module: after its activation, and outside any residual branch.
        outer = len(call.ancestors) <= len(by_depth.get(call.depth, call).ancestors)
        trivial = isinstance(call.module, nn.Flatten) or _embeds_column(call)
        if outer and not trivial and optional_tap(network, call, "output"):
            by_depth[call.depth] = call
    depths: list[int] = []
    for level in sorted({len(call.ancestors) for call in by_depth.values()}):
        depths = sorted(depth for depth, call in by_depth.items() if len(call.ancestors) <= level)
        if len(depths) >= 3 and all(2 * (b - a) <= total for a, b in itertools.pairwise([0, *depths, total])):
            break
    return [by_depth[depth] for depth in depths]


def optional_tap(network: Network, call: Call, side: Side) -> Tap | None:
    """Return the tap with the automatic pooling, or None if this side of the call cannot be watched."""
    try:
        tap = make_tap(network, call, side, "mean")
    except ValueError:
        return None
    channels = tap.shape[tap.channel_axis]
    varies = math.prod(tap.shape) > channels * tap.shape[tap.batch_axis]
    return replace(tap, pooling="mean_std") if varies and 2 * channels <= MAX_POOLED_WIDTH else tap


def with_layout(taps: list[Tap]) -> list[Tap]:
    """Add a second view of the first feature map."""
    for place, tap in enumerate(taps):
        if (
            len(tap.shape) == 4
            and tap.pooling in REDUCTIONS
            and min(tap.shape[2], tap.shape[4 - tap.channel_axis]) >= LAYOUT_CELLS
        ):
            constants = {"cells": LAYOUT_CELLS, "floor": LAYOUT_FLOOR}
            layout = replace(tap, name=tap.name + LAYOUT, pooling="layout", constants=constants)
            return [*taps[:place], layout, *taps[place:]]
    return taps

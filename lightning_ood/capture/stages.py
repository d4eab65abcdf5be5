"""The automatic choice of layers: up to four stages along the executed path, ending with what enters the head."""

import itertools
import math
from dataclasses import replace

from torch import nn

from ..detectors.base import LAYOUT
from .layers import make_tap
from .plan import Side, Tap
from .pooling import LAYOUT_CELLS, REDUCTIONS
from .trace import Call, Seen, Trace

MAX_POOLED_WIDTH = 2048  # past this, the deviations are left out: a batch of one is bound by the matrices' bytes


def automatic_taps(trace: Trace, per_token: bool) -> list[Tap]:
    head = trace.head
    if head is None or head.input is None:
        raise ValueError(
            "No linear or convolutional module ran on the first batch, so there is no layer to choose. "
            "Pass layers=[…], or a forward_fn that calls the network."
        )
    blocks = _blocks(trace, head.input)
    # A head that is fed tokens flattened into rows has no row per sample, and the last block stands in for its input.
    sequence = bool(blocks and blocks[-1].output and len(blocks[-1].output.shape) == 3)
    flattened = sequence and trace.counts[head.name] == 1 and not _tap(trace, head, "input")
    last: tuple[Call, Side] = (blocks[-1], "output") if flattened else (head, "input")
    last_tap = make_tap(trace, *last, "token" if per_token else "mean")
    if per_token:
        return [last_tap]

    weighted = [call for call in trace.calls if call.bit & head.input.lineage and call.input]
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
    places += [(call, "input") for call in weighted if any(call is reader for reader in readers.values())][-1:]

    taps = {last[0].seen(last[1]).first_seen: last_tap}  # type: ignore[union-attr]
    for call, side in places:
        if tap := _tap(trace, call, side):
            taps.setdefault(call.seen(side).first_seen, tap)  # type: ignore[union-attr]
    return [*list(taps.values())[1:], last_tap]


def _embeds_column(call: Call) -> bool:
    return isinstance(call.module, nn.Embedding) and call.output is not None and len(call.output.shape) == 2


def _blocks(trace: Trace, end: Seen) -> list[Call]:
    """Split the path before the head into the coarsest modules of which none holds over half of its layers."""
    by_depth: dict[int, Call] = {}
    total = end.lineage.bit_count()
    before = (call for call in trace.calls if call.name and call.depth and call.output and call.output.time < end.time)
    ended = [call for call in before if call.output and not call.output.lineage & ~end.lineage]  # no teacher, say
    for call in sorted(ended, key=lambda call: call.output.time):  # type: ignore[union-attr]
        # At each depth, the end of the outermost module: after its activation, and outside any residual branch.
        outer = call.level <= by_depth.get(call.depth, call).level
        if outer and not (isinstance(call.module, nn.Flatten) or _embeds_column(call)) and _tap(trace, call, "output"):
            by_depth[call.depth] = call
    depths: list[int] = []
    for level in sorted({call.level for call in by_depth.values()}):
        depths = sorted(depth for depth, call in by_depth.items() if call.level <= level)
        if len(depths) >= 3 and all(2 * (b - a) <= total for a, b in itertools.pairwise([0, *depths, total])):
            break
    return [by_depth[depth] for depth in depths]


def _tap(trace: Trace, call: Call, side: Side) -> Tap | None:
    seen, head = call.seen(side), trace.head
    if seen and not seen.origins and head and head.input and head.input.origins:
        return None  # it owes nothing to the batch, like a position embedding, whatever its shape suggests
    try:
        tap = make_tap(trace, call, side, "mean")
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
            return [*taps[:place], replace(tap, name=tap.name + LAYOUT, pooling="layout"), *taps[place:]]
    return taps

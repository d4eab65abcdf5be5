"""Which axis of an activation holds the samples and which the features, from evidence alone."""

from torch import nn

from .network import Network
from .plan import Side
from .trace import CONVOLUTIONS, Call, Seen, Trace

_CHANNELS_FIRST = (*CONVOLUTIONS, nn.modules.batchnorm._NormBase, nn.GroupNorm)
_CHANNELS_LAST = (nn.Linear, nn.Embedding, nn.RNNBase, nn.MultiheadAttention)


def batch_axis(network: Network, call: Call, side: Side) -> int | None:
    """Return the axis with one entry per sample, or None if there is none or it cannot be told."""
    seen, size, trace = call.seen(side), network.rows, network.trace
    if seen is None or len(seen.shape) < 2:
        return None
    if seen.packed or not (trace.time_major_modules and len(seen.shape) == 3 and seen.shape[1] == size):
        return 0 if seen.shape[0] in (size, size * abs(network.parts)) else None
    if seen.shape[0] != size:
        return 1
    # As many steps as samples: go by the sequence module that this tensor is not transposed from.
    for other in trace.calls:
        if isinstance(other.module, nn.RNNBase | nn.MultiheadAttention) and other.input and other.output:
            inside = call.name == other.name or other.name.startswith(f"{call.name}.")
            if seen.permutations in (other.input.permutations, other.output.permutations) or (
                inside and type(call.module).__module__.startswith("torch.nn")
            ):
                return 0 if other.module.batch_first else 1
    return None


def channel_axis(network: Network, call: Call, side: Side) -> int | None:
    """Return the feature axis once the samples are on axis 0, or None if the evidence leaves it open."""
    seen = call.seen(side)
    assert seen
    last = len(seen.shape) - 1
    if last == 1 or seen.packed or batch_axis(network, call, side) == 1:
        return last
    for witness, axis in _witnesses(network.trace, seen):
        matches = [candidate for candidate in (1, last) if seen.shape[candidate] == witness.shape[axis]]
        if witness.permutations == seen.permutations and len(witness.shape) == len(seen.shape):
            if axis % len(seen.shape) in matches or not matches:
                return axis % len(seen.shape)
        if len(matches) == 1:
            return matches[0]
        if matches:
            break
    owner: Call | None = call
    while owner:
        declared = getattr(owner.module, "output_fmt", None)
        if isinstance(declared, str) and len(declared) == len(seen.shape):
            return declared.index("C")
        owner = owner.parent
    return None


def _witnesses(trace: Trace, seen: Seen) -> list[tuple[Seen, int]]:
    """Return tensors whose feature axis a module's type gives away: this one, then the last few before it."""
    found = []
    for call in trace.calls:
        if isinstance(call.module, _CHANNELS_FIRST):
            axis = 1
        elif isinstance(call.module, _CHANNELS_LAST) or type(call.module) in (nn.LayerNorm, nn.RMSNorm):
            axis = -1
            if len(getattr(call.module, "normalized_shape", (1,))) > 1:
                continue
        else:
            continue
        found += [(one, axis) for one in (call.input, call.output) if one and one.floating and len(one.shape) > 2]
    found.sort(key=lambda pair: pair[0].time)
    before = [pair for pair in found if pair[0].time <= seen.time]
    return before[:-5:-1] or found[:1]

"""Finding the padding mask (True = real), and reading it."""

import inspect
import itertools
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..base.transfers import to_device
from .batches import describe_path, leaves, main_tensor
from .network import Network
from .plan import MaskSource
from .trace import Call

_LENGTHS = re.compile(r"(^|_)(lengths?|lens?)$")


def from_lengths(lengths: Tensor, steps: int, device: torch.device) -> Tensor:
    return torch.arange(steps, device=device) < to_device(lengths, device)[:, None]


def packed_lengths(packed: PackedSequence) -> Tensor:
    lengths = (packed.batch_sizes > torch.arange(int(packed.batch_sizes[0]))[:, None]).sum(1)
    order = packed.unsorted_indices
    return lengths if order is None else to_device(lengths, order.device)[order]


def read_at_module(source: MaskSource, module: nn.Module, args: tuple, kwargs: dict, time_major: bool) -> Tensor | None:
    """Return a mask (B, T) or lengths (B,). None means that this call has no padding."""
    value: Any = main_tensor([args, kwargs])
    if source.kind == "packed":
        return packed_lengths(value) if isinstance(value, PackedSequence) else None
    if source.kind in ("padding_idx", "value"):
        padding = source.value if source.kind == "value" else module.padding_idx
        return _differs(value.transpose(0, 1) if time_major else value, padding, source.axis)
    position, name = source.path
    assert isinstance(position, int)
    value = args[position] if 0 <= position < len(args) else kwargs.get(name)
    return None if value is None else as_mask(source, value)


def _differs(x: Tensor, padding: Any, axis: int) -> Tensor:
    return x != padding if x.ndim == 2 else (x != padding).any(3 - axis)


def _padded_with_a_value(network: Network) -> MaskSource | None:
    """Find padding that nothing names: a value that fills one end of rows of different lengths, and nothing else."""
    entry = next((call for call in network.calls if call.bit and call.input and call.input.origins), None)
    x = next(iter(entry.arguments.values()), None) if entry else None
    if entry is None or x is None or x.ndim != 2 + x.is_floating_point():
        return None
    x = (x.transpose(0, 1) if network.time_major else x).cpu()
    for axis, end in itertools.product(range(1, x.ndim) if len(x) == network.rows else (), (-1, 0)):
        value = x.select(axis, end).flatten().mode().values.item()
        real = _differs(x, value, axis)
        lengths = real.sum(1)
        at_one_end = torch.equal(real.flip(1) if end == 0 else real, from_lengths(lengths, real.shape[1], x.device))
        # One column of a table that often has one value is no padding.
        if at_one_end and lengths.min() > 0 and len(lengths.unique()) > 1 and lengths.min() < real.shape[1] - 1:
            return MaskSource("value", entry.name, value=value, axis=axis)
    return None


def as_mask(source: MaskSource, value: Any) -> Tensor:
    value = torch.as_tensor(value)
    return value if value.ndim == 1 else (value == 0 if source.inverted else value != 0)


def infer_mask(network: Network) -> MaskSource | None:
    size, calls = network.rows, network.calls
    shapes = [call.output.shape for call in calls if call.output and len(call.output.shape) == 3]
    steps = {length for shape in shapes for length in shape}

    def is_mask(value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim == 2 and value.shape[0] == size and value.shape[1] in steps

    # (source, name, value) of everything that looks like a mask; the innermost module that takes one comes first.
    found: list[tuple[MaskSource, str, Tensor]] = []
    lengths, owner = [], None
    for call in calls:
        for position, name, value in _named_arguments(call):
            if name.endswith("key_padding_mask") and call.parent and _is_torch(call.parent):
                continue  # an encoder that switches to nested tensors stops handing the mask down
            if name.endswith("mask") and name not in ("attn_mask", "src_mask", "tgt_mask") and is_mask(value):
                if name == "mask" and _is_torch(call):
                    continue
                inner = owner is None or call.name.startswith(f"{owner}." if owner else "")
                found.insert(
                    0 if inner else len(found), (MaskSource("argument", call.name, [position, name]), name, value)
                )
                owner = call.name if inner else owner
            elif _LENGTHS.search(name) and steps and value.shape == (size,) and int(value.max()) <= max(steps):
                lengths.append(MaskSource("lengths", call.name, [position, name]))
    for path, leaf in leaves(network.trace.batch):
        name = str(path[-1]) if path else ""
        if isinstance(leaf, Tensor) and is_mask(leaf) and (name.endswith("mask") or leaf.dtype == torch.bool):
            if name == "attention_mask" or tuple(path) in network.inputs:
                found.append((MaskSource("batch", path=path), name, leaf))

    for source, name, _ in found:
        if name == "attention_mask" or name.endswith("key_padding_mask"):
            source.inverted = name != "attention_mask"
            return source
    for call in calls:
        if call.input and call.input.packed:
            return MaskSource("packed", call.name)
    for source, _, value in found:
        # A row is never all padding, so a row with one value throughout shows which value means real.
        whole = (value != 0).all(1).any(), (value == 0).all(1).any()
        if whole[0] != whole[1]:
            source.inverted = bool(whole[1])
            return source
    for call in calls:
        if isinstance(call.module, nn.Embedding) and call.module.padding_idx is not None and call.input:
            if len(call.input.shape) == 2 and call.input.shape[network.time_major] == size:
                return MaskSource("padding_idx", call.name, value=call.module.padding_idx)
    if source_of_lengths := (lengths[0] if lengths else _padded_with_a_value(network)):
        return source_of_lengths
    if found:
        where = describe_path(found[0][0].path) if found[0][0].kind == "batch" else str(found[0][0])
        raise ValueError(
            f"{where} looks like a padding mask, but the first batch does not show whether True means real or padding. "
            "Pass mask_fn=lambda batch: …, returning True at real positions."
        )
    return None


def _is_torch(call: Call) -> bool:
    return type(call.module).__module__.startswith("torch.nn")


def _named_arguments(call: Call) -> list[tuple[int, str, Tensor]]:
    if not call.arguments:
        return []
    parameters = inspect.signature(call.module.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    by_name = {
        (names[key] if key < len(names) else "") if isinstance(key, int) else key: value
        for key, value in call.arguments.items()
    }
    return [(names.index(name) if name in names else -1, name, value) for name, value in by_name.items()]

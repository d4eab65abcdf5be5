"""Finding the padding mask (True = real), and reading it."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .batches import describe_path, leaves, main_tensor
from .plan import MaskSource
from .trace import Call, Trace

_LENGTHS = re.compile(r"(^|_)(lengths?|lens?)$")


def from_lengths(lengths: Tensor, steps: int, device: torch.device) -> Tensor:
    return torch.arange(steps, device=device) < lengths.to(device, non_blocking=True)[:, None]


def packed_lengths(packed: PackedSequence) -> Tensor:
    lengths = (packed.batch_sizes > torch.arange(int(packed.batch_sizes[0]))[:, None]).sum(1)
    return lengths if packed.unsorted_indices is None else lengths.to(packed.data.device)[packed.unsorted_indices]


def read_at_module(source: MaskSource, module: nn.Module, args: tuple, kwargs: dict, time_major: bool) -> Tensor | None:
    """Return a mask (B, T) or lengths (B,). None means that this call has no padding."""
    value: Any = main_tensor([args, kwargs])
    if source.kind == "packed":
        return packed_lengths(value) if isinstance(value, PackedSequence) else None
    if source.kind == "padding_idx":
        return (value.T if time_major else value) != module.padding_idx
    position, name = source.path
    assert isinstance(position, int)
    value = args[position] if 0 <= position < len(args) else kwargs.get(name)
    return None if value is None else as_mask(source, value)


def as_mask(source: MaskSource, value: Any) -> Tensor:
    value = torch.as_tensor(value)
    return value if value.ndim == 1 else (value == 0 if source.inverted else value != 0)


def infer_mask(trace: Trace) -> MaskSource | None:
    size, time_major = trace.batch_size
    shapes = [call.output.shape for call in trace.calls if call.output and len(call.output.shape) == 3]
    steps = {length for shape in shapes for length in shape}

    def is_mask(value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim == 2 and value.shape[0] == size and value.shape[1] in steps

    # (source, name, value) of everything that looks like a mask; the innermost module that takes one comes first.
    found: list[tuple[MaskSource, str, Tensor]] = []
    lengths, owner = [], None
    for call in trace.calls:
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
    for path, leaf in leaves(trace.batch):
        name = str(path[-1]) if path else ""
        if isinstance(leaf, Tensor) and is_mask(leaf) and (name.endswith("mask") or leaf.dtype == torch.bool):
            if name == "attention_mask" or tuple(path) in trace.inputs:
                found.append((MaskSource("batch", path=path), name, leaf))

    for source, name, _ in found:
        if name == "attention_mask" or name.endswith("key_padding_mask"):
            source.inverted = name != "attention_mask"
            return source
    for call in trace.calls:
        if call.input and call.input.packed:
            return MaskSource("packed", call.name)
    for source, _, value in found:
        # A row is never all padding, so a row with one value throughout shows which value means real.
        whole = (value != 0).all(1).any(), (value == 0).all(1).any()
        if whole[0] != whole[1]:
            source.inverted = bool(whole[1])
            return source
    for call in trace.calls:
        if isinstance(call.module, nn.Embedding) and call.module.padding_idx is not None and call.input:
            if len(call.input.shape) == 2 and call.input.shape[time_major] == size and trace.counts[call.name] == 1:
                return MaskSource("padding_idx", call.name)
    if lengths:
        return lengths[0]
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

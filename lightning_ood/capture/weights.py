"""A model's weights by name, whole even where they are sharded, packed or behind a wrapper."""

from typing import Any

import torch
from torch import Tensor, nn

from .batches import leaves
from .plan import plain_name

Slot = tuple[dict[str, Any], str]  # a module's own dict of parameters or buffers, and a key in it


def weight_slots(model: nn.Module) -> dict[str, Slot]:
    """Return where the parameters and persistent buffers are, but not the running totals of metrics."""
    slots: dict[str, Slot] = {}
    for prefix, module in model.named_modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    slots[plain_name(f"{prefix}.{name}".lstrip("."))] = tensors, name
    return slots


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensors[key] for name, (tensors, key) in weight_slots(model).items()}


def packed_weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Return what modules save without it being a parameter or a buffer, such as quantised weights."""
    found = {}
    for prefix, module in model.named_modules():
        if type(module)._save_to_state_dict is not nn.Module._save_to_state_dict:
            state: dict[str, Any] = {}
            module._save_to_state_dict(state, "", keep_vars=True)
            for path, leaf in leaves(state):
                if isinstance(leaf, Tensor) and path[0] not in module._parameters and path[0] not in module._buffers:
                    name = plain_name(".".join(map(str, [prefix, *path])).lstrip("."))
                    found[name] = leaf.dequantize() if leaf.is_quantized else leaf
    return found


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor. Every rank must call it."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(module, "reshard") for module in model.modules())


def reshard(model: nn.Module) -> None:
    """Free the whole weights that FSDP keeps after a forward pass without a backward one."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


def weight_and_bias(head: nn.Linear) -> tuple[Tensor, Tensor]:
    weight = whole(head.weight).to(torch.float32, copy=True)
    return weight, weight.new_zeros(len(weight)) if head.bias is None else whole(head.bias).to(weight, copy=True)

"""Modules whose tensors come from a fit, so that their shapes are known only afterwards."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class Fitted(nn.Module):
    """Assign a tensor and it becomes a buffer (float32 if it is floating); plain values are stored beside it."""

    kinds: ClassVar[dict[str, type[nn.Module]]] = {"ModuleList": nn.ModuleList}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Fitted.kinds[_kind(cls)] = cls

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(value, Tensor):
            super().__setattr__(name, value)
            return
        vars(self).pop(name, None)
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        self.register_buffer(name, value.detach().to(dtype).contiguous())


def _kind(cls: type) -> str:
    # No module path: a class defined in the training script's __main__ has another one when it is served.
    ours = cls is nn.ModuleList or cls.__module__.startswith(f"{__package__}.")
    return cls.__name__ if ours else f"user.{cls.__name__}"


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    return value is None or isinstance(value, int | float | str)


def describe(module: nn.Module) -> dict[str, Any]:
    """Return all of a module but its tensors' contents, as values that JSON can hold."""
    values = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
    children = {name: child for name, child in module._modules.items() if child is not None}
    unfit = [name for name, value in values.items() if not _is_plain(value)]
    unfit += [name for name, child in children.items() if not isinstance(child, Fitted | nn.ModuleList)]
    if unfit:
        raise TypeError(
            f"{type(module).__name__}.{unfit[0]} cannot be stored in a checkpoint. "
            "Keep only tensors, numbers, strings and lists of those on a detector."
        )
    return {
        "kind": _kind(type(module)),
        "values": values,
        "shapes": {name: list(buffer.shape) for name, buffer in module._buffers.items() if buffer is not None},
        "children": {name: describe(child) for name, child in children.items()},
    }


def rebuild(description: Mapping[str, Any], tensors: Mapping[str, Tensor], prefix: str) -> Any:
    """Undo `describe`, taking the tensors from a state dict."""
    kind = description["kind"]
    if kind not in Fitted.kinds:
        raise ValueError(
            f"The stored scorer uses the class {kind.removeprefix('user.')}, which is not defined here. "
            "Import the module that defines it before loading."
        )
    module = object.__new__(Fitted.kinds[kind])
    nn.Module.__init__(module)
    vars(module).update(description["values"])
    for name, shape in description["shapes"].items():
        if prefix + name not in tensors or list(tensors[prefix + name].shape) != shape:
            raise ValueError(f"The stored scorer is damaged: {prefix + name} is missing or cut short. Fit it again.")
        module.register_buffer(name, tensors[prefix + name].clone())
    for name, child in description["children"].items():
        module.add_module(name, rebuild(child, tensors, f"{prefix}{name}."))
    return module

"""Modules that are stored as records: a stable type name, a version, parameters, tensors and parts."""

import inspect
import zlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

Record = dict[str, Any]
USER = "user"  # the type of every class from outside this package
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_PACKAGE = __name__.partition(".")[0]
_types: dict[str, type[nn.Module]] = {"list": nn.ModuleList}
_user_classes: list[type[nn.Module]] = []


def is_proxy(cls: type) -> bool:
    """Whether torch made this subclass, as it does of each module that it exports."""
    return cls.__module__.startswith("torch.")


class Storable(nn.Module):
    """Assign a tensor and it becomes a buffer (float32 if it is floating); plain values are stored beside it.

    Attributes that start with `cached_` are derived from the others, and are not stored. They are no buffers, which
    take many times longer to look up.
    """

    record_type: ClassVar[str | None] = None
    record_version: ClassVar[int] = 1

    def __init_subclass__(cls, record: str | None = None) -> None:
        super().__init_subclass__()
        if is_proxy(cls):
            return
        cls.record_type = record if cls.__module__.startswith(f"{_PACKAGE}.") else USER
        if cls.record_type == USER:
            _user_classes.append(cls)
        elif record:
            _types[record] = cls

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(value, Tensor):
            super().__setattr__(name, value)
            return
        value = value.detach().to(torch.float32 if value.is_floating_point() else value.dtype).contiguous()
        if name.startswith("cached_"):
            vars(self)[name] = value
        else:
            vars(self).pop(name, None)
            self.register_buffer(name, value)

    def derive(self) -> None:
        """Set the `cached_` attributes."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Storable":
        # Follow a model to another device, but not to another dtype: whitening does not survive half precision.
        def move(tensor: Tensor) -> Tensor:
            with torch.inference_mode(False):  # an inference tensor could not carry deep_mahalanobis's gradient
                return tensor.to(fn(tensor.new_empty(0)).device)

        vars(self).update({name: move(value) for name, value in vars(self).items() if isinstance(value, Tensor)})
        return super()._apply(move, recurse)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    return value is None or isinstance(value, int | float | str)


def default_parameters(cls: type) -> dict[str, Any]:
    """Return the constructor's defaults. They stand in for options that are newer than a record."""
    parameters = inspect.signature(cls).parameters.values()
    return {one.name: one.default for one in parameters if _is_plain(one.default)}


def identity(cls: type[nn.Module]) -> dict[str, Any]:
    """Return what tells a user's class from another of the same name, even once it has moved out of `__main__`."""
    code = inspect.unwrap(cls.forward).__code__
    numbers = [value for value in code.co_consts if isinstance(value, int | float)]
    digest = zlib.crc32(repr((sorted(code.co_names), sorted(numbers))).encode())
    return {"name": cls.__name__, "module": cls.__module__, "scope": cls.__qualname__, "forward": digest}


def to_record(module: nn.Module, prefix: str = "") -> Record:
    """Describe a module in values that JSON can hold. Tensors are named by their keys in its state dict."""
    parameters = {
        name: value
        for name, value in vars(module).items()
        if name not in _MODULE_INTERNALS and not name.startswith("cached_")
    }
    parts = {name: part for name, part in module._modules.items() if part is not None}
    unfit = [name for name, value in parameters.items() if not _is_plain(value)]
    unfit += [name for name, part in parts.items() if not isinstance(part, Storable | nn.ModuleList)]
    if unfit:
        raise TypeError(
            f"{type(module).__name__}.{unfit[0]} cannot be stored in a checkpoint. "
            "Keep only tensors, numbers, strings and lists of those on a detector."
        )
    empty = [name for name, value in (module._modules | module._buffers).items() if value is None]
    record = {
        "type": getattr(module, "record_type", "list"),
        "version": getattr(module, "record_version", 1),
        "parameters": parameters | dict.fromkeys(empty),
        "tensors": {
            name: {"key": prefix + name, "shape": list(buffer.shape)}
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        },
        "parts": {name: to_record(part, f"{prefix}{name}.") for name, part in parts.items()},
    }
    return record | {"class": identity(type(module))} if record["type"] == USER else record


def from_record(record: Record, tensors: Mapping[str, Tensor]) -> Any:
    """Undo `to_record`, on the CPU."""
    cls = _user_class(record["class"]) if record["type"] == USER else _types.get(record["type"])
    if cls is None or record["version"] > getattr(cls, "record_version", 1):
        raise ValueError(f"The stored scorer has a newer kind of {record['type']!r}. Upgrade lightning_ood.")
    module = object.__new__(cls)
    nn.Module.__init__(module)
    filled = {*record["tensors"], *record["parts"]} if cls is not nn.ModuleList else {"modules"}
    vars(module).update({name: value for name, value in default_parameters(cls).items() if name not in filled})
    vars(module).update(record["parameters"])
    for name, stored in record["tensors"].items():
        tensor = tensors.get(stored["key"])
        if tensor is None or list(tensor.shape) != stored["shape"]:
            raise ValueError(f"The stored scorer is damaged: {stored['key']} is missing or cut short. Fit it again.")
        with torch.inference_mode(False):
            setattr(module, name, tensor.to("cpu", copy=True))
    for name, part in record["parts"].items():
        module.add_module(name, from_record(part, tensors))
    if isinstance(module, Storable):
        with torch.inference_mode(False):
            module.derive()
    return module


def _user_class(stored: Mapping[str, Any]) -> type[nn.Module]:
    """Return the class with the stored name and the same `forward`, or else the same home. The latest wins."""
    found = []
    for cls in reversed(_user_classes):
        same = {field: identity(cls)[field] == value for field, value in stored.items()}
        if same["name"] and (same.get("forward", True) or (same["module"] and cls.__module__ != "__main__")):
            found.append((list(same.values()), cls))
    if not found:
        raise ValueError(
            f"The stored scorer uses the class {stored['name']} of {stored.get('module', 'your own')}, which is not "
            "defined here, or not with the same forward. Import the module that defines it before loading."
        )
    if "forward" not in stored and len({identity(cls)["forward"] for _, cls in found}) > 1:
        raise ValueError(f"Several classes are named {stored['name']}. Import only the one that the scorer uses.")
    return max(found, key=lambda match: match[0])[1]

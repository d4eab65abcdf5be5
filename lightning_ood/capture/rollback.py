"""Running the user's code without leaving a trace: all that it can reach is noted first, and put back after."""

import copy
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .weights import is_sharded, reshard

_SMALL = 2**20  # elements; a larger tensor that is no weight is data, not a running total
_FEW = 2**12  # items; a longer container is restored, but not looked into
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


@cache
def _is_users(cls: type) -> bool:
    """Whether a class is the user's own throughout. Trainers, loggers and files of libraries must not be rewound."""
    homes = {base.__module__ for base in cls.__mro__[:-1]} - {"abc", "typing"}
    files = [getattr(sys.modules.get(home), "__file__", None) or "" for home in homes]
    foreign = any(home == "builtins" or home.startswith("lightning_ood.") for home in homes)
    return cls is SimpleNamespace or not (foreign or any(file.startswith(_LIBRARIES) for file in files))


def _is_entered(value: Any) -> bool:
    cls: Any = type(value)
    return isinstance(value, nn.Module) or _is_users(cls)


def _reachable(root: Any, enters: Callable[[Any], bool]) -> list[Any]:
    found, waiting = {}, [root]
    while waiting:
        value = waiting.pop()
        if value is None or isinstance(value, str | int | float) or id(value) in found:
            continue
        found[id(value)] = value
        if isinstance(value, dict | list | tuple | set | deque):
            if len(value) < _FEW:
                waiting += dict.values(value) if isinstance(value, dict) else value
        elif not isinstance(value, Tensor | type) and hasattr(value, "__dict__") and enters(value):
            waiting += value.children() if isinstance(value, torch.jit.ScriptModule) else [vars(value)]
    return list(found.values())


def _note_generator(generator: Any, undo: ExitStack) -> None:
    if isinstance(generator, np.random.Generator):
        undo.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    elif isinstance(generator, torch.Generator | np.random.RandomState):
        undo.callback(generator.set_state, generator.get_state())  # type: ignore[arg-type]
    elif not isinstance(generator, random.SystemRandom):
        undo.callback(generator.setstate, generator.getstate())


def _refill(container: Any, items: list) -> None:
    if isinstance(container, dict):
        now, before = [*container, *container.values()], [key for key, _ in items] + [item for _, item in items]
    else:
        now, before = list(container), items
    if len(now) != len(before) or any(a is not b for a, b in zip(now, before, strict=True)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(items)


def _note_tensor(tensor: Tensor, weights: bool, large: bool, changed: list[Tensor], undo: ExitStack) -> None:
    if nn.parameter.is_lazy(tensor):  # its first call gives it values, and another class
        undo.callback(setattr, tensor, "data", tensor.data)
        undo.callback(setattr, tensor, "__class__", type(tensor))
        return
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        return
    sharded = hasattr(tensor, "to_local")
    memory = tensor.to_local().data if sharded else tensor.data  # type: ignore[attr-defined]
    version, gradient = None if tensor.is_inference() else tensor._version, tensor.grad if tensor.is_leaf else None
    noted = (weights or not isinstance(tensor, nn.Parameter)) and (large or memory.numel() < _SMALL)
    values = memory.to("cpu" if weights else memory.device, copy=True) if noted else None

    def restore() -> None:
        with torch.inference_mode(version is None), torch.no_grad():
            if not sharded:
                tensor.data = memory  # after a cast or a move
            if gradient is not None and not sharded and gradient.layout == torch.strided:
                gradient.data = gradient.data.to(memory)
            # A write through `.data` leaves the version as it was, but comparing waits for the device.
            if values is not None and (
                not same_values(memory.cpu(), values) if weights else version is None or tensor._version != version
            ):
                memory.copy_(values)
                changed.append(tensor)

    undo.callback(restore)


def same_values(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or (
        first.is_floating_point()
        and first.shape == second.shape
        and torch.allclose(first, second, 0, 0, equal_nan=True)
    )


@contextmanager
def rolled_back(model: nn.Module, weights: bool = True) -> Iterator[list[Tensor]]:
    """Undo what a block does to a model: to its modes, attributes, hooks, metrics, lists, classes and tensors.

    The list that it gives holds, afterwards, the tensors whose values had to be put back. Without `weights`, the
    values of parameters are not noted, which makes it cheap enough for every batch.
    """
    changed: list[Tensor] = []
    reshard(model)  # FSDP must not think that it still has whole weights
    # And it adds these hooks once, at the first call.
    lasting = [(one._state_dict_pre_hooks, one._load_state_dict_pre_hooks) for one in model.modules()]
    kept = {id(hooks) for pair in lasting for hooks in pair} if is_sharded(model) else set()
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())} if weights else set()
    with ExitStack() as undo:
        with torch.no_grad():
            for value in _reachable(model, _is_entered):
                if isinstance(value, Tensor):
                    _note_tensor(value, weights, id(value) in registered, changed, undo)
                elif isinstance(value, dict | list | set | deque) and id(value) not in kept:
                    undo.callback(_refill, value, list(value.items() if isinstance(value, dict) else value))
                elif isinstance(value, np.ndarray) and value.size < _SMALL and value.flags.writeable:
                    undo.callback(np.copyto, value, copy.copy(value))
                elif isinstance(value, _GENERATORS):
                    _note_generator(value, undo)
                elif isinstance(value, torch.jit.ScriptModule):
                    undo.callback(setattr, value, "training", value.training)
                    for tensor in (*value.parameters(False), *value.buffers(False)):
                        _note_tensor(tensor, weights, weights, changed, undo)
                elif isinstance(value, nn.Module):
                    undo.callback(object.__setattr__, value, "__class__", type(value))
        undo.callback(reshard, model)
        yield changed


def random_state(device: torch.device) -> list[Tensor]:
    """Return the state of torch's generators for the CPU and for a device."""
    generator = device.type in ("cuda", "mps", "xpu") and torch.get_device_module(device)
    return [torch.get_rng_state(), *([generator.get_rng_state(device)] if generator else [])]


@contextmanager
def restored_rng(device: torch.device, data: Any = None) -> Iterator[None]:
    """Put back the global random generators, and any that `data`, such as a data set's transform, has of its own."""
    with ExitStack() as undo:
        host, *remote = random_state(device)
        undo.callback(torch.set_rng_state, host)
        for state in remote:
            undo.callback(torch.get_device_module(device).set_rng_state, state, device)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for value in _reachable(data, lambda value: not isinstance(value, type(sys))):
            if isinstance(value, _GENERATORS):
                _note_generator(value, undo)
        yield

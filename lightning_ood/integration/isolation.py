"""Running the user's code without leaving a trace on it."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..storage import weights_of

_SHARED = frozenset(vars(nn.Module())) - {"_buffers"}  # parameters, children and hooks
_LARGE = 2**20  # elements; a tensor or list this large is data, not a running total


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute for a block."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


def _scratch(value: Any) -> Any:
    if type(value) is Tensor and value.numel() < _LARGE:
        return value.detach().clone()
    if type(value) in (dict, OrderedDict, defaultdict) and len(value) < _LARGE:
        result = copy.copy(value)
        result.update({key: _scratch(item) for key, item in value.items()})
        return result
    return copy.copy(value) if type(value) in (list, set, deque) and len(value) < _LARGE else value


@contextmanager
def scratch_state(model: nn.Module) -> Iterator[None]:
    """Let a block work on copies of every module's attributes: modes, metrics, counters and lists of outputs."""
    originals = [
        (module, dict(vars(module))) for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)
    ]
    modes = [(module, module.training) for module in model.modules()]
    for module, attributes in originals:
        vars(module).update({name: _scratch(value) for name, value in attributes.items() if name not in _SHARED})
    try:
        yield
    finally:
        for module, attributes in originals:
            vars(module).clear()
            vars(module).update(attributes)
        for module, training in modes:
            module.training = training


@contextmanager
def restored_weights(model: nn.Module) -> Iterator[None]:
    saved = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in weights_of(model).values()]
    try:
        yield
    finally:
        for tensor, values in saved:
            tensor.detach().copy_(values)


@contextmanager
def restored_rng() -> Iterator[None]:
    with ExitStack() as stack:
        isolation = isolate_rng()
        isolation.__enter__()
        stack.callback(isolation.__exit__, None, None, None)  # on its own it does not restore after an exception
        yield


def is_compiled(model: nn.Module) -> bool:
    return getattr(model, "_compiler_ctx", None) is not None or any(
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )

"""A second module tree over a model's weights, with hooks and a mode of its own."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .plan import WRAPPED
from .rollback import rolled_back


def unwrapped(module: Any) -> Any:
    """Return the module inside `torch.compile`'s or DDP's wrapper."""
    while "_orig_mod" in module._modules or isinstance(module, nn.parallel.DistributedDataParallel):
        module = module._modules.get("_orig_mod") or module._modules["module"]
    return module


def is_compiled(model: nn.Module) -> bool:
    return getattr(model, "_compiler_ctx", None) is not None or any(
        WRAPPED[0] in module._modules
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def tensors_that_follow_the_mode(model: nn.Module) -> set[int]:
    """Return the ids of the weights that `train()` or `eval()` rewrites, as where an adapter is folded in."""
    if all(type(one).train is nn.Module.train and type(one).eval is nn.Module.eval for one in model.modules()):
        return set()
    found: set[int] = set()
    for switch in (model.train, model.eval):
        with rolled_back(model) as changed:
            places = {id(tensor): tensor.data_ptr() for tensor in _plain_weights(model)}
            switch()
            found |= places.keys() - {id(one) for one in _plain_weights(model) if places.get(id(one)) == one.data_ptr()}
        found |= set(map(id, changed))
    return found


def _plain_weights(model: nn.Module) -> list[Tensor]:
    tensors = (*model.parameters(), *model.buffers())
    return [tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse]


def twin_in_eval_mode(model: nn.Module) -> nn.Module:
    """Copy a module tree but share its weights, except those that the mode rewrites.

    The copy is not compiled, since code that is already compiled would never call its hooks.
    """
    return _twin(model, tensors_that_follow_the_mode(model), {}).eval()


def _twin(module: Any, private: set[int], made: dict[int, Any]) -> nn.Module:
    module = unwrapped(module)
    if id(module) in made:
        return made[id(module)]
    if isinstance(module, torch.jit.ScriptModule):  # its mode lives in the compiled object
        return copy.deepcopy(module, made)
    twin = made[id(module)] = object.__new__(type(module))
    for name, value in vars(module).items():
        compiled = hasattr(value, "_torchdynamo_orig_callable") and hasattr(type(module), name)
        if name == "_compiled_call_impl" or compiled:
            continue
        if name in ("_parameters", "_buffers"):
            if private.intersection(map(id, value.values())):
                value = {key: copy.deepcopy(one, made) if id(one) in private else one for key, one in value.items()}
        elif type(value) in (list, set, dict) or name.startswith("_forward_"):
            value = copy.copy(value)
        vars(twin)[name] = value
    vars(twin)["_modules"] = {
        name: None if child is None else _twin(child, private, made) for name, child in module._modules.items()
    }
    return twin

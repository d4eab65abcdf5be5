"""The hooks that feed a recording while a model runs. They are on the model only for that long."""

import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..base.names import unknown_name
from .batches import find
from .layers import pooling_functions
from .masks import read_at_module
from .plan import Functions, Plan, Tap, modules_by_name
from .recording import Embeddings, Recording
from .trace import Step


class _Done(BaseException):
    """Leaves a step once the last layer has fired. No `except Exception` in the user's code catches it."""


class _Active(threading.local):
    recordings: tuple[tuple[int, Recording, bool], ...] = ()  # each with its extractor's slot, and whether to leave


_active = _Active()


def require_functions(plan: Plan, functions: Functions, extra_passes: bool, grouped: bool = False) -> None:
    """Fail unless the functions that the fit used are at hand again."""
    poolings = pooling_functions(plan, functions.layers)
    missing = [
        f"layers={{{tap.name!r}: function}}"
        for tap in plan.taps
        if tap.pooling == "function" and tap.name not in poolings
    ]
    if plan.mask and plan.mask.kind == "function" and not functions.mask_fn:
        missing.append("mask_fn")
    if extra_passes and plan.step == "forward_fn" and not functions.forward_fn:
        missing.append("forward_fn")
    if grouped and not functions.group_fn:
        missing.append("group_fn")
    if missing:
        raise ValueError(
            f"This scorer was fitted with {' and '.join(missing)}. Functions are not stored: pass the same again."
        )


class FeatureExtractor:
    """Gives the embeddings that a plan asks for.

    Args:
        prefix: The model's own name within the module that the plan was made for. Layers outside it never fire.
        slot: Tells apart the monitors that watch one call.
        leaves_early: Whether `embed` may abandon a step. A sharded model must finish what it has begun.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        functions: Functions,
        prefix: str = "",
        slot: int = 0,
        leaves_early: bool = True,
    ) -> None:
        self.model, self.plan, self.slot, self.leaves_early = model, plan, slot, leaves_early
        self._mask_fn = functions.mask_fn if plan.mask and plan.mask.kind == "function" else None
        poolings = pooling_functions(plan, functions.layers)
        self._poolings = {name: (function, _takes_mask(function)) for name, function in poolings.items()}
        self._stays = False

        modules = {".".join(filter(None, [prefix, name])): one for name, one in modules_by_name(model).items()}
        hooks: list[tuple[str, bool, Callable]] = []  # module, whether before it, hook
        if plan.mask and plan.mask.module is not None:
            hooks.append((plan.mask.module, True, self._on_mask))
        if plan.entry is not None and plan.entry in modules:
            hooks.append((plan.entry, True, self._on_entry))
            if isinstance(modules[plan.entry], nn.Embedding):
                hooks.append((plan.entry, False, self._on_embedded))
        hooks += [(name, False, self._on_dropout) for name in plan.dropouts if name in modules]
        taps = [tap for tap in plan.taps if tap.module in modules or not prefix] or plan.taps
        hooks += [(tap.module, tap.side == "input", partial(self._on_layer, tap)) for tap in taps]
        for name, _, _ in hooks:
            if name not in modules:
                raise unknown_name("layer", name, modules)
        self._hooks = [(modules[name], before, hook) for name, before, hook in hooks]

    def attach(self, nudges: bool) -> None:
        """Leave the hooks on for good, on a model that nothing else uses. `nudges`: whether inputs get changed."""
        if not (nudges or self.plan.checks_input or self.plan.mask):
            self._hooks = [one for one in self._hooks if one[2] not in (self._on_entry, self._on_embedded)]
        self._attached().pop_all()  # type: ignore[attr-defined]
        self._stays = True

    def _attached(self) -> AbstractContextManager:
        if self._stays:
            return nullcontext()
        stack = ExitStack()
        for place, (module, before, hook) in enumerate(self._hooks):
            # Under keys of our own: compiled code checks them, and would compile again for each new handle's.
            key = -1 - place - 1000 * self.slot
            hooks = module._forward_pre_hooks if before else module._forward_hooks
            with_kwargs = module._forward_pre_hooks_with_kwargs if before else module._forward_hooks_with_kwargs
            for table, value in ((hooks, hook), (with_kwargs, True)):
                if key not in table:
                    table[key] = value  # type: ignore[assignment]
                    stack.callback(table.pop, key, None)
        return stack

    def _new_recording(self, batch: Any, **interference: Any) -> Recording:
        source, mask = self.plan.mask, None
        if source is not None and source.module is None:
            mask = self._mask_fn(batch) if self._mask_fn else find(batch, source.path)
        return Recording(self.plan, self._poolings, mask, **interference)

    def record(self, call: Callable[[], Any], batch: Any) -> tuple[Any, Recording]:
        """Watch a call that runs to its end. Other monitors may be watching it too."""
        recording, outer = self._new_recording(batch), _active.recordings
        _active.recordings = (*outer, (self.slot, recording, False))
        try:
            with self._attached():
                return call(), recording
        finally:
            _active.recordings = outer

    def embed(self, step: Step, batch: Any, **interference: Any) -> Embeddings:
        """Run a step as far as the last watched layer, unseen by other monitors."""
        recording, outer = self._new_recording(batch, **interference), _active.recordings
        _active.recordings = ((self.slot, recording, self.leaves_early),)
        try:
            with self._attached():
                step(batch)
        except _Done:
            pass
        except Exception:
            if recording.taken < len(self.plan.taps):  # what comes after may need real labels
                raise
        finally:
            _active.recordings = outer
        return recording.embeddings(batch)

    def _recording(self) -> Recording | None:
        for slot, recording, _ in _active.recordings:
            if slot == self.slot:
                return recording
        return None

    def _on_layer(self, tap: Tap, module: nn.Module, args: tuple, kwargs: dict, output: Any = None) -> None:
        if recording := self._recording():
            recording.take(tap, output if tap.side == "output" else args[0] if args else kwargs)
            if _active.recordings[0][2] and recording.taken == len(self.plan.taps):
                raise _Done

    def _on_mask(self, module: nn.Module, args: tuple, kwargs: dict) -> None:
        if (recording := self._recording()) and self.plan.mask and recording.taken < len(self.plan.taps):
            recording.masks.append(read_at_module(self.plan.mask, module, args, kwargs, self.plan.time_major))

    def _on_entry(self, module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        recording = self._recording()
        if not recording or not args or not isinstance(x := args[0], (Tensor, PackedSequence)):
            return None
        recording.entries += 1
        if recording.entries > 1:
            return None
        if isinstance(x, PackedSequence):
            return ((x._replace(data=recording.nudge(x.data)), *args[1:]), kwargs) if recording.nudge else None
        if self.plan.mask and x.ndim > 1 and not x.is_floating_point():
            recording.steps = x.shape[1 - self.plan.time_major]
        if self.plan.checks_input and x.is_floating_point() and x.ndim > 1:
            # Some kernels, and ONNX Runtime's ReLU and max-pooling, turn NaN into a number.
            recording.poison = x.detach().flatten(1).sum(1, dtype=torch.float32) * 0
        if recording.nudge and x.is_floating_point():
            return (recording.nudge(x), *args[1:]), kwargs
        return None

    def _on_embedded(self, module: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor | None:
        recording = self._recording()
        return recording.nudge(output) if recording and recording.nudge and recording.entries <= 1 else None

    def _on_dropout(self, module: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor | None:
        recording = self._recording()
        return recording.dropout(module, output) if recording and recording.dropout else None


def _takes_mask(function: Callable) -> bool:
    return inspect.isfunction(function) and "mask" in inspect.signature(function).parameters

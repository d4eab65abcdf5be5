"""The hooks that collect embeddings while a model runs. Outside `Capture.record` they do nothing."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ..names import unknown_name
from ..precision import full_precision
from .batches import find, main_tensor, sizes
from .layers import pooling_functions
from .masks import as_mask, from_lengths, read_at_module
from .plan import Functions, Plan, Tap, modules_by_name
from .pooling import pool


class Embeddings(NamedTuple):
    features: dict[str, Tensor]  # (B, p), or (B, T, p) for token layers
    mask: Tensor | None  # (B, T), for token layers


class CaptureError(RuntimeError):
    """A step did not give one embedding per sample at every watched layer."""


class _Done(BaseException):
    """Leaves a step once the last layer has fired. No `except Exception` in the user's code catches it."""


class _Active(threading.local):
    recordings: tuple["Recording", ...] = ()


_active = _Active()


class Recording:
    """What one call of the model has shown so far, and how to interfere with it."""

    def __init__(
        self,
        capture: "Capture",
        batch: Any,
        partial: bool,
        nudge: Callable[[Tensor], Tensor] | None = None,
        dropout: Callable[[nn.Module, Tensor], Tensor] | None = None,
    ) -> None:
        self.capture, self.partial, self.nudge, self.dropout = capture, partial, nudge, dropout
        self.features: dict[str, Tensor] = {}
        self.waiting: list[tuple[Tap, Tensor]] = []  # fired before the mask was known
        self.fired: dict[str, int] = {}
        self.poison: Tensor | None = None  # (B,): NaN where the input is not finite, else 0
        self.steps = 0  # the padded length of the input
        self.mask: Tensor | None = None  # (B, T), or lengths (B,)
        source = capture.plan.mask
        self.mask_known = source is None or source.module is None
        if source is not None and source.module is None:
            found = capture.mask_fn(batch) if capture.mask_fn else find(batch, source.path)
            if found is None:
                raise CaptureError(f"The padding mask, {source}, is missing from this batch. Add it, or pass mask_fn.")
            self.mask = as_mask(source, found)

    def take(self, tap: Tap, value: Any) -> None:
        self.fired[tap.name] = self.fired.get(tap.name, 0) + 1
        x, lengths = _dense(value, tap)
        if self.nudge is None:
            x = x.detach()
        if lengths is None and tap.masked and not self.mask_known:
            self.waiting.append((tap, x.clone()))
        else:
            self.features[tap.name] = self.pooled(tap, x, lengths)
        if self.partial and len(self.fired) == len(self.capture.plan.taps):
            raise _Done

    @property
    def stopped_short(self) -> bool:
        """Whether the call ran the first watched layers, once each, and left out the rest."""
        return set(self.fired.values()) == {1} and len(self.fired) < len(self.capture.plan.taps)

    def pooled(self, tap: Tap, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        mask = lengths if lengths is not None else self.mask if tap.masked else None
        if mask is not None:
            steps = x.shape[1 if tap.pooling == "function" else 3 - tap.channel_axis]
            mask = from_lengths(mask, steps, x.device) if mask.ndim == 1 else mask.to(x.device)
            if mask.shape[1] != steps:
                raise CaptureError(f"Layer {tap.name!r} has {steps} positions, but the padding mask {mask.shape[1]}.")
        if tap.pooling != "function":
            return pool(x, tap.pooling, tap.channel_axis, mask)
        function, takes_mask = self.capture.poolings[tap.name]
        with full_precision(x.device):
            return (function(x.float(), mask=mask) if takes_mask else function(x.float())).to(torch.float32, copy=True)

    def embeddings(self, batch: Any) -> Embeddings:
        plan = self.capture.plan
        for tap, x in self.waiting:
            self.features[tap.name] = self.pooled(tap, x)
        allowed = [] if torch.compiler.is_compiling() else sizes(batch, plan.time_major)
        for tap in plan.taps:
            times = self.fired.get(tap.name, 0)
            if times != 1:
                problem = f"ran {times} times on one batch" if times else "did not run on this batch"
            elif allowed and self.features[tap.name].shape[0] not in allowed:
                problem = f"gave {self.features[tap.name].shape[0]} rows for a batch of {allowed[0]}"
            else:
                continue
            raise CaptureError(
                f"Layer {tap.name!r} {problem}, so there is no single embedding per sample. Fit with layers that "
                "every step runs once, or with forward_fn=lambda module, batch: … that runs one view as served."
            )
        features = {tap.name: self.features[tap.name] for tap in plan.taps}
        mask = self._align_tokens(features)
        if self.poison is not None:
            name = plan.taps[0].name
            features[name] = features[name] + self.poison.reshape(-1, *[1] * (features[name].ndim - 1))
        return Embeddings(features, mask)

    def _align_tokens(self, features: dict[str, Tensor]) -> Tensor | None:
        """Pad token layers to the input's length, which packed and nested tensors cut to their longest row."""
        names = [tap.name for tap in self.capture.plan.taps if tap.pooling == "token"]
        if not names or self.mask is None:
            return None
        mask, device = self.mask, features[names[0]].device
        if mask.ndim == 1:
            mask = from_lengths(mask, max(self.steps, *(features[name].shape[1] for name in names)), device)
        for name in names:
            if features[name].shape[1] != mask.shape[1]:
                features[name] = nn.functional.pad(features[name], (0, 0, 0, mask.shape[1] - features[name].shape[1]))
        return mask.to(device)


def _dense(value: Any, tap: Tap) -> tuple[Tensor, Tensor | None]:
    """Return an activation with its samples on axis 0, and their lengths if it carries them."""
    x = main_tensor(value)
    if x is None:
        raise CaptureError(f"Layer {tap.name!r} holds no tensor on this batch. Inputs must be torch tensors.")
    if isinstance(x, PackedSequence):
        return pad_packed_sequence(x, batch_first=True)
    if x.is_nested:
        return x.to_padded_tensor(0.0), torch.tensor([len(row) for row in x.unbind()])
    if x.ndim == len(tap.shape) - 1:
        x = x.unsqueeze(tap.batch_axis)  # a batch of one, squeezed
    if x.ndim != len(tap.shape):
        raise CaptureError(f"Layer {tap.name!r} has shape {list(x.shape)}, and was fitted on the likes of {tap.shape}.")
    return x.transpose(0, 1) if tap.batch_axis else x, None


def require_functions(plan: Plan, functions: Functions, extra_passes: bool) -> None:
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
    if missing:
        raise ValueError(
            f"This scorer was fitted with {' and '.join(missing)}. Functions are not stored: pass the same again."
        )


class Capture:
    """Hooks on one model. `prefix` is the model's own name within the module that the plan was made for."""

    def __init__(self, model: nn.Module, plan: Plan, functions: Functions, prefix: str = "") -> None:
        self.model, self.plan, self.prefix = model, plan, prefix
        self.mask_fn = functions.mask_fn if plan.mask and plan.mask.kind == "function" else None
        poolings = pooling_functions(plan, functions.layers)
        self.poolings = {name: (function, _takes_mask(function)) for name, function in poolings.items()}
        self._handles: list[torch.utils.hooks.RemovableHandle] = []

    def attach(self, dropouts: bool = False) -> None:
        modules = {".".join(filter(None, [self.prefix, name])): m for name, m in modules_by_name(self.model).items()}
        plan = self.plan
        hooks: list[tuple[str, bool, Callable]] = []  # module, whether before it, hook
        if plan.mask and plan.mask.module is not None:
            hooks.append((plan.mask.module, True, self._on_mask))
        if plan.entry in modules:
            assert plan.entry is not None
            hooks.append((plan.entry, True, self._on_entry))
            if isinstance(modules[plan.entry], nn.Embedding):
                hooks.append((plan.entry, False, self._on_embedded))
        hooks += [(name, False, self._on_dropout) for name in plan.dropouts if dropouts]
        for tap in plan.taps:
            hooks.append((tap.module, tap.side == "input", partial(self._on_layer, tap)))
        for name, _, _ in hooks:
            if name not in modules:
                raise unknown_name("layer", name, modules)
        for name, before, hook in hooks:
            register = modules[name].register_forward_pre_hook if before else modules[name].register_forward_hook
            self._handles.append(register(hook, with_kwargs=True))

    @contextmanager
    def attached(self) -> Iterator["Capture"]:
        self.attach()
        try:
            yield self
        finally:
            self.detach()

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def record(self, call: Callable[[], Any], batch: Any) -> tuple[Any, Recording]:
        """Watch a call that runs to its end. Other monitors may be watching it too."""
        recording = Recording(self, batch, partial=False)
        outer = _active.recordings
        _active.recordings = (*outer, recording)
        try:
            return call(), recording
        finally:
            _active.recordings = outer

    def embed(self, step: Callable[[Any], Any], batch: Any, **interference: Any) -> Embeddings:
        """Run a step as far as the last watched layer, unseen by other monitors."""
        recording = Recording(self, batch, partial=True, **interference)
        outer = _active.recordings
        _active.recordings = (recording,)
        try:
            step(batch)
        except _Done:
            pass
        finally:
            _active.recordings = outer
        return recording.embeddings(batch)

    def _recording(self) -> Recording | None:
        for recording in _active.recordings:
            if recording.capture is self:
                return recording
        return None

    def _on_layer(self, tap: Tap, module: nn.Module, args: tuple, kwargs: dict, output: Any = None) -> None:
        if recording := self._recording():
            recording.take(tap, output if tap.side == "output" else args[0] if args else kwargs)

    def _on_mask(self, module: nn.Module, args: tuple, kwargs: dict) -> None:
        if (recording := self._recording()) and self.plan.mask and not recording.mask_known:
            recording.mask = read_at_module(self.plan.mask, module, args, kwargs, self.plan.time_major)
            recording.mask_known = True

    def _on_entry(self, module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        recording = self._recording()
        if not recording or not args or not isinstance(x := args[0], Tensor | PackedSequence):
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
        return recording.nudge(output) if recording and recording.nudge else None

    def _on_dropout(self, module: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor | None:
        recording = self._recording()
        return recording.dropout(module, output) if recording and recording.dropout else None


def _takes_mask(function: Callable) -> bool:
    return inspect.isfunction(function) and "mask" in inspect.signature(function).parameters

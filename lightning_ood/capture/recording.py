"""What one call of the model shows at the watched layers, pooled as it arrives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ..base.precision import full_precision
from ..base.transfers import to_device
from ..detectors.base import LOGITS_LAYER
from .batches import main_tensor, sizes
from .masks import as_mask, from_lengths
from .plan import Plan, Tap
from .pooling import on_grid, pool, two_sided


class Embeddings(NamedTuple):
    features: dict[str, Tensor]  # (B, p), or (B, *S, p) for layers that are scored position by position
    mask: Tensor | None = None  # (B, T), True at the real positions of padded input
    precision: str = "float32"  # in which the model computed them
    size: Sequence[int] | None = None  # of a pixel model's logits


class CaptureError(RuntimeError):
    """A step did not give one embedding per sample at every watched layer."""


class Recording:
    """`nudge` changes what enters the model, and `dropout` what leaves its dropout modules."""

    def __init__(
        self,
        plan: Plan,
        poolings: Mapping[str, tuple[Callable, bool]],
        mask: Any,
        nudge: Callable[[Tensor], Tensor] | None = None,
        dropout: Callable[[nn.Module, Tensor], Tensor] | None = None,
    ) -> None:
        self.plan, self.poolings, self.nudge, self.dropout = plan, poolings, nudge, dropout
        self.features: dict[str, Tensor] = {}
        self.waiting: list[tuple[Tap, Tensor]] = []  # fired before their mask was known
        self.fired: dict[str, int] = {}
        self.taken = self.entries = 0
        self.problem: CaptureError | None = None  # raised only afterwards, so that the user's own step runs on
        self.precision = "float32"
        self.poison: Tensor | None = None  # (B,): NaN where the input is not finite, else 0
        self.grid: Sequence[int] | None = None  # on which pixel layers are scored
        self.size: Sequence[int] | None = None  # of the last of them, the logits
        self.steps = 0  # the padded length of the input
        self.masks: list[Tensor | None] = []  # (B, T) or lengths (B,), for each call of the mask's module
        if plan.mask is not None and plan.mask.module is None:
            if mask is None:
                raise CaptureError(
                    f"The padding mask, {plan.mask}, is missing from this batch. Add it, or pass mask_fn."
                )
            self.masks.append(as_mask(plan.mask, mask))

    def take(self, tap: Tap, value: Any) -> None:
        self.fired[tap.name] = times = self.fired.get(tap.name, 0) + 1
        if times != tap.call + 1:
            return
        self.taken += 1
        try:
            x, lengths = _dense(value, tap)
            if torch.is_autocast_enabled(x.device.type):
                self.precision = f"{torch.get_autocast_dtype(x.device.type)} autocast".removeprefix("torch.")
            elif x.element_size() == 2 and self.precision == "float32":
                self.precision = str(x.dtype).removeprefix("torch.")
            if self.nudge is None and x.requires_grad:
                x = x.detach()
            if lengths is None and tap.masked and len(self.masks) <= tap.mask_call:
                self.waiting.append((tap, x.clone()))
            else:
                self.features[tap.name] = self._pooled(tap, x, lengths)
        except CaptureError as problem:
            self.problem = self.problem or problem

    @property
    def reached(self) -> list[Tap]:
        """The watched layers that the call got to."""
        return [tap for tap in self.plan.taps if self.fired.get(tap.name, 0) > tap.call]

    def _pooled(self, tap: Tap, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        known = tap.masked and tap.mask_call < len(self.masks)
        mask = lengths if lengths is not None else self.masks[tap.mask_call] if known else None
        if mask is not None:
            steps = x.shape[1 if tap.pooling == "function" else 3 - tap.channel_axis]
            mask = from_lengths(mask, steps, x.device) if mask.ndim == 1 else to_device(mask, x.device)
            if mask.shape != (x.shape[0], steps):
                raise CaptureError(f"Layer {tap.name!r} has {steps} positions, but the padding mask {mask.shape[1]}.")
        if tap.pooling == "function":
            function, takes_mask = self.poolings[tap.name]
            with full_precision(x.device):
                pooled = function(x.float(), mask=mask) if takes_mask else function(x.float())
                return pooled.to(torch.float32, copy=True)
        if tap.pooling == "pixel":
            shared = not tap.constants.get("centred")
            pooled = on_grid(x, tap, self.grid if shared else None)
            if shared:
                self.grid, self.size = pooled.shape[1:-1], x.movedim(tap.channel_axis, 1).shape[2:]
        else:
            pooled = pool(x, tap, mask)
        return two_sided(pooled) if tap.name == LOGITS_LAYER and not tap.constants.get("log_sum") else pooled

    def embeddings(self, batch: Any, taps: list[Tap] | None = None) -> Embeddings:
        """Return the embeddings of all watched layers, or of `taps`, if the call ran them as the fitted step does."""
        plan, taps = self.plan, taps or self.plan.taps
        if self.problem:
            raise self.problem
        while self.waiting:
            tap, x = self.waiting.pop()
            self.features[tap.name] = self._pooled(tap, x)
        views = abs(plan.views)
        for tap in taps:
            if tap.parts and tap.name in self.features:
                self.features[tap.name] = _averaged(self.features[tap.name], tap.parts, sizes(batch)[0])
        allowed = [] if torch.compiler.is_compiling() else [views * size for size in sizes(batch, plan.time_major)]
        for tap in taps:
            times = self.fired.get(tap.name, 0)
            if times <= tap.call or (times > tap.call + 1 and not tap.repeats):
                problem = f"ran {times} times on one batch" if times else "did not run on this batch"
            elif allowed and self.features[tap.name].shape[0] not in allowed:
                problem = f"gave {self.features[tap.name].shape[0]} rows for a batch of {allowed[0] // views}"
            else:
                continue
            raise CaptureError(
                f"Layer {tap.name!r} {problem}, unlike in {plan.step}, which the scorer was fitted through. Fit with "
                "forward_fn=lambda module, batch: … that runs a batch as it is served."
            )
        features = {tap.name: self.features[tap.name] for tap in taps}
        mask = self._mask(features, taps)
        if self.poison is not None:
            first = features[taps[0].name]
            features[taps[0].name] = first + self.poison.reshape(-1, *[1] * (first.ndim - 1))
        if views > 1:
            features = {name: _averaged(z, plan.views, z.shape[0] // views) for name, z in features.items()}
            mask = None if mask is None else _averaged(mask.float(), plan.views, mask.shape[0] // views) > 0
        return Embeddings(features, mask, self.precision, self.size)

    def _mask(self, features: dict[str, Tensor], taps: list[Tap]) -> Tensor | None:
        """Return the mask, and pad token layers to it: packed and nested tensors end with their longest row."""
        mask = self.masks[0] if self.masks else None
        names = [
            tap.name for tap in taps if tap.pooling == "token" and (tap.masked or tap.name != self.plan.attribution)
        ]
        if mask is None or (mask.ndim == 1 and not names and not (self.nudge and self.steps)):
            return None
        device = features[taps[0].name].device
        if mask.ndim == 1:
            mask = from_lengths(mask, max([self.steps, *(features[name].shape[1] for name in names)]), device)
        for name in names:
            if features[name].shape[1] != mask.shape[1]:
                features[name] = nn.functional.pad(features[name], (0, 0, 0, mask.shape[1] - features[name].shape[1]))
        return to_device(mask, device)


def _averaged(z: Tensor, order: int, rows: int) -> Tensor:
    """Return the mean of each sample's views or parts, which lie next to each other if `order` is negative."""
    if z.shape[0] % rows:
        return z
    return z.unflatten(0, (-1, rows)).mean(0) if order > 0 else z.unflatten(0, (rows, -1)).mean(1)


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

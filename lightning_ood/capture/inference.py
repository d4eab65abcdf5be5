"""From one traced step to a plan."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..detectors.base import LOGITS_LAYER
from .batches import cloned, is_sequence, leaves
from .hooks import Capture, Embeddings
from .labels import has_logits, head_shape, infer_fields, infer_labels, is_soft
from .layers import make_tap, named_taps
from .masks import infer_mask
from .plan import Functions, MaskSource, Plan, Tap, modules_by_name
from .stages import automatic_taps, with_layout
from .trace import CONVOLUTIONS, Trace, trace_step

MAX_TOKEN_CLASSES = 4096  # past this, as in a language model, per-token logits cost more than they tell
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def infer_plan(
    model: nn.Module, steps: Mapping[str, Callable[[Any], Any]], batch: Any, functions: Functions, default: bool
) -> tuple[Plan, Embeddings]:
    """Work out what to watch, using the first of `steps` that runs the batch. Also returns that batch's embeddings.

    For the `default` detectors, the first feature map is also watched for where it is active.
    """
    step, trace = _trace(model, steps, batch)
    labels, layers = infer_labels(trace, functions), functions.layers
    if layers is None:
        per_token = bool(labels and labels.per_token and labels.count <= MAX_TOKEN_CLASSES)
        taps = automatic_taps(trace, per_token)
    else:
        taps = named_taps(trace, modules_by_name(model), layers)

    if default:
        taps = with_layout(taps)

    plan = Plan(taps, step, labels=labels, fields=infer_fields(trace), time_major=trace.batch_size[1])
    if isinstance(batch, Mapping | Tensor) or is_sequence(batch):
        plan.container = "mapping" if isinstance(batch, Mapping) else "sequence" if is_sequence(batch) else "tensor"
    tokens = any(tap.pooling == "token" for tap in taps)
    if labels and labels.per_token and not tokens:
        plan.labels = None
    if trace.head and has_logits(trace, labels, asked_for=not default):
        _add_logits(plan, trace, tokens)
    _add_mask(plan, trace, functions, automatic=layers is None)
    _add_entry(plan, trace)

    with Capture(model, plan, functions).attached() as capture:
        embeddings = capture.embed(steps[step], cloned(batch))
    _add_widths(plan, trace, embeddings)
    return plan, embeddings


def _trace(model: nn.Module, steps: Mapping[str, Callable[[Any], Any]], batch: Any) -> tuple[str, Trace]:
    for name, step in steps.items():
        trace = trace_step(model, step, cloned(batch))
        trace.batch = batch  # the step may have popped the labels from its copy
        if trace.error is None or _failed_after_network(model, trace):
            return name, trace
    raise ValueError(
        f"{' and '.join(steps)} failed on a batch of the data to fit on ({type(trace.error).__name__}: {trace.error}). "
        "Pass a fit_dataloader whose batches are like the validation batches, or forward_fn=lambda module, batch: …."
    ) from trace.error


def _failed_after_network(model: nn.Module, trace: Trace) -> bool:
    """Whether only the step's bookkeeping failed: on mixup's labels, or on a list that an epoch-start hook makes."""
    last = [module for module in model.modules() if isinstance(module, (nn.Linear, *CONVOLUTIONS))][-1:]
    return trace.head is not None and (
        bool(trace.losses)
        or any(call.module in last and call.output for call in trace.calls)
        or any(is_soft(leaf, head_shape(trace)) for _, leaf in leaves(trace.batch))
    )


def _add_logits(plan: Plan, trace: Trace, tokens: bool) -> None:
    assert trace.head
    shape = head_shape(trace)
    if len(shape) == 2 and shape[0] == trace.batch_size[0] and trace.counts[trace.head.name] == 1:
        pooling = None
    elif len(shape) == 3 and tokens and shape[-1] <= MAX_TOKEN_CLASSES:
        pooling = "token"
    else:
        return
    plan.taps.append(make_tap(trace, trace.head, "output", pooling))
    plan.taps[-1].name = LOGITS_LAYER
    plan.head = trace.head.name


def _add_mask(plan: Plan, trace: Trace, functions: Functions, automatic: bool) -> None:
    sequences = [tap for tap in plan.taps if len(tap.shape) == 3]
    if not sequences:
        return
    plan.mask = MaskSource("function") if functions.mask_fn else infer_mask(trace)
    if plan.mask is None:
        return
    text = any(isinstance(call.module, nn.Embedding) for call in trace.calls)
    steps = _mask_steps(plan.mask, trace, functions)
    for tap in sequences:
        tap.masked = _steps(tap) in steps
        if tap.masked and automatic and text and tap.pooling == "mean_std":
            tap.pooling = "mean"  # the deviation over a few words mostly tells their number
        if not tap.masked and tap.pooling not in ("function", "cls"):
            if not automatic:
                raise ValueError(
                    f"Layer {tap.name!r} has shape {tap.shape}, which the padding mask ({plan.mask}) does not fit, so "
                    "padding would change its scores. Give its pooling as a function, or pass a mask_fn that fits it."
                )
            if len(plan.taps) > 1 + (plan.head is not None):
                plan.taps.remove(tap)


def _steps(tap: Tap) -> int:
    return (
        tap.shape[0]
        if tap.batch_axis
        else tap.shape[1 if tap.pooling in ("function", "flatten") else 3 - tap.channel_axis]
    )


def _mask_steps(source: MaskSource, trace: Trace, functions: Functions) -> set[int]:
    """Return the sequence lengths that the mask fits."""
    if source.kind == "function":
        assert functions.mask_fn
        mask = torch.as_tensor(functions.mask_fn(trace.batch))
        if mask.ndim != 2 or len(mask) != trace.batch_size[0]:
            raise ValueError(f"mask_fn must return shape (batch, positions), True where real, not {list(mask.shape)}.")
        return {mask.shape[1]}
    calls = [call for call in trace.calls if call.name == source.module]
    if source.kind == "argument":
        return {value.shape[1] for key, value in calls[0].arguments.items() if key in source.path}
    inputs = [leaf for path, leaf in leaves(trace.batch) if path == source.path or source.kind != "batch"]
    padded = {leaf.shape[1 - trace.batch_size[1]] for leaf in inputs if isinstance(leaf, Tensor) and leaf.ndim > 1}
    seen = calls[0].input if calls else None
    if seen and len(seen.shape) > 1:
        padded.add(seen.shape[1 if seen.packed else 1 - trace.batch_size[1]])
    return padded


def _add_entry(plan: Plan, trace: Trace) -> None:
    entry = next((call for call in trace.calls if call.module._parameters and not call.has_children), None)
    if entry and entry.input and trace.counts[entry.name] == 1:
        plan.entry = entry.name
        plan.checks_input = (
            plan.mask is None
            and not trace.time_major_modules
            and len(entry.input.shape) > 1
            and entry.input.shape[0] == trace.batch_size[0]
        )
    end = trace.head.input.time if trace.head and trace.head.input else 0
    active = (call for call in trace.calls if isinstance(call.module, _DROPOUTS) and 0 < call.module.p < 1)
    plan.dropouts = list(dict.fromkeys(call.name for call in active if call.output and call.output.time < end))


def _add_widths(plan: Plan, trace: Trace, embeddings: Embeddings) -> None:
    logits = embeddings.features.get(LOGITS_LAYER)
    for tap in plan.taps:
        features = embeddings.features[tap.name]
        if tap.pooling == "function" and features.ndim != 2:
            raise ValueError(f"The pooling of {tap.name!r} must return (batch, width), not {list(features.shape)}.")
        tap.width = features.shape[-1]
        if logits is None or tap.name == LOGITS_LAYER:
            continue
        head = trace.head and trace.head.module
        assert isinstance(head, nn.Linear)
        if (tap.module, tap.side) == (plan.head, "input") and tap.pooling in ("none", "token"):
            plan.head_layer = tap.name
        elif plan.head_layer is None and features.shape == (*logits.shape[:-1], head.in_features):
            again = nn.functional.linear(
                features, head.weight.float(), None if head.bias is None else head.bias.float()
            )
            if (again - logits).nan_to_num().norm() <= 0.02 * logits.nan_to_num().norm():
                plan.head_layer = tap.name

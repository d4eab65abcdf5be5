"""From the served network, as it was traced, to a plan."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn

from ..detectors.base import LOGITS_LAYER
from .batches import cloned, is_sequence, leaves
from .extractor import FeatureExtractor
from .fields import infer_fields
from .labels import has_logits, has_sigmoid_head, infer_labels, logits_call, logits_shape
from .layers import make_tap, named_taps
from .masks import infer_mask
from .network import Network, find_network
from .pixels import attribution_tap, pixel_taps
from .plan import Functions, MaskSource, Plan, Tap, modules_by_name
from .recording import Embeddings
from .stages import automatic_taps, with_layout
from .trace import Step
from .weights import weight_and_bias

MAX_TOKEN_CLASSES = 4096  # past this, as in a language model, per-token logits cost more than they tell
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def infer_plan(
    model: nn.Module,
    steps: Mapping[str, Step],
    served: Mapping[str, Step],
    batches: list[Any],
    functions: Functions,
    default: bool,
    explain: bool,
    leaves_early: bool = True,
) -> tuple[Plan, Embeddings]:
    """Work out what to watch from one or two batches. Also returns the first one's embeddings.

    `steps` are the ways to validate a batch and `served` those to predict on it, the best first. For the `default`
    detectors, the first feature map is also watched for where it is active.
    """
    network, batch = find_network(model, steps, served, batches), batches[0]
    labels, layers, shape = infer_labels(network, functions), functions.layers, logits_shape(network)
    per_token = bool(labels and labels.per_position and len(shape) <= 3 and labels.count <= MAX_TOKEN_CLASSES)
    if layers is not None:
        taps = named_taps(network, modules_by_name(model), layers)
    elif labels and labels.per_position and len(shape) in (4, 5):
        taps = pixel_taps(network, len(shape) - 2)
    else:
        taps = automatic_taps(network, per_token)

    tokens, pixels = (any(tap.pooling == pooling for tap in taps) for pooling in ("token", "pixel"))
    plan = Plan(with_layout(taps) if default and not (tokens or pixels) else taps, network.step, labels=labels)
    plan.fields = infer_fields(network)
    plan.time_major, plan.views = network.time_major, network.views
    if isinstance(batch, Mapping | Tensor) or is_sequence(batch):
        plan.container = "mapping" if isinstance(batch, Mapping) else "sequence" if is_sequence(batch) else "tensor"
    if labels and labels.per_position and not (tokens or pixels):
        plan.labels = None
    if pixels:
        _add_logit_map(plan, network, default)
    elif has_logits(network, labels, asked_for=not default):
        _add_logits(plan, network, tokens)
    # A tagger's own layers are late ones, in which an unusual token has spread to its neighbours.
    if explain and not pixels and (tap := attribution_tap(network, [] if tokens else taps)):
        plan.taps, plan.attribution = [*plan.taps, tap], tap.name
    _add_mask(plan, network, functions, automatic=layers is None)
    _add_entry(plan, network)
    _add_unrelated(plan, network, model)

    extractor = FeatureExtractor(model, plan, functions, leaves_early=leaves_early)
    embeddings = extractor.embed({**served, **steps}[plan.step], cloned(batch))
    _add_widths(plan, network, embeddings)
    return plan, embeddings


def _add_logits(plan: Plan, network: Network, tokens: bool) -> None:
    call, shape = logits_call(network), logits_shape(network)
    if len(shape) == 2 or (len(shape) == 3 and tokens and shape[-1] <= MAX_TOKEN_CLASSES):
        if call.output and call.output.of_input:
            plan.taps.append(make_tap(network, call, "output", "token" if len(shape) == 3 else None))
            plan.taps[-1].name = LOGITS_LAYER
            plan.head, plan.multi_label = call.name, shape[-1] > 1 and has_sigmoid_head(network)


def _add_logit_map(plan: Plan, network: Network, default: bool) -> None:
    """Watch the logits where they are largest: many networks enlarge them after the head."""
    call = logits_call(network)
    tap = make_tap(network, call, "output", "pixel")
    for outer in call.ancestors:
        seen = outer.output
        if seen and call.output and seen.lineage == call.output.lineage and len(seen.shape) == len(tap.shape):
            enlarged = math.prod(seen.shape) > math.prod(tap.shape)
            if enlarged and seen.shape[tap.channel_axis] == tap.shape[tap.channel_axis]:
                tap = replace(tap, module=outer.name, call=outer.number, shape=list(seen.shape))
    plan.taps.append(replace(tap, name=LOGITS_LAYER, constants=plan.taps[-1].constants | {"log_sum": default}))


def _add_mask(plan: Plan, network: Network, functions: Functions, automatic: bool) -> None:
    sequences = [tap for tap in plan.taps if len(tap.shape) == 3]
    if not sequences and not any(call.input and len(call.input.shape) == 3 for call in network.calls):
        return
    plan.mask = MaskSource("function") if functions.mask_fn else infer_mask(network)
    if plan.mask is None:
        return
    if automatic and any(not tap.parts for tap in plan.taps):  # the mean over the parts would count the padded ones
        plan.taps = [tap for tap in plan.taps if not tap.parts or tap.name == plan.attribution]
        sequences = [tap for tap in sequences if tap in plan.taps]
    text = any(isinstance(call.module, nn.Embedding) for call in network.calls)
    masks = [call for call in network.trace.calls if call.name == plan.mask.module]
    calls = {(call.name, call.number): call for call in network.trace.calls}
    for tap in sequences:
        # Each half of a pair has its own mask: that of the call which reads the same input.
        origins = calls[tap.module, tap.call].seen(tap.side).origins  # type: ignore[union-attr]
        own = [call.number for call in masks if call.input and call.input.origins & origins]
        tap.mask_call = own[0] if own else 0
        tap.masked = _steps(tap) in _mask_steps(plan.mask, tap.mask_call, network, functions)
        if tap.masked and automatic and text and tap.pooling == "mean_std":
            tap.pooling = "mean"  # the deviation over a few words mostly tells their number
        if not tap.masked and tap.pooling not in ("function", "cls") and tap.name != plan.attribution:
            if not automatic:
                raise ValueError(
                    f"Layer {tap.name!r} has shape {tap.shape}, which the padding mask ({plan.mask}) does not fit, so "
                    "padding would change its scores. Give its pooling as a function, or pass a mask_fn that fits it."
                )
            if len(plan.taps) > 1 + (plan.head is not None):
                plan.taps.remove(tap)


def _steps(tap: Tap) -> int:
    if tap.batch_axis:
        return tap.shape[0]
    return tap.shape[1 if tap.pooling in ("function", "flatten") else 3 - tap.channel_axis]


def _mask_steps(source: MaskSource, number: int, network: Network, functions: Functions) -> set[int]:
    """Return the sequence lengths that the mask fits."""
    batch, axis = network.trace.batch, 0 if network.time_major else source.axis
    if source.kind == "function":
        assert functions.mask_fn
        mask = torch.as_tensor(functions.mask_fn(batch))
        if mask.ndim != 2 or len(mask) != network.rows:
            raise ValueError(f"mask_fn must return shape (batch, positions), True where real, not {list(mask.shape)}.")
        return {mask.shape[1]}
    calls = [call for call in network.trace.calls if (call.name, call.number) == (source.module, number)]
    if source.kind == "argument":
        return {value.shape[1] for key, value in calls[0].arguments.items() if key in source.path}
    inputs = [leaf for path, leaf in leaves(batch) if path == source.path or source.kind in ("lengths", "packed")]
    padded = {leaf.shape[axis] for leaf in inputs if isinstance(leaf, Tensor) and leaf.ndim > axis}
    seen = calls[0].input if calls else None
    if seen and len(seen.shape) > 1:
        padded.add(seen.shape[1 if seen.packed else axis])
    return padded


def _add_entry(plan: Plan, network: Network) -> None:
    entry = next((call for call in network.calls if call.module._parameters and not call.has_children), None)
    if entry and entry.input and entry.number == 0 and network.counts[entry.name] == 1:
        plan.entry = entry.name
        scored = [(tap.module, tap.side, len(tap.shape)) for tap in plan.taps if tap.name != plan.attribution]
        plan.checks_input = (
            plan.mask is None
            and not network.trace.time_major_modules
            and len(entry.input.shape) > 1
            and entry.input.shape[0] == network.rows
            and (entry.name, "input", 2) not in scored
        )
    active = (call for call in network.calls if isinstance(call.module, _DROPOUTS) and 0 < call.module.p < 1)
    plan.dropouts = list(dict.fromkeys(call.name for call in active))


def _add_unrelated(plan: Plan, network: Network, model: nn.Module) -> None:
    places = {(tap.module, tap.call): tap for tap in plan.taps}
    watched = [call for call in network.trace.calls if (call.name, call.number) in places and call.output]
    lineage = reduce(or_, (call.output.lineage for call in watched if call.output), 0)
    feeding = [call for call in network.trace.calls if call.output and not call.output.lineage & ~lineage]
    used = {call.name.partition(".")[0] for call in (*network.calls, *watched, *feeding)} | network.trace.weight_owners
    plan.unrelated = [name for name in modules_by_name(model) if name and "." not in name and name not in used]


def _add_widths(plan: Plan, network: Network, embeddings: Embeddings) -> None:
    logits, head = embeddings.features.get(LOGITS_LAYER), logits_call(network).module
    for tap in plan.taps:
        features = embeddings.features[tap.name]
        if tap.pooling == "function" and features.ndim != 2:
            raise ValueError(f"The pooling of {tap.name!r} must return (batch, width), not {list(features.shape)}.")
        tap.width = features.shape[-1]
        if (
            logits is None
            or tap.name in (LOGITS_LAYER, plan.attribution)
            or not isinstance(head, nn.Linear)
            or head.out_features == 1
        ):
            continue
        if (tap.module, tap.side) == (plan.head, "input") and tap.pooling in ("none", "token"):
            plan.head_layer = tap.name
        elif plan.head_layer is None and features.shape == (*logits.shape[:-1], head.in_features):
            again = nn.functional.linear(features, *weight_and_bias(head))
            if (again - logits).nan_to_num().norm() <= 0.02 * logits.nan_to_num().norm():
                plan.head_layer = tap.name

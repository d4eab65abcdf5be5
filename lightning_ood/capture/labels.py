"""Finding the logits and a batch's classes, and reading those."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from .axes import channel_axis
from .batches import Path, find, leaves
from .network import Network
from .plan import Functions, LabelSource, Plan
from .trace import Call, Loss

_LABEL = re.compile(r"(^|_)(y|labels?|targets?|class(es)?|tags?)(_ids?)?$")
_NO_LABEL = re.compile(r"(^|_)(lengths?|lens?|counts?|index|indices|idx|ids?|mask|n|num)(_|$)")


def losses_of(network: Network) -> list[Loss]:
    """Return the losses whose last layer is the network's head, or an adapter beside it."""
    assert network.head.output
    later = [call for call in network.trace.calls if call.input and call.input.lineage & network.head.bit]
    beyond = sum(call.bit for call in later)
    return [loss for loss in network.trace.losses if loss.lineage & network.head.bit and not loss.lineage & beyond]


def logits_call(network: Network) -> Call:
    """Return the module that gives the head's finished result: the head, or what adds an adapter or a scale to it."""
    head, losses = network.head, losses_of(network)
    assert head.output
    lineage = losses[0].lineage if losses else network.trace.result
    around = [call for call in (head, *head.ancestors) if call.output and call.output.floating]
    if not isinstance(head.module, nn.Linear) or (losses and losses[0].width not in (1, *head.output.shape[1:])):
        scored = [call for call in around if call.output and losses and call.output.first_seen == losses[0].first_seen]
        around = scored[:1] or around
    whole = [call for call in around if call.output and not lineage & ~call.output.lineage]
    return whole[0] if whole and (losses or whole[0].output.shape == head.output.shape) else head  # type: ignore[union-attr]


def logits_shape(network: Network) -> tuple[int, ...]:
    """Return the shape of what may be logits as (samples, *positions, classes), or () if its axes are unclear."""
    call = logits_call(network)
    assert call.output
    shape, axis = call.output.shape, len(call.output.shape) > 1 and channel_axis(network, call, "output")
    if not axis:
        return ()
    return (shape[0] // abs(network.views), *shape[1:axis], *shape[axis + 1 :], shape[axis])


def _is_share(value: Tensor) -> bool:
    return bool(((value >= 0) & (value <= 1)).all())


def _is_soft(value: Any, shape: tuple[int, ...]) -> bool:
    """Whether this is a distribution over the classes per row, as mixup gives."""
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.ndim == 2 and value.shape == shape):
        return False
    return shape[1] > 1 and _is_share(value) and bool(((value.sum(1) - 1).abs() < 0.02).all())


def _targets(network: Network) -> list[tuple[Path, Tensor]]:
    found = leaves(network.trace.batch)
    return [(path, leaf) for path, leaf in found if isinstance(leaf, Tensor) and tuple(path) not in network.inputs]


def has_sigmoid_head(network: Network) -> bool:
    """Whether each output is a yes or no of its own: by the loss, or without one by targets of nothing but 0 and 1."""
    shape = logits_shape(network)
    if losses := losses_of(network):
        return any(loss.kind == "sigmoid" for loss in losses)
    alike = [leaf for _, leaf in _targets(network) if shape and leaf.numel() == torch.Size(shape).numel()]
    return any(bool(((leaf == 0) | (leaf == 1)).all()) and not _is_soft(leaf.float(), shape) for leaf in alike)


def infer_labels(network: Network, functions: Functions) -> LabelSource | None:
    shape, size = logits_shape(network), network.rows // abs(network.views)
    count, sigmoid = shape[-1] if shape else 0, has_sigmoid_head(network)
    binary = sigmoid and count == 1
    if functions.label_fn is not None:
        if functions.label_fn is False:
            return None
        labels = torch.as_tensor(functions.label_fn(network.trace.batch))
        per_position = labels.ndim > 2 or (labels.ndim == 2 and labels.shape[1] > 1 and not labels.is_floating_point())
        return LabelSource(None, per_position, count + binary)

    candidates: list[tuple[Path, Tensor, bool]] = []
    for path, leaf in _targets(network):
        positions = leaf.shape[2:] if leaf.ndim == len(shape) > 2 and leaf.shape[1] == 1 else leaf.shape[1:]
        if leaf.shape in ((size,), (size, 1)) or _is_soft(leaf, shape):
            candidates.append((path, leaf, False))
        elif len(shape) > 3 and count > 1 and leaf.shape[:2] == (size, count) and leaf.ndim == len(shape):
            if bool(((leaf == 0) | (leaf == 1)).all()):
                return LabelSource(path, True, count, one_hot=True)
        elif (binary or not (leaf.is_floating_point() or leaf.dtype == torch.bool)) and len(shape) > 2:
            # A map of labels may be finer than the logits, which are then enlarged for the loss.
            if leaf.shape == shape[:-1] or (len(positions) == len(shape) - 2 > 1 and len(leaf) == size):
                candidates.append((path, leaf, True))

    for loss in losses_of(network):
        targets = [candidate for candidate in candidates if tuple(candidate[0]) in loss.target]
        if len(targets) == 1 and (loss.kind == "softmax" or (binary and loss.kind == "sigmoid")):
            return LabelSource(targets[0][0], targets[0][2], 2 if binary else loss.width, loss.ignored, binary=binary)

    regressed = frozenset().union(*(loss.target for loss in losses_of(network) if loss.kind == "other"))
    plausible = []
    for path, leaf, per_position in candidates:
        name = str(path[-1])
        known = (leaf < count) & ((leaf >= -1) | (leaf == -100)) | (leaf == (255 if per_position else -1))
        within = _is_share(leaf) if binary else not leaf.is_floating_point() and count > 1 and bool(known.all())
        named = _LABEL.search(name)
        if _is_soft(leaf, shape) or (within and tuple(path) not in regressed):
            if named or (per_position and len(shape) > 3) or not _NO_LABEL.search(name):
                source = LabelSource(path, per_position, count + binary, bounded=True, binary=binary)
                plausible.append((bool(named), source))
    plausible = [pair for pair in plausible if pair[0]] or plausible
    return plausible[0][1] if len(plausible) == 1 else None


def has_logits(network: Network, labels: LabelSource | None, asked_for: bool) -> bool:
    """Whether the head's outputs are class scores, as opposed to, say, several regression targets.

    That takes evidence, or if the user `asked_for` a detector of logits, none to the contrary.
    """
    shape, losses = logits_shape(network), losses_of(network)
    if not shape or has_sigmoid_head(network):
        return bool(shape)
    if labels or shape[-1] == 1:
        return labels is not None and labels.count == shape[-1] > 1
    if any(loss.kind == "softmax" and loss.width == shape[-1] for loss in losses):
        return True
    if losses or not asked_for:
        return False
    alike = (leaf for _, leaf in leaves(network.trace.batch) if isinstance(leaf, Tensor) and leaf.shape == shape)
    return not any(leaf.is_floating_point() and not _is_soft(leaf, shape) for leaf in alike)


def read_labels(plan: Plan, functions: Functions, batch: Any) -> Tensor | None:
    """Return the batch's classes, (B,) or per position (B, *S), with -1 where there is none."""
    source = plan.labels
    if source is None:
        return None
    found = functions.label_fn(batch) if source.path is None and functions.label_fn else find(batch, source.path or [])
    if found is None or (source.path is not None and not isinstance(found, Tensor)):
        return None
    labels = torch.as_tensor(found)
    if source.one_hot and labels.shape[1] == source.count:
        labels = labels.float().argmax(1)
    elif source.per_position:
        labels = labels.T if plan.time_major else labels.squeeze(1) if labels.ndim > 3 else labels
    elif labels.ndim == 2:
        labels = labels.argmax(1) if labels.shape[1] > 1 else labels[:, 0]
    labels = (labels.round() if labels.is_floating_point() else labels).long()
    absent = (labels == source.ignored) | (labels >= source.count) if source.bounded else labels == source.ignored
    return labels.masked_fill(absent, -1)

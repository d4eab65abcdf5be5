"""Finding a batch's classes, reading them, and standing in for them where a batch has none."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .batches import Path, find, is_sequence, leaves, main_tensor, parts, sizes
from .plan import Field, Functions, LabelSource, Plan
from .trace import Trace

_LABEL = re.compile(r"(^|_)(y|labels?|targets?|class(es)?|tags?)(_ids?)?$")
_NO_LABEL = re.compile(r"(^|_)(lengths?|lens?|counts?|index|indices|idx|ids?|mask|n|num)(_|$)")


def head_shape(trace: Trace) -> tuple[int, ...]:
    """Return the shape of what a linear head gives, if it is wide enough to be logits."""
    head = trace.head
    if head and isinstance(head.module, nn.Linear) and head.output and head.output.shape[-1] > 1:
        return head.output.shape
    return ()


def is_soft(value: Any, shape: tuple[int, ...]) -> bool:
    """Whether this is a distribution over the classes per row, as mixup gives."""
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.ndim == 2 and value.shape == shape):
        return False
    return bool((value >= 0).all() and ((value.sum(1) - 1).abs() < 0.02).all())


def infer_labels(trace: Trace, functions: Functions) -> LabelSource | None:
    shape, (size, _) = head_shape(trace), trace.batch_size
    count = shape[-1] if shape else 0
    if functions.label_fn is not None:
        if functions.label_fn is False:
            return None
        labels = torch.as_tensor(functions.label_fn(trace.batch))
        return LabelSource(None, labels.ndim == 2 and labels.shape[1] > 1 and not labels.is_floating_point(), count)

    candidates: list[tuple[Path, Tensor, bool]] = []
    for path, leaf in leaves(trace.batch):
        if isinstance(leaf, Tensor) and tuple(path) not in trace.inputs:
            integer = not leaf.is_floating_point() and leaf.dtype != torch.bool
            if leaf.shape in ((size,), (size, 1)) or is_soft(leaf, shape):
                candidates.append((path, leaf, False))
            elif integer and len(shape) == 3 and leaf.shape == shape[:2]:
                candidates.append((path, leaf, True))

    for loss in trace.losses:
        targets = [candidate for candidate in candidates if tuple(candidate[0]) in loss.target]
        if loss.classifies and len(targets) == 1:
            return LabelSource(targets[0][0], targets[0][2], loss.width, loss.ignored)

    regressed = frozenset().union(*(loss.target for loss in trace.losses if not loss.classifies))
    plausible = []
    for path, leaf, per_token in candidates:
        name = str(path[-1])
        within = not leaf.is_floating_point() and bool(((leaf < count) & ((leaf >= -1) | (leaf == -100))).all())
        named = _LABEL.search(name)
        if count and (is_soft(leaf, shape) or (within and tuple(path) not in regressed)):
            if named or not _NO_LABEL.search(name):
                plausible.append((bool(named), LabelSource(path, per_token, count, bounded=True)))
    plausible = [pair for pair in plausible if pair[0]] or plausible
    return plausible[0][1] if len(plausible) == 1 else None


def has_logits(trace: Trace, labels: LabelSource | None, asked_for: bool) -> bool:
    """Whether the head's outputs are class scores, as opposed to, say, several regression targets.

    That takes evidence, or if the user `asked_for` a detector of logits, none to the contrary.
    """
    shape = head_shape(trace)
    if labels or not shape:
        return bool(shape) and labels is not None and labels.count == shape[-1]
    if any(loss.classifies and loss.width == shape[-1] for loss in trace.losses):
        return True
    if trace.losses or not asked_for:
        return False
    targets = (leaf for _, leaf in leaves(trace.batch) if isinstance(leaf, Tensor) and leaf.shape == shape)
    return not any(leaf.is_floating_point() and not is_soft(leaf, shape) for leaf in targets)


def read_labels(plan: Plan, functions: Functions, batch: Any) -> Tensor | None:
    """Return the batch's classes, (B,) or per token (B, T), with -1 where there is none."""
    source = plan.labels
    if source is None:
        return None
    found = functions.label_fn(batch) if source.path is None and functions.label_fn else find(batch, source.path or [])
    if found is None:
        return None
    labels = torch.as_tensor(found)
    if source.per_token:
        labels = labels.T if plan.time_major else labels
    elif labels.ndim == 2:
        labels = labels.argmax(1) if labels.shape[1] > 1 else labels[:, 0]
    labels = labels.long()
    absent = (labels == source.ignored) | (labels >= source.count) if source.bounded else labels == source.ignored
    return labels.masked_fill(absent, -1)


def infer_fields(trace: Trace) -> list[Field]:
    first = main_tensor(trace.batch)
    leading = tuple(first.shape[:2]) if isinstance(first, Tensor) else ()
    fields: list[Field] = []
    for key, value in parts(trace.batch):
        field = Field(
            key, optional=bool(fields or isinstance(key, str)) and all(path[:1] != (key,) for path in trace.inputs)
        )
        if isinstance(value, Tensor) and value.ndim:
            field.dtype = str(value.dtype).removeprefix("torch.")
            field.shared_axes = 2 if len(leading) == 2 and value.shape[:2] == leading else 1
            field.shape = list(value.shape[field.shared_axes :])
        fields.append(field)
    return fields


def completed(plan: Plan, batch: Any) -> Any:
    """Give an unlabelled batch the form of a labelled one. The step is left before it reads what is made up."""
    if plan.container == "tensor":
        return batch[0] if is_sequence(batch) else batch
    if plan.container == "mapping":
        needed = [field for field in plan.fields if not field.optional]
        if isinstance(batch, Tensor) and len(needed) == 1:
            batch = {needed[0].key: batch}
        if not isinstance(batch, Mapping) or all(field.key in batch for field in plan.fields):
            return batch
        filled: Any = copy.copy(batch)
        filled.update({f.key: _stand_in(plan, f, batch) for f in plan.fields if f.optional and f.key not in batch})
        return filled
    if plan.container != "sequence":
        return batch
    given = list(batch) if is_sequence(batch) else [batch]
    absent = len(plan.fields) - len(given)
    optional = [field for field in plan.fields if field.optional]
    if not 0 < absent <= len(optional):
        return batch if is_sequence(batch) else given
    for field in optional[-absent:]:
        given.insert(int(field.key), _stand_in(plan, field, batch))
    return given


def _stand_in(plan: Plan, field: Field, batch: Any) -> Tensor | None:
    first = main_tensor(batch)
    if field.dtype is None or first is None:
        return None
    leading = (
        first.shape[:2] if field.shared_axes == 2 and isinstance(first, Tensor) else sizes(batch, plan.time_major)[:1]
    )
    return torch.zeros(*leading, *field.shape, dtype=getattr(torch, field.dtype), device=first.data.device)

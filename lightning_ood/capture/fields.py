"""The parts of a batch, and standing in for the labels where a batch has none."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .batches import is_sequence, main_tensor, parts, sizes
from .network import Network
from .plan import Field, Plan


def infer_fields(network: Network) -> list[Field]:
    first = main_tensor(network.trace.batch)
    leading = tuple(first.shape[:2]) if isinstance(first, Tensor) else ()
    fields: list[Field] = []
    for key, value in parts(network.trace.batch):
        field = Field(
            key, optional=bool(fields or isinstance(key, str)) and all(path[:1] != (key,) for path in network.inputs)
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

"""A guard as one ONNX graph."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.batches import leaves
from ..detectors.base import RERUNS
from ..scoring.result import named_outputs
from .stored import StoredScorer


class _Flat(nn.Module):
    """The guard with positional tensors in, and a flat tuple of tensors out."""

    def __init__(self, guard: nn.Module, keywords: list[str] | None) -> None:
        super().__init__()
        self.guard, self.keywords = guard, keywords

    def outputs(self, inputs: tuple[Tensor, ...]) -> dict[str, Any]:
        prediction, result = (
            self.guard(**dict(zip(self.keywords, inputs, strict=True))) if self.keywords else self.guard(*inputs)
        )
        (_, first), *others = leaves(prediction)
        flags = {name: value for name, value in named_outputs(result).items() if isinstance(value, Tensor)}
        outputs = {"prediction": first, **flags}
        return outputs | {".".join(map(str, ["prediction", *path])): tensor for path, tensor in others}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(inputs).values())


def export_onnx(
    guard: nn.Module, model: nn.Module, stored: StoredScorer, path: str | os.PathLike, example: Any
) -> None:
    if torch.__version__ < "2.9":
        raise RuntimeError(f"Exporting a guard to ONNX takes torch 2.9 or later, and this is {torch.__version__}.")
    try:
        from onnx_ir.passes.common import NameFixPass
    except ImportError as error:
        raise ImportError("Exporting takes the onnx extra of lightning-ood: pip install onnx onnxscript.") from error

    detectors = [assignment.detector for assignment in stored.scorer.detectors.assignments]
    if rerunning := sorted({detector.name for detector in detectors if detector.needs & RERUNS}):
        raise ValueError(
            f"One graph cannot hold the extra passes of {' and '.join(rerunning)}. Fit without them to export."
        )
    if stored.scorer.groups is not None and stored.scorer.groups.names:
        raise ValueError("A graph cannot take groups that are strings. Fit with a group_fn that gives whole numbers.")
    keywords = list(example) if isinstance(example, Mapping) else None
    inputs = tuple(example.values() if keywords else [example] if isinstance(example, Tensor) else example)
    if not inputs or not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in inputs):
        raise TypeError("example_inputs is a tensor, a tuple of tensors or a dict of tensors, each with a batch axis.")
    parameters = inspect.signature(model.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    names = keywords or [names[place] if place < len(names) else f"input_{place}" for place in range(len(inputs))]

    # An example of one row would fix the batch size at 1.
    axis = int(stored.plan.time_major)
    inputs = tuple(
        torch.cat([x, x], min(axis, x.ndim - 1)) if x.shape[min(axis, x.ndim - 1)] == 1 else x.clone() for x in inputs
    )
    # The batch axis must be free. Every other one, such as a sequence's length, is free if the model allows it.
    free, auto = "batch", torch.export.Dim.AUTO
    axes = tuple({place: free if place == min(axis, x.ndim - 1) else auto for place in range(x.ndim)} for x in inputs)
    flat = _Flat(guard, keywords).eval()
    program = torch.onnx.export(
        flat, inputs, input_names=names, output_names=list(flat.outputs(inputs)), dynamic_shapes=(axes,), verbose=False
    )
    assert program is not None
    NameFixPass()(program.model)  # an input called `cat` or `mean` would clash with the value of that operation
    program.save(path, external_data=False)

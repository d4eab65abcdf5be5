"""The fitted detectors of all layers: from embeddings to single scores."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .detectors import Detector
from .detectors.base import RERUNS, Model
from .fitted import Fitted
from .precision import full_precision
from .recipe import Assignment, Layer
from .statistics import Need

CHUNK = 512  # rows scored at once, which bounds the memory of neighbours and per-class planes


class Scores(NamedTuple):
    """The single scores of one batch. A row or token with anything non-finite in it is +inf throughout."""

    rows: Tensor  # (B, K)
    tokens: Tensor | None = None  # (B, T, K of token layers)
    mask: Tensor | None = None  # (B, T)


def check_features(features: Mapping[str, Tensor], widths: Mapping[str, int], token_layers: Sequence[str]) -> None:
    for name, width in widths.items():
        if name not in features:
            raise ValueError(f"Layer {name!r} is missing: the scorer has {list(widths)}, and got {list(features)}.")
        shape = features[name].shape
        if len(shape) != 2 + (name in token_layers) or shape[-1] != width:
            wanted = f"(n, tokens, {width})" if name in token_layers else f"(n, {width})"
            raise ValueError(
                f"Layer {name!r} has shape {tuple(shape)} where the scorer has {wanted}. Use the model and the input "
                "size that it was fitted on, or a pooling whose width does not depend on the input."
            )
        if shape[0] != features[next(iter(widths))].shape[0]:
            raise ValueError(f"The layers differ in their number of rows: {[len(features[name]) for name in widths]}.")


class Bank(Fitted):
    """Column k of its scores is `detectors[k]` on `layers[k]`. While tuning, candidates share a key."""

    def __init__(self, assignments: Sequence[Assignment], layers: Sequence[Layer], summary: dict[str, Any]) -> None:
        super().__init__()
        self.widths = {layer.name: layer.width for layer in layers}
        self.token_layers = [layer.name for layer in layers if layer.tokens]
        self.summary = summary
        self.hold(assignments)

    def hold(self, assignments: Sequence[Assignment]) -> None:
        self.detectors = nn.ModuleList(assignment.detector for assignment in assignments)
        self.layers = [assignment.layer for assignment in assignments]
        self.keys = [assignment.key for assignment in assignments]
        self.weights = [assignment.weights for assignment in assignments]
        self.token_columns = [column for column, layer in enumerate(self.layers) if layer in self.token_layers]
        self.reruns = [bool(assignment.detector.needs & RERUNS) for assignment in assignments]

    @property
    def assignments(self) -> list[Assignment]:
        detectors: list[Any] = list(self.detectors)
        return list(map(Assignment, self.layers, detectors, self.weights))

    @property
    def needs(self) -> Need:
        return reduce(or_, (assignment.detector.needs for assignment in self.assignments))

    def forward(self, features: Mapping[str, Tensor], mask: Tensor | None = None, model: Model | None = None) -> Scores:
        check_features(features, self.widths, self.token_layers)
        features = {name: features[name].detach().float() for name in self.widths}
        observed = [self._observe(column, features, model) for column in range(len(self.keys))]
        with full_precision(observed[0].device):
            columns = [_score(detector, z) for detector, z in zip(self.detectors, observed, strict=True)]
        # Row sums show a NaN or an infinity in the embedding, whatever the detectors made of it.
        checks = [z.sum(1) for z in features.values() if z.ndim == 2]
        tokens = None
        if self.token_columns:
            tokens = torch.stack([columns[column] for column in self.token_columns], dim=2)
            tokens = _spoilt_to_inf(tokens, [features[name].sum(2) for name in self.token_layers])
            mask = torch.ones_like(tokens[..., 0], dtype=torch.bool) if mask is None else mask.to(tokens.device) != 0
            means = tokens.where(mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)
            for position, column in enumerate(self.token_columns):
                columns[column] = means[:, position]
        return Scores(_spoilt_to_inf(torch.stack(columns, dim=1), checks), tokens, None if tokens is None else mask)

    def _observe(self, column: int, features: Mapping[str, Tensor], model: Model | None) -> Tensor:
        if not self.reruns[column]:
            return features[self.layers[column]]
        detector = self.detectors[column]
        assert isinstance(detector, Detector)
        if model is None:
            raise ValueError(
                f"{detector.name} runs the model again, so it works in OODMonitorCallback and OODGuard only."
            )
        return detector.observe(model, self.layers[column])


def _score(detector: nn.Module, z: Tensor) -> Tensor:
    rows = z.flatten(0, 1) if z.ndim == 3 else z
    if torch.compiler.is_compiling() or rows.shape[0] <= CHUNK:
        scores = detector(rows)
    else:
        scores = torch.cat([detector(chunk) for chunk in rows.split(CHUNK)])
    if scores.ndim != 1:
        raise ValueError(f"{type(detector).__name__}.forward must return one score per row, not {tuple(scores.shape)}.")
    return scores.view(z.shape[:2]) if z.ndim == 3 else scores


def _spoilt_to_inf(scores: Tensor, checks: list[Tensor]) -> Tensor:
    total = reduce(torch.add, checks, scores.sum(-1))
    return scores.where((total.abs() < torch.inf)[..., None], torch.inf)

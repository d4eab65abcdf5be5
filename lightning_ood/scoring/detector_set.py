"""The fitted detectors of all layers: from embeddings to single scores."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.precision import full_precision
from ..base.records import Storable
from ..detectors import Detector
from ..detectors.base import LOGITS_LAYER, RERUNS, Model
from ..statistics import Need
from .positions import real_positions, row_scores, smoothed
from .recipe import Assignment, Layer

_CHUNK_VALUES = 2**18  # of the rows scored at once, which bounds the memory of neighbours and per-class planes


class Scores(NamedTuple):
    """The single scores of one batch. A row or position with anything non-finite in it is +inf throughout."""

    rows: Tensor  # (B, K)
    positions: Tensor | None = None  # (B, *S, those of the K that are on positions)
    mask: Tensor | None = None  # (B, *S)
    logits: Tensor | None = None  # (B, C)
    size: Sequence[int] | None = None  # at which pixel maps are given out


def check_features(features: Mapping[str, Tensor], layers: Sequence[Layer]) -> None:
    for name, width, axes, *_ in layers:
        if name not in features:
            names = [layer.name for layer in layers]
            raise ValueError(f"Layer {name!r} is missing: the scorer has {names}, and got {list(features)}.")
        shape = features[name].shape
        if len(shape) != 2 + axes or shape[-1] != width:
            raise ValueError(
                f"Layer {name!r} has shape {tuple(shape)} where the scorer has (n, {'positions, ' * axes}{width}). Use "
                "the model and the input size that it was fitted on, or a pooling whose width does not depend on them."
            )
        if shape[0] != features[layers[0].name].shape[0]:
            counts = [len(features[layer.name]) for layer in layers]
            raise ValueError(f"The layers differ in their number of rows: {counts}.")


class DetectorSet(Storable, record="detector_set"):
    """Column k of its scores is `detectors[k]` on the layer `layer_names[k]`. While tuning, candidates share a key."""

    def __init__(self, assignments: Sequence[Assignment], layers: Sequence[Layer], summary: dict[str, Any]) -> None:
        super().__init__()
        self.shapes: dict[str, Any] = {layer.name: [layer.width, layer.axes, list(layer.radius)] for layer in layers}
        self.summary = summary
        self.detectors = nn.ModuleList(assignment.detector for assignment in assignments)
        self.layer_names = [assignment.layer for assignment in assignments]
        self.keys = [assignment.key for assignment in assignments]
        self.weights = [assignment.weights for assignment in assignments]
        self.derive()

    def derive(self) -> None:
        self.cached_layers = [Layer(name, *shape) for name, shape in self.shapes.items()]
        self.cached_reruns = [bool(assignment.detector.needs & RERUNS) for assignment in self.assignments]

    @property
    def assignments(self) -> list[Assignment]:
        detectors: list[Any] = list(self.detectors)
        return list(map(Assignment, self.layer_names, detectors, self.weights))

    @property
    def position_columns(self) -> list[int]:
        return [column for column, name in enumerate(self.layer_names) if self.shapes[name][1]]

    @property
    def has_pixels(self) -> bool:
        return any(layer.axes > 1 for layer in self.cached_layers)

    @property
    def needs(self) -> Need:
        return reduce(or_, (assignment.detector.needs for assignment in self.assignments))

    def subset(self, columns: Sequence[int], layers: Sequence[str] | None = None) -> "DetectorSet":
        assignments = self.assignments
        kept = [layer for layer in self.cached_layers if layers is None or layer.name in layers]
        return DetectorSet([assignments[column] for column in columns], kept, self.summary)

    def forward(
        self,
        features: Mapping[str, Tensor],
        mask: Tensor | None = None,
        model: Model | None = None,
        columns: Sequence[int] | None = None,
    ) -> Scores:
        """Return all columns, or only the given ones."""
        check_features(features, self.cached_layers)
        features = {name: features[name].float() for name in self.shapes}
        detectors = list(self.detectors)
        columns = range(len(detectors)) if columns is None else columns
        observed = [self._observe(column, features, model) for column in columns]
        with full_precision(observed[0].device):
            found = [_score(detectors[column], z) for column, z in zip(columns, observed, strict=True)]
        logits = features.get(LOGITS_LAYER)
        logits = logits if logits is not None and logits.ndim == 2 else None
        flat = [z for z in features.values() if z.ndim == 2]
        places = [place for place, z in enumerate(observed) if z.ndim > 2]
        if not places:
            return Scores(_spoilt_to_inf(torch.stack(found, dim=1), flat), None, None, logits)
        radii = [self.shapes[self.layer_names[columns[place]]][2] for place in places]
        maps = [
            smoothed(found[place], radius) if radius else found[place]
            for place, radius in zip(places, radii, strict=True)
        ]
        positions = torch.stack(maps, dim=-1)
        positions = _spoilt_to_inf(positions, [z.sum(-1, keepdim=True) for z in features.values() if z.ndim > 2])
        mask = real_positions(positions, mask)
        for place, column in zip(places, row_scores(positions, mask).unbind(1), strict=True):
            found[place] = column
        return Scores(_spoilt_to_inf(torch.stack(found, dim=1), flat), positions, mask, logits)

    def _observe(self, column: int, features: Mapping[str, Tensor], model: Model | None) -> Tensor:
        if not self.cached_reruns[column]:
            return features[self.layer_names[column]]
        detector = self.detectors[column]
        assert isinstance(detector, Detector)
        if model is None:
            raise ValueError(
                f"{detector.name} runs the model again, so it works in OODMonitorCallback and OODGuard only."
            )
        return detector.observe(model, self.layer_names[column])


def _score(detector: nn.Module, z: Tensor) -> Tensor:
    rows, chunk = z.flatten(0, -2), max(512, min(_CHUNK_VALUES // z.shape[-1], 4096))
    if torch.compiler.is_compiling() or rows.shape[0] <= chunk:
        scores = detector(rows)
    else:
        scores = torch.cat([detector(part) for part in rows.split(chunk)])
    if scores.ndim != 1:
        raise ValueError(f"{type(detector).__name__}.forward must return one score per row, not {tuple(scores.shape)}.")
    return scores.view(z.shape[:-1]) if z.ndim > 2 else scores


def _spoilt_to_inf(scores: Tensor, embeddings: list[Tensor]) -> Tensor:
    """A sum shows a NaN or an infinity in the embeddings, whatever the detectors made of it."""
    total = torch.cat([scores, *embeddings], dim=-1).sum(-1, keepdim=True)
    return (scores + (total - total)).nan_to_num(torch.inf, torch.inf)

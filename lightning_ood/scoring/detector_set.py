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
from .centre_scores import CentreScores
from .positions import real_positions, row_scores, smoothed
from .recipe import Assignment, Layer, centre_weights, key_of

_CHUNK_VALUES = 2**18  # of the rows scored at once, which bounds the memory of neighbours and per-class planes


class Scores(NamedTuple):
    """The single scores of one batch. A row or position with anything non-finite in it is +inf or NaN throughout."""

    rows: Tensor  # (B, K)
    positions: Tensor | None = None  # (B, *S, those of the K that are on positions)
    mask: Tensor | None = None  # (B, *S)
    logits: Tensor | None = None  # (B, C)
    size: Sequence[int] | None = None  # at which pixel maps are given out


def check_features(features: Mapping[str, Tensor], layers: Sequence[Layer]) -> None:
    rows = None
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
        rows = shape[0] if rows is None else rows
        if shape[0] != rows:
            counts = [len(features[layer.name]) for layer in layers]
            raise ValueError(f"The layers differ in their number of rows: {counts}.")


class DetectorSet(Storable, record="detector_set"):
    """Its scores are those of `centres`, if it has any, and then one for each of `detectors`.

    `keys`, `layer_names` and `weights` have an entry for each. While tuning, a detector's candidates share a key.
    """

    def __init__(
        self,
        assignments: Sequence[Assignment],
        layers: Sequence[Layer],
        summary: dict[str, Any],
        centres: CentreScores | None = None,
    ) -> None:
        super().__init__()
        self.shapes: dict[str, Any] = {layer.name: [layer.width, layer.axes, list(layer.radius)] for layer in layers}
        self.summary, self.centres = summary, centres
        self.detectors = nn.ModuleList(assignment.detector for assignment in assignments)
        members = centres.cached_members if centres else []
        self.layer_names = [layer for layer, _ in members] + [assignment.layer for assignment in assignments]
        self.keys = [key_of(*member) for member in members] + [assignment.key for assignment in assignments]
        self.weights = centre_weights(members) + [assignment.weights for assignment in assignments]
        self.derive()

    def derive(self) -> None:
        self.cached_layers = [Layer(name, *shape) for name, shape in self.shapes.items()]
        self.cached_start = len(self.keys) - len(self.detectors)  # the first detector's column
        self.cached_all_joint = set(self.layer_names[: self.cached_start]) == set(self.shapes)
        self.cached_reruns = [False] * self.cached_start + [
            bool(one.detector.needs & RERUNS) for one in self.assignments
        ]

    @property
    def assignments(self) -> list[Assignment]:
        detectors: list[Any] = list(self.detectors)
        start = self.cached_start
        return list(map(Assignment, self.layer_names[start:], detectors, self.weights[start:]))

    @property
    def position_columns(self) -> list[int]:
        return [column for column, name in enumerate(self.layer_names) if self.shapes[name][1]]

    @property
    def has_pixels(self) -> bool:
        return any(layer.axes > 1 for layer in self.cached_layers)

    @property
    def needs(self) -> Need:
        return reduce(or_, (assignment.detector.needs for assignment in self.assignments), Need.NOTHING)

    def subset(self, columns: Sequence[int], layers: Sequence[str] | None = None) -> "DetectorSet":
        """The columns of `centres` go or stay with their layers."""
        assignments, start = self.assignments, self.cached_start
        kept = [layer for layer in self.cached_layers if layers is None or layer.name in layers]
        centres = self.centres.of_layers(layers) if self.centres and layers is not None else self.centres
        return DetectorSet([assignments[one - start] for one in columns if one >= start], kept, self.summary, centres)

    def forward(
        self,
        features: Mapping[str, Tensor],
        mask: Tensor | None = None,
        model: Model | None = None,
        columns: Sequence[int] | None = None,
    ) -> Scores:
        """Return all columns, or only the given ones, which include all those of `centres`."""
        check_features(features, self.cached_layers)
        features = {name: z if (z := features[name]).dtype == torch.float32 else z.float() for name in self.shapes}
        logits, start = features.get(LOGITS_LAYER), self.cached_start
        logits = logits if logits is not None and logits.ndim == 2 else None
        columns = range(start, len(self.keys)) if columns is None else columns[start:]
        observed, centres = [self._observe(column, features, model) for column in columns], self.centres
        with full_precision(features[self.layer_names[0]].device):
            joint = centres.forward(features) if centres else None
            if joint is not None and not columns and self.cached_all_joint:
                return Scores(joint, None, None, logits)
            found = [_score(self.detectors[column - start], z) for column, z in zip(columns, observed, strict=True)]
        flat, positions = [z for z in features.values() if z.ndim == 2], None
        if places := [place for place, z in enumerate(observed) if z.ndim > 2]:
            radii = {place: self.shapes[self.layer_names[columns[place]]][2] for place in places}
            maps = [smoothed(found[place], radius) if radius else found[place] for place, radius in radii.items()]
            sums = [z.sum(-1, keepdim=True) for z in features.values() if z.ndim > 2]
            positions = _spoilt_to_inf(torch.stack(maps, dim=-1), sums)
            mask = real_positions(positions, mask)
            for place, column in zip(places, row_scores(positions, mask).unbind(1), strict=True):
                found[place] = column
        rows = torch.stack(found, dim=1) if joint is None else torch.column_stack([joint, *found])
        return Scores(_spoilt_to_inf(rows, flat), positions, mask if places else None, logits)

    def _observe(self, column: int, features: Mapping[str, Tensor], model: Model | None) -> Tensor:
        if not self.cached_reruns[column]:
            return features[self.layer_names[column]]
        detector = self.detectors[column - self.cached_start]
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

"""Which detectors run on which layer, and how they are weighed in the fused score."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from ..detectors import (
    DIME,
    GEN,
    ClassMahalanobis,
    Detector,
    Energy,
    Mahalanobis,
    NormalizedMahalanobis,
    PCAMixture,
    PCAResidual,
    RegularizedMahalanobis,
)
from ..detectors.base import LAYOUT, LOGITS_LAYER, is_stage
from ..statistics import Need

SHRINKAGE = 1e-3
MIXTURE_RANK = 32
# In standard deviations. A change of appearance is far out when it shows at all, so its group can start from behind,
# where its noise does not dilute the faint sign of a new class.
HANDICAPS = {"appearance": 0.75}
PIXEL_HANDICAPS = {"object": 2.0}


class Layer(NamedTuple):
    """What a layer offers."""

    name: str
    width: int
    axes: int = 0  # of its positions: 1 for tokens, 2 or 3 for pixels
    radius: Sequence[int] = ()  # over which the scores of its pixels are averaged
    classes: bool = False
    feeds_head: bool = False
    multi_label: bool = False  # its logits are each a yes or no


class Assignment(NamedTuple):
    layer: str
    detector: Detector
    weights: dict[str, float]  # in each group of the fused score; none if it is only logged

    @property
    def key(self) -> str:
        return f"{self.layer.removesuffix(LAYOUT)}/{self.detector.name}"


def assign(detectors: Sequence[Detector] | None, layers: Sequence[Layer]) -> list[Assignment]:
    logits = [layer for layer in layers if layer.name == LOGITS_LAYER]
    layouts = [layer for layer in layers if layer.name.endswith(LAYOUT)]
    stages = [layer for layer in layers if is_stage(layer.name)]
    if detectors is None:
        placed = _default(stages, layouts, logits)
    else:
        placed = [
            Assignment(layer.name, copy.deepcopy(detector), {f"{layer.name}/{detector.name}": 1.0})
            for detector in detectors
            for layer in _layers_for(detector, stages or logits, logits)
        ]
    order = [layer.name for layer in layers]
    return sorted(placed, key=lambda assignment: order.index(assignment.layer))


def _layers_for(detector: Detector, stages: list[Layer], logits: list[Layer]) -> list[Layer]:
    layers = logits if Need.LOGITS in detector.needs else stages
    if Need.HEAD in detector.needs:
        layers = [layer for layer in layers if layer.feeds_head]
    if not layers and Need.HEAD in detector.needs:
        raise ValueError(
            f"{detector.name} needs the logits of a linear classification head, and what enters it. If the model has "
            "one, add '<head>:input' to layers (or give an OODScorer head=…). If not, choose mahalanobis or knn."
        )
    if not layers:
        raise ValueError(
            f"{detector.name} needs the logits of a linear classification head, and there are none. Choose a detector "
            f"of embeddings, such as mahalanobis. (An OODScorer takes logits as the layer {LOGITS_LAYER!r}.)"
        )
    if Need.CLASSES in detector.needs and not (layers := [layer for layer in layers if layer.classes]):
        raise ValueError(
            f"{detector.name} needs classes, and there are none. Give labels (to the callback: label_fn=lambda batch: "
            "…), or choose a detector without classes, such as mahalanobis."
        )
    return layers


def _default(stages: list[Layer], layouts: list[Layer], logits: list[Layer]) -> list[Assignment]:
    if any(layer.axes > 1 for layer in logits):
        return _for_pixels(stages, logits)
    classifies = logits or any(layer.classes for layer in stages)
    members = _for_classifier(stages, layouts, logits) if classifies else _without_classes(stages, layouts)
    fused = {member.key: member for member in members}
    logged = [Assignment(layer.name, detector(), {}) for layer in stages for detector in (DIME, PCAResidual)]
    return list(({assignment.key: assignment for assignment in logged} | fused).values())


def _for_classifier(stages: list[Layer], layouts: list[Layer], logits: list[Layer]) -> list[Assignment]:
    """Two groups: one for new classes, which the logits lead, and one for new appearance, which ignores them."""
    placed = [Assignment(layer.name, GEN(), {"semantic": 2.0}) for layer in logits]
    hidden = stages[:-1]
    for layer in stages[-1:]:
        placed.append(Assignment(layer.name, NormalizedMahalanobis(SHRINKAGE), {"semantic": 0.25 if hidden else 1.0}))
    for layer in hidden:
        weights = dict.fromkeys(("semantic", "appearance"), 1 / len(hidden))
        placed.append(Assignment(layer.name, RegularizedMahalanobis(SHRINKAGE), weights))
        placed.append(Assignment(layer.name, DIME(), {"appearance": 0.5 / len(hidden)}))
    for layer in layouts or stages[:1]:
        placed.append(Assignment(layer.name, _with_norm(layer), {"appearance": 0.5}))
    return placed


def _for_pixels(stages: list[Layer], logits: list[Layer]) -> list[Assignment]:
    """The logits lead. Distances, which see objects that the logits are sure of, count once they are far out."""
    *early, last = (layer for layer in stages if layer.axes)
    placed = [Assignment(layer.name, Energy(), {"semantic": 1.0}) for layer in logits]
    placed += [Assignment(layer.name, _with_norm(layer), {"object": 1.0}) for layer in early]
    placed.append(Assignment(last.name, NormalizedMahalanobis(SHRINKAGE), {"object": 1.0}))
    pooled = [layer for layer in stages if not layer.axes]
    placed += [Assignment(layer.name, Mahalanobis(SHRINKAGE), {"image": 1.0}) for layer in pooled]
    return placed + [Assignment(layer.name, detector(), {}) for layer in pooled for detector in (DIME, PCAResidual)]


def row_weights(weights: dict[str, float]) -> dict[str, float]:
    """Return a pixel score's weights in its image's score. Every image has an edge at which the logits are unsure."""
    return {"object": 0.0} if "semantic" in weights else weights


def _without_classes(stages: list[Layer], layouts: list[Layer]) -> list[Assignment]:
    placed = [Assignment(layer.name, NormalizedMahalanobis(SHRINKAGE), {"all": 1 / len(stages)}) for layer in stages]
    placed += [Assignment(layer.name, _with_norm(layer), {"all": 1 / len(stages)}) for layer in layouts + stages]
    # A mixture sees clusters that one Gaussian cannot. Neighbours would too, but would store training rows.
    return [*placed, Assignment(stages[0].name, PCAMixture(rank=MIXTURE_RANK), {"all": 1.5})]


def _with_norm(layer: Layer) -> Detector:
    """Return a distance that keeps the length of the embedding, which the normalised ones throw away."""
    detector = (ClassMahalanobis if layer.classes else Mahalanobis)(SHRINKAGE)
    return detector.named("layout") if layer.name.endswith(LAYOUT) else detector

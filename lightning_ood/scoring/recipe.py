"""Which detectors run on which layer, and how they are weighed in the fused score."""

import copy
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..detectors import DIME, GEN, ClassMahalanobis, Detector, Energy, Mahalanobis, NormalizedMahalanobis, PCAResidual
from ..detectors.base import LAYOUT, LOGITS_LAYER, is_stage
from ..detectors.parts.centres import SHRINKAGE
from ..statistics import Need

# In standard deviations. A change of appearance is far out when it shows at all, so its group can start from behind,
# where its noise does not dilute the faint sign of a new class.
HANDICAPS = {"appearance": 0.5, "far": 1.25, "one layer": 2.0, "object": 2.0}
# Where nothing is learned: by group, the weight that a score has in the hidden layers together, and in the last one.
FIXED_WEIGHTS: dict[str, dict[str, tuple[float, float]]] = {
    "semantic": {
        "distance": (0.5, 0),
        "scaled_distance": (0.5, 0),
        "relative_distance": (0.5, 0.5),
        "angle": (1, 0.25),
        "margin": (0, 1),
    },
    "appearance": {"distance": (0.5, 0), "scaled_distance": (1, 0), "layout": (0.5, 0)},
}
HEAD_START = {"angle": 0.15, "margin": 0.15}  # added to the learned weights of the group for new classes
_LOGGED_VALUES = 2**22  # where the squares of the layers' widths add up to more, the logged residuals are kept small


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
        return key_of(self.layer, self.detector.name)


def key_of(layer: str, score: str) -> str:
    return f"{layer.removesuffix(LAYOUT)}/{score}"


def assign(detectors: Sequence[Detector] | None, layers: Sequence[Layer]) -> list[Assignment]:
    logits = [layer for layer in layers if layer.name == LOGITS_LAYER]
    stages = [layer for layer in layers if is_stage(layer.name)]
    if detectors is None:
        placed = _default(stages, logits)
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


def uses_centres(detectors: Sequence[Detector] | None, layers: Sequence[Layer]) -> bool:
    """Whether the fused score is that of `CentreScores`, and the detectors are only logged."""
    return detectors is None and not any(one.axes for one in layers) and any(is_stage(one.name) for one in layers)


def centre_weights(members: Sequence[tuple[str, str]]) -> list[dict[str, float]]:
    """Return the fixed weights of scores, each given by its layer and name."""
    stages = [layer for layer, name in members if name == "distance"]

    def weight(layer: str, name: str, hidden: float, last: float) -> float:
        if not is_stage(layer) or len(stages) == 1:
            return hidden + last
        return last if layer == stages[-1] else hidden / (len(stages) - 1)

    weights = []
    for layer, name in members:
        own = {group: weight(layer, name, *fixed[name]) for group, fixed in FIXED_WEIGHTS.items() if name in fixed}
        own = {group: value for group, value in own.items() if value}
        if name == "distance":  # with nothing learned, any one layer may be the only one that sees an outlier
            own |= {key_of(layer, name): 1.0} if len(stages) > 1 else {}
        weights.append(own | {"far": float(name == "distance")})
    return weights


def row_handicaps(keys: Sequence[str], made_up: Collection[str] | None) -> dict[str, float]:
    """Without classes and without blurred outliers to learn from, plain distance is a full partner."""
    guided = "appearance" in (made_up or ()) or any(key.endswith(("/angle", "/gen")) for key in keys)
    alone = {key: HANDICAPS["one layer"] for key in keys if key.endswith("/distance")}
    return HANDICAPS | alone | {"object": 0.0} | ({} if guided else {"far": 0.0})


def head_start(keys: Sequence[str]) -> list[float]:
    names = [key.rpartition("/")[2] for key in keys]
    return [HEAD_START.get(name, 0.0) / names.count(name) for name in names]


def _default(stages: list[Layer], logits: list[Layer]) -> list[Assignment]:
    if any(layer.axes > 1 for layer in logits):
        return _for_pixels(stages, logits)
    centred = uses_centres(None, stages + logits)
    placed = [
        Assignment(one.name, GEN(), {} if centred else {"semantic": 2.0}) for one in logits if not one.multi_label
    ]
    for layer in () if centred else stages:
        share = 1 / len(stages)
        placed.append(Assignment(layer.name, NormalizedMahalanobis(SHRINKAGE), {"semantic": share, "far": share}))
        placed += [Assignment(layer.name, _with_norm(layer), {"semantic": share, "far": share})] * (not logits)
    return placed + _logged(stages)


def _logged(stages: list[Layer]) -> list[Assignment]:
    """Return both papers' residuals. On a wide network they would take more room than all else."""
    wide = sum(layer.width**2 for layer in stages) > _LOGGED_VALUES
    ranks = {layer.name: max(1, min(32, layer.width // 2)) if wide else None for layer in stages}
    return [Assignment(name, kind(rank=rank), {}) for name, rank in ranks.items() for kind in (DIME, PCAResidual)]


def _for_pixels(stages: list[Layer], logits: list[Layer]) -> list[Assignment]:
    """The logits lead. Distances, which see objects that the logits are sure of, count once they are far out."""
    *early, last = (layer for layer in stages if layer.axes)
    placed = [Assignment(layer.name, Energy(), {"semantic": 1.0}) for layer in logits]
    placed += [Assignment(layer.name, _with_norm(layer), {"object": 1.0}) for layer in early]
    placed.append(Assignment(last.name, NormalizedMahalanobis(SHRINKAGE), {"object": 1.0}))
    pooled = [layer for layer in stages if not layer.axes]
    placed += [Assignment(layer.name, Mahalanobis(SHRINKAGE), {"image": 1.0}) for layer in pooled]
    return placed + _logged(pooled)


def row_weights(weights: dict[str, float]) -> dict[str, float]:
    """Return a pixel score's weights in its image's score. Every image has an edge at which the logits are unsure."""
    return {"object": 0.0} if "semantic" in weights else weights


def _with_norm(layer: Layer) -> Detector:
    """Return a distance that keeps the length of the embedding, which the normalised ones throw away."""
    return (ClassMahalanobis if layer.classes else Mahalanobis)(SHRINKAGE)

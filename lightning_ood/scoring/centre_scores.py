"""The members of the default score, for all layers at once: a few operations, whatever their number."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..base.precision import full_precision
from ..base.records import Storable
from ..detectors.base import LAYOUT, LOGITS_LAYER
from ..detectors.parts.centres import Centres

_NARROW = 256  # layers that are together no wider are whitened by one product


class CentreScores(Storable, record="centre_scores"):
    """With z an embedding, w the same centred and whitened, and d the distance from w to the nearest centre:

    | score | formula |
    | --- | --- |
    | `distance`, or `layout` | d |
    | `scaled_distance` | d / ‖z‖ |
    | `relative_distance` | d / ‖w‖ |
    | `angle` | −the largest cosine between w and a class mean |
    | `margin` | −(the largest logit − their mean) / ‖z − μ‖ of the last layer; for yes-or-no logits, their mean size |

    Each is a ratio of two sums of a few lengths and maxima, so that two small matrices say what they all are.
    """

    cached_whitening: Tensor | None

    def __init__(self, layers: Mapping[str, Centres], logits: str | None) -> None:
        """`logits` is "softmax", "sigmoid" or None."""
        super().__init__()
        self.names, self.layers = list(layers), nn.ModuleList(layers.values())
        self.logits = logits
        self.derive()

    def derive(self) -> None:
        layers: list = list(self.layers)
        count, widths = len(layers), [len(layer.mean) for layer in layers]
        # The measures of a row: four lengths for each layer, then its maxima.
        distance, radius, length, spread, closeness = (range(part * count, (part + 1) * count) for part in range(5))
        angled = [place for place, layer in enumerate(layers) if layer.classes > 1]
        cosine = {place: 5 * count + number for number, place in enumerate(angled)}
        margin = 5 * count + len(angled)

        # Each score: its layer and name, the measure above the line with its sign, the one below with its floor.
        scores: list[tuple[str, str, int, int, int | None, float]] = []
        for place, (name, layer) in enumerate(zip(self.names, layers, strict=True)):
            scores.append((name, "layout" if name.endswith(LAYOUT) else "distance", distance[place], 1, None, 1.0))
            if not name.endswith(LAYOUT):
                scores.append((name, "scaled_distance", distance[place], 1, length[place], layer.length_floor))
                scores.append((name, "relative_distance", distance[place], 1, radius[place], layer.radius_floor))
                scores += [(name, "angle", cosine[place], -1, radius[place], 1e-6)] if place in cosine else []
        if self.logits:
            last = layers[-1]
            scores.append((LOGITS_LAYER, "margin", margin, -1, spread[-1], last.length_floor))
        self.cached_members = [(layer, name) for layer, name, *_ in scores]

        with torch.device("cpu"):
            ratios = torch.zeros(margin + bool(self.logits), 2, len(scores), dtype=torch.float32)
            floors = torch.zeros(2, len(scores), dtype=torch.float32)
            for column, (*_, above, sign, below, floor) in enumerate(scores):
                ratios[above, 0, column], floors[1, column] = sign, floor
                if below is not None:
                    ratios[below, 1, column] = 1
            # From the squares of w, z and z − μ, side by side, to the four squared lengths.
            member = torch.eye(count, dtype=torch.float32).repeat_interleave(torch.tensor(widths), 0)
            scales = torch.tensor([layer.scale for layer in layers], dtype=torch.float32)
            sums = torch.block_diag(torch.cat([member, member], 1), member, member)
            from_closeness = -2 * torch.eye(len(ratios) - closeness[0], closeness[0], dtype=torch.float32)
            from_closeness[count:] = 0
        mean = torch.cat([layer.mean for layer in layers])
        self.cached_mean, self.cached_widths = mean, widths
        self.cached_scales = scales.repeat_interleave(torch.tensor(widths, device="cpu")).to(mean.device)
        self.cached_sums, self.cached_from_closeness = sums.to(mean.device), from_closeness.to(mean.device)
        self.cached_ratios, self.cached_floors = ratios.flatten(1).to(mean.device), floors.flatten().to(mean.device)
        self.cached_parts = [(layer, len(layer.points), layer.classes > 1) for layer in layers]
        self.cached_whitening = None
        if len(mean) <= _NARROW:
            with full_precision(mean.device):
                self.cached_whitening = self._whitened(torch.eye(len(mean), dtype=mean.dtype, device=mean.device))

    def _whitened(self, centred: Tensor) -> Tensor:
        if self.cached_whitening is not None:
            return centred @ self.cached_whitening
        parts = (centred * self.cached_scales).split_with_sizes(self.cached_widths, 1)
        return torch.cat([one[0].whitening.forward(z) for one, z in zip(self.cached_parts, parts, strict=True)], 1)

    def forward(self, features: Mapping[str, Tensor]) -> Tensor:
        """Return the scores (B, M). Anything non-finite in a row makes them NaN throughout."""
        rows = torch.cat([features[name] for name in self.names], 1)
        centred = rows - self.cached_mean
        whitened, nearest, cosines = self._whitened(centred), [], []
        parts = whitened.split_with_sizes(self.cached_widths, 1)
        for (layer, points, angled), w in zip(self.cached_parts, parts, strict=True):
            products = torch.addmm(layer.cached_offsets, w, layer.cached_matrix)
            if angled:
                cosines.append(products[:, points:].amax(1, True))
                products = products[:, :points]
            nearest.append(products.amax(1, True))
        if self.logits == "softmax":
            cosines.append(features[LOGITS_LAYER].amax(1, True) - features[LOGITS_LAYER].mean(1, True))
        elif self.logits:
            cosines.append(features[LOGITS_LAYER].abs().mean(1, True))
        maxima, sides = torch.cat(nearest + cosines, 1), torch.cat([whitened, rows, centred], 1)
        squares = torch.addmm(sides.mul_(sides) @ self.cached_sums, maxima, self.cached_from_closeness)
        lengths = squares.abs_().sqrt_()  # rounding can take a tiny one below 0
        ratios = torch.addmm(self.cached_floors, torch.cat([lengths, maxima], 1), self.cached_ratios)
        return torch.div(*ratios.split_with_sizes([len(self.cached_members)] * 2, 1))

    def of_layers(self, names: Sequence[str]) -> "CentreScores | None":
        layers: dict = {name: layer for name, layer in zip(self.names, self.layers, strict=True) if name in names}
        return CentreScores(layers, self.logits if LOGITS_LAYER in names else None) if layers else None

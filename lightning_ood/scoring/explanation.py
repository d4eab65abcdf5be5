"""Why a row was flagged, in plain words, and where in the input."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.precision import full_precision
from ..base.records import Storable
from ..capture.batches import tensors_of
from ..capture.pooling import resized
from ..capture.recording import Embeddings
from ..detectors import Detector
from ..detectors.column_residuals import ColumnResiduals
from .positions import are_pixels, smoothed

# What each group of the fused score stands for.
WORDS = {
    "semantic": "a new class: it fits none of the known ones",
    "content": "new content: its features do not go together as in the training data",
    "appearance": "a new appearance: its low-level features are unlike the training data's",
    "far": "unfamiliar throughout: it is far from the training data in every layer",
    "object": "a foreign object: one region is unlike any in the training data",
    "image": "a new appearance: the image as a whole is unlike the training data",
    "auxiliary": "it resembles the auxiliary OOD set",
}


class Explainer(Storable, record="explainer"):
    """Attributes by a detector on the columns of a flat input, or on the positions of an early layer."""

    def __init__(self, layer: str, detector: Detector, radius: Sequence[int]) -> None:
        super().__init__()
        self.layer, self.detector = layer, detector
        self.radius = list(radius)  # over which a heat map is smoothed
        self.telling = 4.0  # a column that adds less to the distance is not named

    def forward(self, embeddings: Embeddings, batch: Any) -> tuple[Tensor, Tensor | None]:
        """Return the attribution, in the shape of the input without channels, and for a table each column's gap."""
        z, inputs = embeddings.features[self.layer], [x for x in tensors_of(batch) if x.ndim > 1]
        with full_precision(z.device):
            if isinstance(self.detector, ColumnResiduals):
                shares, gaps = self.detector.by_column(z)
                # A value that is not a number spoils all columns, and is itself the one to blame.
                shares = shares.nan_to_num(0).where(z.isfinite(), torch.inf)
                images = [x for x in inputs if x.ndim > 3 and x.shape[1:].numel() == z.shape[1]]
                return (shares.view(images[0].shape).amax(1), None) if images else (shares, gaps)
            found = self.detector(z.flatten(0, -2)).view(z.shape[:-1])
        if not are_pixels(z):
            mask = embeddings.mask
            found = found.where(mask, 0) if mask is not None and mask.shape == found.shape else found
            signals = [x for x in inputs[:1] if x.ndim == 3 and found.shape[1] not in x.shape[1:]]  # after a stride
            return resized(found[:, None], signals[0].shape[2:])[:, 0] if signals else found, None
        found = found - found.mean(list(range(1, found.ndim)), keepdim=True)
        found = smoothed(smoothed(found, self.radius, True), self.radius, True).clamp_min(0)
        for x in (x if x.ndim == z.ndim else x[:, 0] for x in inputs if x.ndim in (z.ndim, z.ndim + 1)):  # or a clip
            size = x.shape[2:] if x.shape[1] <= x.shape[-1] else x.shape[1:-1]
            return resized(found[:, None], size)[:, 0], None
        return found, None


def reasons(
    groups: list[str],
    leading: Tensor,
    score: Tensor,
    is_ood: Tensor,
    attribution: Tensor,
    gaps: Tensor | None,
    telling: float,
) -> list[str]:
    """Return a short text for each flagged row. `leading` is the group that decided each row's score."""
    peaks, places = attribution.flatten(1).max(1)
    offs = peaks if gaps is None else gaps.gather(1, places[:, None])[:, 0]
    columns = torch.stack([one.float() for one in (is_ood, leading, score, peaks, places, offs)], 1).tolist()
    texts = []
    for flagged, group, value, peak, place, off in columns:
        name = groups[int(group)]
        text = WORDS.get(name) or (
            f"unlike the training data, by {name}" if "/" in name else "unlike the training data"
        )
        if value == math.inf:
            text = (
                f"column {place:.0f} is not finite"
                if gaps is not None and peak == math.inf
                else "a value is not finite"
            )
        elif gaps is not None and peak >= telling:
            side = "above" if off > 0 else "below"
            text = f"column {place:.0f} is {abs(off):.1f} standard deviations {side} what the other columns suggest"
        elif gaps is None and attribution.ndim == 2:
            text += f"; most of all at position {place:.0f}"
        texts.append(text if flagged else "")
    return texts

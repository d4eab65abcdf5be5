"""The energy of the logits that the head gives once its input has been clipped, pruned or scaled."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import linear

from ..statistics import LayerStatistics, Need
from .base import Detector


class ShapingDetector(Detector, abstract=True):
    needs = Need.HEAD
    grid: ClassVar[Mapping[str, Sequence[float]]] = {"percentile": (0.65, 0.75, 0.85, 0.9, 0.95)}
    default_percentile: ClassVar[float]

    def __init__(self, percentile: float | None = None) -> None:
        super().__init__()
        if percentile is not None and not 0 < percentile < 1:
            raise ValueError(f"percentile is a fraction in (0, 1) such as 0.9, not {percentile!r}.")
        self.percentile = percentile

    def fit(self, statistics: LayerStatistics) -> None:
        self.weight, self.bias = statistics.head
        self.fitted_percentile = self.percentile or self.default_percentile

    def shaped(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, z: Tensor) -> Tensor:
        return -linear(self.shaped(z), self.weight, self.bias).logsumexp(1)


class ReAct(ShapingDetector):
    """`energy` after clipping the head's input at a percentile of all training activations.

    Sun, Guo & Li, "ReAct: Out-of-distribution Detection With Rectified Activations".

    Args:
        percentile: As a fraction. By default 0.9.
    """

    name = "react"
    needs = Need.HEAD | Need.SAMPLE
    default_percentile = 0.9

    def fit(self, statistics: LayerStatistics) -> None:
        super().fit(statistics)
        activations = statistics.sample.flatten().cpu()
        self.ceiling = float(activations.kthvalue(round(self.fitted_percentile * (len(activations) - 1)) + 1).values)

    def shaped(self, z: Tensor) -> Tensor:
        return z.clamp_max(self.ceiling)


class SCALE(ShapingDetector):
    """`energy` after multiplying the head's input by exp(its sum / the sum of its activations above a percentile).

    Xu, Chen, Franchi & Yao, "Scaling for Training Time and Post-hoc Out-of-distribution Detection Enhancement".
    It is meant for activations after a ReLU.

    Args:
        percentile: Of each row's own activations, as a fraction. By default 0.85.
    """

    name = "scale"
    default_percentile = 0.85

    def strongest(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the places of each row's largest activations, and its factor."""
        width = self.weight.shape[1]
        values, places = z.topk(max(1, width - round(width * self.fitted_percentile)))
        # After a ReLU the ratio lies between 1 and the width. Elsewhere it must not overflow.
        ratio = (z.sum(1, keepdim=True) / values.sum(1, keepdim=True)).nan_to_num(1.0)
        return places, ratio.clamp_max(30).exp()

    def shaped(self, z: Tensor) -> Tensor:
        return z * self.strongest(z)[1]


class ASH(SCALE):
    """As `scale`, with the activations below the percentile set to 0: the variant ASH-S.

    Djurisic, Bozanic, Ashok & Liu, "Extremely Simple Activation Shaping for Out-of-Distribution Detection".

    Args:
        percentile: Of each row's own activations, as a fraction. By default 0.9.
    """

    name = "ash"
    default_percentile = 0.9

    def shaped(self, z: Tensor) -> Tensor:
        places, factor = self.strongest(z)
        return (0 * z).scatter(1, places, z.gather(1, places) * factor)

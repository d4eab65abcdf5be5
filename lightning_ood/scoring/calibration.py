"""The fused score with its distribution over in-distribution rows or positions."""

import torch
from torch import Tensor

from ..base.records import Storable
from ..base.transfers import to_device
from ..statistics.sample import in_hash_order
from .conformal import count_below
from .fusion import Fusion

KEPT_ROWS = 10_000


class Calibration(Storable, record="calibration"):
    """Gives p = (1 + #{calibration ≥ s}) / (n + 1), and 0 for an infinite score."""

    def __init__(self, fusion: Fusion, scores: Tensor, lengths: Tensor | None) -> None:
        super().__init__()
        self.fusion = fusion
        self.fused = self.fuse(scores, lengths).sort().values
        # The in-distribution side of the AUROCs that predict logs.
        self.single = scores[in_hash_order(torch.arange(len(scores)))[:KEPT_ROWS]]
        self.derive()

    def derive(self) -> None:
        size, largest = len(self.fused), torch.finfo(torch.float32).max
        # Raised by what rounding can add, or a row that ties with many would be flagged in a batch of another size.
        self.cached_bounds = torch.cat([self.fused + self.fusion.rounding, self.fused.new_full([1], largest)])
        self.cached_p_values = (torch.arange(size + 1, -1, -1, dtype=torch.float64) / (size + 1)).float()

    def forward(self, fused: Tensor) -> Tensor:
        """Return the p-values of fused scores."""
        below = count_below(self.cached_bounds, fused)
        return self.cached_p_values.index_select(0, below) if below.ndim == 1 else self.cached_p_values[below]

    def fuse(self, scores: Tensor, lengths: Tensor | None) -> Tensor:
        """Return the fused scores of a table's single scores (n, K), on the CPU."""
        device = self.fusion.index.device
        return self.fusion(to_device(scores, device), None if lengths is None else to_device(lengths, device)).cpu()

    def threshold(self, rate: float) -> float:
        """Scores above this are flagged."""
        flagged = int((self.cached_p_values[:-1] <= rate).sum())
        return float(self.cached_bounds[-1 - flagged]) if flagged else torch.inf

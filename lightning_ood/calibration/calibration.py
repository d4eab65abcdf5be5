"""Learning the fused score on some rows, and its p-values on others."""

import torch
from torch import Tensor

from ..bank import Bank
from ..fitted import Fitted
from ..statistics.sample import hash_keys
from .conformal import p_values
from .fusion import Fusion
from .supervised import best_candidates
from .table import ScoreTable

SMALL_VALIDATION = 600  # with fewer rows, all of them give p-values if training rows can stand in for the rest
MAX_REFERENCE = 3000
KEPT_ROWS = 10_000
_CHUNK = 2**14


class Calibration(Fitted):
    """The fused score and its distribution over in-distribution rows, or over their tokens."""

    def __init__(self, fusion: Fusion, scores: Tensor, lengths: Tensor | None) -> None:
        super().__init__()
        self.fusion = fusion
        self.fused = self._fuse(scores, lengths).sort().values
        # The in-distribution side of the AUROCs that predict logs.
        self.single = scores[hash_keys(torch.arange(len(scores))).argsort()[:KEPT_ROWS]]

    def forward(self, scores: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the fused scores and their p-values."""
        fused = self.fusion(scores, lengths)
        return fused, p_values(self.fused, fused)

    def of_table(self, scores: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """As `forward`, for any number of rows (n, K) on the CPU."""
        fused = self._fuse(scores, lengths)
        return fused, p_values(self.fused.cpu(), fused)

    def _fuse(self, scores: Tensor, lengths: Tensor | None) -> Tensor:
        device, parts = self.fusion.index.device, []
        for start in range(0, max(len(scores), 1), _CHUNK):
            part = slice(start, start + _CHUNK)
            parts.append(
                self.fusion(scores[part].to(device), None if lengths is None else lengths[part].to(device)).cpu()
            )
        return torch.cat(parts)


def reference_rows(rows: int, learns: bool, has_training_rows: bool) -> int:
    """Return how many validation rows go to learning the fused score. The others give p-values."""
    if not learns or (rows < SMALL_VALIDATION and has_training_rows):
        return 0
    return min(max(rows // 3, 1), MAX_REFERENCE)


def calibrate(
    bank: Bank, validation: ScoreTable, training: Tensor | None, auxiliary: ScoreTable | None
) -> tuple[list[int], Calibration, Calibration | None]:
    """Return the bank's columns to keep, and the calibrations of rows and of tokens on those columns."""
    learns = sum(map(bool, bank.weights)) > 1
    count = reference_rows(len(validation.rows), learns, training is not None)
    if count >= len(validation.rows):
        raise ValueError(f"{len(validation.rows)} validation rows are too few to calibrate on. Give more.")
    chosen = torch.zeros(len(validation.rows), dtype=torch.bool)
    chosen[hash_keys(validation.indices, seed=1).argsort()[:count]] = True
    reference, validation = validation.select(chosen), validation.select(~chosen)
    inliers = reference.rows if count or training is None else training.cpu()

    kept = [bank.keys.index(key) for key in dict.fromkeys(bank.keys)]
    if auxiliary is not None and len(kept) < len(bank.keys):
        kept = best_candidates(bank.keys, inliers, auxiliary.rows)

    weights = [bank.weights[column] for column in kept]
    token_means, tokens = None, None
    if on_tokens := [place for place, column in enumerate(kept) if column in bank.token_columns]:
        columns = [bank.token_columns.index(kept[place]) for place in on_tokens]
        token_means = torch.full((len(kept),), torch.nan)
        token_means[on_tokens] = reference.tokens[:, columns].mean(0)
        fusion = Fusion(
            [weights[place] for place in on_tokens],
            (reference.tokens[:, columns], None),
            auxiliary and (auxiliary.tokens[:, columns], None),
        )
        tokens = Calibration(fusion, validation.tokens[:, columns], None)
    outliers = auxiliary and (auxiliary.rows[:, kept], auxiliary.lengths)
    fusion = Fusion(weights, (inliers[:, kept], reference.lengths), outliers, token_means)
    return kept, Calibration(fusion, validation.rows[:, kept], validation.lengths), tokens

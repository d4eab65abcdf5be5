"""All that a scorer has learned: from single scores to flags."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.records import Storable
from ..capture.pooling import resized
from ..capture.recording import Embeddings
from .calibration import Calibration
from .conformal import check_rate, rows_needed
from .detector_set import DetectorSet, Scores
from .explanation import Explainer, reasons
from .groups import GroupCalibration
from .positions import are_pixels
from .result import OODResult
from .table import ScoreTable


class FittedScorer(Storable, record="scorer"):
    """`objection` says why the validation data could not calibrate it."""

    rows: Calibration | None
    positions: Calibration | None
    groups: GroupCalibration | None
    training_scores: Tensor | None
    explainer: Explainer | None
    objection: str | None

    def __init__(self, detectors: DetectorSet, training_scores: Tensor | None, samples: int, dropped: int) -> None:
        super().__init__()
        self.detectors, self.training_scores, self.samples, self.dropped = detectors, training_scores, samples, dropped
        self.rows = self.positions = self.groups = self.explainer = self.objection = None
        self.rate = 0.05

    def set_rate(self, rate: float) -> None:
        self.rate = check_rate(rate)
        if self.rows is not None and len(self.rows.fused) < (needed := rows_needed(rate)):
            warnings.warn(
                f"{len(self.rows.fused)} calibration rows are too few to ever flag a finite row at "
                f"false_alarm_rate={rate:g}: that takes at least {needed}. Calibrate on more, or raise the rate.",
                stacklevel=3,
            )

    def calibration(self) -> Calibration:
        """Return the calibration of the rows, or fail with how to get one."""
        if (rows := self.rows) is None:
            raise RuntimeError(
                "The scorer is not calibrated, so it has raw scores but no p-values or flags. "
                f"{self.objection + ' ' if self.objection else ''}Call monitor.calibrate(trainer, model, dataloader) "
                "or scorer.calibrate(features) with validation data."
            )
        return rows

    @property
    def device(self) -> torch.device:
        return next(self.buffers(), torch.zeros(())).device

    def forward(self, scores: Scores, single: Mapping[str, Tensor], groups: Tensor | None = None) -> OODResult:
        """Flag a batch, given the scores of all columns or of the fused ones alone."""
        rows, positions, mask = self.calibration(), scores.positions, scores.mask
        if groups is None and scores.logits is not None and self.groups is not None and self.groups.by_class:
            groups = scores.logits.argmax(1)
        score = rows.fusion.forward(scores.rows, None if mask is None else mask.flatten(1).sum(1))
        p_value = rows.forward(score) if self.groups is None else self._p_values(score, groups)
        result = OODResult(score, p_value, p_value <= self.rate, single)
        if positions is None or mask is None or self.positions is None:
            return result
        if are_pixels(positions):
            p_value = self.positions(fused := self.pixel_scores(scores))
            return result._replace(pixel_score=fused, pixel_p_value=p_value, pixel_is_ood=p_value <= self.rate)
        p_value = self.positions(self.positions.fusion(positions)).where(mask, 1)
        return result._replace(token_p_value=p_value, token_is_ood=p_value <= self.rate, token_mask=mask)

    def pixel_scores(self, scores: Scores) -> Tensor:
        """Return the fused score of each pixel, at the size of the logits."""
        assert self.positions
        fused = self.positions.fusion(scores.positions)
        return resized(fused[:, None], scores.size or fused.shape[1:])[:, 0].nan_to_num(torch.inf, torch.inf)

    def explained(self, result: OODResult, scores: Scores, embeddings: Embeddings, batch: Any) -> OODResult:
        """Add the attribution and the reasons. Without an explainer, the fused scores of the positions serve."""
        attribution, gaps, mask = result.pixel_score, None, scores.mask
        if self.explainer is not None:
            attribution, gaps = self.explainer(embeddings, batch)
        elif attribution is None and self.positions is not None and mask is not None:
            attribution = self.positions.fusion(scores.positions).clamp_min(0).where(mask, 0)
        if attribution is None or torch.compiler.is_compiling():
            return result._replace(ood_attribution=attribution)
        fusion = self.calibration().fusion
        leading = fusion.shares(scores.rows, None if mask is None else mask.flatten(1).sum(1)).argmax(1)
        telling = self.explainer.telling if self.explainer else 0.0
        classifies = any(key.endswith(("/angle", "/gen")) for key in self.detectors.keys)
        kinds = ["content" if group == "semantic" and not classifies else group for group in fusion.groups]
        texts = reasons(kinds, leading, result.score, result.is_ood, attribution, gaps, telling)
        return result._replace(ood_reason=texts, ood_attribution=attribution)

    def _p_values(self, fused: Tensor, groups: Tensor | None) -> Tensor:
        pooled = self.calibration().forward(fused)
        if self.groups is None:
            return pooled
        if groups is None:
            raise ValueError(
                "This scorer was calibrated with group_fn, and needs each row's group. Give a monitor the same "
                "group_fn, and call a guard with ood_groups=…."
            )
        return self.groups(groups, fused, pooled, self.rate)

    def judged(self, table: ScoreTable) -> ScoreTable:
        """Add the fused scores and the p-values to a table that lacks them."""
        if self.rows is None or table.fused is not None:
            return table
        fused = self.rows.fuse(table.rows, table.lengths)
        moved = fused.to(self.device)  # an OOD set need not say which group each row would be in
        p_values = self.rows(moved) if table.groups is None else self._p_values(moved, table.groups.to(self.device))
        return table._replace(fused=fused, p_values=p_values.cpu())

    def by_key(self, rows: Tensor, columns: Sequence[int] | None = None) -> dict[str, Tensor]:
        keys = self.detectors.keys if columns is None else [self.detectors.keys[column] for column in columns]
        scores: dict[str, Tensor] = {}
        for key, column in zip(keys, rows.unbind(1), strict=True):
            scores.setdefault(key, column)  # until tuning has chosen, the default candidate
        return scores

    def contributions(self, scores: Tensor, lengths: Tensor | None) -> dict[str, Tensor]:
        """Return the points that each member adds to each row's fused score, compared with a typical row's."""
        fusion, device = self.calibration().fusion, self.device
        parts = fusion.contributions(scores.to(device), None if lengths is None else lengths.to(device))
        return self.by_key(parts, fusion.columns)

    def restricted(self, layers: Sequence[str]) -> "FittedScorer | None":
        """Return the scorer of some layers alone, calibrated on the same rows, or None if there can be none."""
        rows, names = self.calibration(), self.detectors.layer_names
        columns = [column for column, name in enumerate(names) if name in layers]
        fusion = rows.fusion.restricted(columns)
        if fusion is None or self.positions is not None or self.groups is not None:
            return None
        part = FittedScorer(self.detectors.subset(columns, layers), None, self.samples, self.dropped)
        part.rows, part.rate = Calibration(fusion, rows.single[:, columns].cpu(), None), self.rate
        return part.to(self.device)

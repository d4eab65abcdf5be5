"""What is kept of a stream of scored batches: totals and a bounded sample, or for a test every score."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bank import Scores
from ..calibration.drift import DriftAlarm
from ..calibration.table import ScoreTable
from ..capture.batches import leaves
from ..scorer import OODScorer
from ..statistics.sample import Sample, hash_keys

SAMPLE_ROWS = 10_000
_PENDING_BATCHES, _PENDING_VALUES = 256, 2**20  # scores wait on the device until then, so that a step never does
_THUMBNAIL = 64


class AnomalousRow(NamedTuple):
    dataloader: int
    row: int  # its data set index
    score: float
    p_value: float
    drivers: dict[str, float]  # the members that added most to the score
    image: Tensor | None  # uint8 (H, W, 3), only if asked for


class Totals(NamedTuple):
    """One rank's share of a stream."""

    rows: int
    flagged: int
    finite: int
    sums: Tensor  # (K,), over the finite rows
    sample: Tensor  # (at most SAMPLE_ROWS, K)
    table: ScoreTable | None
    anomalous: list[AnomalousRow]
    drift_row: int | None


class Tally:
    def __init__(
        self, scorer: OODScorer, keep_all: bool, alarm: DriftAlarm | None, top_rows: int, images: bool
    ) -> None:
        self.scorer, self.keep_all, self.alarm, self.top_rows, self.images = scorer, keep_all, alarm, top_rows, images
        self._pending: list[tuple[Scores, Tensor, int, Tensor | None]] = []
        self._pending_values = self._rows = self._flagged = self._finite = 0
        self._sums = torch.zeros(len(scorer.keys), dtype=torch.float64)
        self._sample = Sample(len(scorer.keys), SAMPLE_ROWS)
        self._tables: list[ScoreTable] = []
        self._anomalous: list[AnomalousRow] = []

    def add(self, scores: Scores, indices: Tensor, dataloader: int, batch: Any) -> None:
        images = _thumbnails(batch, scores.rows.shape[0]) if self.images else None
        self._pending.append((scores, indices, dataloader, images))
        self._pending_values += sum(tensor.numel() for tensor in (*scores, images) if tensor is not None)
        if len(self._pending) >= _PENDING_BATCHES or self._pending_values >= _PENDING_VALUES:
            self._fold()

    def totals(self) -> Totals:
        self._fold()
        sample, drift_row = self._sample.read(indexed=True)[0], self.alarm.triggered_at if self.alarm else None
        table = ScoreTable.cat(self._tables)
        return Totals(self._rows, self._flagged, self._finite, self._sums, sample, table, self._anomalous, drift_row)

    def _fold(self) -> None:
        pending, self._pending, self._pending_values = self._pending, [], 0
        table = ScoreTable.cat([ScoreTable.of(scores, indices) for scores, indices, _, _ in pending])
        if table is None:
            return
        if self.keep_all:
            self._tables.append(table)
        finite = table.rows[table.rows.isfinite().all(1)]
        keys = hash_keys(torch.arange(self._finite, self._finite + len(finite)))
        self._sample.update(finite, torch.zeros_like(keys), keys)
        self._sums += finite.double().sum(0)
        self._rows, self._finite = self._rows + len(table.rows), self._finite + len(finite)
        if not self.scorer.is_calibrated:
            return
        fused, p_values = self.scorer.calibration().of_table(table.rows, table.lengths)
        self._flagged += int((p_values <= self.scorer.false_alarm_rate).sum())
        if self.alarm:
            self.alarm.update(p_values)
        if self.top_rows:
            origins = [(loader, images, row) for _, indices, loader, images in pending for row in range(len(indices))]
            for place in fused.topk(min(self.top_rows, len(fused))).indices.tolist():
                loader, images, row = origins[place]
                drivers = self._drivers(table.rows[place], table.lengths[place])
                image = None if images is None else _as_picture(images[row])
                index, score, p_value = int(table.indices[place]), float(fused[place]), float(p_values[place])
                self._anomalous.append(AnomalousRow(loader, index, score, p_value, drivers, image))
            self._anomalous = most_anomalous(self._anomalous, self.top_rows)

    def _drivers(self, scores: Tensor, length: Tensor) -> dict[str, float]:
        if not scores.isfinite().all():
            return {"non-finite": torch.inf}
        parts = self.scorer.contributions(scores[None], length[None])
        return dict(
            sorted(((key, float(part)) for key, part in parts.items() if part > 0.05), key=lambda pair: -pair[1])[:3]
        )


def most_anomalous(rows: list[AnomalousRow], count: int) -> list[AnomalousRow]:
    return sorted(rows, key=lambda row: (-row.score, row.dataloader, row.row))[:count]


def _thumbnails(batch: Any, rows: int) -> Tensor | None:
    for _, leaf in leaves(batch):
        if (
            isinstance(leaf, Tensor)
            and leaf.ndim == 4
            and len(leaf) == rows
            and {1, 3} & {leaf.shape[1], leaf.shape[3]}
        ):
            images = (leaf if leaf.shape[1] in (1, 3) else leaf.movedim(3, 1)).detach().to(torch.float32, copy=True)
            scale = min(1.0, _THUMBNAIL / max(images.shape[2:]))
            return torch.nn.functional.interpolate(
                images, [max(1, round(side * scale)) for side in images.shape[2:]], mode="area"
            )
    return None


def _as_picture(image: Tensor) -> Tensor:
    image = image.cpu().nan_to_num(0, 0, 0)
    image = (image - image.min()) / (image.max() - image.min()).clamp_min(1e-12)
    return (255 * image).round().to(torch.uint8).expand(3, -1, -1).movedim(0, 2).contiguous()

"""What is kept of a stream of scored batches: totals and a bounded sample, or for a test every score."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ..base.transfers import to_host
from ..capture.batches import tensors_of
from ..capture.pooling import resized
from ..drift import DriftAlarm
from ..scoring.detector_set import Scores
from ..scoring.fitted import FittedScorer
from ..scoring.groups import flag_counts
from ..scoring.result import OODResult
from ..scoring.table import ScoreTable, TableWriter
from ..statistics.sample import Sample, hash_keys

SAMPLE_ROWS = 10_000
# A prediction computes the scores that are only logged for so many rows or positions, then for one batch in so many.
_ROWS_IN_FULL, _BATCHES_APART = 512, 32
_THUMBNAIL = 64


class AnomalousRow(NamedTuple):
    """One of the highest-scoring rows of a test or a prediction.

    Attributes:
        dataloader: The index of its loader.
        row: Its index in the data set.
        score: Its fused score.
        p_value: Its p-value.
        drivers: The members that added most to the score, with their points.
        image: With `log_inputs`, a uint8 thumbnail (H, W, 3).
        reason: With `explain`, why it was flagged.
        overlay: With `log_inputs`, its pixel scores or heat map at the thumbnail's size (H, W).
    """

    dataloader: int
    row: int
    score: float
    p_value: float
    drivers: dict[str, float]
    image: Tensor | None
    reason: str | None = None
    overlay: Tensor | None = None


class Totals(NamedTuple):
    """One rank's share of a stream."""

    flags: Counter[tuple[str, int, bool]]  # rows by "all", "class" or "group", which one, and whether flagged
    finite: int
    sums: Tensor  # (K,), over those finite rows that have all single scores
    sample: Tensor  # (at most SAMPLE_ROWS, K)
    scores: Tensor  # a sample of the fused scores
    table: ScoreTable | None
    anomalous: list[AnomalousRow]
    drift_row: int | None


class _Extras(NamedTuple):
    rows: int
    dataloader: int
    images: Tensor | None
    overlays: Tensor | None
    reasons: list[str] | None


class StreamSummary:
    def __init__(self, scorer: FittedScorer, keep_all: bool, alarm: DriftAlarm | None, top_rows: int, images: bool):
        self.scorer, self.keep_all, self.alarm, self.top_rows, self.images = scorer, keep_all, alarm, top_rows, images
        self._columns = len(scorer.detectors.keys)
        self._writer = TableWriter(self._take)
        self._extras: list[_Extras] = []  # of the batches that the writer still holds
        self._flags: Counter[tuple[str, int, bool]] = Counter()
        self._rows = self._batches = self._taken = self._finite = 0
        self._sums = torch.zeros(self._columns, dtype=torch.float64)
        self._sample, self._fused = Sample(self._columns, SAMPLE_ROWS), Sample(1, SAMPLE_ROWS)
        self._tables: list[ScoreTable] = []
        self._anomalous: list[AnomalousRow] = []

    @property
    def wants_single_scores(self) -> bool:
        """Whether the next batch should come with all single scores, and not only the fused ones."""
        return self.keep_all or self.top_rows > 0 or self._rows < _ROWS_IN_FULL or self._batches % _BATCHES_APART == 0

    def add(
        self,
        scores: Scores,
        result: OODResult | None,
        indices: Tensor,
        dataloader: int,
        batch: Any,
        labels: Tensor | None,
        groups: Tensor | None,
    ) -> None:
        rows = scores.rows.shape[0]
        self._rows += rows if scores.mask is None else scores.mask.numel()
        self._batches += 1
        if not self.keep_all:
            single = (
                scores.rows.new_full((rows, self._columns), torch.nan)
                if scores.rows.shape[1] < self._columns
                else scores.rows
            )
            tokens = self.top_rows and scores.positions is not None
            scores = scores._replace(rows=single) if tokens else Scores(single, logits=scores.logits)
        if self.top_rows and result:
            images = _thumbnails(batch, rows) if self.images else None
            maps = result.pixel_score if result.ood_attribution is None else result.ood_attribution
            overlays = None
            if images is not None and maps is not None and maps.ndim == 3:
                overlays = resized(maps[:, None], images.shape[2:])[:, 0]
            self._extras.append(_Extras(len(indices), dataloader, images, overlays, result.ood_reason))
        fused, p_values = (result.score, result.p_value) if result else (None, None)
        labels = labels if labels is not None and labels.shape == (rows,) else None
        self._writer.add(scores, indices, labels=labels, groups=groups, fused=fused, p_values=p_values)

    def totals(self) -> Totals:
        self._writer.flush()
        samples = self._sample.read(indexed=True)[0], self._fused.read(indexed=True)[0][:, 0]
        table, drift_row = ScoreTable.cat(self._tables), self.alarm.triggered_at if self.alarm else None
        return Totals(self._flags, self._finite, self._sums, *samples, table, self._anomalous, drift_row)

    def _take(self, table: ScoreTable) -> None:
        if self.keep_all:
            self._tables.append(table)
        keys = hash_keys(torch.arange(self._taken, self._taken + len(table.rows)))
        finite, zeros = table.rows.isfinite().all(1), torch.zeros_like(keys)
        self._sample.update(table.rows[finite], zeros[finite], keys[finite])
        self._sums += table.rows[finite].double().sum(0)
        self._taken, self._finite = self._taken + len(keys), self._finite + int(finite.sum())
        if table.fused is None or table.p_values is None:
            return
        self._fused.update(table.fused[:, None], zeros, keys)
        classes = table.predicted if table.labels is None else table.labels
        for kind, groups in {"all": zeros, "class": classes, "group": table.groups}.items():
            counts = {} if groups is None else flag_counts(groups, table.p_values <= self.scorer.rate)
            for group, (flagged, size) in counts.items():
                self._flags.update({(kind, group, True): flagged, (kind, group, False): size - flagged})
        if self.alarm:
            self.alarm.update(table.p_values)
        if self.top_rows:
            self._keep_most_anomalous(table, table.fused, table.p_values)

    def _keep_most_anomalous(self, table: ScoreTable, fused: Tensor, p_values: Tensor) -> None:
        origins, self._extras = [(extras, row) for extras in self._extras for row in range(extras.rows)], []
        bar = self._anomalous[-1].score if len(self._anomalous) == self.top_rows else -torch.inf
        places = [place for place in fused.topk(min(self.top_rows, len(fused))).indices.tolist() if fused[place] >= bar]
        parts = to_host(self.scorer.contributions(table.rows[places], table.lengths[places])) if places else {}
        for number, place in enumerate(places):
            (_, dataloader, images, overlays, reasons), row = origins[place]
            points = sorted(((key, float(part[number])) for key, part in parts.items()), key=lambda pair: -pair[1])
            drivers = {key: part for key, part in points[:3] if part > 0.05}
            self._anomalous.append(
                AnomalousRow(
                    dataloader,
                    int(table.indices[place]),
                    float(fused[place]),
                    float(p_values[place]),
                    drivers if fused[place] < torch.inf else {"non-finite": torch.inf},
                    None if images is None else _as_picture(images[row]),
                    None if reasons is None else reasons[row],
                    None if overlays is None else overlays[row].to("cpu", copy=True),
                )
            )
        self._anomalous = most_anomalous(self._anomalous, self.top_rows)


def most_anomalous(rows: list[AnomalousRow], count: int) -> list[AnomalousRow]:
    return sorted(rows, key=lambda row: (-row.score, row.dataloader, row.row))[:count]


def _thumbnails(batch: Any, rows: int) -> Tensor | None:
    for x in tensors_of(batch):
        if x.ndim == 4 and len(x) == rows and {1, 3} & {x.shape[1], x.shape[3]}:
            images = (x if x.shape[1] in (1, 3) else x.movedim(3, 1)).detach().float()
            # By a whole factor: MPS has no area interpolation between other sizes.
            return avg_pool2d(images, max(1, min(max(images.shape[2:]) // _THUMBNAIL, *images.shape[2:]))).half()
    return None


def _as_picture(image: Tensor) -> Tensor:
    image = image.cpu().float().nan_to_num(0, 0, 0)
    image = (image - image.min()) / (image.max() - image.min()).clamp_min(1e-12)
    return (255 * image).round().to(torch.uint8).expand(3, -1, -1).movedim(0, 2).contiguous()

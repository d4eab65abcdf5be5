"""The scores of a whole data set, on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.transfers import Backlog, to_device
from .detector_set import Scores
from .positions import are_pixels, at_places, sampled_pixels


class ScoreTable(NamedTuple):
    """All but `positions` have an entry per row. What was not measured is None."""

    rows: Tensor  # (n, K)
    indices: Tensor  # each row's place in its data set
    positions: Tensor  # (m, K of position layers): the real tokens or a sample of the pixels, row after row
    lengths: Tensor  # how many of those each row has
    labels: Tensor | None = None
    predicted: Tensor | None = None  # the class with the largest logit
    groups: Tensor | None = None
    fused: Tensor | None = None
    p_values: Tensor | None = None

    @classmethod
    def cat(cls, tables: Sequence["ScoreTable | None"]) -> "ScoreTable | None":
        found = [table for table in tables if table is not None and len(table.rows)]
        columns = zip(*found, strict=True)
        joined: list[Any] = [None if any(one is None for one in column) else torch.cat(column) for column in columns]
        return cls(*joined) if found else None

    def select(self, chosen: Tensor) -> "ScoreTable":
        """Keep the rows where `chosen` is true."""
        table: list[Any] = [None if one is None or one is self.positions else one[chosen] for one in self]
        return ScoreTable(*table)._replace(positions=self.positions[chosen.repeat_interleave(self.lengths)])

    def finite(self) -> "ScoreTable":
        return self.select(self.rows.isfinite().all(1))


class TableWriter:
    """Turns the scores of batches into tables, many batches at a time, so that a step never waits for the device."""

    def __init__(self, take: Callable[[ScoreTable], None]) -> None:
        self._take, self._backlog = take, Backlog(self._write)

    def add(self, scores: Scores, indices: Tensor, **columns: Tensor | None) -> None:
        """Keep the batch's first `len(indices)` rows."""
        rows, positions, mask, logits, _ = scores
        columns |= {"rows": rows, "predicted": None if logits is None else logits.argmax(1)}
        if positions is not None and are_pixels(positions):
            places = to_device(sampled_pixels(indices, positions.shape[1:-1]), positions.device)
            positions, mask = at_places(positions[: len(indices)], places), None
        columns |= {"positions": positions, "mask": mask}
        found = {name: column for name, column in columns.items() if column is not None}
        self._backlog.add(found, 16 * (rows if positions is None else positions).numel(), indices)

    def flush(self) -> None:
        self._backlog.flush()

    def _write(self, batches: list[dict[str, Tensor]], indices: list[Tensor]) -> None:
        tables = []
        for batch, counted in zip(batches, indices, strict=True):
            if len(counted) < len(batch["rows"]):
                batch = {name: column[: len(counted)] for name, column in batch.items()}
            positions = batch.pop("positions", None)
            if positions is None:
                positions, lengths = torch.zeros(0, 0, dtype=torch.float32), torch.zeros_like(counted)
            else:
                mask = batch.pop("mask", torch.ones(positions.shape[:2], dtype=torch.bool))
                positions, lengths = positions[mask], mask.sum(1)
            tables.append(ScoreTable(indices=counted, positions=positions, lengths=lengths, **batch))
        if table := ScoreTable.cat(tables):
            self._take(table)

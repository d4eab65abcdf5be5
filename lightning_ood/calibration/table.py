"""The single scores of a whole data set."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..bank import Scores


class ScoreTable(NamedTuple):
    rows: Tensor  # (n, K)
    indices: Tensor  # (n,): each row's place in its data set
    tokens: Tensor  # (m, K of token layers): the real tokens, row after row
    lengths: Tensor  # (n,): how many of them each row has

    @classmethod
    def of(cls, scores: Scores, indices: Tensor) -> "ScoreTable":
        """Keep the batch's first `len(indices)` rows, on the CPU."""
        count = len(indices)
        rows = scores.rows[:count].cpu()
        if scores.tokens is None or scores.mask is None:
            return cls(rows, indices, rows.new_zeros(0, 0), indices.new_zeros(count))
        mask = scores.mask[:count].cpu()
        return cls(rows, indices, scores.tokens[:count].cpu()[mask], mask.sum(1))

    @classmethod
    def cat(cls, tables: Sequence["ScoreTable | None"]) -> "ScoreTable | None":
        found = [table for table in tables if table is not None and len(table.rows)]
        return cls(*map(torch.cat, zip(*found, strict=True))) if found else None

    def select(self, chosen: Tensor) -> "ScoreTable":
        """Keep the rows where `chosen` is true."""
        tokens = self.tokens[chosen.repeat_interleave(self.lengths)]
        return ScoreTable(self.rows[chosen], self.indices[chosen], tokens, self.lengths[chosen])

    def finite(self) -> "ScoreTable":
        return self.select(self.rows.isfinite().all(1))

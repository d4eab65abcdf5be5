"""The tables that the console and the loggers show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..fitting.summary import aligned
from .evaluation import Comparison
from .stream import AnomalousRow


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]

    def text(self) -> str:
        return aligned([self.columns, *self.rows])


def results_table(comparison: Comparison, keys: Sequence[str]) -> Table:
    """Return a row per OOD set: the fused score's metrics, and the single score that did best."""
    columns = {"AUROC": "auroc", "AUPR": "aupr", "FPR95": "fpr95", "flagged": "detection_rate"}
    if any("pixel/auroc" in metrics for metrics in comparison.metrics.values()):
        columns |= {"pixel AUROC": "pixel/auroc", "pixel AUPR": "pixel/aupr"}
    rows = []
    for name, metrics in comparison.metrics.items():
        best = max(keys, key=lambda key: metrics[f"{key}/auroc"])
        rows.append([name, *map(metrics.get, columns.values()), best, metrics[f"{best}/auroc"]])
    return Table(["OOD set", *columns, "best single score", "its AUROC"], rows)


def anomalous_table(rows: Sequence[AnomalousRow]) -> Table:
    explained = any(row.reason is not None for row in rows)

    def cells(row: AnomalousRow) -> list[Any]:
        drivers = ", ".join(f"{key} {part:+.1f}" for key, part in row.drivers.items())
        return [row.dataloader, row.row, row.score, row.p_value, drivers, *[row.reason] * explained]

    return Table(
        ["dataloader", "index", "score", "p_value", "driven by", *["reason"] * explained], list(map(cells, rows))
    )

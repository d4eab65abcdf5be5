"""The tables that the console and the loggers show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..calibration.conformal import realised_rate, rows_needed
from ..capture.plan import Plan
from .evaluation import Comparison
from .tally import AnomalousRow


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]

    def text(self) -> str:
        cells = [self.columns, *([_cell(value) for value in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot break a line or steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else printable(str(value))


def plan_text(plan: Plan, calibration_rows: int, rate: float) -> str:
    """Return what was inferred, and what the calibration rows can promise."""
    rows = []
    for tap in plan.taps:
        shape = [str(size) for size in tap.shape]
        shape[tap.batch_axis] = "B"
        rows.append([tap.name, f"({', '.join(shape)})", f"→ {tap.pooling}", f"→ {tap.width}"])
    if not calibration_rows:
        promise = "none, so there are raw scores but no flags"
    elif calibration_rows < rows_needed(rate):
        promise = f"{calibration_rows} rows, too few to ever flag at {100 * rate:g}%: that takes {rows_needed(rate)}"
    else:
        low, high = (realised_rate(calibration_rows, rate, quantile) for quantile in (0.05, 0.95))
        interval = f"{100 * low:.1f}–{high:.1%} (90% interval)"
        promise = f"{calibration_rows} rows; a false-alarm rate of {100 * rate:g}% means {interval}"
    lines = [
        f"classes: {plan.labels or 'none'}; padding mask: {plan.mask or 'none'}; run by {plan.step}",
        f"calibration: {promise}",
    ]
    return "\n".join(
        [
            "OOD monitor",
            Table(["layer", "shape", "pooling", "width"], rows).text(),
            *(f"  {printable(line)}" for line in lines),
        ]
    )


def results_table(comparison: Comparison) -> Table:
    """Return a row per OOD set: the fused score's metrics, and the single score that did best."""
    rows = []
    for name, metrics in comparison.metrics.items():
        best = max(comparison.keys, key=lambda key: metrics[f"{key}/auroc"])
        fused = [metrics.get(key) for key in ("auroc", "aupr", "fpr95", "detection_rate")]
        rows.append([name, *fused, best, metrics[f"{best}/auroc"]])
    return Table(["OOD set", "AUROC", "AUPR", "FPR95", "flagged", "best single score", "its AUROC"], rows)


def anomalous_table(rows: Sequence[AnomalousRow]) -> Table:
    def drivers(row: AnomalousRow) -> str:
        return ", ".join(f"{key} {part:+.1f}" for key, part in row.drivers.items())

    return Table(
        ["dataloader", "index", "score", "p_value", "driven by"],
        [[row.dataloader, row.row, row.score, row.p_value, drivers(row)] for row in rows],
    )

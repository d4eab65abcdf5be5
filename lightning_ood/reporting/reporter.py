"""What a monitor has found, and telling the loggers and the console of it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Trainer

from ..capture.plan import Plan
from ..fitting.summary import plan_text, printable, rows_text, show
from ..scoring.fitted import FittedScorer
from ..scoring.groups import far_off
from ..scoring.separation import ascending
from ..scoring.table import ScoreTable
from ..storage.stored import StoredScorer
from .evaluation import (
    Comparison,
    MeasuredSet,
    compare,
    fit_metrics,
    flag_rates,
    flags_by,
    stream_metrics,
    worth_of_flags,
)
from .loggers import Sink, sinks_for
from .stream import AnomalousRow, Totals, most_anomalous
from .tables import anomalous_table, results_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Reporter:
    """Every rank computes the same metrics. The first one logs and prints them."""

    def __init__(self, log_figures: bool, top_rows: int) -> None:
        self.log_figures, self.top_rows = log_figures, top_rows
        self.name = "ood"
        self.metrics: dict[str, float] = {}
        self.anomalous: list[AnomalousRow] = []
        self._last: tuple[FittedScorer, Comparison] | None = None
        self._lines: list[str] = []
        self._announced: list[str] = []

    def plan(self, trainer: Trainer, plan: Plan) -> None:
        """Print what is watched, unless that has been said."""
        names = [tap.name for tap in plan.taps]
        if names != self._announced:
            self._announced = names
            self._lines.append(plan_text(plan))
            self.print(trainer)

    def fit(self, trainer: Trainer, stored: StoredScorer) -> None:
        self._scalars(trainer, fit_metrics(stored.scorer))
        self.plan(trainer, stored.plan)
        self._lines.append(rows_text(stored))
        self.print(trainer)

    def test(
        self, trainer: Trainer, scorer: FittedScorer, totals: Sequence[Totals], sets: Mapping[str, MeasuredSet]
    ) -> dict[str, float]:
        """Returns the metrics that `trainer.test` hands back."""
        table = ScoreTable.cat([one.table for one in totals])
        if table is None:
            return {}
        self._lines.append(f"OOD test: {len(table.rows)} in-distribution rows")
        comparison = compare(scorer, table, sets)
        metrics = comparison.flat()
        if scorer.rows is None:
            self._lines[-1] += "; no fused score or flags until monitor.calibrate(…)"
        else:
            rate = metrics["false_alarm_rate"] = flags_by("all", totals)[0][0] / len(table.rows)
            metrics |= flag_rates(scorer, totals) | worth_of_flags(scorer, table)
            self._lines[-1] += f", {rate:.1%} flagged at a false-alarm rate of {100 * scorer.rate:g}%"
            shares = {name: metrics.get(f"accuracy/{name}") for name in ("passed", "flagged")}
            if found := [f"{share:.1%} of the {name} rows" for name, share in shares.items() if share is not None]:
                self._lines.append(f"  classified correctly: {', '.join(found)}")
            if warning := far_off(flags_by("class", totals), scorer.rate):
                self._lines.append(f"  {warning}")
        self._stream(trainer, "", scorer, totals)
        self._lines += self._comparison(trainer, "", scorer, comparison)
        return self._scalars(trainer, metrics)

    def predict(
        self, trainer: Trainer, scorer: FittedScorer, totals: Sequence[Totals], sets: Mapping[str, MeasuredSet]
    ) -> None:
        metrics = {}
        for flagged, rows in flags_by("all", totals).values():
            drift = [one.drift_row * len(totals) for one in totals if one.drift_row]
            metrics = {"flag_rate": flagged / rows, "drift_alarm": float(bool(drift))} | flag_rates(scorer, totals)
            if drift:
                metrics["drift_row"] = float(min(drift))
                few = flagged / rows < 2 * scorer.rate
                self._lines.append(
                    f"OOD drift alarm: by row {min(drift)} of {rows}, the scores had run higher than the calibration "
                    f"rows' for longer than chance allows. {flagged / rows:.1%} of all rows were flagged"
                    + ": a drift can stay below the threshold, or lie in one stretch of sorted data" * few
                    + "."
                )
        self.metrics = {key: value for key, value in self.metrics.items() if not _is_of_one_prediction(self.name, key)}
        self._stream(trainer, "predict/", scorer, totals)
        if sets:
            predicted = ascending(torch.cat([one.scores for one in totals]))
            comparison = compare(scorer, None, sets)._replace(predicted=predicted if len(predicted) else None)
            metrics |= comparison.flat()
            self._comparison(trainer, "predict/", scorer, comparison)
        self._scalars(trainer, {f"predict/{key}": value for key, value in metrics.items()})

    def print(self, trainer: Trainer) -> None:
        """Print what has gathered. Call it once the progress bar is done with the console."""
        lines, self._lines = self._lines, []
        if lines and trainer.is_global_zero:
            show(lines)

    def figures(self) -> dict[str, "Figure"]:
        from .figures import figures_of

        if self._last is None:
            raise RuntimeError("There are no figures yet. Run trainer.test, or trainer.predict with ood_dataloaders.")
        return figures_of(*self._last)

    def _sinks(self, trainer: Trainer) -> list[Sink]:
        loggers = trainer.loggers if trainer.is_global_zero and not trainer.fast_dev_run else []  # type: ignore[attr-defined]
        return sinks_for(loggers, self.name, trainer.global_step, trainer.default_root_dir)

    def _scalars(self, trainer: Trainer, values: Mapping[str, float]) -> dict[str, float]:
        named = {f"{self.name}/{key}": value for key, value in values.items()}
        self.metrics |= named
        for sink in self._sinks(trainer) if values else []:
            sink.scalars(values)
        return named

    def _stream(self, trainer: Trainer, prefix: str, scorer: FittedScorer, totals: Sequence[Totals]) -> None:
        means, samples = stream_metrics(scorer.detectors.keys, totals)
        self._scalars(trainer, {prefix + key: mean for key, mean in means.items()})
        self.anomalous = most_anomalous([row for one in totals for row in one.anomalous], self.top_rows)
        pictures = [row for row in self.anomalous if row.image is not None]
        for sink in self._sinks(trainer):
            if samples:
                sink.histograms({prefix + key: sample for key, sample in samples.items()})
            if self.anomalous:
                sink.table(f"{prefix}most_anomalous", anomalous_table(self.anomalous))
            if pictures:
                from .figures import thumbnails

                source = "rows that were predicted on" if prefix else "test rows"
                sink.figure(f"{prefix}most_anomalous_images", thumbnails(pictures, source))
                if pictures[0].overlay is not None:
                    sink.figure(f"{prefix}overlays", thumbnails(pictures, source, overlays=True))

    def _comparison(self, trainer: Trainer, prefix: str, scorer: FittedScorer, comparison: Comparison) -> list[str]:
        """Log the table and the figures. Returns lines for the console."""
        self._last = scorer, comparison
        sinks, lines = self._sinks(trainer), []
        if comparison.metrics:
            table = results_table(comparison, scorer.detectors.keys)
            lines.append(table.text())
            for sink in sinks:
                sink.table(f"{prefix}results", table)
        for key, figure in self.figures().items() if sinks and self.log_figures else []:
            for sink in sinks:
                sink.figure(prefix + key, figure)
        return lines + [f"  reports and figures: {printable(sink.folder)}" for sink in sinks if sink.wrote_files]


def _is_of_one_prediction(name: str, key: str) -> bool:
    return key.startswith(tuple(f"{name}/predict/{kind}" for kind in ("drift_row", "class/", "group/")))

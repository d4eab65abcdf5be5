"""What a monitor has found, and telling the loggers and the console of it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from lightning.pytorch import Trainer

from ..calibration.table import ScoreTable
from ..scorer import OODScorer
from ..storage import Fit
from .evaluation import Comparison, compare, fit_metrics, stream_metrics
from .loggers import Sink, sinks_for
from .tables import anomalous_table, plan_text, printable, results_table
from .tally import AnomalousRow, Totals, most_anomalous

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Reporter:
    """Every rank computes the same metrics. The first one logs and prints them."""

    def __init__(self, log_figures: bool, top_rows: int) -> None:
        self.log_figures, self.top_rows = log_figures, top_rows
        self.name = "ood"
        self.metrics: dict[str, float] = {}
        self.anomalous: list[AnomalousRow] = []
        self._last: tuple[OODScorer, Comparison] | None = None
        self._lines: list[str] = []

    def fit(self, trainer: Trainer, fit: Fit) -> None:
        self._scalars(trainer, metrics := fit_metrics(fit.scorer))
        self._lines.append(plan_text(fit.plan, int(metrics["fit/calibration_samples"]), fit.scorer.false_alarm_rate))
        self.print(trainer)

    def test(
        self, trainer: Trainer, scorer: OODScorer, totals: Sequence[Totals], sets: Mapping[str, ScoreTable]
    ) -> dict[str, float]:
        """Returns the metrics that `trainer.test` hands back."""
        table = ScoreTable.cat([one.table for one in totals])
        if table is None:
            return {}
        self._lines.append(f"OOD test: {len(table.rows)} in-distribution rows")
        comparison = compare(scorer, table, sets)
        metrics = comparison.flat()
        if scorer.is_calibrated:
            rate = metrics["false_alarm_rate"] = sum(one.flagged for one in totals) / len(table.rows)
            self._lines[-1] += f", {rate:.1%} flagged at a false-alarm rate of {100 * scorer.false_alarm_rate:g}%"
        else:
            self._lines[-1] += "; no fused score or flags until monitor.calibrate(…)"
        self._stream(trainer, "", scorer, totals)
        self._lines += self._comparison(trainer, "", scorer, comparison)
        return self._scalars(trainer, metrics)

    def predict(
        self, trainer: Trainer, scorer: OODScorer, totals: Sequence[Totals], sets: Mapping[str, ScoreTable]
    ) -> None:
        metrics = {}
        if scorer.is_calibrated and (rows := sum(one.rows for one in totals)):
            drift = [one.drift_row * len(totals) for one in totals if one.drift_row]
            metrics = {"flag_rate": sum(one.flagged for one in totals) / rows, "drift_alarm": float(bool(drift))}
            if drift:
                metrics["drift_row"] = float(min(drift))
                self._lines.append(
                    f"OOD drift alarm at row {min(drift)}: {metrics['flag_rate']:.1%} of {rows} rows flagged"
                )
        self.metrics.pop(f"{self.name}/predict/drift_row", None)
        self._stream(trainer, "predict/", scorer, totals)
        if sets:
            comparison = compare(scorer, None, sets)
            metrics |= comparison.flat()
            self._comparison(trainer, "predict/", scorer, comparison)
        self._scalars(trainer, {f"predict/{key}": value for key, value in metrics.items()})

    def print(self, trainer: Trainer) -> None:
        """Print what has gathered. Call it once the progress bar is done with the console."""
        lines, self._lines = self._lines, []
        if lines and trainer.is_global_zero:
            print("\n".join(lines))

    def figures(self) -> dict[str, "Figure"]:
        from .figures import figures_of

        if self._last is None:
            raise RuntimeError("There are no figures yet. Run trainer.test, or trainer.predict with ood_dataloaders.")
        return figures_of(*self._last)

    def _sinks(self, trainer: Trainer) -> list[Sink]:
        loggers = trainer.loggers if trainer.is_global_zero and not trainer.fast_dev_run else []  # type: ignore[attr-defined]
        return sinks_for(loggers, self.name, trainer.global_step, trainer.default_root_dir)

    def _scalars(self, trainer: Trainer, values: Mapping[str, float]) -> dict[str, float]:
        for sink in self._sinks(trainer) if values else []:
            sink.scalars(values)
        named = {f"{self.name}/{key}": value for key, value in values.items()}
        self.metrics |= named
        return named

    def _stream(self, trainer: Trainer, prefix: str, scorer: OODScorer, totals: Sequence[Totals]) -> None:
        means, samples = stream_metrics(scorer.keys, totals)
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

                sink.figure(f"{prefix}most_anomalous_images", thumbnails(pictures))

    def _comparison(self, trainer: Trainer, prefix: str, scorer: OODScorer, comparison: Comparison) -> list[str]:
        """Log the table and the figures. Returns lines for the console."""
        self._last = scorer, comparison
        sinks, lines = self._sinks(trainer), []
        if comparison.metrics:
            table = results_table(comparison)
            lines.append(table.text())
            for sink in sinks:
                sink.table(f"{prefix}results", table)
        for key, figure in self.figures().items() if sinks and self.log_figures else []:
            for sink in sinks:
                sink.figure(prefix + key, figure)
        return lines + [f"  reports and figures: {printable(sink.folder)}" for sink in sinks if sink.wrote_files]

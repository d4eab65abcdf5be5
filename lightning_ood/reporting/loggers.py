"""Sending scalars to every logger, and histograms, tables and figures to those that can show them."""

import csv
import html
import io
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import fsspec
import numpy as np

from .tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Sink:
    """Any logger: it gets the scalars, and tables and figures become files in `folder`. Keys are relative to `name`."""

    def __init__(self, logger: Any, name: str, step: int, folder: str) -> None:
        self.logger, self.name, self.step, self.folder = logger, name, step, folder
        self.wrote_files = False

    def scalars(self, values: Mapping[str, Any]) -> None:
        self.logger.log_metrics({f"{self.name}/{key}": value for key, value in values.items()}, self.step)

    def histograms(self, samples: Mapping[str, np.ndarray]) -> None:
        """Plain loggers have none."""

    def table(self, key: str, table: Table) -> None:
        with self._open(f"{key}.csv", "w", newline="", encoding="utf-8") as file:
            file.write(_csv(table))

    def figure(self, key: str, figure: "Figure") -> None:
        with self._open(f"{key}.png", "wb") as file:
            figure.savefig(file, format="png")

    def _open(self, file_name: str, mode: str, **options: Any) -> Any:
        self.wrote_files = True
        filesystem, folder = fsspec.core.url_to_fs(self.folder)
        filesystem.makedirs(folder, exist_ok=True)
        return filesystem.open(f"{folder}/{file_name.replace('/', '_')}", mode, **options)


class WandbSink(Sink):
    def histograms(self, samples: Mapping[str, np.ndarray]) -> None:
        import wandb

        self.scalars({key: wandb.Histogram(np_histogram=_histogram(sample)) for key, sample in samples.items()})

    def table(self, key: str, table: Table) -> None:
        self.logger.log_table(f"{self.name}/{key}", table.columns, table.rows, step=self.step)

    def figure(self, key: str, figure: "Figure") -> None:
        self.logger.log_image(f"{self.name}/{key}", [_pixels(figure)], self.step)


class TensorBoardSink(Sink):
    def histograms(self, samples: Mapping[str, np.ndarray]) -> None:
        for key, sample in samples.items():
            self.logger.experiment.add_histogram(f"{self.name}/{key}", sample, self.step, bins=_histogram(sample)[1])

    def table(self, key: str, table: Table) -> None:
        self.logger.experiment.add_text(f"{self.name}/{key}", f"<pre>{html.escape(table.text())}</pre>", self.step)

    def figure(self, key: str, figure: "Figure") -> None:
        self.logger.experiment.add_image(f"{self.name}/{key}", _pixels(figure), self.step, dataformats="HWC")


class MLflowSink(Sink):
    def scalars(self, values: Mapping[str, Any]) -> None:
        super().scalars({_mlflow_key(key): value for key, value in values.items()})

    def table(self, key: str, table: Table) -> None:
        self.logger.experiment.log_text(self.logger.run_id, _csv(table), f"{self.name}/{key}.csv")

    def figure(self, key: str, figure: "Figure") -> None:
        self.logger.experiment.log_figure(self.logger.run_id, figure, f"{self.name}/{key}.png")


def _mlflow_key(key: str) -> str:
    """MLflow takes few characters, and its file store makes a path of each key. Different keys stay different."""
    parts = (
        re.sub(r"[^\w. -]|^\.+$", _escaped, part.replace(":", "--"), flags=re.ASCII) or "_" for part in key.split("/")
    )
    key = "/".join(parts)
    return key if len(key) <= 220 else f"{key[:100]}_{zlib.crc32(key[:-100].encode()):x}_{key[-100:]}"


def _escaped(match: re.Match) -> str:
    return "".join(f"_u{ord(character):04x}" for character in match[0])


def _csv(table: Table) -> str:
    def cell(value: Any) -> Any:  # a spreadsheet would run a name that starts like a formula
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    text = io.StringIO()
    csv.writer(text).writerows([table.columns, *(map(cell, row) for row in table.rows)])
    return text.getvalue()


def _histogram(sample: np.ndarray) -> Any:
    low, high = sample.min(), sample.max()
    return np.histogram(sample, 64, (low, max(high, low + 1e-6 * (abs(low) or 1))))


def _pixels(figure: "Figure") -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


_SINKS = {"WandbLogger": WandbSink, "TensorBoardLogger": TensorBoardSink, "MLFlowLogger": MLflowSink}


def sinks_for(loggers: Sequence[Any], name: str, step: int, root: str) -> list[Sink]:
    def sink(logger: Any) -> Sink:
        # By name: `lightning` and `pytorch_lightning` each have their own classes.
        kinds = [_SINKS[cls.__name__] for cls in type(logger).__mro__ if cls.__name__ in _SINKS]
        # Loggers without a folder of their own share the root, where only their version keeps runs apart.
        folder = logger.log_dir or f"{logger.save_dir or root}/ood_reports/{logger.version}"
        return [*kinds, Sink][0](logger, name, step, f"{folder}/{name}")

    return [sink(logger) for logger in loggers]

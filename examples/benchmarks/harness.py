"""What the quality benchmarks share: options, the real callback and Markdown tables."""

import argparse
import contextlib
import io
import logging
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import lightning as L
from tasks import DEFAULT_CACHE, Task, load_task

from lightning_ood import OODMonitorCallback


def options(description: str, parts: Sequence[str], **more: dict) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", default=parts, help=f"any of {', '.join(parts)}; all by default")
    for name, settings in more.items():
        parser.add_argument(f"--{name}", **settings)
    parser.add_argument("--data", type=Path, help="a folder of data as sources.py describes it, in place of downloads")
    parser.add_argument("--weights", type=Path, help="a folder of trained backbones, in place of training them")
    parser.add_argument("--fashion", type=Path, help="a folder of Fashion-MNIST's four .gz files")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    found = parser.parse_args()
    if unknown := set(found.parts) - set(parts):
        parser.error(f"choose from {', '.join(parts)}, not {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    return found


def task_of(name: str, found: argparse.Namespace) -> Task:
    return load_task(name, found.data, found.weights, found.fashion, found.cache)


def quiet_trainer(*callbacks: L.Callback, **settings: object) -> L.Trainer:
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    return L.Trainer(callbacks=list(callbacks), devices=1, **quiet | settings)


def monitored(task: Task, test: bool = True, **arguments: object) -> OODMonitorCallback:
    """Fit and test through the real callback."""
    monitor = OODMonitorCallback(ood_dataloaders=task.ood, **arguments)
    trainer = quiet_trainer(monitor)
    with contextlib.redirect_stdout(io.StringIO()):
        monitor.fit(trainer, task.module, task.train, task.validation)
        if test:
            trainer.test(task.module, task.test)
    return monitor


def by_set(monitor: OODMonitorCallback, task: Task, key: str = "auroc") -> list[float]:
    return [100 * monitor.metrics[f"ood/{name}/{key}"] for name in task.ood]


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence], digits: int = 1) -> None:
    lines = [columns, ["---"] * len(columns), *rows]
    print(f"\n### {title}\n")
    for line in lines:
        print(
            "|",
            " | ".join(f"{cell:.{digits}f}" if isinstance(cell, float) else str(cell) for cell in line),
            "|",
            flush=True,
        )

"""Timing two things alternately in one process, and made-up embeddings to time them on."""

import contextlib
import io
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from lightning_ood import OODScorer


def race(*runners: Callable[[], object], repeats: int = 3) -> list[float]:
    """Return each runner's median time in seconds."""
    times = [[] for _ in runners]
    for _ in range(repeats):
        for run, found in zip(runners, times, strict=True):
            with contextlib.redirect_stdout(io.StringIO()):
                start = time.perf_counter()
                run()
                found.append(time.perf_counter() - start)
    return [statistics.median(found) for found in times]


def seconds(value: float) -> str:
    return f"{value:.3g} s" if value >= 0.1 else f"{1000 * value:.3g} ms"


def speed_up(work: str, peer: float, ours: float, target: float, note: str = "") -> None:
    verdict = "" if peer / ours >= target else " MISSED"
    print(
        f"| {work} | {seconds(peer)} | {seconds(ours)} | {peer / ours:.1f}× faster{note} | ≥ {target:g}×{verdict} |",
        flush=True,
    )


def overhead(work: str, bare: float, ours: float, target: float | None = None, unit: Callable = seconds) -> None:
    verdict = "" if target is None else f"≤ {target:g}×" + ("" if ours / bare <= target else " MISSED")
    print(f"| {work} | {unit(bare)} | {unit(ours)} | {ours / bare:.3f}× | {verdict} |", flush=True)


class Embeddings:
    """ReLU features of Gaussian classes, with a power-law spectrum like a network's."""

    def __init__(self, width: int, classes: int) -> None:
        torch.manual_seed(0)
        self.mixing = torch.randn(128, width) / torch.arange(1, 129)[:, None] ** 0.7
        self.centres, self.classes = 0.6 * torch.randn(2 * classes, 128), classes

    def draw(self, rows: int, unseen: bool = False) -> tuple[Tensor, Tensor]:
        labels = torch.arange(rows) % self.classes
        latent = self.centres[labels + unseen * self.classes] + torch.randn(rows, 128)
        return (latent @ self.mixing + 0.02 * torch.randn(rows, self.mixing.shape[1])).relu_(), labels


def streamed(detector: object, rows: Tensor, labels: Tensor, **options: object) -> OODScorer:
    """Fit a scorer on 256 rows at a time."""
    scorer = OODScorer(detector, **options)
    for batch, classes in zip(rows.split(256), labels.split(256), strict=True):
        scorer.update({"z": batch}, classes)
    scorer.finalize()
    return scorer


def peak_bytes() -> int:
    """Return this process's peak memory. Linux only: `ru_maxrss` would count the parent's."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_memory(rows: int, width: int = 512, detectors: list[str] | None = None) -> None:
    """Fit 1,000 classes and print the process's peak in bytes."""
    source, scorer = Embeddings(width, 1000), OODScorer(detectors)
    for _ in range(rows // 1000):
        z, labels = source.draw(1000)
        scorer.update({"z": z}, labels)
    scorer.finalize()
    print(peak_bytes())

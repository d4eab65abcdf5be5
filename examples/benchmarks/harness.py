"""What the quality benchmarks share: options, the real callback, cached embeddings and Markdown tables."""

import argparse
import contextlib
import hashlib
import io
import logging
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
from tasks import DEFAULT_CACHE, Task, load_task
from torch import Tensor

from lightning_ood import OODMetrics, OODMonitorCallback, OODScorer
from lightning_ood.capture.extractor import FeatureExtractor
from lightning_ood.capture.plan import Functions
from lightning_ood.scoring.table import ScoreTable, TableWriter


def options(description: str, parts: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", default=parts, help=f"any of {', '.join(parts)}; all by default")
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


class Rows(NamedTuple):
    features: dict[str, Tensor]
    labels: Tensor | None
    mask: Tensor | None


def embeddings(task: Task, cache: Path, layers: dict[str, str] | None = None) -> dict[str, Rows]:
    """Return what the monitor captures of "train", "validation", "test" and each OOD set, from the cache if it can."""
    fit = monitored(task, test=False, layers=layers, max_fit_samples=64)._cache.current
    content = repr(
        (fit.plan.taps, fit.fingerprint, [float(next(iter(one))[0].sum()) for one in (task.train, task.test)])
    )
    path = cache / f"{task.name}-{hashlib.sha256(content.encode()).hexdigest()[:12]}.pt"
    if not path.exists():
        found = {}
        extractor = FeatureExtractor(task.module.eval(), fit.plan, Functions())
        with torch.no_grad():
            for name, loader in (
                {"train": task.train, "validation": task.validation, "test": task.test} | task.ood
            ).items():
                batches = [(*extractor.embed(task.module, inputs)[:2], targets) for inputs, targets in loader]
                features, masks, labels = zip(*batches, strict=True)
                tokens = masks[0] is not None
                join = _padded if tokens else torch.cat
                features = {layer: join([batch[layer] for batch in features]) for layer in features[0]}
                found[name] = (features, join(labels) if fit.plan.labels else None, _padded(masks) if tokens else None)
        torch.save(found, path)
    return {name: Rows(*rows) for name, rows in torch.load(path, weights_only=True).items()}


def _padded(batches: Sequence[Tensor]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([row for batch in batches for row in batch], batch_first=True)


def fitted_scorer(
    detectors: object, train: Rows, share: float = 1.0, tune: bool = False, **settings: object
) -> OODScorer:
    scorer = OODScorer(detectors, **settings)
    count = round(share * len(next(iter(train.features.values()))))
    for rows in torch.randperm(round(count / share), generator=torch.Generator().manual_seed(0))[:count].split(512):
        labels, mask = (None if tensor is None else tensor[rows] for tensor in (train.labels, train.mask))
        scorer.update({layer: z[rows] for layer, z in train.features.items()}, labels, mask=mask, indices=rows)
    scorer.finalize(tune)
    return scorer


def score_table(scorer: OODScorer, rows: Rows) -> ScoreTable:
    tables = []
    writer = TableWriter(tables.append)
    for part in torch.arange(len(next(iter(rows.features.values())))).split(4096 if rows.mask is None else 32):
        features, mask = {layer: z[part] for layer, z in rows.features.items()}, None
        if rows.mask is not None:
            mask = rows.mask[part, : int(rows.mask[part].sum(1).max())]
            features = {layer: z[:, : mask.shape[1]] for layer, z in features.items()}
        writer.add(scorer._scorer.detectors(features, mask), part)
    writer.flush()
    return ScoreTable.cat(tables)


def measure(inliers: Tensor, outliers: Tensor, metric: str = "auroc") -> float:
    is_ood = torch.arange(len(inliers) + len(outliers)) >= len(inliers)
    return 100 * float(OODMetrics()(torch.cat([inliers, outliers]), is_ood)[metric])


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

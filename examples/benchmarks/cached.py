"""A task's embeddings, cached, so that a detector takes seconds to try."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from harness import monitored
from tasks import Task
from torch import Tensor

from lightning_ood import OODMetrics, OODScorer
from lightning_ood.capture.extractor import FeatureExtractor
from lightning_ood.capture.plan import Functions
from lightning_ood.scoring.table import ScoreTable, TableWriter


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
                tokens = any(z.ndim == 3 for z in features[0].values())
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

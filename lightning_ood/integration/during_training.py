"""What the monitor does while training runs: one look at the first batch, and metrics every few epochs."""

import itertools
import warnings
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from ..capture.batches import parts
from ..capture.plan import Plan
from ..fitting.engine import FitData, fit_scorer
from ..fitting.probing import check_sources, probe_batches, probe_sources
from ..fitting.settings import Settings
from ..fitting.sources import sources_of
from ..reporting.evaluation import compare, measure_sets
from ..scoring.batch import BatchScorer
from .backend import TrainerBackend
from .cache import probe_data, session
from .data import Loaders, can_be_read_again

GLANCE_ROWS = 2000
WORST = {"auroc": 0.0, "aupr": 0.0, "fpr95": 1.0, "detection_rate": 0.0}
_LEVELS = ("", "token/", "pixel/")


def warn_without_validation(data: FitData) -> None:
    if not data.validation:
        rank_zero_warn(
            "There is no validation loader to calibrate the OOD scorer on, so it will give raw scores but no flags. "
            "Pass one, or calibration_dataloader, or call monitor.calibrate(…) afterwards."
        )


def first_look(backend: TrainerBackend, settings: Settings, loaders: Loaders, batch: Any) -> Plan | None:
    """Fail now where the end of the fit or a test would. Returns the plan, unless only the end of the fit can tell."""
    data, given = loaders.for_training(backend), loaders.given(backend)
    warn_without_validation(data)
    validation = given.validation or list(filter(can_be_read_again, data.validation))
    training = given.training or list(filter(can_be_read_again, [*data.training, *filter(None, [data.combined])]))
    named = {"fit_dataloader": given.training, "auxiliary_ood_dataloader": data.auxiliary}
    named |= {f"the OOD set {name!r}": sources_of(loader) for name, loader in loaders.ood.items()}
    with session(backend, data):
        try:
            with backend.ranks.together():
                if validation or training:
                    plan = probe_sources(backend, settings, validation or training).plan
                else:
                    whole = backend.ranks.share(batch)
                    whole = parts(whole)[0][1] if data.combined else whole
                    plan = probe_batches(backend, settings, [backend.moved(whole)]).plan
        except (ValueError, RuntimeError):
            if data.validation and not validation:
                return None  # the training batches may be of another form than the validation stream's
            raise
        check_sources(backend, plan, named)
    return plan


def await_epoch_metrics(trainer: Trainer, name: str, sets: list[str]) -> None:
    """Let `ModelCheckpoint` and `EarlyStopping` find the keys before their first value. No logger gets these."""
    if not sets:
        raise ValueError("every_n_epochs measures OOD sets, and there are none. Pass ood_dataloaders, or leave it out.")
    for one, (key, value), level in itertools.product(sets, WORST.items(), _LEVELS):
        trainer.callback_metrics.setdefault(f"{name}/val/{one}/{level}{key}", torch.tensor(value))


def epoch_metrics(backend: TrainerBackend, settings: Settings, loaders: Loaders, rate: float) -> dict[str, float]:
    """Fit a scorer on a small sample, and measure each OOD set against its calibration rows."""
    data = loaders.for_training(backend)
    if not data.trusted and not all(map(can_be_read_again, data.training)):
        data = replace(data, training=[], combined=None, rejected=["training needs its stream for itself"])
    cap = settings.max_fit_samples
    settings = replace(settings, glance=min(GLANCE_ROWS, cap) if isinstance(cap, int) else GLANCE_ROWS, explain=None)
    with session(backend, data), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the end of the fit gives them once
        stored = fit_scorer(backend, settings, probe_data(backend, settings, data), data, rate)
        stored.scorer.calibration()
        scorer = BatchScorer(backend.extractor(stored.plan), stored.scorer, stored.conditions, backend.functions)
        sets = measure_sets(backend, scorer, loaders.ood_sets(backend), GLANCE_ROWS)
    metrics = compare(stored.scorer, None, sets).metrics
    keys = [level + key for level in _LEVELS for key in WORST]
    return {f"val/{name}/{key}": found[key] for name, found in metrics.items() for key in keys if key in found}

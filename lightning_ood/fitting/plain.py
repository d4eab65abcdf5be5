"""Fitting for a plain module, with no Trainer."""

from dataclasses import replace
from typing import Any

from torch import nn

from ..capture.twin import unwrapped
from ..capture.weights import is_sharded
from ..storage.stored import StoredScorer
from .backend import Backend
from .engine import FitData, fit_scorer
from .loaders import check_loader
from .probing import probe_sources
from .ranks import Ranks
from .settings import Settings
from .sources import sources_of
from .summary import plan_text, rows_text, show


def fit_plain_model(
    model: nn.Module, settings: Settings, training: Any, validation: Any, auxiliary: Any, rate: float, verbose: bool
) -> StoredScorer:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module with its weights loaded, not {model!r}.")
    if is_sharded(model):
        raise ValueError("A guard needs whole weights. Load them into a model on one device, and fit on that.")
    check_loader(training, "train_dataloader")
    check_loader(validation, "val_dataloader")
    if auxiliary is not None:
        check_loader(auxiliary, "auxiliary_ood_dataloader")
    ranks = Ranks(any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()))
    backend = Backend(model, settings.functions, ranks, verbose)
    data = FitData(sources_of(training), sources_of(validation), sources_of(auxiliary))
    with ranks.together(), backend.isolated(data=(training, validation)):
        # DDP's wrapper would sync buffers in every call, and compiled code would ignore the hooks.
        backend.model = unwrapped(model)
        for module in list(backend.model.modules()):
            module._modules.update({name: unwrapped(child) for name, child in module.named_children()})
        ranks.share_weights(backend.model)
        probe = probe_sources(backend, settings, data.validation + data.training)
        stored = fit_scorer(backend, settings, probe, data, rate)
        backend.model = model
    if verbose and not ranks.rank:
        show([plan_text(probe.plan), rows_text(stored)])
    return replace(stored, fitted_on=None)

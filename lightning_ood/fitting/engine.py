"""Fitting and calibrating a scorer for a model's current weights. Every rank calls these, in `Backend.isolated`."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.precision import learning
from ..base.records import from_record, to_record
from ..base.transfers import take
from ..capture.recording import Embeddings
from ..capture.twin import tensors_that_follow_the_mode
from ..capture.weights import weights_of
from ..detectors.base import LOGITS_LAYER
from ..scoring.explanation import Explainer
from ..scoring.fitted import FittedScorer
from ..storage.fingerprint import Checksums, Fingerprint
from ..storage.stored import StoredScorer
from .backend import Backend
from .likeness import half_to_fit_on, unlikeness
from .loaders import with_transforms_of
from .passes import Embedded, run_pass
from .probing import Probe, failure_on
from .profile import Profile, ProfileWriter
from .ranks import Ranks
from .settings import Settings
from .sources import Source
from .training import TrainingStatistics
from .validation import Validated, calibrate_stored, cleanest, profile_of, validate, validation_rows

MIN_FIT_ROWS, MAX_FIT_ROWS = 10_000, 60_000
MIN_ROWS_TO_HALVE = 60
# AUROCs at which training rows count as unlike the validation rows. Any two sources of real data differ a little.
# Where no earlier layer is watched, as in a tagger, rows that were learned by heart stand out in any case.
UNLIKE_IF_RANDOM, UNLIKE, UNLIKE_IN_ONE_LAYER = 0.6, 0.7, 0.97


@dataclass
class FitData:
    training: list[Source]
    validation: list[Source]  # the one that is most like the training rows calibrates
    auxiliary: list[Source] = field(default_factory=list)
    combined: Source | None = None  # several training loaders as one, for steps that take a batch of each
    trusted: bool = False  # whether the user chose `training` for the scorer, so that it is taken as it is
    rejected: list[str] = field(default_factory=list)  # why each of the first candidates to fit on would not do


class Candidate(NamedTuple):
    sources: list[Source]
    description: str


def rows_needed_for(probe: Probe, settings: Settings) -> int | None:
    """Return how many rows to fit on: enough for the widest layer's covariance, and for each class's mean."""
    if settings.glance:
        return settings.glance
    if settings.max_fit_samples is not None:
        return None if settings.max_fit_samples == "all" else settings.max_fit_samples
    width = max(layer.width for layer in probe.layers if layer.name != LOGITS_LAYER or len(probe.layers) == 1)
    labels = probe.plan.labels
    classes = labels.count if labels and not labels.per_position else 0
    return max(MIN_FIT_ROWS, min(10 * width, MAX_FIT_ROWS), min(30 * classes, 10 * MAX_FIT_ROWS))


def fit_scorer(backend: Backend, settings: Settings, probe: Probe, data: FitData, rate: float) -> StoredScorer:
    """Fit on the first candidate rows that can be read and look like the validation rows, else on half of those."""
    model, ranks = backend.model, backend.ranks
    # First: an embedding with max_norm changes as it is used.
    fingerprint = Fingerprint({}) if settings.glance else _fingerprint(backend, probe)
    versions = {name: tensor._version for name, tensor in weights_of(model).items() if not tensor.is_inference()}
    stored, failure = None, None
    if len(data.validation) > 1:
        data.validation = [cleanest(backend, probe.plan, data.training, data.validation)]

    def fitted(sources: list[Source], only: Tensor | None = None) -> tuple[StoredScorer, Profile]:
        count = rows_needed_for(probe, settings) if only is None else validation_rows(settings, rate)
        tune = bool(data.auxiliary and data.validation)
        scorer, profile = _fit_detectors(backend, settings, probe, sources, count, only, tune)
        scorer.rate = rate
        return StoredScorer(scorer, probe.plan, fingerprint, settings.stored()), profile

    validated: Validated | None = None
    data.training, data.combined, random = _readable(backend, probe, data), None, False
    with suppress(Exception), ranks.together():  # fitting will say what is wrong
        random = not data.trusted and any(source.is_random(ranks) for source in data.training)
    for number, (sources, description) in enumerate(_candidates(data, random)):
        if number < len(data.rejected) or not sources:
            continue
        try:
            with ranks.together():
                stored, trained = fitted(sources)
        except Exception as error:
            if data.trusted or not data.validation:
                raise
            failure = failure or error
            data.rejected.append(f"reading them failed ({type(error).__name__}: {error})")
            continue
        stored.notes = [_rows_note(stored.scorer.samples, sources, description)]
        validated = validate(backend, settings, stored, data.validation[0]) if data.validation else None
        auroc = ranks.share(unlikeness(trained, validated.profile)) if validated and not data.trusted else 0.5
        if validated is None or auroc < (
            UNLIKE_IF_RANDOM if random else UNLIKE_IN_ONE_LAYER if _watches_one_inner_layer(probe) else UNLIKE
        ):
            break
        data.rejected.append(f"they are unlike the validation rows, as under augmentation (AUROC {auroc:.2f})")
    else:
        profile = (
            validated.profile
            if validated
            else profile_of(backend, probe.plan, data.validation, validation_rows(settings, rate))[0]
        )
        if profile is not None and len(profile.indices) >= MIN_ROWS_TO_HALVE:
            half, sources = half_to_fit_on(profile)[: rows_needed_for(probe, settings)], []
            stored, trained = fitted(data.validation, half)
            stored.notes = [f"fitted on: {len(half)} validation rows, not the training rows: {data.rejected[0]}"]
            validated = validate(backend, settings, stored, data.validation[0]).without(half)
            if failure:
                warnings.warn(f"The OOD scorer was {stored.notes[0].replace(':', '', 1)}.", stacklevel=2)
        elif stored is None:
            raise failure or ValueError(f"There are no rows to fit on: {data.rejected[0]}. Pass a fit_dataloader.")
        else:
            data.rejected.pop()
    stored.fitted_on = trained, sources
    if validated:
        calibrate_stored(backend, settings, stored, validated, data.auxiliary, trained, sources)
    written = [
        name for name, tensor in weights_of(model).items() if versions.get(name, tensor._version) != tensor._version
    ]
    stored.fingerprint.forget(written)
    return stored


def _watches_one_inner_layer(probe: Probe) -> bool:
    first, stages = probe.plan.taps[0], [layer for layer in probe.layers if layer.name != LOGITS_LAYER]
    return len(stages) == 1 and (first.module, first.side) != (probe.plan.entry, "input")


def _fingerprint(backend: Backend, probe: Probe) -> Fingerprint:
    """Return the fingerprint of the model as it is, without the weights that a change of mode rewrites."""
    checksums = Checksums.of(backend.model, casts=True)
    fingerprint, moving = Fingerprint(*checksums, probe.plan.unrelated), tensors_that_follow_the_mode(backend.model)
    fingerprint.forget([name for name, tensor in weights_of(backend.model).items() if id(tensor) in moving])
    return fingerprint


def _readable(backend: Backend, probe: Probe, data: FitData) -> list[Source]:
    """Return the training sources whose batches the model runs. A stream is not tried: it may be read only once."""
    tried = [one for one in data.training if not data.trusted and (one.indexed or data.combined)]
    found = [one for one in data.training if one not in tried or not failure_on(backend, probe.plan, one)]
    return found or ([data.combined] if data.combined else data.training)


def _candidates(data: FitData, random: bool) -> Iterator[Candidate]:
    as_given = Candidate(data.training, "training rows")
    loaders = [with_transforms_of(one.loader, other.loader) for one in data.training for other in data.validation]
    if data.trusted or not loaders or any(loader is None for loader in loaders):
        yield as_given
        return
    clean = Candidate(list(map(Source.like, data.training, loaders)), "training rows under the validation transform")
    yield from (clean, as_given) if random else (as_given, clean)


def _rows_note(rows: int, sources: Sequence[Source], description: str) -> str:
    available = sum(source.population or 0 for source in sources)
    if available > rows + rows // 100:
        return f"fitted on: {rows} of {available} {description}; max_fit_samples='all' reads them all"
    return f"fitted on: {'the first ' * any(source.cut_short for source in sources)}{rows} {description}"


def _fit_detectors(
    backend: Backend,
    settings: Settings,
    probe: Probe,
    sources: list[Source],
    count: int | None,
    only: Tensor | None,
    tune: bool,
) -> tuple[FittedScorer, Profile]:
    """Gather the statistics on every rank, and decompose them on the first."""
    plan, ranks, writer = probe.plan, backend.ranks, ProfileWriter()
    with learning(backend.device):
        statistics = probe.new_statistics(backend, settings)

    def update(found: Embedded) -> None:
        chosen = torch.zeros(len(found.embeddings.features[plan.taps[0].name]), dtype=torch.bool)
        chosen[: len(found.indices)] = True if only is None else torch.isin(found.indices, only)
        features = {name: take(z, chosen) for name, z in found.embeddings.features.items()}
        labels, mask = (None if one is None else take(one, chosen) for one in (found.labels, found.embeddings.mask))
        indices = found.indices[chosen[: len(found.indices)]]
        if len(indices):
            with learning(backend.device):
                for one in statistics:
                    one.update(features, labels, mask, indices)
                writer.add(Embedded(None, Embeddings(features, mask), labels, indices))

    run_pass(
        backend,
        plan,
        sources,
        count,
        "OOD fit",
        partial(backend.extractor(plan).embed, backend.step(plan.step)),
        update,
    )
    with learning(backend.device):
        scorer, *explaining = (_merged_and_finished(ranks, one, tune) for one in statistics)
        for other in explaining:
            scorer.explainer = Explainer(*other.detectors.assignments[0][:2], other.detectors.cached_layers[0].radius)
        profile = writer.finish(ranks)
    assert profile
    return scorer, profile


def _merged_and_finished(ranks: Ranks, statistics: TrainingStatistics, tune: bool) -> FittedScorer:
    """Only the first rank gets the others' statistics, and all get its detectors."""
    statistics.flush()
    ranks.merge(statistics)
    scorer = statistics.finish(tune) if ranks.rank == 0 else None
    shared = ranks.share(scorer and (to_record(scorer), scorer.state_dict()))
    return scorer or from_record(*shared).to(statistics.device)

"""Calibrating on validation data, once it is sure that the data can carry the false-alarm rate."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Subset

from ..capture.batches import cloned
from ..capture.plan import Plan
from ..detectors.base import LOGITS_LAYER
from ..scoring.batch import BatchScorer
from ..scoring.conditions import Conditions
from ..scoring.conformal import rows_needed
from ..scoring.table import ScoreTable
from ..storage.stored import StoredScorer
from .backend import Backend
from .calibrating import Evidence, calibrate, finite_rows, reference_rows, rounding_of
from .likeness import leaked_rows, missing_share, unlikeness
from .made_up import made_up_scores
from .passes import Embedded, run_pass, score_pass
from .profile import SAMPLE_ROWS, Profile, ProfileWriter
from .settings import Settings
from .sources import Source
from .trials import conditions_of

MAX_VALIDATION_ROWS = 20_000


class Validated(NamedTuple):
    source: Source
    scorer: BatchScorer
    table: ScoreTable
    profile: Profile

    def without(self, indices: Tensor) -> "Validated":
        table, profile = (part.select(~torch.isin(part.indices, indices)) for part in (self.table, self.profile))
        return self._replace(table=table, profile=profile)  # type: ignore[arg-type]


def validation_rows(settings: Settings, rate: float) -> int:
    return settings.glance or max(MAX_VALIDATION_ROWS, 100 * rows_needed(rate))


def profile_of(backend: Backend, plan: Plan, sources: Sequence[Source], count: int) -> tuple[Profile | None, float]:
    """Return the profile of at most `count` rows, and the share of them that a classifier gets wrong."""
    writer, wrong = ProfileWriter(), [torch.zeros(0, dtype=torch.bool, device=backend.device)]

    def take(found: Embedded) -> None:
        writer.add(found)
        logits = found.embeddings.features.get(LOGITS_LAYER)
        if logits is not None and found.labels is not None and logits.ndim == 2:
            wrong.append((logits.argmax(1) != found.labels)[: len(found.indices)])

    embed = partial(backend.extractor(plan).embed, backend.step(plan.step))
    run_pass(backend, plan, sources, count, "OOD comparison", embed, take)
    return writer.finish(backend.ranks), float(torch.cat(backend.ranks.gather(torch.cat(wrong))).float().mean())


def cleanest(backend: Backend, plan: Plan, training: Sequence[Source], candidates: Sequence[Source]) -> Source:
    """Return the first loader that looks like the training rows, else the one with the fewest wrong predictions."""
    trained, ranking = None, []
    with suppress(Exception), backend.ranks.together():  # fitting will say what is wrong with these
        trained = profile_of(backend, plan, training, SAMPLE_ROWS)[0]
    for place, source in enumerate(candidates):
        with suppress(Exception), backend.ranks.together():  # a loader for another task
            profile, error = profile_of(backend, plan, [source], SAMPLE_ROWS)
            auroc = unlikeness(trained, profile) if trained and profile else 1.0
            # Too few rows to tell them from anything are no sign of likeness.
            alike = auroc < 0.6 and profile is not None and len(profile.sample) >= 50
            errors = round(error / 0.05) if error == error else 0
            ranking.append((0, 0, 0.0, place) if alike else (1, errors, auroc, place))
    return candidates[backend.ranks.share(min(ranking)[-1] if ranking else 0)]


def validate(backend: Backend, settings: Settings, stored: StoredScorer, source: Source) -> Validated:
    """Score the validation rows."""
    functions = backend.functions._replace(group_fn=backend.functions.group_fn or stored.settings.get("group_fn"))
    scorer = BatchScorer(backend.extractor(stored.plan), stored.scorer, Conditions(), functions)
    writer, count = ProfileWriter(), validation_rows(settings, stored.scorer.rate)
    table = score_pass(backend, scorer, [source], "OOD calibration", count, lambda found, _: writer.add(found))
    table, profile = finite_rows(table, "to calibrate on"), writer.finish(backend.ranks)
    assert profile
    return Validated(source, scorer, table, profile)


def recalibrate(
    backend: Backend, settings: Settings, stored: StoredScorer, source: Source, auxiliary: Sequence[Source]
) -> None:
    validated = validate(backend, settings, stored, source)
    calibrate_stored(backend, settings, stored, validated, auxiliary, *stored.fitted_on or (None, []))


def calibrate_stored(
    backend: Backend,
    settings: Settings,
    stored: StoredScorer,
    validated: Validated,
    auxiliary: Sequence[Source],
    trained: Profile | None,
    training: Sequence[Source],
) -> None:
    """Calibrate, or leave the scorer with the reason why this data cannot. `trained` is of the rows fitted on."""
    ranks, plan, (source, scorer, _, profile) = backend.ranks, stored.plan, validated
    if trained is not None:
        leaked = profile.indices[leaked_rows(trained, profile) | _same_places(training, trained, source, profile)]
        population = sum(one.population or 0 for one in training)
        if objection := ranks.share(_objection(validated, trained, len(leaked), population, stored.scorer.rate)):
            stored.scorer.objection = objection
            stored.scorer.rows = stored.scorer.positions = stored.scorer.groups = None
            warnings.warn(f"The OOD scorer will give raw scores but no flags. {objection}", stacklevel=2)
            return
        if len(leaked):
            validated = validated.without(leaked)
            stored.notes.append(f"left out of calibration: {len(leaked)} validation rows that are training rows")
    if source.is_random(ranks):
        warnings.warn(
            "The calibration data differs between two reads, as with random augmentation, so false_alarm_rate holds "
            "for input with that augmentation. If you serve without it, pass a calibration_dataloader without it.",
            stacklevel=2,
        )
    outliers = score_pass(backend, scorer, auxiliary, "OOD auxiliary set", needs_groups=False) if auxiliary else None
    names = {number: name for own in ranks.gather(scorer.group_names) for number, name in own.items()}
    examples, made_up = source.examples(ranks), None
    reference = validated.table.select(reference_rows(stored.scorer, validated.table.indices))
    if stored.scorer.detectors.centres and len(reference.rows) and not auxiliary:
        with suppress(Exception), ranks.together():  # a model that refuses such input keeps the fixed weights
            made_up = made_up_scores(backend, plan, stored.scorer, source, reference)
    batches = [backend.ready(plan, cloned(batch)) for batch in examples]
    rounding = rounding_of(stored.scorer, scorer.extractor.embed(backend.step(plan.step), cloned(batches[0])))
    evidence = Evidence(
        rounding,
        finite_rows(outliers, "of the auxiliary OOD set") if auxiliary else None,
        names if callable(backend.functions.group_fn) else None,
        made_up if made_up and "semantic" in made_up else None,
    )
    calibrate(stored.scorer, validated.table, evidence)
    scorer = BatchScorer(scorer.extractor, stored.scorer, Conditions(), backend.functions)
    conditions = Conditions() if settings.glance else conditions_of(backend, scorer, batches, profile.padded_lengths)
    stored.conditions = ranks.share(conditions)


def _objection(validated: Validated, trained: Profile, leaked: int, population: int, rate: float) -> str | None:
    rows = len(validated.profile.indices)
    # Where only a sample of the training rows was read, each one that was found stands for many.
    unseen = leaked * (max(population / len(trained.indices), 1) - 1) * (leaked >= 5)
    if leaked and (rows - leaked < max(rows_needed(rate), rows // 10) or unseen > (rows - leaked) / 4):
        return (
            f"The validation rows are training rows ({min(1, (leaked + unseen) / rows):.0%} of them), which score "
            "lower than new rows, so that far too many of those would be flagged. Calibrate on held-out rows."
        )
    missing = missing_share(trained, validated.profile)
    if missing > rate / 2 and validated.source.cut_short:
        return (
            f"The first {rows} rows of the validation stream lack the classes of {missing:.0%} of the training rows. "
            "Shuffle it, or calibrate on a data set with indices."
        )
    return None


def _same_places(training: Sequence[Source], trained: Profile, source: Source, profile: Profile) -> Tensor:
    """Return which validation rows have a training row's place in one data set. Augmentation cannot hide that."""

    def origin(one: Source, indices: Tensor) -> tuple[object, Tensor]:
        dataset = one.loader.dataset
        while isinstance(dataset, Subset):
            indices, dataset = torch.tensor([int(dataset.indices[row]) for row in indices.tolist()]), dataset.dataset
        return dataset, indices

    if (
        len(training) == 1
        and training[0].indexed
        and source.indexed
        and min(*trained.indices[:1], *profile.indices[:1]) >= 0
    ):
        (own, rows), (theirs, others) = origin(source, profile.indices), origin(training[0], trained.indices)
        if own is theirs:
            return torch.isin(rows, others)
    return torch.zeros(len(profile.indices), dtype=torch.bool)

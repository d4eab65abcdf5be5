"""Scoring outliers that are made of validation rows, so that each model can choose its own weights."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base.transfers import to_device
from ..capture.batches import cloned
from ..capture.mixing import kinds_for, made_up, spliced_sequences
from ..capture.plan import Plan, modules_by_name
from ..capture.recording import Embeddings
from ..scoring.fitted import FittedScorer
from ..scoring.table import ScoreTable, TableWriter
from ..statistics.sample import in_hash_order
from .backend import Backend
from .passes import Embedded, run_items
from .sources import Item, Source

ROWS_PER_KIND = 256
GROUP_OF = {"spliced": "semantic", "rolled": "semantic", "transposed": "semantic", "blurred": "appearance"}


def made_up_scores(
    backend: Backend, plan: Plan, scorer: FittedScorer, source: Source, rows: ScoreTable
) -> dict[str, Tensor]:
    """Return the single scores of outliers made of some of `rows`, by the group of the fused score that learns them.

    There are none if the first layer with weights does not get one floating-point row, or tokens, for each sample.
    """
    extractor, step, ranks = backend.extractor(plan), backend.step(plan.step), backend.ranks
    embeds = plan.entry is not None and isinstance(modules_by_name(backend.model)[plan.entry], nn.Embedding)

    def embed(batch: Any, entering: list[Tensor] | None = None) -> Embeddings:
        def note(x: Tensor) -> Tensor:
            (entering if entering is not None else []).append(x)
            return x

        return extractor.embed(step, cloned(batch), nudge=note)

    entering: list[Tensor] = []
    example = embed(backend.ready(plan, source.examples(ranks)[0]), entering)
    is_sequence, count = embeds or example.mask is not None, len(example.features[plan.taps[0].name])
    axis = plan.mask.axis if plan.mask and not embeds else 1
    if not entering or entering[0].ndim < 2 or len(entering[0]) != count or plan.time_major:
        return {}
    if is_sequence and (
        entering[0].ndim != 3 or (example.mask is not None and example.mask.shape[1] != entering[0].shape[axis])
    ):
        return {}
    # Layers on another input, such as a second tower, would seem to see nothing, and lose their weight.
    moved = extractor.embed(step, backend.ready(plan, cloned(source.examples(ranks)[0])), nudge=lambda x: x / 2 + 1)
    if ranks.share(any(torch.equal(z, moved.features[name]) for name, z in example.features.items())):
        return {}
    kinds = ranks.share(kinds_for(entering[0], is_sequence))
    tables: dict[str, list[ScoreTable]] = defaultdict(list)
    writers = {group: TableWriter(tables[group].append) for group in map(GROUP_OF.__getitem__, kinds)}
    paired: list[Tensor] = []

    def take(found: Embedded) -> None:
        pairs = torch.isin(found.indices, rows.indices).nonzero()[:, 0]
        pairs, partners = pairs[: len(pairs) // 2 * 2], torch.arange(len(found.embeddings.features[plan.taps[0].name]))
        partners[pairs] = pairs.view(-1, 2).flip(1).flatten()
        paired.append(found.indices[pairs])
        partners = to_device(partners, backend.device)
        for kind in kinds:
            change = partial(made_up, kind, partners=partners)
            if is_sequence:
                change = partial(spliced_sequences, partners=partners, mask=found.embeddings.mask, axis=axis)
            outliers = extractor.embed(step, cloned(found.batch), nudge=change)
            writers[GROUP_OF[kind]].add(scorer.detectors(outliers.features), found.indices)

    run_items(backend, plan, source, *_items(backend, source, rows), "OOD made-up outliers", embed, take)
    scores, chosen = {}, torch.cat([rows.indices[:0], *paired])
    for group, writer in writers.items():
        writer.flush()
        own = ScoreTable.cat(tables[group])
        if table := ScoreTable.cat(ranks.gather(own and own.select(torch.isin(own.indices, chosen)).finite())):
            scores[group] = table.rows
    return scores


def _items(backend: Backend, source: Source, rows: ScoreTable) -> tuple[Iterator[Item], int | None]:
    """Return this rank's batches, in which neighbours are of different classes as far as that can be had."""
    ranks = backend.ranks
    if not source.indexed or source.keeps_batches or rows.indices.min() < 0:
        return source.read(ranks, 3 * ROWS_PER_KIND, False)
    order = in_hash_order(rows.indices)[:ROWS_PER_KIND]
    labels = (torch.arange(len(rows.indices)) if rows.labels is None else rows.labels)[order].tolist()
    ordered: list[int] = []
    waiting: list[tuple[int, int]] = []  # all of one class
    for index, label in zip(rows.indices[order].tolist(), labels, strict=True):
        if waiting and waiting[0][1] != label:
            ordered += [waiting.pop(0)[0], index]
        else:
            waiting.append((index, label))
    ordered += [index for index, _ in waiting[: len(waiting) // 2 * 2]]
    batches = list(source.batches_of(ordered, max(2, source.loader.batch_sampler.batch_size // 2 * 2)))
    return source.load(batches[ranks.rank :: ranks.world]), -(-len(batches) // ranks.world)

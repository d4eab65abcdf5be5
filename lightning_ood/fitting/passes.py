"""Extra passes over data, in which every rank runs the model equally often."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..capture.labels import read_labels
from ..capture.plan import Plan
from ..capture.recording import Embeddings
from ..scoring.batch import BatchScorer
from ..scoring.table import ScoreTable, TableWriter
from .backend import Backend
from .sources import Item, Source, shares_of

_ROWS_PER_LOADER = 2**36  # spaces out the indices of several loaders
_STEPS_APART = 32  # how many steps the ranks run between two words about errors and ends


class Embedded(NamedTuple):
    """A batch on the device, with its embeddings and classes. Only its first `len(indices)` rows count."""

    batch: Any
    embeddings: Embeddings
    labels: Tensor | None
    indices: Tensor


def run_pass(
    backend: Backend,
    plan: Plan,
    sources: Sequence[Source],
    count: int | None,
    title: str,
    embed: Callable[[Any], Embeddings],
    take: Callable[[Embedded], None],
) -> None:
    """Hand this rank's share of at most `count` rows to `take`."""
    for number, (source, share) in enumerate(zip(sources, shares_of(sources, count), strict=True)):
        items, steps = source.read(backend.ranks, share, plan.time_major)
        run_items(backend, plan, source, items, steps, title, embed, take, number)


def run_items(
    backend: Backend,
    plan: Plan,
    source: Source,
    items: Iterator[Item],
    steps: int | None,
    title: str,
    embed: Callable[[Any], Embeddings],
    take: Callable[[Embedded], None],
    number: int = 0,
) -> None:
    def work(item: Item) -> None:
        batch = backend.ready(plan, item.batch)
        labels = read_labels(plan, backend.functions, batch)  # first: the step may pop them
        embeddings = backend.with_set_up(partial(embed, batch))
        rows, indices = len(next(iter(embeddings.features.values()))), item.indices
        if len(indices) and item.expected not in (None, rows):  # a collate function dropped rows, or added some
            indices = -1 - (indices[0] * 2**12 + torch.arange(rows))
        take(Embedded(batch, embeddings, labels, indices[:rows] + number * _ROWS_PER_LOADER))

    hidden = not backend.shows_progress or backend.ranks.rank > 0
    with tqdm(items, title, steps, leave=False, disable=hidden) as progress:
        if backend.ranks.world == 1:
            for item in progress:
                work(item)
        else:
            _in_step(backend, source, iter(progress), steps, work)


def _in_step(backend: Backend, source: Source, items: Iterator[Item], steps: int | None, work: Callable) -> None:
    """A collective inside the model waits for every rank. One that has failed or is done runs a spare batch."""
    ranks, examples = backend.ranks, source.examples(backend.ranks)
    for done in itertools.count(0, _STEPS_APART) if examples else ():
        error, item = None, None
        for _ in range(_STEPS_APART if steps is None else min(_STEPS_APART, steps - done)):
            try:
                item = None if error else next(items, None)
            except Exception as failure:
                error, item = failure, None
            try:
                work(item or Item(examples[0], torch.zeros(0, dtype=torch.long), None))
            except Exception as failure:
                error = error or failure
        with ranks.together():
            if error:
                raise error
        if not any(ranks.gather(item is not None)) if steps is None else done + _STEPS_APART >= steps:
            return


def score_pass(
    backend: Backend,
    scorer: BatchScorer,
    sources: Sequence[Source],
    title: str,
    count: int | None = None,
    observe: Callable[[Embedded, Any], None] | None = None,
    needs_groups: bool = True,
) -> ScoreTable | None:
    """Return the single scores of all ranks' rows. `observe` also gets each batch, with its scores."""
    plan = scorer.extractor.plan
    tables: list[ScoreTable] = []
    step, writer = backend.step(plan.step), TableWriter(tables.append)

    def take(found: Embedded) -> None:
        scores = scorer.scores(step, found.batch, found.embeddings)
        labels = found.labels if found.labels is not None and found.labels.ndim == 1 else None
        groups = None
        with nullcontext() if needs_groups else suppress(Exception):
            groups = scorer.groups(found.batch, scores)
        writer.add(scores, found.indices, labels=labels, groups=groups)
        if observe:
            observe(found, scores)

    run_pass(backend, plan, sources, count, title, partial(scorer.embed, step), take)
    writer.flush()
    return ScoreTable.cat(backend.ranks.gather(ScoreTable.cat(tables)))

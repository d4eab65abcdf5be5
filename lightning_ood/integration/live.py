"""Scoring inside Lightning's own test and predict loops."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, DistributedSampler

from ..capture.batches import cloned
from ..capture.fields import completed
from ..capture.labels import read_labels
from ..capture.recording import CaptureError, Embeddings
from ..capture.rollback import random_state
from ..capture.trace import Step
from ..capture.twin import is_compiled
from ..capture.weights import is_sharded
from ..fitting.loaders import flattened, user_sampler
from ..reporting.stream import StreamSummary
from ..scoring.batch import BatchScorer
from ..scoring.result import named_outputs
from ..storage.fingerprint import Checksums, WeightWatch
from ..storage.stored import StoredScorer
from .backend import TrainerBackend


def stage_stack(trainer: Trainer) -> ExitStack:
    """Return the patches of the running stage. All monitors share it, so that they are undone in reverse order."""
    return vars(trainer).setdefault("_ood_patches", ExitStack())


def undo_patches(trainer: Trainer) -> None:
    vars(trainer).pop("_ood_patches", ExitStack()).close()


def extend_test_results(trainer: Trainer, finish: Callable[[], Mapping[str, float]]) -> None:
    """Add metrics to what `trainer.test` returns, after Lightning has printed its table of the user's own."""
    on_run_end = trainer.test_loop.on_run_end

    def extended() -> list[dict]:
        results = on_run_end()
        metrics = finish()
        trainer.callback_metrics.update({key: torch.tensor(value) for key, value in metrics.items()})
        return [{**result, **metrics} for result in results]

    stage_stack(trainer).enter_context(patch.object(trainer.test_loop, "on_run_end", extended))


class _Watched(TorchFunctionMode):
    """Changes nothing. Code that was compiled without our hooks would never call them, and is not used under this."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


class LiveScoring:
    """Wraps the strategy's step, the one place from which flags reach the return value and every prediction writer.

    The step's own embeddings are scored if it runs the watched layers as calibration did. If it does not, as with
    `generate`, test-time augmentation or dropout that is switched on, each batch gets a separate pass.
    """

    def __init__(
        self,
        backend: TrainerBackend,
        stored: StoredScorer,
        summary: StreamSummary,
        flags_as: str | None,
        explain: bool | None,
    ) -> None:
        trainer, model = backend.trainer, backend.model
        self.backend, self.stored, self.summary, self.flags_as = backend, stored, summary, flags_as
        self.scorer = BatchScorer(
            backend.extractor(stored.plan),
            stored.scorer,
            stored.conditions,
            backend.functions,
            True,
            stored.explains(explain),
        )
        self._stage = "test" if trainer.testing else "predict"
        self._loaders = flattened(getattr(trainer, f"{self._stage}_dataloaders"))
        self._step = getattr(trainer.strategy, f"{self._stage}_step")
        self._modules = list(model.modules())
        self._watch = None if is_sharded(model) else WeightWatch(model, stored.fingerprint)
        self._context: Callable[[], AbstractContextManager] = _Watched if is_compiled(model) else nullcontext
        self._loader = self._batch_index = self._position = 0
        self._separate: dict[int, Step | None] = {}  # this loader's, by how many modules are in training mode
        stage_stack(trainer).enter_context(patch.object(trainer.strategy, f"{self._stage}_step", self))

    def next_batch(self, batch_index: int, loader: int) -> None:
        if loader != self._loader:
            self._position, self._separate, self.scorer.side_is_known = 0, {}, False
        self._loader, self._batch_index = loader, batch_index

    def __call__(self, batch: Any, *rest: Any) -> Any:
        if self._stage == "test" and self._loader:
            return self._step(batch, *rest)  # only the first test loader is known to be in distribution
        backend, scorer = self.backend, self.scorer
        self._check_weights()
        modes = sum(module.training for module in self._modules)
        known = modes in self._separate
        # A step may edit its batch in place. One that is known to go without extra passes saves the copy.
        untouched = batch if known and not self._separate[modes] and not scorer.may_run_again else cloned(batch)
        labels, state = self._labels(batch), [] if known else random_state(backend.device)
        with self._context():
            output, recording = scorer.extractor.record(partial(self._step, batch, *rest), batch)
        try:
            embeddings = recording.embeddings(untouched)
        except CaptureError:
            embeddings = None
        if not known:
            drew = not all(map(torch.equal, state, random_state(backend.device)))
            doubtful = embeddings is not None and (drew or any(module.training for module in self._modules) or modes)
            self._separate[modes] = self._step_in_place_of(embeddings, untouched) if doubtful else None
        step = self._separate[modes] or (self._fitted_step if embeddings is None else None)
        self._separate[modes] = step
        with backend.isolated(weights=False) if step or scorer.reruns else nullcontext():
            if step:
                embeddings = self._embed_separately(step, untouched)
            assert embeddings
            fused_only = scorer.scorer.rows is not None and not self.summary.wants_single_scores
            result, scores = scorer.flag(
                step or self._own_step_in_isolation, untouched, embeddings, fused_only=fused_only
            )
        rows = scores.rows.shape[0]
        groups = scorer.groups(untouched, scores)
        self.summary.add(scores, result, self._indices(rows), self._loader, untouched, labels, groups)
        self._position += rows
        return _with_flags(output, named_outputs(result, self.flags_as)) if self.flags_as and result else output

    def _own_step(self, batch: Any) -> Any:
        with self.backend.precision_context():
            return self.backend.method(f"{self._stage}_step", self._loader)(batch)

    def _own_step_in_isolation(self, batch: Any) -> Any:
        """For the rare batch that must be padded anew. Detectors that always run the model again are isolated once."""
        with nullcontext() if self.scorer.reruns else self.backend.isolated(weights=False):
            return self._own_step(batch)

    def _fitted_step(self, batch: Any) -> Any:
        return self.backend.step(self.stored.plan.step)(completed(self.stored.plan, batch))

    def _step_in_place_of(self, embeddings: Embeddings | None, batch: Any) -> Step | None:
        """Run the step twice more in eval mode. Return None if its own embeddings are those, or else a step to use."""
        try:
            with self.backend.isolated(weights=False):
                first, second = (self.scorer.extractor.embed(self._own_step, cloned(batch)) for _ in range(2))
            repeats, same = _agree(first, second), embeddings is not None and _agree(first, embeddings)
        except Exception:
            repeats = same = False
        return None if repeats and same else self._own_step if repeats else self._fitted_step

    def _embed_separately(self, step: Step, batch: Any) -> Embeddings:
        try:
            return self.backend.with_set_up(lambda: self.scorer.extractor.embed(step, cloned(batch)))
        except Exception as error:
            raise CaptureError(
                f"{self._stage}_step does not run the watched layers as calibration did: once each, in eval mode and "
                f"without dropout. And {self.stored.plan.step}, which does, fails on its batch "
                f"({type(error).__name__}: {error}). Fit with forward_fn=lambda module, batch: … that runs a batch as "
                "it is served."
            ) from error

    def _check_weights(self) -> None:
        if self._watch and self._watch.disturbed:
            if difference := self.stored.fingerprint.difference(Checksums.of(self.backend.model)):
                raise RuntimeError(
                    f"The model's weights changed during {self._stage} ({difference}), as BatchNorm's do in training "
                    "mode, so the scorer no longer fits them. Keep those layers in eval mode."
                )
            self._watch = WeightWatch(self.backend.model, self.stored.fingerprint)

    def _labels(self, batch: Any) -> Tensor | None:
        source = self.stored.plan.labels
        with suppress(Exception):  # a test batch need not have any
            if self._stage == "test" and source and not source.per_position:
                return read_labels(self.stored.plan, self.backend.functions, batch)
        return None

    def _indices(self, rows: int) -> Tensor:
        """Return the batch's data set indices, less the rows that pad a rank's shard.

        Where the sampler does not tell, they are positions in the loader's order.
        """
        loader, ranks = self._loaders[self._loader], self.backend.ranks
        batch_sampler = getattr(loader, "batch_sampler", None)
        if (seen := getattr(batch_sampler, "seen_batch_indices", None)) and len(seen[self._batch_index]) == rows:
            if isinstance(seen[self._batch_index][0], int):
                return torch.from_numpy(np.array(seen[self._batch_index], dtype=np.int64))
        positions = torch.arange(self._position, self._position + rows) * ranks.world + ranks.rank
        if isinstance(sampler := getattr(batch_sampler, "sampler", None), DistributedSampler):
            positions = positions[positions < len(sampler.dataset)]  # type: ignore[arg-type]
        if isinstance(loader, DataLoader) and isinstance(order := user_sampler(loader), list | range):
            return torch.tensor([order[place] for place in positions.tolist() if place < len(order)], dtype=torch.long)
        return positions


def _agree(first: Embeddings, second: Embeddings) -> bool:
    tolerance = 1e-4 if first.precision == "float32" else 1e-2
    pairs = zip(first.features.values(), second.features.values(), strict=True)
    return all(bool((a - b).nan_to_num(0, 0, 0).norm() <= tolerance * a.nan_to_num(0, 0, 0).norm()) for a, b in pairs)


def _with_flags(output: Any, flags: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(output, Mapping):
        return {"prediction": output, **flags}
    if clash := [key for key in flags if key in output]:
        raise ValueError(
            f"predict_step returns {clash[0]!r}, which the monitor would overwrite. Rename it, or pass name='…'."
        )
    return {**output, **flags}

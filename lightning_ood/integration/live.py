"""Scoring inside Lightning's own test and predict loops."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from ..bank import Scores
from ..calibration.table import ScoreTable
from ..capture.batches import cloned
from ..capture.hooks import CaptureError
from ..capture.labels import completed
from ..reporting.tally import Tally, Totals
from ..runner import Runner
from ..scorer import OODResult
from .data import Loaders
from .isolation import is_compiled, patched
from .keeper import Keeper
from .loaders import live_indices
from .passes import Passes


def stage_stack(trainer: Trainer) -> ExitStack:
    """Return the patches of the running stage. All monitors share it, so that they are undone in reverse order."""
    return vars(trainer).setdefault("_ood_patches", ExitStack())


def undo_patches(trainer: Trainer) -> None:
    vars(trainer).pop("_ood_patches", ExitStack()).close()


def on_first_training_batch(trainer: Trainer, check: Callable[[list], None]) -> None:
    """Show `check` a copy of each training loader's first batch, before any transfer hook can augment it."""
    convert, pending = trainer.precision_plugin.convert_input, [check]

    def split(batch: Any, spec: Any) -> list:
        if spec.is_leaf():
            return [cloned(batch)]
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return [leaf for place, part in enumerate(parts) for leaf in split(part, spec.child(place))]

    def convert_input(batch: Any) -> Any:
        if pending and trainer.training:
            pending.pop()(split(batch, trainer.fit_loop._combined_loader._spec))  # type: ignore[union-attr]
        return convert(batch)

    stage_stack(trainer).enter_context(patched(trainer.precision_plugin, "convert_input", convert_input))


def inherited(trainer: Trainer, name: str, keeper: Keeper) -> Keeper:
    """Hand an unfitted monitor its predecessor's scorers: `configure_callbacks` makes a new one for every stage."""
    keepers = vars(trainer).setdefault("_ood_keepers", {})
    if (old := keepers.get(name)) and old.settings == keeper.settings and not keeper.fits:
        keeper.hold(old.fits)
        keeper.data = old.data
    keepers[name] = keeper
    return keeper


def batches_trained(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.completed


def extend_test_results(trainer: Trainer, finish: Callable[[], Mapping[str, float]]) -> None:
    """Add metrics to what `trainer.test` returns, after Lightning has printed its table of the user's own."""
    on_run_end = trainer.test_loop.on_run_end

    def extended() -> list[dict]:
        results = on_run_end()
        metrics = finish()
        trainer.callback_metrics.update({key: torch.tensor(value) for key, value in metrics.items()})
        return [{**result, **metrics} for result in results]

    stage_stack(trainer).enter_context(patched(trainer.test_loop, "on_run_end", extended))


@contextmanager
def _recompiled(needed: bool) -> Iterator[None]:
    """Drop compiled code before and after a block: it neither calls hooks added later, nor forgets removed ones."""
    if needed:
        torch.compiler.reset()
    try:
        yield
    finally:
        if needed:
            torch.compiler.reset()


class LiveScoring:
    """Wraps the strategy's step, the one place from which flags reach the return value and every prediction writer."""

    def __init__(self, passes: Passes, runner: Runner, tally: Tally, flags_as: str | None) -> None:
        self.passes, self.runner, self.tally, self.flags_as = passes, runner, tally, flags_as
        trainer = passes.trainer
        stage = self.stage = "test" if trainer.testing else "predict"
        self._loaders = (trainer.test_loop if stage == "test" else trainer.predict_loop)._combined_loader.flattened  # type: ignore[union-attr]
        self._step = getattr(trainer.strategy, f"{stage}_step")
        self.loader = self.batch_index = self._position = 0
        self._self_sufficient = False
        self._own_steps = cache(partial(passes.step, f"{stage}_step"))  # by loader
        stack = stage_stack(trainer)
        stack.enter_context(_recompiled(is_compiled(passes.module)))
        stack.enter_context(runner)
        stack.enter_context(patched(trainer.strategy, f"{stage}_step", self))

    def next_batch(self, batch_index: int, loader: int) -> None:
        if loader != self.loader:
            self._position = 0
        self.loader, self.batch_index = loader, batch_index

    def __call__(self, batch: Any, *rest: Any) -> Any:
        if self.stage == "test" and self.loader:
            return self._step(batch, *rest)  # only the first test loader is known to be in distribution
        runner = self.runner
        # A step may edit its batch in place. One that is known to go without extra passes saves the copy.
        untouched = cloned(batch) if runner.reruns or not self._self_sufficient else batch
        output, recording = runner.capture.record(lambda: self._step(batch, *rest), batch)
        try:
            embeddings = recording.embeddings(untouched)
        except CaptureError:
            # A step that stops short, like an autoencoder's that returns the code, is scored by the fitted step.
            if not (self.passes.functions.forward_fn or recording.stopped_short):
                raise
            with self.passes.isolated():
                plan = runner.capture.plan
                scores = runner.score(self.passes.step(plan.step), completed(plan, untouched))
        else:
            self._self_sufficient = not self.passes.functions.forward_fn
            with self.passes.isolated() if runner.reruns else nullcontext():
                scores = runner.score(self._own_steps(self.loader), untouched, embeddings)
        self._count(scores, untouched)
        return with_flags(output, runner.scorer.judge(scores), self.flags_as) if self.flags_as else output

    def totals(self) -> list[Totals]:
        return self.passes.ranks.gather(self.tally.totals())

    def score_sets(self, loaders: Loaders) -> dict[str, ScoreTable]:
        passes, tables = self.passes, {}
        for name, sources in loaders.ood_sets(passes.trainer, passes.module).items():
            with passes.isolated():
                table = passes.scores(self.runner, sources, "OOD set")
            if table is None:
                raise ValueError(f"The OOD set {name!r} is empty. Give it some rows, or leave it out.")
            tables[name] = table
        return tables

    def _count(self, scores: Scores, batch: Any) -> None:
        rows = scores.rows.shape[0]
        indices = live_indices(self._loaders[self.loader], self.passes.ranks, self.batch_index, self._position, rows)
        self._position += rows
        self.tally.add(scores, indices, self.loader, batch)


def with_flags(output: Any, result: OODResult, name: str) -> dict[str, Any]:
    flags = {f"is_{name}": result.is_ood, f"{name}_p_value": result.p_value, f"{name}_score": result.score}
    if result.token_p_value is not None and result.token_is_ood is not None:
        prefix = "" if name == "ood" else f"{name}_"
        flags |= {f"{prefix}token_p_value": result.token_p_value, f"{prefix}token_is_ood": result.token_is_ood}
    if not isinstance(output, Mapping):
        return {"prediction": output, **flags}
    if clash := [key for key in flags if key in output]:
        raise ValueError(
            f"predict_step returns {clash[0]!r}, which the monitor would overwrite. Rename it, or pass name='…'."
        )
    return {**output, **flags}

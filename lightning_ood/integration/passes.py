"""Extra passes over data, prepared and run exactly as Lightning's validation loop would."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from ..calibration.table import ScoreTable
from ..capture.batches import is_sequence
from ..capture.labels import completed
from ..capture.plan import Functions, Plan
from ..runner import Runner, Step
from .isolation import is_compiled, patched, restored_rng, scratch_state
from .loaders import Source, distinct_indices
from .ranks import Ranks


def _positional(function: Callable) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]


class Passes:
    def __init__(self, trainer: Trainer, module: LightningModule, functions: Functions) -> None:
        self.trainer, self.module, self.functions = trainer, module, functions
        self.ranks = Ranks(trainer)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Put model and Trainer into a validation that nothing logs or remembers."""
        trainer, module = self.trainer, self.module
        with ExitStack() as stack:
            stack.enter_context(restored_rng())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(scratch_state(module))
            stack.enter_context(patched(trainer.state, "stage", RunningStage.VALIDATING))
            stack.enter_context(patched(trainer, "_loggers", [DummyLogger() for _ in trainer.loggers]))
            if is_compiled(module):
                stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code ignores later hooks
            vars(module).update(dict.fromkeys(("log", "log_dict"), lambda *args, **kwargs: None))
            module.eval()
            yield

    def transferred(self, batch: Any) -> Any:
        batch = self.trainer.precision_plugin.convert_input(batch)
        batch = self.module._on_before_batch_transfer(batch, dataloader_idx=0)
        return self.trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def steps(self) -> dict[str, Step]:
        """Return the ways to run a batch, the best first."""
        if self.functions.forward_fn:
            names = ["forward_fn"]
        elif is_overridden("validation_step", self.module):
            names = ["validation_step"]  # never fall back from it: another method may preprocess differently
        else:
            names = [name for name in ("predict_step", "test_step", "forward") if is_overridden(name, self.module)]
        if not names:
            raise ValueError(
                "The module has no validation_step, predict_step, test_step or forward with which to run a batch. "
                "Pass forward_fn=lambda module, batch: …."
            )
        return {name: self.step(name) for name in names}

    def step(self, name: str, dataloader: int = 0) -> Step:
        """Return a function that runs a batch through the module's own method, which has no collectives of DDP's."""
        module, forward_fn = self.module, self.functions.forward_fn
        if name == "forward_fn":
            assert forward_fn
            run: Step = forward_fn if len(_positional(forward_fn)) == 1 else partial(forward_fn, module)
        elif name == "forward":
            run = self._forward
        else:
            method = getattr(module, name)
            indices = [0, dataloader][: max(0, len(_positional(method)) - 1)]  # batch_idx and dataloader_idx

            def run(batch: Any) -> Any:
                return method(batch, *indices)

        def step(batch: Any) -> Any:
            with self.trainer.precision_plugin.val_step_context():
                return run(batch)

        return step

    def _forward(self, batch: Any) -> Any:
        parameters = _positional(self.module.forward)
        if isinstance(batch, Mapping):
            named = {parameter.name: batch[parameter.name] for parameter in parameters if parameter.name in batch}
            return self.module(**named or batch) if named or not parameters else self.module(batch)
        required = sum(parameter.default is parameter.empty for parameter in parameters)
        return self.module(*batch[: max(1, required)]) if is_sequence(batch) else self.module(batch)

    def run(
        self, sources: Sequence[Source], plan: Plan, title: str, work: Callable[[Any, Callable[[int], Tensor]], None]
    ) -> None:
        """Call `work(batch, indices)` on this rank's batches. `indices(rows)` indexes the leading rows that count."""
        ranks, bar = self.ranks, self.trainer.progress_bar_callback
        hidden = not (bar and getattr(bar, "is_enabled", True) and ranks.rank == 0)
        for number, source in enumerate(sources):
            source.prepare(ranks)
            batches = source.read(ranks, source.is_sharded(ranks), plan.time_major)
            with ranks.together(), Tqdm(batches, title, source.length(ranks), leave=False, disable=hidden) as progress:
                for batch, indices, expected in progress:
                    counted = partial(distinct_indices, indices, expected=expected, loader=number)
                    work(self.ready(plan, batch), counted)

    def ready(self, plan: Plan, batch: Any) -> Any:
        """Transfer a batch, completing it first for the transfer hooks, which may unpack it too."""
        return self.transferred(completed(plan, batch))

    def scores(self, runner: Runner, sources: Sequence[Source], title: str) -> ScoreTable | None:
        """Return the single scores of all ranks' rows."""
        plan, tables = runner.capture.plan, []
        step = self.step(plan.step)

        def score(batch: Any, indices: Callable[[int], Tensor]) -> None:
            scores = runner.score(step, batch)
            tables.append(ScoreTable.of(scores, indices(len(scores.rows))))

        self.run(sources, plan, title, score)
        return ScoreTable.cat(self.ranks.gather(ScoreTable.cat(tables)))

"""A Trainer as a backend: batches are prepared and run exactly as in Lightning's validation loop."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import LightningModule, Trainer

from ..capture.batches import parts
from ..capture.plan import Functions
from ..capture.trace import Step
from ..fitting.backend import Backend, positional_parameters
from ..fitting.ranks import Ranks
from .internals import before_batch_transfer, lightning_name

ON_FIRST_ITEM = " on the batch's first item"  # a step that predicts may take the input without its labels


def check_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy

    def is_one_of(*names: str) -> bool:
        return isinstance(strategy, tuple(lightning_name(trainer, f"strategies.{name}Strategy") for name in names))

    supported = is_one_of("SingleDevice", "DDP", "ModelParallel") and not is_one_of("DeepSpeed")
    split = supported and is_one_of("ModelParallel") and strategy.device_mesh["tensor_parallel"].size() > 1  # type: ignore[attr-defined]
    if not supported or split or strategy.root_device.type == "xla":
        raise ValueError(
            f"OODMonitorCallback does not support {type(strategy).__name__}{' with tensor parallelism' * split}. Shard "
            "with ModelParallelStrategy(tensor_parallel_size=1), which is FSDP2. Or train without the monitor, then "
            "load the weights and call monitor.fit(…) on one device or with DDP."
        )


def ranks_of(trainer: Trainer) -> Ranks:
    """Return the ranks of the running stage, which all monitors share."""
    return vars(trainer).setdefault("_ood_ranks", Ranks(trainer.world_size > 1))


def forget_ranks(trainer: Trainer) -> None:
    vars(trainer).pop("_ood_ranks", None)


class TrainerBackend(Backend):
    model: LightningModule

    def __init__(self, trainer: Trainer, module: LightningModule, functions: Functions, slot: int = 0) -> None:
        bar = trainer.progress_bar_callback
        super().__init__(module, functions, ranks_of(trainer), bool(bar and getattr(bar, "is_enabled", True)))
        self.trainer, self.slot = trainer, slot
        self._needs_hooks = False

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    def precision_context(self) -> AbstractContextManager:
        return self.trainer.precision_plugin.val_step_context()

    def transferred(self, batch: Any) -> Any:
        batch = before_batch_transfer(self.model, self.trainer.precision_plugin.convert_input(batch))
        return self.trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def overrides(self, name: str, owner: Any = None) -> bool:
        return lightning_name(self.trainer, "utilities.model_helpers.is_overridden")(name, owner or self.model)

    def validating_steps(self) -> list[str]:
        if self.functions.forward_fn:
            return ["forward_fn"]
        if self.overrides("validation_step"):
            return ["validation_step"]  # never fall back from it: another method may preprocess differently
        if names := self.serving_steps() + ["test_step"] * self.overrides("test_step"):
            return names
        raise ValueError(
            "The module has no validation_step, predict_step, test_step or forward with which to run a batch. "
            "Pass forward_fn=lambda module, batch: …."
        )

    def serving_steps(self) -> list[str]:
        names = ["predict_step", f"predict_step{ON_FIRST_ITEM}"] * self.overrides("predict_step")
        return [] if self.functions.forward_fn else names + ["forward"] * self.overrides("forward")

    def method(self, name: str, dataloader: int = 0) -> Step:
        """Return the module's own method, which has no collectives of DDP's."""
        if name in ("forward_fn", "forward"):
            return super().method(name)
        method = getattr(self.model, name.removesuffix(ON_FIRST_ITEM))
        indices = [0, dataloader][: max(0, len(positional_parameters(method)) - 1)]  # batch_idx and dataloader_idx
        return lambda batch: method(parts(batch)[0][1] if name.endswith(ON_FIRST_ITEM) else batch, *indices)

    def enter_evaluation(self, stack: ExitStack) -> None:
        """Begin a validation that nothing logs or remembers."""
        trainer, module = self.trainer, self.model
        stage = lightning_name(trainer, "trainer.states.RunningStage").VALIDATING
        stack.enter_context(patch.object(trainer.state, "stage", stage))
        stack.callback(setattr, trainer, "loggers", trainer.loggers)
        trainer.loggers = [lightning_name(trainer, "loggers.logger.DummyLogger")() for _ in trainer.loggers]
        vars(module).update(dict.fromkeys(("log", "log_dict", "print"), lambda *args, **kwargs: None))
        module.eval()
        if self._needs_hooks:
            self._call_start_hooks()

    def set_up(self) -> bool:
        """Call the hooks that begin a validation. Only a step that fails without them gets them: they may do much."""
        if self._needs_hooks:
            return False
        self._needs_hooks = True
        self._call_start_hooks()
        return True

    def _call_start_hooks(self) -> None:
        self.model.on_validation_start()
        self.model.on_validation_epoch_start()

"""How a model is run: on which device, in which precision, on which ranks, and through which of its methods."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from ..base.transfers import to_device
from ..capture.batches import is_sequence, replaced
from ..capture.extractor import FeatureExtractor
from ..capture.fields import completed
from ..capture.plan import Functions, Plan
from ..capture.rollback import restored_rng, rolled_back
from ..capture.trace import Step
from ..capture.twin import is_compiled
from ..capture.weights import is_sharded
from .ranks import Ranks

T = TypeVar("T")


def positional_parameters(function: Callable) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]


class Backend:
    """Runs a plain module by its `forward`, where its weights are. A subclass runs it as a Trainer would."""

    def __init__(self, model: nn.Module, functions: Functions, ranks: Ranks, shows_progress: bool = True) -> None:
        self.model, self.functions, self.ranks, self.shows_progress = model, functions, ranks, shows_progress
        self.slot = 0  # among the monitors of one model

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters(), next(self.model.buffers(), torch.zeros(()))).device

    @property
    def precision(self) -> str:
        """That of the weights, or of autocast."""
        with self.precision_context():
            if torch.is_autocast_enabled(self.device.type):
                return f"{torch.get_autocast_dtype(self.device.type)} autocast".removeprefix("torch.")
        halves = [weight.dtype for weight in self.model.parameters() if weight.dtype in (torch.half, torch.bfloat16)]
        return str(halves[0] if halves else torch.float32).removeprefix("torch.")

    def precision_context(self) -> AbstractContextManager:
        return nullcontext()

    def transferred(self, batch: Any) -> Any:
        """Prepare a loader's batch for a step."""
        return self.moved(batch)

    def moved(self, batch: Any) -> Any:
        """Move a batch to the device. Always a copy: the step may edit it, and the loader may hold on to it."""
        device = self.device
        return replaced(batch, lambda tensor: tensor.clone() if tensor.device == device else to_device(tensor, device))

    def validating_steps(self) -> list[str]:
        """Name the ways to run a labelled batch, the best first."""
        return ["forward_fn" if self.functions.forward_fn else "forward"]

    def serving_steps(self) -> list[str]:
        """Name the ways in which predictions may be made, the likeliest first."""
        return []

    def method(self, name: str) -> Step:
        forward_fn = self.functions.forward_fn
        if name == "forward_fn" and forward_fn:
            return forward_fn if len(positional_parameters(forward_fn)) == 1 else partial(forward_fn, self.model)
        return self._forward

    def step(self, name: str) -> Step:
        method = self.method(name)

        def step(batch: Any) -> Any:
            with self.precision_context():
                return method(batch)

        return step

    def _forward(self, batch: Any) -> Any:
        """A mapping goes in as keywords, less those that `forward` does not take; a sequence by its first items."""
        forward = getattr(self.model, "_original_module", self.model).forward
        parameters = inspect.signature(forward).parameters
        required = sum(one.default is one.empty for one in positional_parameters(forward))
        if is_sequence(batch) and not isinstance(batch[0], Mapping | str):
            return self.model(*batch[: max(1, required)])
        batch = batch[0] if is_sequence(batch) and isinstance(batch[0], Mapping) else batch
        if not isinstance(batch, Mapping):
            return self.model(batch)
        named = {key: value for key, value in batch.items() if key in parameters}
        if not named and required:
            return self.model(batch)
        takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
        return self.model(**batch if takes_any else named)

    @contextmanager
    def isolated(
        self, weights: bool = True, data: Any = None, prepare: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Put the model into an evaluation that leaves no trace on it, on the random generators, or on `data`'s.

        `prepare` may load other weights, before eval mode gets to rewrite any.
        """
        with ExitStack() as stack:
            stack.enter_context(restored_rng(self.device, data))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(rolled_back(self.model, weights))
            if is_compiled(self.model):
                stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code ignores later hooks
            prepare()
            self.enter_evaluation(stack)
            yield

    def enter_evaluation(self, stack: ExitStack) -> None:
        self.model.eval()

    def set_up(self) -> bool:
        """Prepare what a step that has failed may have lacked. Returns whether there was anything left to prepare."""
        return False

    def with_set_up(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except Exception:
            if not self.set_up():
                raise
        return work()

    def extractor(self, plan: Plan) -> FeatureExtractor:
        leaves_early = not is_sharded(self.model)
        return FeatureExtractor(self.model, plan, self.functions, slot=self.slot, leaves_early=leaves_early)

    def ready(self, plan: Plan, batch: Any) -> Any:
        """Transfer a batch, completing it first for the transfer hooks, which may unpack it too."""
        return self.transferred(completed(plan, batch))

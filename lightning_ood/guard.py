"""A model and its scorer as one module, for serving without a Trainer."""

import copy
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .capture.batches import cloned
from .capture.hooks import Capture, require_functions
from .capture.layers import as_layers
from .capture.plan import Functions, modules_by_name
from .export import export_onnx
from .names import unknown_name
from .runner import Runner
from .scorer import OODResult, OODScorer
from .storage import Fit, checksums_of, read_fit, weights_of

if TYPE_CHECKING:
    from .callback import OODMonitorCallback


class OODGuard(nn.Module):
    """Calls the model in eval mode and returns `(prediction, OODResult)`. Safe to call from several threads.

    Make one with `from_checkpoint`, `from_monitor` or `load`. Each takes the model with its weights loaded, and:

    Args:
        submodule: The name, within the LightningModule, of the network to serve. The model may be either of the two.
        false_alarm_rate: In place of the stored one.
        mask_fn: If the fit used one. It gets the keyword inputs as a dict, else the one input, else their tuple.
        layers: The dict with the fit's pooling functions, if it had any.
    """

    def __init__(
        self,
        fit: Fit,
        model: nn.Module,
        *,
        submodule: str = "",
        false_alarm_rate: float | None = None,
        mask_fn: Callable | None = None,
        layers: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        functions = Functions(mask_fn=mask_fn, layers=None if layers is None else as_layers(layers))
        require_functions(fit.plan, functions, extra_passes=False)
        fit.scorer.calibration()
        self._fit, self._submodule = fit, submodule
        self.model = _twin(_served_part(model, fit, submodule), {}).eval()
        self._check_weights()
        self.scorer: OODScorer = fit.scorer.to(next(iter(self._weights), torch.zeros(())).device)
        if false_alarm_rate is not None:
            self.false_alarm_rate = false_alarm_rate
        self._runner = Runner(Capture(self.model, fit.plan, functions, submodule), self.scorer).__enter__()
        self.eval()

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike,
        model: nn.Module,
        *,
        name: str = "ood",
        weights_only: bool = True,
        **arguments: Any,
    ) -> "OODGuard":
        """Take the scorer from a Lightning checkpoint. `name` is the monitor's, if there were several."""
        return cls(read_fit(path, name, weights_only), model, **arguments)

    @classmethod
    def from_monitor(cls, monitor: "OODMonitorCallback", model: nn.Module, **arguments: Any) -> "OODGuard":
        """Take the scorer that a fitted monitor holds for this model's weights."""
        fits, submodule = monitor.fits(), arguments.get("submodule", "")
        checksums = checksums_of(_served_part(model, fits[0], submodule))
        fit = next((fit for fit in fits if not fit.fingerprint.difference(checksums, submodule)), fits[0])
        given: dict[str, Any] = {
            "false_alarm_rate": monitor.false_alarm_rate,
            "mask_fn": monitor.functions.mask_fn,
            "layers": monitor.functions.layers,
        }
        return cls(copy.deepcopy(fit), model, **given | arguments)

    def save(self, path: str | os.PathLike) -> None:
        """Write the scorer alone, without the model's weights, as a safetensors file."""
        from safetensors.torch import save

        state = self._fit.state()
        metadata = {"format": str(state["format"]), "header": state["header"], "digest": state["digest"]}
        content = save(
            {name: tensor.clone() for name, tensor in state["tensors"].items()},
            metadata | {"submodule": self._submodule},
        )
        target = Path(path).resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            (Path(folder) / target.name).write_bytes(content)
            (Path(folder) / target.name).replace(target)

    @classmethod
    def load(cls, path: str | os.PathLike, model: nn.Module, **arguments: Any) -> "OODGuard":
        """Read what `save` wrote."""
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "pt") as file:
                state: dict[str, Any] = dict(file.metadata() or {})
                state["tensors"] = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            state["format"], submodule = int(state["format"]), state["submodule"]
        except (SafetensorError, KeyError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged, or was not written by guard.save. For a checkpoint, use OODGuard.from_checkpoint."
            ) from error
        return cls(Fit.from_state(state), model, **{"submodule": submodule} | arguments)

    @property
    def false_alarm_rate(self) -> float:
        return self.scorer.false_alarm_rate

    @false_alarm_rate.setter
    def false_alarm_rate(self, rate: float) -> None:
        self.scorer.false_alarm_rate = rate

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, OODResult]:
        if not torch.compiler.is_compiling() and self._versions != self._current_versions():
            self._check_weights()
        runner = self._runner
        inputs = (args, kwargs)
        batch = kwargs if not args else args[0] if len(args) == 1 and not kwargs else (*args, *kwargs.values())
        fresh = cloned(inputs) if runner.reruns else inputs
        with torch.no_grad():
            prediction, recording = runner.capture.record(lambda: self.model(*fresh[0], **fresh[1]), batch)
            scores = runner.score(lambda _: self._call(cloned(inputs)), batch, recording.embeddings(batch))
            return prediction, self.scorer.judge(scores)

    def export_onnx(self, path: str | os.PathLike, example_inputs: Any) -> None:
        """Write one graph with the outputs prediction, ood_score, ood_p_value and is_ood.

        `example_inputs` is a tensor, a tuple of positional inputs or a dict of keyword inputs.
        """
        self._check_weights()
        export_onnx(self, self._fit.plan, path, example_inputs)

    def train(self, mode: bool = True) -> "OODGuard":
        """Stay in eval mode: the scorer never saw the model with dropout on or with batch statistics."""
        return super().train(False)

    def _call(self, inputs: tuple[tuple, dict]) -> Any:
        return self.model(*inputs[0], **inputs[1])

    def _current_versions(self) -> list[int]:
        return [tensor._version for tensor in self._weights]

    def _check_weights(self) -> None:
        if difference := self._fit.fingerprint.difference(checksums_of(self.model), self._submodule):
            raise ValueError(
                f"The model's weights are not those that the scorer was fitted on: {difference}. Load the weights "
                "that belong to it first, and to serve the network inside a LightningModule pass submodule='its name'."
            )
        self._weights = [tensor for tensor in weights_of(self.model).values() if not tensor.is_inference()]
        self._versions = self._current_versions()


def _served_part(model: nn.Module, fit: Fit, submodule: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module with its weights loaded, not {model!r}.")
    if not submodule:
        return model
    prefixes = {name.rsplit(".", count)[0] for name in fit.fingerprint for count in range(1, name.count(".") + 1)}
    if submodule not in prefixes:
        raise unknown_name("submodule", submodule, sorted(prefixes))
    whole = weights_of(model).keys() >= {name for name in fit.fingerprint if name.startswith(f"{submodule}.")}
    return modules_by_name(model)[submodule] if whole else model


def _twin(module: Any, made: dict[int, nn.Module]) -> nn.Module:
    """Copy a module tree but share its weights, so that our hooks and eval mode leave the user's own alone.

    The copy is not compiled, since code that is already compiled would never call the hooks.
    """
    module = module._modules.get("_orig_mod", module)
    if id(module) not in made:
        twin = made[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            if name == "_compiled_call_impl" or (
                hasattr(value, "_torchdynamo_orig_callable") and hasattr(type(module), name)
            ):
                continue
            vars(twin)[name] = copy.copy(value) if name.startswith("_forward_") else value
        vars(twin)["_modules"] = {
            name: None if child is None else _twin(child, made) for name, child in module._modules.items()
        }
    return made[id(module)]

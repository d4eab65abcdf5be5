"""A model and its scorer as one module, for serving without a Trainer."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from .capture.batches import cloned
from .capture.extractor import FeatureExtractor, require_functions
from .capture.layers import as_layers
from .capture.plan import Functions, Tap
from .capture.twin import twin_in_eval_mode
from .detectors import Detector
from .fitting.plain import fit_plain_model
from .fitting.settings import Settings
from .scorer import OODScorer, public_view
from .scoring.batch import BatchScorer
from .scoring.conformal import check_rate
from .scoring.result import OODResult
from .storage.files import read_from_checkpoint, read_safetensors, write_safetensors
from .storage.fingerprint import Checksums, WeightWatch, served_part
from .storage.onnx import export_onnx
from .storage.stored import StoredScorer


class OODGuard(nn.Module):
    """Calls the model in eval mode and returns `(prediction, OODResult)`. Safe to call from several threads.

    Make one with `fit`, `from_checkpoint`, `from_monitor` or `load`. The last three take the model with its weights
    loaded, and these keywords.

    Args:
        submodule: The name, within the LightningModule, of the network to serve. The model may be either of the two.
        false_alarm_rate: In place of the stored one.
        explain: Whether results carry `ood_reason` and `ood_attribution`. By default, as the scorer was fitted.
        mask_fn: If the fit used one. It gets the keyword inputs as a dict, else the one input, else their tuple.
        group_fn: To find each row's group in those same inputs. If it is not among them, call with `ood_groups=`.
        layers: The dict with the fit's pooling functions, if it had any.
    """

    def __init__(
        self,
        stored: StoredScorer,
        model: nn.Module,
        *,
        submodule: str = "",
        false_alarm_rate: float | None = None,
        explain: bool | None = None,
        mask_fn: Callable | None = None,
        group_fn: Callable | Literal["class"] | None = None,
        layers: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        functions = Functions(mask_fn=mask_fn, layers=None if layers is None else as_layers(layers), group_fn=group_fn)
        require_functions(stored.plan, functions, extra_passes=False)
        stored.scorer.calibration()
        if objection := Settings(None, Functions(group_fn=group_fn), explain=explain).objection(stored.settings):
            raise ValueError(f"Cannot make this guard: {objection}. Fit with the same argument.")
        self._stored, self._submodule, self._functions = stored, submodule, functions
        self.model = twin_in_eval_mode(served_part(model, stored.fingerprint, submodule))
        self.scorer: OODScorer = public_view(stored.scorer)
        self._check_weights()
        if false_alarm_rate is not None:
            self.false_alarm_rate = false_alarm_rate
        self._extractor = FeatureExtractor(self.model, stored.plan, functions, submodule, slot=-1)
        self._whole = BatchScorer(
            self._extractor, stored.scorer, stored.conditions, functions, explains=stored.explains(explain)
        )
        self._extractor.attach(nudges=self._whole.reruns)
        self._parts: dict[tuple, BatchScorer | None] = {}  # for calls that run only so many of the watched layers
        self.eval()

    @classmethod
    def fit(
        cls,
        model: nn.Module,
        train_dataloader: Any,
        val_dataloader: Any,
        *,
        layers: Any = None,
        detectors: list[str | Detector] | str | Detector | None = None,
        auxiliary_ood_dataloader: Any = None,
        false_alarm_rate: float = 0.05,
        max_fit_samples: int | Literal["all"] | None = None,
        forward_fn: Callable | None = None,
        label_fn: Callable | Literal[False] | None = None,
        mask_fn: Callable | None = None,
        group_fn: Callable | Literal["class"] | None = None,
        explain: bool = False,
        verbose: bool = True,
    ) -> "OODGuard":
        """Fit and calibrate a scorer for any trained module, with no Trainer, on the device where its weights are.

        The other keywords are those of `OODMonitorCallback`. For a model in a DDP wrapper, every rank must call it.

        Args:
            model: Of a batch, it gets a mapping as keywords, and of a sequence the first item.
            train_dataloader: In-distribution rows to fit on, such as the training data.
            val_dataloader: In-distribution rows that the model was not trained on.
            verbose: Whether to show progress, and to print what was chosen.
        """
        functions = {"forward_fn": forward_fn, "label_fn": label_fn, "mask_fn": mask_fn, "group_fn": group_fn}
        settings, rate = (
            Settings.checked(detectors, layers, max_fit_samples, explain, **functions),
            check_rate(false_alarm_rate),
        )
        stored = fit_plain_model(
            model, settings, train_dataloader, val_dataloader, auxiliary_ood_dataloader, rate, verbose
        )
        return cls(stored, model, mask_fn=mask_fn, group_fn=group_fn, layers=settings.functions.layers)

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
        """Take the scorer from a Lightning checkpoint.

        Args:
            path: The checkpoint.
            model: The model, with that checkpoint's weights loaded.
            name: The monitor's name, if there were several.
            weights_only: As in `torch.load`.
        """
        return cls(read_from_checkpoint(path, name, weights_only), model, **arguments)

    @classmethod
    def from_monitor(cls, monitor: Any, model: nn.Module, **arguments: Any) -> "OODGuard":
        """Take the scorer that a fitted `OODMonitorCallback` holds for this model's weights."""
        cache, submodule = monitor._fitted_cache(), arguments.get("submodule", "")
        checksums = Checksums.of(served_part(model, cache.current.fingerprint, submodule))
        matching = (one for one in cache.scorers if not one.fingerprint.difference(checksums, submodule))
        functions = cache.settings.functions
        given = {"mask_fn": functions.mask_fn, "group_fn": functions.group_fn, "layers": functions.layers}
        given |= {"false_alarm_rate": cache.rate, "explain": cache.settings.explain}
        return cls(copy.deepcopy(replace(next(matching, cache.current), fitted_on=None)), model, **given | arguments)

    def save(self, path: str | os.PathLike) -> None:
        """Write the scorer alone, without the model's weights, as a safetensors file."""
        write_safetensors(path, self._stored, self._submodule)

    @classmethod
    def load(cls, path: str | os.PathLike, model: nn.Module, **arguments: Any) -> "OODGuard":
        """Read what `save` wrote, for the model with the same weights loaded."""
        stored, submodule = read_safetensors(path)
        arguments.setdefault("submodule", submodule)
        return cls(stored, model, **arguments)

    @property
    def false_alarm_rate(self) -> float:
        """The share of in-distribution rows that may be flagged. It can be changed at any time."""
        return self.scorer.false_alarm_rate

    @false_alarm_rate.setter
    def false_alarm_rate(self, rate: float) -> None:
        self.scorer.false_alarm_rate = rate

    def forward(self, *args: Any, ood_groups: Any = None, **kwargs: Any) -> tuple[Any, OODResult]:
        """Call the model with these inputs. `ood_groups` has each row's group, or one for all rows."""
        if not torch.compiler.is_compiling() and self._watch.disturbed:
            self._check_weights()
        batch = kwargs if not args else args[0] if len(args) == 1 and not kwargs else (*args, *kwargs.values())
        step, scorer = partial(self._call, len(args), list(kwargs)), self._whole
        with torch.no_grad():
            given = cloned(batch) if scorer.reruns else batch
            prediction, recording = self._extractor.record(partial(step, given), batch)
            if recording.taken < len(self._stored.plan.taps) and (part := self._part(taps := recording.reached)):
                return prediction, part.flag(step, batch, recording.embeddings(batch, taps), ood_groups)[0]
            return prediction, scorer.flag(step, batch, recording.embeddings(batch), ood_groups)[0]

    def export_onnx(self, path: str | os.PathLike, example_inputs: Any) -> None:
        """Write one graph with the outputs `prediction`, `ood_score`, `ood_p_value` and `is_ood`.

        Args:
            path: The file to write.
            example_inputs: A tensor, a tuple of positional inputs or a dict of keyword inputs.
        """
        self._check_weights()
        export_onnx(self, self.model, self._stored, path, example_inputs)

    def train(self, mode: bool = True) -> "OODGuard":
        """Stay in eval mode: the scorer never saw the model with dropout on or with batch statistics."""
        return super().train(False)

    def _call(self, positional: int, keywords: list[str], batch: Any) -> Any:
        if not positional:
            return self.model(**batch)
        values = (batch,) if positional == 1 and not keywords else batch
        return self.model(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))

    def _part(self, taps: list[Tap]) -> BatchScorer | None:
        """Return the scorer of the layers that a call got to, as with an autoencoder's encoder or one of two views."""
        stored = self._stored
        key = (stored.scorer.rows, *(tap.name for tap in taps))  # a new calibration needs new parts
        if key not in self._parts:
            scorer = None if self._whole.reruns else stored.scorer.restricted([tap.name for tap in taps])
            self._parts[key] = (
                BatchScorer(self._extractor, scorer, stored.conditions, self._functions) if scorer else None
            )
        if part := self._parts[key]:
            part.scorer.rate = stored.scorer.rate
            part.scorer.to(stored.scorer.device)
        return part

    def _check_weights(self) -> None:
        """Also follow the model to its device."""
        if difference := self._stored.fingerprint.difference(Checksums.of(self.model), self._submodule):
            raise ValueError(
                f"The model's weights are not those that the scorer was fitted on: {difference}. Load the weights "
                "that belong to it first, and to serve the network inside a LightningModule pass submodule='its name'."
            )
        self.scorer.to(next(self.model.parameters(), next(self.model.buffers(), torch.zeros(()))).device)
        self._watch = WeightWatch(self.model, self._stored.fingerprint, self._submodule)

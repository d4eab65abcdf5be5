"""Out-of-distribution scores, p-values and flags from embeddings, with no model and no Trainer."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import _register_namedtuple

from .bank import Bank, Scores
from .calibration.calibration import Calibration, calibrate
from .calibration.conformal import rows_needed
from .calibration.table import ScoreTable
from .detectors import Detector
from .detectors.base import LOGITS_LAYER, Model, resolve
from .fitted import Fitted, describe, rebuild
from .fitting import Fitting, report_dropped
from .precision import full_precision
from .recipe import Layer
from .statistics import Need

Features = Mapping[str, Tensor]
Batches = Features | Iterable[Features | tuple[Features, Tensor | None]]


class OODResult(NamedTuple):
    """One entry per row. The token fields are (B, T), and None without token layers."""

    score: Tensor
    p_value: Tensor
    is_ood: Tensor
    scores: dict[str, Tensor]
    token_p_value: Tensor | None = None
    token_is_ood: Tensor | None = None
    token_mask: Tensor | None = None


# torch.export.save writes a named tuple only under a registered name.
_register_namedtuple(OODResult, serialized_type_name="lightning_ood.OODResult")


class Learned(Fitted):
    """All that a scorer has learned."""

    rows: Calibration | None
    tokens: Calibration | None
    training_scores: Tensor | None

    def __init__(self, bank: Bank, training_scores: Tensor | None, samples: int, dropped: int) -> None:
        super().__init__()
        self.bank, self.training_scores, self.samples, self.dropped = bank, training_scores, samples, dropped
        self.rows = self.tokens = None


def check_rate(rate: float) -> float:
    if not 0 < rate < 1:
        raise ValueError(f"false_alarm_rate is a fraction in (0, 1) such as 0.05, not {rate!r}.")
    return float(rate)


class OODScorer(nn.Module):
    """Fits detectors on a stream of embeddings, calibrates them, and flags new rows.

    Features are a dict of layer name to (n, p), or (n, tokens, p) with a mask (n, tokens) that is True where real.
    Give the layers from the input toward the head, and logits under the name `"output"`.

    >>> generator = torch.Generator().manual_seed(0)
    >>> scorer = OODScorer(["mahalanobis"])
    >>> scorer.update({"hidden": torch.randn(500, 8, generator=generator)})
    >>> scorer.finalize()
    >>> scorer.calibrate({"hidden": torch.randn(199, 8, generator=generator)})
    >>> scorer({"hidden": torch.tensor([[0.0] * 8, [5.0] * 8])}).is_ood
    tensor([False,  True])

    Args:
        detectors: Names or `Detector` instances, run on each layer. None is the default set.
        false_alarm_rate: The share of in-distribution rows that may be flagged.
        head: The linear classification head, for `vim` and `fdbd`. It is fed by the last layer of its width.
        sample_size: The most rows kept for the detectors that need rows.
        spectra: Also find each layer's rank and 99.5% dimension, for `summary`.
    """

    learned: Learned | None

    def __init__(
        self,
        detectors: Sequence[str | Detector] | str | Detector | None = None,
        *,
        false_alarm_rate: float = 0.05,
        head: nn.Linear | None = None,
        sample_size: int = 5000,
        spectra: bool = False,
    ) -> None:
        super().__init__()
        if sample_size < 2:
            raise ValueError(f"sample_size must be at least 2, not {sample_size!r}.")
        self._detectors = None if detectors is None else resolve(detectors)
        self._head = None
        if head is not None:
            weight = head.weight.detach().float().clone()
            self._head = (
                weight,
                weight.new_zeros(len(weight)) if head.bias is None else head.bias.detach().float().clone(),
            )
        self._sample_size, self._spectra = sample_size, spectra
        self.fitting: Fitting | None = None
        self.learned = None
        self.false_alarm_rate = false_alarm_rate

    @property
    def false_alarm_rate(self) -> float:
        return self._rate

    @false_alarm_rate.setter
    def false_alarm_rate(self, rate: float) -> None:
        self._rate = check_rate(rate)
        self._warn_if_too_few_rows()

    def start(self, features: Features, labels: Tensor | None = None, head_layer: str | None = None) -> Fitting:
        """Set up for features like these, failing now if a detector cannot run on them. `update` calls it."""
        if not features:
            raise ValueError("features is empty. Give a dict of layer name to a tensor of shape (n, p).")
        for name, z in features.items():
            if z.ndim not in (2, 3):
                raise ValueError(
                    f"Layer {name!r} has shape {tuple(z.shape)}. Pool it to (n, p), or give (n, tokens, p)."
                )
        head = None
        if self._head is not None:
            fitting = [
                name for name, z in features.items() if name != LOGITS_LAYER and z.shape[-1] == self._head[0].shape[1]
            ]
            if not fitting:
                raise ValueError(f"No layer is {self._head[0].shape[1]} wide, as the head's input is.")
            head = (head_layer or fitting[-1], *self._head)
        layers = [
            Layer(
                name,
                z.shape[-1],
                z.ndim == 3,
                labels is not None and labels.ndim < z.ndim,
                bool(head and head[0] == name),
            )
            for name, z in features.items()
        ]
        device = next(iter(features.values())).device
        self.fitting = Fitting(self._detectors, layers, head, device, self._sample_size, self._spectra)
        return self.fitting

    def update(
        self, features: Features, labels: Any = None, *, mask: Tensor | None = None, indices: Tensor | None = None
    ) -> None:
        """Add training rows. A negative label is no class.

        With the rows' data set `indices`, the bounded sample is the same in whatever order they arrive.
        """
        if self.learned is not None:
            raise RuntimeError("This scorer is finalized and takes no more rows. Make a new OODScorer to fit again.")
        features, labels = _as_features(features), _as_labels(labels)
        with _learning(next(iter(features.values())).device if features else torch.device("cpu")):
            fitting = self.fitting or self.start(features, labels)
            fitting.update(features, labels, mask, None if indices is None else torch.as_tensor(indices).cpu())

    def finalize(self, tune: bool = False) -> None:
        """Fit the detectors and drop the statistics. With `tune`, `calibrate` then chooses among candidates."""
        if self.fitting is None:
            if self.learned is not None:
                return
            raise RuntimeError("There is nothing to fit on. Call update(features) before finalize().")
        with _learning(self.fitting.device):
            self.learned = Learned(*self.fitting.finish(tune), self.fitting.rows, self.fitting.dropped)
        self.fitting = None

    def calibrate(self, features: Batches, *, mask: Tensor | None = None, auxiliary: Batches | None = None) -> None:
        """Calibrate on in-distribution rows that were not fitted on: a dict, or an iterable of dicts or (dict, mask).

        `auxiliary` OOD rows, in the same form, choose among candidates and weigh the members of the fused score.
        """
        outliers = None if auxiliary is None else self._table(auxiliary, None)
        if auxiliary is not None and outliers is None:
            raise ValueError("The auxiliary OOD set is empty. Give some rows, or leave it out.")
        self.calibrate_on(self._table(features, mask), outliers)

    def calibrate_on(self, validation: ScoreTable | None, auxiliary: ScoreTable | None = None) -> None:
        """Calibrate on single scores that were already measured."""
        learned = self._learned
        if validation is None:
            raise ValueError("There are no rows to calibrate on. Is the validation data empty?")
        finite = validation.finite()
        report_dropped(len(validation.rows) - len(finite.rows), len(validation.rows), "to calibrate on")
        if auxiliary is not None:
            total, auxiliary = len(auxiliary.rows), auxiliary.finite()
            report_dropped(total - len(auxiliary.rows), total, "of the auxiliary OOD set")
        with _learning(torch.device("cpu")):
            kept, rows, tokens = calibrate(learned.bank, finite, learned.training_scores, auxiliary)
            assignments = learned.bank.assignments
            learned.bank.hold([assignments[column] for column in kept])
            if learned.training_scores is not None:
                learned.training_scores = learned.training_scores[:, kept]
            device = self.device
            learned.rows, learned.tokens = rows.to(device), tokens and tokens.to(device)
        self._warn_if_too_few_rows()

    def raw_scores(self, features: Features, mask: Tensor | None = None) -> dict[str, Tensor]:
        """Return each detector's scores by `"layer/detector"`. A sequence's score is the mean over its tokens."""
        return self._by_key(self.measure(_as_features(features), mask).rows)

    def forward(self, features: Features, mask: Tensor | None = None) -> OODResult:
        return self.judge(self.measure(_as_features(features), mask))

    def measure(self, features: Features, mask: Tensor | None = None, model: Model | None = None) -> Scores:
        return self._learned.bank(features, mask, model)

    def judge(self, scores: Scores) -> OODResult:
        score, p_value = self.calibration()(scores.rows, None if scores.mask is None else scores.mask.sum(1))
        result = OODResult(score, p_value, p_value <= self._rate, self._by_key(scores.rows))
        tokens = self._learned.tokens
        if tokens is None or scores.mask is None:
            return result
        token_p_value = tokens(scores.tokens)[1].where(scores.mask, 1)
        return result._replace(
            token_p_value=token_p_value, token_is_ood=token_p_value <= self._rate, token_mask=scores.mask
        )

    def explain(self, result: OODResult) -> dict[str, Tensor]:
        """Return the points that each member added to each row's fused score, compared with a typical row's."""
        if not isinstance(result, OODResult):
            raise TypeError("explain takes the OODResult of a scorer or a guard. With a Trainer, set log_top_rows=n.")
        scores = torch.stack([result.scores[key] for key in self.keys], dim=1)
        return self.contributions(scores, None if result.token_mask is None else result.token_mask.sum(1))

    def contributions(self, scores: Tensor, lengths: Tensor | None) -> dict[str, Tensor]:
        fusion, device = self.calibration().fusion, self.device
        parts = fusion.contributions(scores.to(device), None if lengths is None else lengths.to(device))
        return {self.keys[column]: part for column, part in zip(fusion.columns, parts.unbind(1), strict=True)}

    @property
    def keys(self) -> list[str]:
        """The names of the single scores, `"layer/detector"`."""
        return self._learned.bank.keys

    @property
    def detectors(self) -> dict[str, Detector]:
        """The fitted detectors, with the settings that tuning chose."""
        assignments = self._learned.bank.assignments
        return {key: assignments[self.keys.index(key)].detector for key in self.keys}

    @property
    def needs(self) -> Need:
        return self.fitting.needs if self.fitting else self._learned.bank.needs

    @property
    def summary(self) -> dict[str, dict[str, Any]]:
        """By layer, with `spectra=True`: its `dimension`, `rank`, `pca_dimension` and `explained` variance."""
        return self._learned.bank.summary

    @property
    def is_calibrated(self) -> bool:
        return self.learned is not None and self.learned.rows is not None

    def calibration(self) -> Calibration:
        """Return the calibration of the rows, or fail with how to get one."""
        rows = self._learned.rows
        if rows is None:
            raise RuntimeError(
                "The scorer is not calibrated, so it has raw scores but no p-values or flags. Call "
                "monitor.calibrate(trainer, model, dataloader) or scorer.calibrate(features) with validation data."
            )
        return rows

    @property
    def calibration_samples(self) -> int:
        """The number of rows that give the p-values."""
        return len(self.calibration().fused)

    @property
    def threshold(self) -> float:
        """Rows with a fused score above this are flagged."""
        fused = self.calibration().fused
        flagged = int((torch.arange(1, len(fused) + 1, dtype=torch.float32) / (len(fused) + 1) <= self._rate).sum())
        return float(fused[-flagged]) if flagged else torch.inf

    @property
    def device(self) -> torch.device:
        return next(self.buffers(), torch.zeros(())).device

    @property
    def _learned(self) -> Learned:
        learned = self.learned
        if learned is None:
            raise RuntimeError("The scorer is not fitted. Call update(features) and then finalize() first.")
        return learned

    def _by_key(self, rows: Tensor) -> dict[str, Tensor]:
        scores: dict[str, Tensor] = {}
        for key, column in zip(self.keys, rows.unbind(1), strict=True):
            scores.setdefault(key, column)  # until tuning has chosen, the default candidate
        return scores

    def _table(self, batches: Any, mask: Tensor | None) -> ScoreTable | None:
        tables, start = [], 0
        for batch in [(batches, mask)] if isinstance(batches, Mapping | Tensor) else batches:
            features, mask = batch if isinstance(batch, tuple) else (batch, None)
            scores = self.measure(_as_features(features), mask)
            tables.append(ScoreTable.of(scores, torch.arange(start, start := start + len(scores.rows))))
        return ScoreTable.cat(tables)

    def _warn_if_too_few_rows(self) -> None:
        if self.is_calibrated and self.calibration_samples < (needed := rows_needed(self._rate)):
            warnings.warn(
                f"{self.calibration_samples} calibration rows are too few to ever flag a finite row at "
                f"false_alarm_rate={self._rate:g}: that takes at least {needed}. Calibrate on more, or raise the rate.",
                stacklevel=3,
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "OODScorer":
        # Follow a model to another device, but not to another dtype: whitening does not survive half precision.
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)

    def get_extra_state(self) -> Tensor:
        layout = {"false_alarm_rate": self._rate, "learned": self.learned and describe(self.learned)}
        return torch.frombuffer(bytearray(json.dumps(layout).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has used it already: it needs the tensors too."""

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (stored := state_dict.get(f"{prefix}_extra_state")) is not None:
            layout = json.loads(stored.cpu().numpy().tobytes())
            with torch.inference_mode(False):
                self.learned = layout["learned"] and rebuild(layout["learned"], state_dict, f"{prefix}learned.")
            self.fitting, self._rate = None, layout["false_alarm_rate"]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


@contextmanager
def _learning(device: torch.device) -> Iterator[None]:
    # Tensors made in inference mode could neither be updated later nor carry deep_mahalanobis's gradient.
    with torch.inference_mode(False), torch.no_grad(), full_precision(device):
        yield


def _as_features(features: Any) -> dict[str, Tensor]:
    if not isinstance(features, Mapping):
        raise TypeError(
            f"features is a dict of layer name to tensor, such as {{'hidden': z}}, not {type(features).__name__}."
        )
    return {str(name): z if isinstance(z, Tensor) else torch.as_tensor(z) for name, z in features.items()}


def _as_labels(labels: Any) -> Tensor | None:
    if labels is None:
        return None
    labels = torch.as_tensor(labels).cpu()
    if labels.is_floating_point() and (labels != labels.round()).any():
        raise ValueError("labels are class numbers, and these have fractions. Leave them out for regression.")
    return labels[:, 0].long() if labels.shape[1:] == (1,) else labels.long()

"""Out-of-distribution scores, p-values and flags from embeddings, with no model and no Trainer."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .base.precision import learning
from .base.records import from_record, to_record
from .capture.recording import Embeddings
from .capture.weights import weight_and_bias
from .detectors import Detector
from .detectors.base import LOGITS_LAYER, resolve
from .fitting.calibrating import Evidence, calibrate, finite_rows, rounding_of
from .fitting.training import TrainingStatistics
from .scoring.conformal import check_rate
from .scoring.fitted import FittedScorer
from .scoring.groups import group_ids
from .scoring.recipe import Layer
from .scoring.result import OODResult
from .scoring.table import ScoreTable, TableWriter
from .storage.format_1 import migrated_scorer

Features = Mapping[str, Tensor]
Batches = Features | Iterable[Features | tuple[Features, Tensor | None]]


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

    _fitted: FittedScorer | None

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
        self._head = None if head is None else weight_and_bias(head)
        self._sample_size, self._spectra, self._rate = sample_size, spectra, check_rate(false_alarm_rate)
        self._statistics: TrainingStatistics | None = None
        self._fitted = None
        self.register_buffer("_anchor", torch.zeros(0), persistent=False)  # keeps the device while nothing is fitted

    @property
    def false_alarm_rate(self) -> float:
        """The share of in-distribution rows that may be flagged. It can be changed at any time."""
        return self._rate if self._fitted is None else self._fitted.rate

    @false_alarm_rate.setter
    def false_alarm_rate(self, rate: float) -> None:
        self._rate = check_rate(rate)
        if self._fitted is not None:
            self._fitted.set_rate(rate)

    def update(
        self, features: Features, labels: Any = None, *, mask: Tensor | None = None, indices: Tensor | None = None
    ) -> None:
        """Add training rows.

        Args:
            features: The rows of each layer.
            labels: A class per row or per token. A negative one is no class.
            mask: For token layers, True at the real tokens.
            indices: The rows' places in their data set. With them, the order of arrival has no say in a full sample.
        """
        if self._fitted is not None:
            raise RuntimeError("This scorer is finalized and takes no more rows. Make a new OODScorer to fit again.")
        features, labels = _as_features(features), _as_labels(labels)
        statistics = self._statistics = self._statistics or self._new_statistics(features, labels)
        with learning(statistics.device):
            # Rows on a device wait there for more, while the caller may write to them.
            features = {name: z.detach() if z.is_cpu else z.detach().clone() for name, z in features.items()}
            statistics.update(features, labels, mask, None if indices is None else torch.as_tensor(indices).cpu())

    def finalize(self, tune: bool = False) -> None:
        """Fit the detectors and drop the statistics.

        Args:
            tune: Also fit other settings of each detector, for `calibrate` to choose among with `auxiliary` rows.
        """
        if self._statistics is not None:
            with learning(self._statistics.device):
                self._fitted, self._statistics = self._statistics.finish(tune), None
            self._fitted.rate = self._rate
        elif self._fitted is None:
            raise RuntimeError("There is nothing to fit on. Call update(features) before finalize().")

    def calibrate(self, features: Batches, *, mask: Tensor | None = None, auxiliary: Batches | None = None) -> None:
        """Calibrate on in-distribution rows that were not fitted on.

        Args:
            features: A dict, or an iterable of dicts or of `(dict, mask)`.
            mask: For a single dict with token layers, True at the real tokens.
            auxiliary: OOD rows in the same form. They choose among settings and weigh the fused score's members.
        """
        outliers = None if auxiliary is None else self._table(auxiliary, None, "of the auxiliary OOD set")[0]
        table, first = self._table(features, mask, "to calibrate on")
        calibrate(self._scorer, table, Evidence(rounding_of(self._scorer, first), outliers))

    def raw_scores(self, features: Features, mask: Tensor | None = None) -> dict[str, Tensor]:
        """Return each detector's scores by `"layer/detector"`. A sequence's score is the mean over its tokens."""
        return self._scorer.by_key(self._scorer.detectors(_detached(features), mask).rows)

    def forward(self, features: Features, mask: Tensor | None = None, groups: Any = None) -> OODResult:
        """Flag rows. A monitor's scorer that was calibrated with a `group_fn` function needs their `groups`."""
        scorer = self._scorer
        scores = scorer.detectors(_detached(features), mask)
        if groups is not None and scorer.groups is not None:
            scorer.groups.check(groups)
            groups = group_ids(groups, len(scores.rows), scores.rows.device)
        return scorer(scores, scorer.by_key(scores.rows), groups)

    def explain(self, result: OODResult) -> dict[str, Tensor]:
        """Return the points that each member added to each row's fused score, compared with a typical row's."""
        if not isinstance(result, OODResult):
            raise TypeError("explain takes the OODResult of a scorer or a guard. With a Trainer, set log_top_rows=n.")
        members = [self.keys[column] for column in self._scorer.calibration().fusion.columns]
        scores = torch.stack([result.scores[key] for key in members], dim=1)
        return self._scorer.contributions(scores, None if result.token_mask is None else result.token_mask.sum(1))

    @property
    def keys(self) -> list[str]:
        """The names of the single scores, `"layer/detector"`."""
        return self._scorer.detectors.keys

    @property
    def detectors(self) -> dict[str, Detector]:
        """The fitted detectors, with the settings that tuning chose. The default score's members are not among them."""
        assignments = self._scorer.detectors.assignments
        detectors: dict[str, Detector] = {}
        for assignment in assignments:
            detectors.setdefault(assignment.key, assignment.detector)
        return detectors

    @property
    def summary(self) -> dict[str, dict[str, Any]]:
        """By layer, with `spectra=True`: its `dimension`, `rank`, `pca_dimension` and `explained` variance."""
        return self._scorer.detectors.summary

    @property
    def is_calibrated(self) -> bool:
        """Whether there are p-values and flags, and not only raw scores."""
        return self._fitted is not None and self._fitted.rows is not None

    @property
    def calibration_samples(self) -> int:
        """The number of rows that give the p-values."""
        return len(self._scorer.calibration().fused)

    @property
    def threshold(self) -> float:
        """Rows with a fused score above this are flagged. With `group_fn`, each group has its own instead."""
        return self._scorer.calibration().threshold(self.false_alarm_rate)

    @property
    def device(self) -> torch.device:
        """Where the scorer's tensors are."""
        return self.get_buffer("_anchor").device if self._fitted is None else self._fitted.device

    @property
    def _scorer(self) -> FittedScorer:
        if (fitted := self._fitted) is None:
            raise RuntimeError("The scorer is not fitted. Call update(features) and then finalize() first.")
        return fitted

    def _new_statistics(self, features: Features, labels: Tensor | None) -> TrainingStatistics:
        if not features:
            raise ValueError("features is empty. Give a dict of layer name to a tensor of shape (n, p).")
        for name, z in features.items():
            if z.ndim not in (2, 3):
                raise ValueError(
                    f"Layer {name!r} has shape {tuple(z.shape)}. Pool it to (n, p), or give (n, tokens, p)."
                )
        width = self._head and self._head[0].shape[1]
        feeding = [name for name, z in features.items() if name != LOGITS_LAYER and z.shape[-1] == width]
        if self._head and not feeding:
            raise ValueError(f"No layer is {width} wide, as the head's input is.")
        layers = [
            Layer(name, z.shape[-1], z.ndim - 2, (), labels is not None and labels.ndim < z.ndim, name in feeding[-1:])
            for name, z in features.items()
        ]
        device = next(iter(features.values())).device
        with learning(device):
            return TrainingStatistics(self._detectors, layers, self._head, device, self._sample_size, self._spectra)

    def _table(self, batches: Any, mask: Tensor | None, purpose: str) -> tuple[ScoreTable, Embeddings]:
        """Return the finite rows' scores, and the first batch."""
        tables: list[ScoreTable] = []
        writer, start, first = TableWriter(tables.append), 0, Embeddings({})
        for batch in [(batches, mask)] if isinstance(batches, Mapping | Tensor) else batches:
            features, mask = batch if isinstance(batch, tuple) else (batch, None)
            embeddings = Embeddings(_detached(features), mask)
            scores, first = self._scorer.detectors(*embeddings[:2]), first if start else embeddings
            writer.add(scores, torch.arange(start, start := start + len(scores.rows)))
        writer.flush()
        return finite_rows(ScoreTable.cat(tables), purpose), first

    def get_extra_state(self) -> Tensor:
        record = self._fitted and to_record(self._fitted, "_fitted.")
        layout = {"format": 2, "false_alarm_rate": self.false_alarm_rate, "scorer": record}
        return torch.frombuffer(bytearray(json.dumps(layout).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has used it already: it needs the tensors too."""

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if (stored := state_dict.get(f"{prefix}_extra_state")) is not None:
            layout, device = json.loads(bytes(stored.tolist())), self.device
            record = layout["scorer"] if "format" in layout else migrated_scorer(layout, "")
            own = [key for key in state_dict if key.startswith(prefix) and key != f"{prefix}_extra_state"]
            tensors = {key.removeprefix(prefix): state_dict.pop(key) for key in own}
            self._fitted = from_record(record, tensors).to(device) if record else None
            self._statistics, self._rate = None, layout["false_alarm_rate"]
            # Torch goes on to load the children, from this copy of the state dict.
            state_dict.update(self._fitted.state_dict(prefix=f"{prefix}_fitted.") if self._fitted else {})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def public_view(fitted: FittedScorer) -> OODScorer:
    """Return an `OODScorer` over a monitor's or a guard's scorer."""
    scorer = OODScorer()
    scorer._fitted = fitted
    return scorer


def _detached(features: Any) -> dict[str, Tensor]:
    return {name: z.detach() if z.requires_grad else z for name, z in _as_features(features).items()}


def _as_features(features: Any) -> dict[str, Tensor]:
    if not isinstance(features, Mapping):
        raise TypeError(
            f"features is a dict of layer name to tensor, such as {{'hidden': z}}, not {type(features).__name__}."
        )
    return {str(name): z if isinstance(z, Tensor) else torch.as_tensor(z) for name, z in features.items()}


def _as_labels(labels: Any) -> Tensor | None:
    if labels is None:
        return None
    labels = torch.as_tensor(labels)
    if labels.is_floating_point() and (labels != labels.round()).any():
        raise ValueError("labels are class numbers, and these have fractions. Leave them out for regression.")
    return (labels[:, 0] if labels.shape[1:] == (1,) else labels).to(torch.long, copy=True)

"""One batch through model, extractor and scorer, under the conditions that the scorer was calibrated in."""

from typing import Any

import torch
from torch import Tensor

from ..base.precision import is_exporting
from ..capture.batches import cloned
from ..capture.extractor import FeatureExtractor
from ..capture.padding import padded_ends, repadded
from ..capture.plan import Functions
from ..capture.recording import Embeddings
from ..capture.trace import Step
from ..detectors.base import RERUNS
from .conditions import Conditions
from .detector_set import Scores
from .fitted import FittedScorer
from .groups import group_ids
from .positions import at_places
from .reruns import Reruns
from .result import LazyScores


class BatchScorer:
    """With `one_padding_side`, as in one loader, the side is checked only until a batch has shown it."""

    def __init__(
        self,
        extractor: FeatureExtractor,
        scorer: FittedScorer,
        conditions: Conditions,
        functions: Functions,
        one_padding_side: bool = False,
        explains: bool = False,
    ) -> None:
        self.extractor, self.scorer, self.conditions, self.functions = extractor, scorer, conditions, functions
        self.reruns = bool(scorer.detectors.needs & RERUNS)
        self.may_run_again = self.reruns or conditions.side_matters or conditions.padded_lengths is not None
        self.one_padding_side, self.side_is_known = one_padding_side, False
        self.explains = explains
        self.group_names: dict[str, str] = {}

    def embed(self, step: Step, batch: Any) -> Embeddings:
        return self.extractor.embed(step, cloned(batch) if self.may_run_again else batch)

    def scores(self, step: Step, batch: Any, embeddings: Embeddings, fused_only: bool = False) -> Scores:
        """Return the single scores of a batch's embeddings. `step` runs the batch again where that is needed."""
        return self._scores(step, batch, embeddings, fused_only)[0]

    def flag(
        self, step: Step, batch: Any, embeddings: Embeddings, groups: Any = None, fused_only: bool = True
    ) -> tuple[Any, Scores]:
        """Return the `OODResult`, or None without calibration. `groups` stands in for what `group_fn` would give."""
        scorer, own = self.scorer, embeddings
        scores, embeddings = self._scores(step, batch, embeddings, fused_only)
        if scorer.rows is None:
            return None, scores
        single: Any
        if not fused_only or self.reruns or torch.compiler.is_compiling():
            whole = scores.rows.shape[1] == len(scorer.detectors.keys)
            single = scorer.by_key(scores.rows, None if whole else scorer.calibration().fusion.columns)
        else:
            single = LazyScores(lambda: scorer.by_key(scorer.detectors(embeddings.features, embeddings.mask).rows))
        result = scorer.forward(scores, single, self.groups(batch, scores, groups, serving=True))
        return scorer.explained(result, scores, own, batch) if self.explains else result, scores

    def groups(self, batch: Any, scores: Scores, given: Any = None, serving: bool = False) -> Tensor | None:
        group_fn = self.functions.group_fn
        by_class = group_fn == "class" or (self.scorer.groups is not None and self.scorer.groups.by_class)
        if by_class and scores.logits is not None:
            return scores.logits.argmax(1)
        if given is None and callable(group_fn):
            given = group_fn(batch)
        if serving and given is not None and self.scorer.groups is not None:
            self.scorer.groups.check(given)
        return None if given is None else group_ids(given, scores.rows.shape[0], scores.rows.device, self.group_names)

    def _scores(self, step: Step, batch: Any, embeddings: Embeddings, fused_only: bool) -> tuple[Scores, Embeddings]:
        if objection := self.conditions.objection(embeddings.precision):
            raise ValueError(
                f"Cannot score: {objection}. Serve in that precision, or fit the scorer in the one that you serve in."
            )
        mask, places, source = embeddings.mask, None, self.extractor.plan.mask
        if self.may_run_again and mask is not None and source and (length := self._length_to_pad_to(mask)):
            batch, places = repadded(batch, mask, source, self.conditions.pads_left, length)
            embeddings = self.embed(step, batch)
        columns = self.scorer.calibration().fusion.columns if fused_only and not self.reruns else None
        model = Reruns(self.extractor, step, batch) if self.reruns else None
        scores = self.scorer.detectors.forward(embeddings.features, embeddings.mask, model, columns)
        if embeddings.size is not None:
            scores = scores._replace(size=embeddings.size)
        if places is not None and scores.positions is not None:
            scores = scores._replace(positions=at_places(scores.positions, places), mask=mask)
        return scores, embeddings

    def _length_to_pad_to(self, mask: Tensor) -> int:
        """Return 0 if the batch is padded as the calibration rows were, as far as the model can tell."""
        conditions, length = self.conditions, mask.shape[1]
        if is_exporting():
            return 0  # a graph cannot choose to run again
        if conditions.padded_lengths:
            shortest, typical, longest = conditions.padded_lengths
            if not shortest <= length <= longest:
                return max(typical, int(mask.sum(1).max()))
        if conditions.side_matters and not self.side_is_known:
            ends = padded_ends(mask)
            self.side_is_known = self.one_padding_side and any(ends) and not ends[conditions.pads_left]
            return length * ends[conditions.pads_left]
        return 0

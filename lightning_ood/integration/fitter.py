"""Fitting and calibrating a scorer for a module's current weights."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..capture.batches import cloned, leaves, main_tensor
from ..capture.hooks import Capture
from ..capture.inference import infer_plan
from ..capture.labels import read_labels
from ..capture.plan import Plan, modules_by_name
from ..detectors import Detector, Need
from ..detectors.base import LOGITS_LAYER
from ..runner import Reruns, Runner, Step
from ..scorer import OODScorer
from ..statistics import FitError
from ..storage import Fingerprint, Fit
from .data import FitData
from .isolation import restored_weights
from .loaders import Source
from .passes import Passes


class Probe(NamedTuple):
    """A plan, and one batch's worth of what it captures."""

    plan: Plan
    features: dict[str, Tensor]
    labels: Tensor | None


def _to_its_end(step: Step, batch: Any) -> None:
    with suppress(Exception):  # the network has been seen to run; the rest may need real labels or an epoch's set-up
        step(batch)


class Fitter:
    """Every method runs inside `Passes.isolated`, on all ranks at once."""

    def __init__(self, passes: Passes, detectors: Sequence[Detector] | None, settings: dict[str, Any]) -> None:
        self.passes, self.detectors, self.settings = passes, detectors, settings
        self.module, self.ranks = passes.module, passes.ranks

    def probe(self, batch: Any) -> Probe:
        """Infer the plan from a batch, and fail if the settings cannot work. A rank without data passes None."""
        probe = None
        with self.ranks.together():
            if batch is not None:
                probe = self._probe(self.passes.transferred(batch))
        found = [one for one in self.ranks.gather(probe) if one is not None]
        if not found:
            raise FitError("The data to fit on gave no batch. Is it empty, or a stream that can be read only once?")
        return found[0]

    def probe_first(self, sources: Sequence[Source]) -> Probe:
        with restored_weights(self.module):
            return self.probe(self._first_batch(sources[0]))

    def check(self, data: FitData, ood_sets: Mapping[str, Sequence[Source]], training_batches: Sequence[Any]) -> None:
        """Try on one batch of each loader what the end of the fit, and a test, will do."""
        # The Trainer's streams are left alone, since a batch read here could be one that it never gets.
        batches = training_batches if data.fits_training_loader else list(map(self._first_batch, data.fit))
        plan = self.probe(batches[0]).plan
        for batch in batches[1:]:
            self._check_runs(plan, batch, "one of the training loaders", "fit_dataloader")
        for source in data.calibration:
            if source.indexed or not source.representative:
                self._check_runs(plan, self._first_batch(source), "the validation data", "calibration_dataloader")
        named = {"auxiliary_ood_dataloader": data.auxiliary} | {
            f"the OOD set {name!r}": sources for name, sources in ood_sets.items()
        }
        for name, sources in named.items():
            for source in sources:
                self._check_runs(plan, self._first_batch(source), name, None)

    def _check_runs(self, plan: Plan, batch: Any, name: str, argument: str | None) -> None:
        """Labelled data, which an `argument` can replace, runs the whole step: a layer may run again later."""
        with self.ranks.together(), Capture(self.module, plan, self.passes.functions).attached() as capture:
            if batch is None:
                return
            step = self.passes.step(plan.step)
            try:
                batch = self.passes.ready(plan, batch)
                capture.embed(step, cloned(batch))
                if argument:
                    capture.record(partial(_to_its_end, step, cloned(batch)), batch)[1].embeddings(batch)
            except Exception as error:
                raise ValueError(
                    f"{plan.step} failed on the first batch of {name} ({type(error).__name__}: {error}). Its inputs "
                    f"must be like those of the batches that are fitted on{f': see {argument}' if argument else ''}."
                ) from error

    def fit(self, probe: Probe, data: FitData, rate: float) -> Fit:
        plan, passes = probe.plan, self.passes
        scorer, step = self._new_scorer(probe), passes.step(plan.step)
        scorer.false_alarm_rate = rate
        fingerprint = Fingerprint.of(self.module)  # now: an embedding with max_norm changes as it is used

        unmasked = plan.mask is None and not plan.time_major and any(len(tap.shape) == 3 for tap in plan.taps)
        shapes = set()

        def update(batch: Any, indices_of: Callable[[int], Tensor]) -> None:
            if unmasked and isinstance(inputs := main_tensor(batch), Tensor) and len(inputs) > 1:
                shapes.add(inputs.shape[1:])
            labels = read_labels(plan, passes.functions, batch)  # first: the step may pop them
            features, mask = capture.embed(step, batch)
            indices = indices_of(len(features[plan.taps[0].name]))
            rows = slice(len(indices))
            features = {name: z[rows] for name, z in features.items()}
            scorer.update(
                features,
                None if labels is None else labels[rows],
                mask=None if mask is None else mask[rows],
                indices=indices,
            )

        with Capture(self.module, plan, passes.functions).attached() as capture:
            passes.run(data.fit, plan, "OOD fit", update)
        if len(shapes) > 1:
            warnings.warn(
                "The batches differ in length and no padding mask was found. If they are padded, a row's score and "
                "flag depend on its batch. Pass mask_fn=lambda batch: …, returning True at real positions.",
                stacklevel=2,
            )
        self._finalize(scorer, tune=bool(data.auxiliary and data.calibration))
        fit = Fit(scorer, plan, fingerprint, self.settings)
        if data.calibration:
            self.calibrate(fit, data)
        return fit

    def calibrate(self, fit: Fit, data: FitData) -> None:
        validation, auxiliary = data.calibration, data.auxiliary
        self._check_runs(fit.plan, self._first_batch(validation[0]), "the validation data", "calibration_dataloader")
        self._warn_if_unstable(fit.plan, validation[0])
        if any(source.shares_rows(validation[0]) for source in data.fit):
            warnings.warn(
                "The calibration data holds rows that the scorer was fitted on. They score lower than new rows, so far "
                "more than false_alarm_rate will be flagged. Pass a calibration_dataloader of held-out rows.",
                stacklevel=2,
            )
        with Runner(Capture(self.module, fit.plan, self.passes.functions), fit.scorer.to(self.module.device)) as runner:
            inliers = self.passes.scores(runner, validation, "OOD calibration")
            outliers = self.passes.scores(runner, auxiliary, "OOD auxiliary set")
        if auxiliary and outliers is None:
            raise ValueError("auxiliary_ood_dataloader gave no rows. Give it some, or leave it out.")
        fit.scorer.calibrate_on(inliers, outliers)

    def _finalize(self, scorer: OODScorer, tune: bool) -> None:
        """Merge the ranks' statistics, finalize once, and share the result."""
        fitting, ranks = scorer.fitting, self.ranks
        assert fitting
        if ranks.world == 1:
            return scorer.finalize(tune)
        fitting.flush()
        for source in range(1, ranks.world):
            other = ranks.share(fitting, source)
            if ranks.rank == 0:
                fitting.merge(other)
        with ranks.together():
            if ranks.rank == 0:
                scorer.finalize(tune)
        scorer.load_state_dict(ranks.share(scorer.state_dict()))
        scorer.to(self.module.device)

    def _first_batch(self, source: Source) -> Any:
        source.prepare(self.ranks)
        with self.ranks.together():
            return source.first_batch()

    def _probe(self, batch: Any) -> Probe:
        functions = self.passes.functions
        plan, embeddings = infer_plan(self.module, self.passes.steps(), batch, functions, self.detectors is None)
        if self.detectors and not any(Need.LOGITS in detector.needs for detector in self.detectors):
            plan.taps = [tap for tap in plan.taps if tap.name != LOGITS_LAYER]
        features = {tap.name: embeddings.features[tap.name] for tap in plan.taps}
        labels = read_labels(plan, functions, batch)
        rows = len(features[plan.taps[0].name])
        if labels is not None and len(labels) != rows:
            raise ValueError(
                f"{plan.labels} gives {len(labels)} labels for {rows} rows. Pass a label_fn that gives one per row."
            )
        probe = Probe(plan, features, labels)
        needs = self._new_scorer(probe).needs
        if Need.DROPOUT in needs and not plan.dropouts:
            raise ValueError(
                "mc_dropout needs a dropout module before the head, and the model has none. Use max_softmax."
            )
        if Need.GRADIENT in needs:
            with Capture(self.module, plan, functions).attached() as capture:
                reruns = Reruns(capture, self.passes.step(plan.step), batch)
                for name in features.keys() - {LOGITS_LAYER}:
                    reruns.gradient(name, lambda z: z.sum(1))
        return probe

    def _new_scorer(self, probe: Probe) -> OODScorer:
        plan = probe.plan
        head = modules_by_name(self.module)[plan.head] if plan.head is not None and plan.head_layer else None
        assert head is None or isinstance(head, nn.Linear)
        scorer = OODScorer(self.detectors, head=head, spectra=True)
        scorer.start(
            {name: z.to(self.module.device) for name, z in probe.features.items()}, probe.labels, plan.head_layer
        )
        return scorer

    def _warn_if_unstable(self, plan: Plan, source: Source) -> None:
        if not source.rows:
            return  # a stream may well give other rows each time
        with self.ranks.together():
            reads = [cloned(self.passes.ready(plan, source.first_batch())) for _ in range(2)]
        first, second = ([leaf.data for _, leaf in leaves(read)] for read in reads)
        if not all(
            a.shape == b.shape and bool(((a == b) | (a != a)).all()) for a, b in zip(first, second, strict=False)
        ):
            warnings.warn(
                "The calibration data differs between two reads, as with random augmentation, so false_alarm_rate "
                "would not describe clean input. Pass a calibration_dataloader without it.",
                stacklevel=2,
            )

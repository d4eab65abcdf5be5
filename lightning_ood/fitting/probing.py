"""Finding the plan, and trying on one batch of each loader what the end of the fit will do."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from ..capture.batches import cloned
from ..capture.inference import infer_plan
from ..capture.labels import read_labels
from ..capture.pixels import smoothing_radius
from ..capture.plan import Plan, modules_by_name
from ..capture.rollback import rolled_back
from ..capture.weights import is_sharded, weight_and_bias
from ..detectors import Mahalanobis, Need
from ..detectors.base import LOGITS_LAYER
from ..detectors.column_residuals import ColumnResiduals
from ..scoring.groups import group_ids
from ..scoring.recipe import SHRINKAGE, Layer
from ..scoring.reruns import Reruns
from ..statistics import FitError
from .backend import Backend
from .settings import Settings
from .sources import Source
from .training import TrainingStatistics


class Probe(NamedTuple):
    """What is watched, and what each layer offers to the detectors."""

    plan: Plan
    layers: list[Layer]
    attribution: Layer | None

    def new_statistics(self, backend: Backend, settings: Settings) -> list[TrainingStatistics]:
        """Return those of the scorer, and then those of its explainer if it has one."""
        plan, device = self.plan, backend.device
        head = modules_by_name(backend.model)[plan.head] if plan.head is not None and plan.head_layer else None
        weights = weight_and_bias(head) if isinstance(head, nn.Linear) else None
        statistics = [TrainingStatistics(settings.detectors, self.layers, weights, device)]
        if layer := self.attribution:
            detector = Mahalanobis(SHRINKAGE) if layer.axes else ColumnResiduals()
            statistics.append(TrainingStatistics([detector], [layer], None, device, spectra=False, private=True))
        return statistics


def probe_sources(backend: Backend, settings: Settings, sources: Sequence[Source]) -> Probe:
    """Infer the plan from the first of the sources whose batches the model can run."""
    failures: list[Exception] = []
    for source in sources:
        try:
            with backend.ranks.together():
                if batches := source.examples(backend.ranks):
                    return probe_batches(backend, settings, [backend.transferred(cloned(one)) for one in batches[:2]])
        except (ValueError, RuntimeError, OSError) as failure:
            failures.append(failure)
    raise [*failures, FitError("The data gave no batch. Is it empty, or a stream that can be read only once?")][0]


def probe_batches(backend: Backend, settings: Settings, batches: list[Any]) -> Probe:
    """Infer the plan from batches on the device, and fail if the settings cannot work."""
    with rolled_back(backend.model):
        probe = backend.with_set_up(lambda: _probe(backend, settings, batches))
    return backend.ranks.share(probe)


def _probe(backend: Backend, settings: Settings, batches: list[Any]) -> Probe:
    model, functions, detectors, batch = backend.model, backend.functions, settings.detectors, batches[0]
    steps, served = (
        {name: backend.step(name) for name in names} for names in (backend.validating_steps(), backend.serving_steps())
    )
    plan, embeddings = infer_plan(
        model, steps, served, batches, functions, detectors is None, bool(settings.explain), not is_sharded(model)
    )
    by_class = functions.group_fn == "class"
    if by_class and embeddings.features.get(LOGITS_LAYER, next(iter(embeddings.features.values()))[None]).ndim != 2:
        raise ValueError("group_fn='class' needs a classifier's logits, and there are none. Pass a function instead.")
    if detectors and not by_class and not any(Need.LOGITS in detector.needs for detector in detectors):
        plan.taps = [tap for tap in plan.taps if tap.name != LOGITS_LAYER or tap.pooling == "pixel"]
    labels, rows = read_labels(plan, functions, batch), len(embeddings.features[plan.taps[0].name])
    if labels is not None and len(labels) != rows:
        raise ValueError(f"{plan.labels} gives {len(labels)} labels for {rows} rows. Pass a label_fn for one per row.")
    if callable(functions.group_fn):
        group_ids(functions.group_fn(batch), rows, backend.device)
    layers = {}
    for tap in plan.taps:
        size = list(embeddings.features[tap.name].shape[1:-1])
        radius = smoothing_radius(tap, size)
        classes, feeds_head = labels is not None and (labels.ndim == 1 or bool(size)), tap.name == plan.head_layer
        layers[tap.name] = Layer(tap.name, tap.width, len(size), radius, classes, feeds_head, plan.multi_label)
    attribution = layers.pop(plan.attribution or "", None)
    probe = Probe(plan, list(layers.values()), attribution)
    needs = probe.new_statistics(backend, settings)[0].needs
    if Need.DROPOUT not in needs:
        plan.dropouts = []
    elif not plan.dropouts:
        raise ValueError("mc_dropout needs a dropout module before the head, and the model has none. Use max_softmax.")
    if Need.GRADIENT in needs:
        reruns = Reruns(backend.extractor(plan), backend.step(plan.step), batch)
        for name in layers:
            if name != LOGITS_LAYER:
                reruns.gradient(name, lambda z: z.sum(1))
    return probe


def check_sources(backend: Backend, plan: Plan, named: Mapping[str, Sequence[Source]]) -> None:
    """Fail unless the model runs a batch of each."""
    for name, sources in named.items():
        for source in sources:
            if failure := failure_on(backend, plan, source):
                raise ValueError(
                    f"{plan.step} failed on the first batch of {name} ({type(failure).__name__}: {failure}). Its "
                    "inputs must be like those of the validation batches."
                ) from failure


def failure_on(backend: Backend, plan: Plan, source: Source) -> Exception | None:
    try:
        with backend.ranks.together():
            batches, extractor, step = source.examples(backend.ranks), backend.extractor(plan), backend.step(plan.step)
            backend.with_set_up(
                lambda: [extractor.embed(step, backend.ready(plan, one)) for one in cloned(batches[:1])]
            )
    except Exception as failure:
        return failure
    return None

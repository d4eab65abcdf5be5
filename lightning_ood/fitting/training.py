"""From a stream of embeddings to fitted detectors."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import Any

import psutil
import torch
from torch import Tensor

from ..base.transfers import Backlog, take, to_device
from ..detectors import Detector
from ..detectors.base import LOGITS_LAYER, RERUNS, is_stage
from ..detectors.parts.centres import Centres
from ..detectors.parts.rank import RankWarning
from ..scoring.centre_scores import CentreScores
from ..scoring.detector_set import DetectorSet, check_features
from ..scoring.fitted import FittedScorer
from ..scoring.positions import are_pixels, at_places, labels_at, position_indices, real_positions, sampled_pixels
from ..scoring.recipe import Assignment, Layer, assign, uses_centres
from ..statistics import FitError, LayerStatistics, Need
from ..statistics.layer import MIN_ROWS, SAMPLE_BYTES
from ..statistics.sample import Sample, hash_keys

REFERENCE_ROWS = 2000
Head = tuple[Tensor, Tensor]  # its weight and bias


class TrainingStatistics:
    """The statistics of every layer while rows stream in. With `spectra`, also each layer's ranks.

    With `private`, and for the default detectors, no class mean rests on fewer than `MIN_ROWS` rows.
    """

    def __init__(
        self,
        detectors: Sequence[Detector] | None,
        layers: Sequence[Layer],
        head: Head | None,
        device: torch.device,
        sample_size: int = 5000,
        spectra: bool = True,
        private: bool = False,
    ) -> None:
        self.detectors, self.layers, self.head, self.device = detectors, list(layers), head, device
        self.sample_size, self.spectra = sample_size, spectra
        self.rows = self.dropped = self.offered = 0
        self.indexed = True
        self.labelled = False  # whether any row had a class
        self._backlog = Backlog(self._add_batches)

        assignments = assign(detectors, layers)
        self.centred = uses_centres(detectors, layers)
        self.statistics: dict[str, LayerStatistics] = {}
        for layer in layers:
            needs = [assignment.detector.needs for assignment in assignments if assignment.layer == layer.name]
            needs += [Centres.needs] * (self.centred and layer.name != LOGITS_LAYER)
            own = reduce(or_, needs, Need.MOMENTS if self._has_spectrum(layer) else Need.NOTHING)
            self.statistics[layer.name] = LayerStatistics(
                layer.width, own, device, sample_size, private or not detectors
            )
        self.needs = reduce(or_, (statistics.needs for statistics in self.statistics.values()))

        # Whole rows across the layers, from which the fused score can learn if validation rows are few.
        self.joint: Sample | None = None
        learns = self.centred or sum(bool(assignment.weights) for assignment in assignments) > 1
        if learns and not any(layer.axes for layer in layers) and not self.needs & RERUNS:
            width = sum(layer.width for layer in layers)
            self.joint = Sample(width, min(5000, max(256, SAMPLE_BYTES // (4 * width))), leading=layers[0].width)
        self._check_memory()

    def _has_spectrum(self, layer: Layer) -> bool:
        return self.spectra and is_stage(layer.name) and layer.axes < 2

    def _check_memory(self) -> None:
        classes = next((layer.width for layer in self.layers if layer.name == LOGITS_LAYER), 1)
        sizes = {name: statistics.peak_bytes(classes) for name, statistics in self.statistics.items()}
        if sum(sizes.values()) > (available := _free_memory(self.device)):
            widest = max(sizes, key=lambda name: sizes[name])
            raise MemoryError(
                f"The statistics would take about {sum(sizes.values()) / 2**30:.1f} GB, and this device has "
                f"{available / 2**30:.1f} GB. Layer {widest!r}, {self.statistics[widest].width:,} wide, takes "
                f"{sizes[widest] / 2**30:.1f} GB: pool it (say with 'mean'), or watch fewer layers."
            )

    def update(
        self, features: Mapping[str, Tensor], labels: Tensor | None, mask: Tensor | None, indices: Tensor | None
    ) -> None:
        """Add a batch. `indices` are on the CPU. Tensors on a device must not be written to afterwards."""
        check_features(features, self.layers)
        count = len(features[self.layers[0].name])
        if indices is None:
            indices, self.indexed = torch.arange(self.offered, self.offered + count), False
        labels = torch.full((count,), -1) if labels is None else labels
        if len(labels) != count or len(indices) != count:
            raise ValueError(f"There are {count} rows, but {len(labels)} labels and {len(indices)} indices.")
        self.offered += count
        kept, classes, norms, real = {}, {}, [], None
        for layer in self.layers:
            z, classes[layer.name] = features[layer.name].float(), labels
            if layer.axes:
                classes[layer.name] = labels_at(labels, z.shape[1:-1])
            if are_pixels(z):
                places = sampled_pixels(indices, z.shape[1:-1])
                classes[layer.name] = classes[layer.name].flatten(1).gather(1, to_device(places, labels.device))
                z = at_places(z, to_device(places, z.device))
            elif layer.axes:
                real = real_positions(z, mask if mask is not None and mask.shape == z.shape[:2] else None)
                z = z.where(real[..., None], 0)
            elif labels.ndim > 1:
                classes[layer.name] = torch.full((count,), -1)
            kept[layer.name] = z
            norms.append(torch.linalg.vector_norm(z.flatten(1), dim=1))
        self._backlog.add(
            (reduce(torch.add, norms), classes, real), sum(map(Tensor.numel, kept.values())), (kept, indices)
        )
        if norms[0].is_cpu:
            self._backlog.flush()

    def _add_batches(self, fetched: list[Any], staying: list[Any]) -> None:
        for (norms, classes, real), (features, indices) in zip(fetched, staying, strict=True):
            finite = norms < torch.inf
            if not finite.all():
                features = {name: take(z, finite) for name, z in features.items()}
                classes = {name: labels[finite] for name, labels in classes.items()}
                indices, real = indices[finite], None if real is None else real[finite]
            self.rows, self.dropped = self.rows + len(indices), self.dropped + len(finite) - len(indices)
            for name, z in features.items():
                labels, statistics = classes[name], self.statistics[name]
                self.labelled = self.labelled or bool((labels >= 0).any())
                if statistics.gathers and z.ndim == 2:
                    statistics.update(z, labels, indices)
                elif statistics.gathers:
                    mask = torch.ones(z.shape[:2], dtype=torch.bool) if real is None else real
                    statistics.update(
                        take(z.flatten(0, 1), mask.flatten()), labels[mask], position_indices(indices, mask)
                    )
            if self.joint is not None:
                self.joint.update(torch.cat(list(features.values()), dim=1), labels, hash_keys(indices))

    def flush(self) -> None:
        self._backlog.flush()
        for statistics in self.statistics.values():
            statistics.flush()

    def merge(self, other: "TrainingStatistics") -> None:
        """Add the rows of another, flushed, with the same settings."""
        self.rows, self.dropped = self.rows + other.rows, self.dropped + other.dropped
        self.labelled |= other.labelled
        self.indexed &= other.indexed
        for name, statistics in self.statistics.items():
            statistics.merge(other.statistics[name])
        if self.joint is not None and other.joint is not None:
            self.joint.merge(other.joint)

    def finish(self, tune: bool) -> FittedScorer:
        """Fit the detectors. With `tune`, also the candidates that an auxiliary OOD set will choose among."""
        self.flush()
        report_dropped(self.dropped, self.rows + self.dropped, "to fit on")
        if self.rows < (needed := 2 if self.detectors else MIN_ROWS):
            raise FitError(f"There are {self.rows} rows to fit on, and it takes at least {needed}. Is the data empty?")
        # A named detector that needs classes fails without any. The default takes such rows as one class.
        has_classes = self.labelled or self.detectors is None
        assignments = assign(self.detectors, [one._replace(classes=one.classes and has_classes) for one in self.layers])
        if tune:
            assignments += [
                assignment._replace(detector=candidate)
                for assignment in assignments
                if assignment.weights
                for candidate in assignment.detector.candidates()
            ]
        detectors = self._fit(copy.deepcopy(assignments))
        unfitted = [assignment for assignment in assignments if assignment.key in detectors.keys]
        scores = None if self.joint is None else self._training_scores(detectors, unfitted)
        return FittedScorer(detectors, scores, self.rows, self.dropped).to(self.device)

    def _fit(self, assignments: list[Assignment], quiet: bool = False) -> DetectorSet:
        summary: dict[str, Any] = {}
        fitted: list[Assignment] = []
        centres: dict[str, Centres] = {}
        failures, last = [], [layer for layer in self.layers if is_stage(layer.name)][-1:]
        for layer, statistics in zip(self.layers, self.statistics.values(), strict=True):
            statistics.close()
            statistics.indexed = self.indexed
            if self.head and layer.feeds_head:
                statistics.head = self.head[0].to(statistics.device), self.head[1].to(statistics.device)
            try:
                if self.centred and layer.name != LOGITS_LAYER:
                    centres[layer.name] = Centres(statistics, is_stage(layer.name), layer in last)
            except FitError as error:
                failures.append(f"The default score cannot be fitted on layer {layer.name!r}: {error}.")
            for assignment in (assignment for assignment in assignments if assignment.layer == layer.name):
                with warnings.catch_warnings():
                    # Only what the user asked for by name is worth a warning, not a default or a candidate.
                    if quiet or self.detectors is None or any(assignment.key == other.key for other in fitted):
                        warnings.simplefilter("ignore", RankWarning)
                    try:
                        assignment.detector.fit(statistics)
                        fitted.append(assignment)
                    except FitError as error:
                        name = assignment.detector.name
                        failures.append(f"{name} cannot be fitted on layer {layer.name!r}: {error}.")
            if self._has_spectrum(layer):
                summary[layer.name] = statistics.moments.summary()
        if failures and (quiet or self.detectors or not (centres or any(one.weights for one in fitted))):
            raise FitError(failures[0])
        for failure in failures:
            warnings.warn(f"{failure} The fused score goes without it.", stacklevel=2)
        logits = [("softmax", "sigmoid")[layer.multi_label] for layer in self.layers if layer.name == LOGITS_LAYER]
        joint = CentreScores(centres, logits[0] if logits else None) if centres else None
        return DetectorSet(fitted, self.layers, summary, joint).to(self.device)

    def _training_scores(self, detectors: DetectorSet, unfitted: list[Assignment]) -> Tensor:
        """Score the joint sample, for the members of the fused score.

        Detectors flatter the rows they were fitted on: all do where rows are few, and those that keep rows or
        cluster them always. Such members score a fifth of the sample after being fitted to the rest.
        """
        assert self.joint is not None
        rows, labels = self.joint.read(self.indexed)
        names, widths = zip(*((layer.name, layer.width) for layer in self.layers), strict=True)
        features = dict(zip(names, rows.to(self.device).split(list(widths), dim=1), strict=True))
        start, centres, held_out = detectors.cached_start, detectors.centres, REFERENCE_ROWS
        judges = {place: assignment for place, assignment in enumerate(detectors.assignments) if assignment.weights}
        biased = [place for place in judges if self.rows == len(rows) or unfitted[place].detector.keeps_rows]
        self.statistics.clear()
        if (biased or centres) and len(rows) >= 50:
            rest = TrainingStatistics(self.detectors, self.layers, self.head, self.device, self.sample_size, False)
            rest.joint, fifth = None, len(rows) // 5
            others = {name: z[fifth:] for name, z in features.items()}
            rest.update(others, labels[fifth:], None, torch.arange(fifth, len(rows)))
            rest.flush()
            with suppress(FitError):  # too few rows without that fifth, as with a class of two
                again = rest._fit([unfitted[place] for place in biased], quiet=True)
                if again.keys[: again.cached_start] == detectors.keys[:start]:
                    judges, held_out = judges | {place: unfitted[place] for place in biased}, fifth
                    centres = again.centres
        judging = DetectorSet(list(judges.values()), self.layers, {}, centres).to(self.device)
        found = judging({name: z[:held_out] for name, z in features.items()}).rows.cpu()
        scores = found.new_zeros(len(found), len(detectors.keys))
        scores[:, [*range(start), *(start + place for place in judges)]] = found
        return scores[scores.isfinite().all(1)]


def report_dropped(dropped: int, total: int, purpose: str) -> None:
    """Warn of non-finite rows that were left out, or fail if they are most."""
    message = f"{dropped} of the {total} rows {purpose} have a non-finite (NaN or infinite) embedding or score"
    if 2 * dropped > total:
        raise FitError(f"{message}. Check the inputs and the weights: training may have diverged.")
    if dropped:
        warnings.warn(f"{message}, and were left out.", stacklevel=2)


def _free_memory(device: torch.device) -> float:
    if device.type == "cuda":  # what torch has reserved but does not use is as good as free
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return psutil.virtual_memory().available

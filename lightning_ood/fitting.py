"""From a stream of embeddings to fitted detectors."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .bank import Bank, check_features
from .detectors import Detector
from .detectors.base import LOGITS_LAYER, RERUNS, is_stage
from .detectors.parts.rank import RankWarning
from .recipe import Assignment, Layer, assign
from .statistics import FitError, LayerStatistics, Need
from .statistics.layer import SAMPLE_BYTES
from .statistics.sample import Sample, hash_keys

REFERENCE_ROWS = 2000
_TOKENS_PER_ROW = 2**20  # spaces out the indices of tokens
Head = tuple[str, Tensor, Tensor]  # the layer that enters it, its weight and its bias


class Fitting:
    """The statistics of every layer while rows stream in."""

    def __init__(
        self,
        detectors: Sequence[Detector] | None,
        layers: Sequence[Layer],
        head: Head | None,
        device: torch.device,
        sample_size: int,
        spectra: bool,
    ) -> None:
        self.detectors, self.layers, self.head, self.device = detectors, list(layers), head, device
        self.sample_size, self.spectra = sample_size, spectra
        self.widths = {layer.name: layer.width for layer in layers}
        self.token_layers = [layer.name for layer in layers if layer.tokens]
        self.rows = self.dropped = 0
        self.indexed = True

        assignments = assign(detectors, layers)
        self.statistics: dict[str, LayerStatistics] = {}
        for layer in layers:
            needs = Need.MOMENTS if spectra and is_stage(layer.name) else Need.NOTHING
            for assignment in assignments:
                if assignment.layer == layer.name:
                    needs |= assignment.detector.needs
            self.statistics[layer.name] = LayerStatistics(layer.width, needs, device, sample_size)
        self.needs = Need.NOTHING
        for statistics in self.statistics.values():
            self.needs |= statistics.needs
        self.labelled = False  # whether any row had a class

        # Whole rows across the layers, from which the fused score can learn if validation rows are few.
        self.joint: Sample | None = None
        learns = sum(bool(assignment.weights) for assignment in assignments) > 1
        if learns and not self.token_layers and not self.needs & RERUNS:
            width = sum(self.widths.values())
            self.joint = Sample(width, min(5000, max(256, SAMPLE_BYTES // (4 * width))), leading=layers[0].width)
        self._check_memory()

    def _check_memory(self) -> None:
        classes = self.widths.get(LOGITS_LAYER, 1)
        sizes = {name: statistics.peak_bytes(classes) for name, statistics in self.statistics.items()}
        if sum(sizes.values()) > (available := _memory(self.device)):
            widest = max(sizes, key=lambda name: sizes[name])
            raise MemoryError(
                f"The statistics would take about {sum(sizes.values()) / 2**30:.1f} GB, and this device has "
                f"{available / 2**30:.1f} GB. Layer {widest!r}, {self.widths[widest]:,} wide, takes "
                f"{sizes[widest] / 2**30:.1f} GB: pool it (say with 'mean'), or watch fewer layers."
            )

    def update(
        self, features: Mapping[str, Tensor], labels: Tensor | None, mask: Tensor | None, indices: Tensor | None
    ) -> None:
        check_features(features, self.widths, self.token_layers)
        features = {name: features[name].float() for name in self.widths}
        count = len(next(iter(features.values())))
        if indices is None:
            indices = torch.arange(self.rows + self.dropped, self.rows + self.dropped + count)
            self.indexed = False
        labels = torch.full((count,), -1) if labels is None else labels
        if len(labels) != count or len(indices) != count:
            raise ValueError(f"There are {count} rows, but {len(labels)} labels and {len(indices)} indices.")
        if self.token_layers:
            first = features[self.token_layers[0]]
            mask = torch.ones(first.shape[:2], dtype=torch.bool) if mask is None else mask.cpu() != 0
            real = mask.to(first.device)[..., None]
            features |= {name: features[name].where(real, 0) for name in self.token_layers}

        if not sum(torch.linalg.vector_norm(z) for z in features.values()) < torch.inf:
            norms = torch.stack([torch.linalg.vector_norm(z.flatten(1), dim=1) for z in features.values()])
            finite = norms.isfinite().all(0).cpu()
            features = {name: z[finite] for name, z in features.items()}
            labels, indices, mask = labels[finite], indices[finite], None if mask is None else mask[finite]
        self.rows += len(indices)
        self.dropped += count - len(indices)
        self.labelled = self.labelled or bool((labels >= 0).any())

        row_labels = labels if labels.ndim == 1 else torch.full((len(labels),), -1)
        for name, z in features.items():
            if not self.statistics[name].gathers:
                continue
            if z.ndim == 2:
                self.statistics[name].update(z, row_labels, indices)
                continue
            assert mask is not None
            token_labels = labels[:, None].expand_as(mask) if labels.ndim == 1 else labels[:, : mask.shape[1]]
            token_indices = indices[:, None] * _TOKENS_PER_ROW + mask.cumsum(1)
            self.statistics[name].update(z[mask], token_labels[mask], token_indices[mask])
        if self.joint is not None:
            self.joint.update(torch.cat(list(features.values()), dim=1), row_labels, hash_keys(indices))

    def flush(self) -> None:
        for statistics in self.statistics.values():
            statistics.flush()

    def merge(self, other: "Fitting") -> None:
        """Add the rows of another, flushed, fitting with the same settings."""
        self.rows, self.dropped = self.rows + other.rows, self.dropped + other.dropped
        self.labelled |= other.labelled
        self.indexed &= other.indexed
        for name, statistics in self.statistics.items():
            statistics.merge(other.statistics[name])
        if self.joint is not None and other.joint is not None:
            self.joint.merge(other.joint)

    def finish(self, tune: bool) -> tuple[Bank, Tensor | None]:
        """Return the fitted detectors, and their scores of some training rows if those can be had."""
        report_dropped(self.dropped, self.rows + self.dropped, "to fit on")
        if self.rows < 2:
            raise FitError(f"There are {self.rows} rows to fit on, and it takes at least 2. Is the data empty?")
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
        bank = self._fit(copy.deepcopy(assignments))
        unfitted = [assignment for assignment in assignments if assignment.key in bank.keys]
        return bank, None if self.joint is None else self._training_scores(bank, unfitted)

    def _fit(self, assignments: list[Assignment], quiet: bool = False) -> Bank:
        summary: dict[str, Any] = {}
        fitted: list[Assignment] = []
        failures = []
        for name, statistics in self.statistics.items():
            statistics.flush()
            statistics.indexed = self.indexed
            if self.head and self.head[0] == name:
                statistics.head = self.head[1].to(statistics.device), self.head[2].to(statistics.device)
            for assignment in (assignment for assignment in assignments if assignment.layer == name):
                with warnings.catch_warnings():
                    # Only what the user asked for by name is worth a warning, not a default or a candidate.
                    if quiet or self.detectors is None or any(assignment.key == other.key for other in fitted):
                        warnings.simplefilter("ignore", RankWarning)
                    try:
                        assignment.detector.fit(statistics)
                        fitted.append(assignment)
                    except FitError as error:
                        failures.append(f"{assignment.detector.name} cannot be fitted on layer {name!r}: {error}.")
            if self.spectra and is_stage(name):
                summary[name] = statistics.moments.summary()
        if failures and (quiet or self.detectors or not any(assignment.weights for assignment in fitted)):
            raise FitError(failures[0])
        for failure in failures:
            warnings.warn(f"{failure} The fused score goes without it.", stacklevel=2)
        return Bank(fitted, self.layers, summary).to(self.device)

    def _training_scores(self, bank: Bank, unfitted: list[Assignment]) -> Tensor:
        """Score the joint sample, for the members of the fused score.

        Detectors flatter the rows they were fitted on: all do where rows are few, and those that keep rows always.
        Such members score a fifth of the sample after being fitted to the rest.
        """
        assert self.joint is not None
        rows, labels = self.joint.read(self.indexed)
        features = dict(zip(self.widths, rows.to(self.device).split(list(self.widths.values()), dim=1), strict=True))
        judges = {column: assignment for column, assignment in enumerate(bank.assignments) if assignment.weights}
        biased = [column for column in judges if self.rows == len(rows) or unfitted[column].detector.keeps_rows]
        held_out = REFERENCE_ROWS
        self.statistics.clear()
        if biased and len(rows) >= 50:
            rest = Fitting(self.detectors, self.layers, self.head, self.device, self.sample_size, spectra=False)
            rest.joint, fifth = None, len(rows) // 5
            rest.update(
                {name: z[fifth:] for name, z in features.items()}, labels[fifth:], None, torch.arange(fifth, len(rows))
            )
            with suppress(FitError):  # too few rows without that fifth, as with a class of two
                rest._fit([unfitted[column] for column in biased], quiet=True)
                judges, held_out = judges | {column: unfitted[column] for column in biased}, fifth
        found = (
            Bank(list(judges.values()), self.layers, {})
            .to(self.device)({name: z[:held_out] for name, z in features.items()})
            .rows
        )
        scores = found.new_zeros(len(found), len(unfitted))
        scores[:, list(judges)] = found
        return scores[scores.isfinite().all(1)]


def report_dropped(dropped: int, total: int, purpose: str) -> None:
    """Warn of non-finite rows that were left out, or fail if they are most."""
    message = f"{dropped} of the {total} rows {purpose} have a non-finite (NaN or infinite) embedding or score"
    if 2 * dropped > total:
        raise FitError(f"{message}. Check the inputs and the weights: training may have diverged.")
    if dropped:
        warnings.warn(f"{message}, and were left out.", stacklevel=2)


def _memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else torch.inf

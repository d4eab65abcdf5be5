"""The moments of labelled and unlabelled rows together, with each decomposition computed once."""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..base.transfers import take
from .moments import ClassScatters, Moments
from .spectrum import Spectrum
from .whitening import Whitening, whitening_of


class FitError(ValueError):
    """The rows seen cannot support a detector."""


class Distribution:
    """Accumulates rows, then answers for them. Rows with a negative label count everywhere but in `classes`."""

    def __init__(self, width: int, device: torch.device, class_budget: int = 0) -> None:
        self.width, self.device = width, device
        self.class_scatters = ClassScatters(class_budget) if class_budget else None
        self._parts: dict[bool, Moments] = {}  # by whether their rows have labels; made on first use
        self._whitenings: dict[tuple[bool, float], Whitening] = {}

    def update(self, rows: Tensor, labels: Tensor) -> None:
        """Add rows, overwriting them."""
        known = labels >= 0
        for labelled in known.unique().tolist():
            chosen = known == labelled
            part_rows, part_labels = take(rows, chosen), labels[chosen]
            self._part(labelled).update(part_rows, part_labels.clamp_min(0))
            if labelled and self.class_scatters:
                self.class_scatters.add(part_rows, part_labels)

    def merge(self, other: "Distribution") -> None:
        for labelled, part in other._parts.items():
            corrections = self._part(labelled).merge(part)
            if labelled and self.class_scatters and other.class_scatters:
                self.class_scatters.merge(other.class_scatters, corrections, part.labels)

    def _part(self, labelled: bool) -> Moments:
        if labelled not in self._parts:
            self._parts[labelled] = Moments(self.width, self.device)
        return self._parts[labelled]

    @property
    def has_classes(self) -> bool:
        return True in self._parts

    @property
    def classes(self) -> Moments:
        """Class counts, means and pooled scatter. Without any labels, all rows are one class."""
        return self._parts[self.has_classes]

    @cached_property
    def overall(self) -> Moments:
        """All rows as one class."""
        first, *others = (part.pooled() for part in self._parts.values())
        for other in others:
            first = copy.deepcopy(first)
            first.merge(other)
        return first

    @property
    def mean(self) -> Tensor:
        return self.overall.mean

    @cached_property
    def spectrum(self) -> Spectrum:
        """The eigendecomposition of the covariance."""
        return self.overall.scatter.spectrum(self.overall.count)

    def second_moment_spectrum(self, origin: Tensor | float = 0.0) -> Spectrum:
        """Return the eigendecomposition of E[(z − origin)(z − origin)ᵀ]."""
        scatter = copy.deepcopy(self.overall.scatter)
        scatter.add((self.mean - origin)[None] * self.overall.count**0.5)
        return scatter.spectrum(self.overall.count)

    @cached_property
    def uncentred_spectrum(self) -> Spectrum:
        return self.second_moment_spectrum()

    def summary(self) -> dict[str, Any]:
        """Return the width, the rank, the dimension that keeps 99.5% of the variance, and the curves behind them."""
        spectra = {"centred": self.spectrum}
        if "uncentred_spectrum" in vars(self):
            spectra["uncentred"] = self.uncentred_spectrum
        return {
            "dimension": self.width,
            "rank": self.spectrum.rank,
            "pca_dimension": self.spectrum.rank_for(0.995),
            "explained": {
                name: (values.cumsum(0) / (total or 1)).round(decimals=6).tolist()
                for name, (values, _, total) in spectra.items()
            },
        }

    def varying(self, within_classes: bool) -> Moments:
        """Return the moments within the classes or overall, or fail if there is nothing to whiten."""
        moments = self.classes if within_classes and self.has_classes else self.overall
        if not moments.scatter.trace > 0:
            where = "within their classes" if within_classes and self.has_classes else "at all"
            raise FitError(f"its {moments.count} rows do not vary {where}. Fit on more rows or another layer")
        return moments

    def whitening(self, within_classes: bool, shrinkage: float = 0.0) -> Whitening:
        """Return the whitening of the pooled within-class covariance, or of the overall one."""
        key = (within_classes and self.has_classes, shrinkage)
        if key not in self._whitenings:
            moments = self.varying(within_classes)
            self._whitenings[key] = whitening_of(moments.scatter, moments.count, shrinkage)
        return self._whitenings[key]

"""Mergeable accumulators over a stream of embeddings, and the decompositions that detectors share."""

from .layer import FitError, LayerStatistics, Need
from .spectrum import Spectrum

__all__ = ["FitError", "LayerStatistics", "Need", "Spectrum"]

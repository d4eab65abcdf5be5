"""Learning the fused score on some validation rows, and its p-values on the others."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..base.precision import learning
from ..base.transfers import to_device
from ..capture.recording import Embeddings
from ..scoring.calibration import Calibration
from ..scoring.fitted import FittedScorer
from ..scoring.fusion import Fusion
from ..scoring.groups import GroupCalibration
from ..scoring.recipe import HANDICAPS, head_start, row_handicaps, row_weights
from ..scoring.supervised import best_candidates
from ..scoring.table import ScoreTable
from ..statistics.sample import in_hash_order
from .training import report_dropped

SMALL_VALIDATION = 600  # with fewer rows, all of them give p-values if training rows can stand in for the rest
MAX_REFERENCE = 3000
MAX_POSITIONS = 2**18  # that give the p-values of tokens or pixels


class Evidence(NamedTuple):
    """What calibration learns from, beside the validation rows."""

    rounding: Tensor  # (K,): how far each single score may move from one batch to another
    auxiliary: ScoreTable | None = None
    group_names: dict[str, str] | None = None  # None where the groups are the predicted classes
    made_up: dict[str, Tensor] | None = None  # the single scores of made-up outliers, by group


def rounding_of(scorer: FittedScorer, embeddings: Embeddings) -> Tensor:
    """Return how far each single score moves when the embeddings do by a few units of float32's last place."""
    generator, detectors = torch.Generator().manual_seed(0), scorer.detectors
    features = {name: z[:256].float() for name, z in embeddings.features.items()}
    moved = {}
    for name, z in features.items():
        noise = 1e-6 * torch.randn(z.shape, generator=generator, dtype=torch.float32)
        moved[name] = z + to_device(noise, z.device) * z
    columns = [column for column, reruns in enumerate(detectors.cached_reruns) if not reruns]
    rounding, mask = torch.zeros(len(detectors.keys), dtype=torch.float32), embeddings.mask
    if columns and len(next(iter(features.values()))):
        first, second = (
            detectors(one, None if mask is None else mask[:256], None, columns) for one in (features, moved)
        )
        gaps = (first.rows - second.rows).abs() + 1e-6 * first.rows.abs()
        rounding[columns] = 2 * gaps.nan_to_num(0, 0, 0).cpu().quantile(0.9, dim=0, interpolation="higher")
    return rounding


def reference_rows(scorer: FittedScorer, indices: Tensor) -> Tensor:
    """Return which validation rows go to learning the fused score. The others give p-values."""
    rows, chosen = len(indices), torch.zeros(len(indices), dtype=torch.bool)
    if sum(map(bool, scorer.detectors.weights)) == 1 or (
        rows < SMALL_VALIDATION and scorer.training_scores is not None
    ):
        return chosen
    if rows < 2:
        raise ValueError(f"{rows} validation rows are too few to calibrate on. Give more.")
    return chosen.index_fill(0, in_hash_order(indices, seed=1)[: min(max(rows // 3, 1), MAX_REFERENCE)], True)


def finite_rows(table: ScoreTable | None, purpose: str) -> ScoreTable:
    if table is None:
        raise ValueError(f"There are no rows {purpose}. Is that data empty, or a stream that can be read only once?")
    finite = table.finite()
    report_dropped(len(table.rows) - len(finite.rows), len(table.rows), purpose)
    return finite


def calibrate(scorer: FittedScorer, validation: ScoreTable, evidence: Evidence) -> None:
    """Calibrate on finite rows, and keep one candidate of each detector."""
    detectors, (rounding, auxiliary, group_names, made_up), device = scorer.detectors, evidence, scorer.device
    chosen = reference_rows(scorer, validation.indices)
    reference, validation = validation.select(chosen), validation.select(~chosen)
    training = None if scorer.training_scores is None else scorer.training_scores.cpu()
    inliers = reference.rows if chosen.any() or training is None else training

    kept = [detectors.keys.index(key) for key in dict.fromkeys(detectors.keys)]
    if auxiliary is not None and len(kept) < len(detectors.keys):
        kept = best_candidates(detectors.keys, inliers, auxiliary.rows)
    weights, on_positions = [detectors.weights[column] for column in kept], detectors.position_columns
    with learning(torch.device("cpu")):
        token_means = scorer.positions = None
        if places := [place for place, column in enumerate(kept) if column in on_positions]:
            columns = [on_positions.index(kept[place]) for place in places]
            if not detectors.has_pixels:
                token_means = torch.full((len(kept),), torch.nan, dtype=torch.float32)
                token_means[places] = reference.positions[:, columns].mean(0)
            fusion = Fusion(
                [weights[place] for place in places],
                HANDICAPS,
                rounding[kept][places],
                (_thinned(reference.positions)[:, columns], None),
                auxiliary and (_thinned(auxiliary.positions)[:, columns], None),
            )
            scorer.positions = Calibration(fusion, _thinned(validation.positions)[:, columns], None)
        outliers = auxiliary and (auxiliary.rows[:, kept], auxiliary.lengths)
        weights = list(map(row_weights, weights)) if detectors.has_pixels else weights
        usual, keys = (inliers[:, kept], reference.lengths), [detectors.keys[column] for column in kept]
        handicaps = row_handicaps(keys, made_up)
        fusion = Fusion(weights, handicaps, rounding[kept], usual, outliers, token_means, made_up, head_start(keys))
        scorer.rows, scorer.objection = Calibration(fusion, validation.rows[:, kept], validation.lengths), None
        scorer.groups = None
        if validation.groups is not None:
            fused = fusion(validation.rows[:, kept], validation.lengths) + fusion.rounding
            scorer.groups = GroupCalibration(validation.groups, fused, group_names)
        scorer.detectors = detectors.subset(kept)
        scorer.training_scores = None if training is None else training[:, kept]
        scorer.to(device)
    scorer.set_rate(scorer.rate)


def _thinned(positions: Tensor) -> Tensor:
    if len(positions) <= MAX_POSITIONS:
        return positions
    ordered = positions[positions[:, 0].argsort()]  # so that the choice does not depend on the order of arrival
    return ordered[in_hash_order(torch.arange(len(ordered)))[:MAX_POSITIONS]]

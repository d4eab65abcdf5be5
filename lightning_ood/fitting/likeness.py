"""Do the training rows look like the validation rows? Are they the same rows?"""

import math

import torch
from torch import Tensor

from ..scoring.separation import ascending, separation
from .profile import Profile

MIN_ROWS = 20
_COMPONENTS = 128
_BLOCKS = 8


def unlikeness(first: Profile, second: Profile) -> float:
    """Return the AUROC with which a classifier tells new rows of the two apart, or 0.5 if chance could explain it."""
    a, b = _class_for_class(first, second)
    if min(len(a), len(b)) < MIN_ROWS:
        return 0.5
    rows = torch.cat([a, b]).double()
    rows = (rows - rows.mean(0)) / rows.std(0).clamp_min(1e-6 * rows.std(0).mean() + 1e-30)
    left, values, _ = torch.linalg.svd(rows, full_matrices=False)
    kept = min(_COMPONENTS, len(rows) // 4, int((values > 1e-4 * values[0]).sum()))
    if not kept:
        return 0.5
    whitened = (left[:, :kept] * len(rows) ** 0.5).clamp(-5, 5)
    # Beside a shift, augmentation may only widen the rows, or add to the directions in which they hardly vary.
    spreads = torch.stack([part.square().sum(1) for part in (*whitened.tensor_split(4, 1), left[:, kept:])], 1)
    spreads = spreads.add(1e-12).log()
    x = torch.cat([whitened, (spreads - spreads.mean(0)) / spreads.std(0).clamp_min(1e-6)], 1)
    is_second, fold = torch.arange(len(x)) >= len(a), torch.arange(len(x)) % 5
    y, scores = is_second.double() - is_second.double().mean(), x.new_empty(len(x))
    for held_out in (fold == number for number in range(5)):
        known = x[~held_out]
        ridge = 0.1 * len(known) * torch.eye(x.shape[1], dtype=torch.float64)
        scores[held_out] = x[held_out] @ torch.linalg.solve(known.T @ known + ridge, known.T @ y[~held_out])
    auroc = separation(ascending(scores[~is_second]), ascending(scores[is_second]))["auroc"]
    return auroc if auroc - 0.5 > 4.5 * math.sqrt((1 / len(a) + 1 / len(b)) / 12) else 0.5


def _class_for_class(first: Profile, second: Profile) -> tuple[Tensor, Tensor]:
    """Return samples with the same share of each class: a balanced validation set is not unlike skewed data."""
    own, theirs = first.sample_labels.clamp_min(-1), second.sample_labels.clamp_min(-1)
    chosen: tuple[list[Tensor], list[Tensor]] = [], []
    ratio = len(own) / len(theirs)
    for label in own.unique():
        a, b = (own == label).nonzero()[:, 0], (theirs == label).nonzero()[:, 0]
        chosen[0].append(a[: math.ceil(len(b) * ratio)])
        chosen[1].append(b[: math.ceil(len(a) / ratio)])
    a, b = first.sample[torch.cat(chosen[0])], second.sample[torch.cat(chosen[1])]
    return (a, b) if min(len(a), len(b)) >= MIN_ROWS else (first.sample, second.sample)


def missing_share(training: Profile, validation: Profile) -> float:
    """Return the share of the first's labelled rows whose classes the second lacks, beyond what chance would."""
    classes, counts = training.labels[training.labels >= 0].unique(return_counts=True)
    shares = counts / counts.sum()
    return float(shares[~torch.isin(classes, validation.labels) & (shares * len(validation.labels) > 10)].sum())


def leaked_rows(training: Profile, validation: Profile) -> Tensor:
    """Return which validation rows are training rows. Rows that are equal by nature, as in a coarse table, are not."""
    keys, counts = training.keys.unique(return_counts=True)
    places = torch.searchsorted(keys, validation.keys).clamp_max(len(keys) - 1)
    matches = counts[places] * (keys[places] == validation.keys)
    ratio = len(validation.keys) / len(training.keys)
    # New rows meet rows that training has once as often as training rows meet each other in twos (Good and Turing).
    by_nature = 2 * int((counts == 2).sum()) * ratio
    too_many = int((matches == 1).sum()) > 2 * by_nature + 3 * by_nature**0.5
    # And rows that often equal training rows by nature often equal each other.
    repeats = validation.keys.unique(return_counts=True)[1]
    expected, found = float(matches.sum()) * ratio / 2, float((repeats * (repeats - 1)).sum()) / 2
    return (matches > 0) & (too_many or (expected > 10 and found < expected / 10))


def half_to_fit_on(validation: Profile) -> Tensor:
    """Choose half of each class's rows, in a few runs: neighbours often share a patient, a video or a document."""
    order = validation.labels.argsort(stable=True)
    counts = validation.labels[order].unique_consecutive(return_counts=True)[1]
    places = torch.arange(len(order)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
    runs = places * _BLOCKS // counts.clamp_min(_BLOCKS).repeat_interleave(counts)
    return validation.indices[order[runs % 2 == 0]]

"""Gaussian mixtures by expectation maximisation, with the number of components chosen by BIC."""

import math

import torch
from torch import Tensor

from ...statistics.layer import MIN_ROWS, ClassRows


def fit_mixture(rows: Tensor, max_components: int) -> list[ClassRows]:
    """Add components to the mixture of rows (n, k) for as long as BIC falls."""
    centre = rows.mean(0)
    rows = rows - centre
    count, width = rows.shape
    best = rows.new_ones(1, count)
    most = min(max_components, count // (width + 1))
    if most > 1 and rows.var(0).any():
        penalty = (1 + width + width * (width + 1) / 2) * math.log(count)  # per component
        likelihood = _expectation(rows, best)[1]
        for components in range(2, most + 1):
            weights, improved = _maximise(rows, _k_means(rows, components))
            if weights.sum(1).min() < max(width + 1e-3, MIN_ROWS) or 2 * (improved - likelihood) <= penalty:
                break
            best, likelihood = weights, improved
    means = best @ rows / best.sum(1, keepdim=True)
    return [
        ClassRows(float(weights.sum()), mean + centre, ((rows - mean) * weights.sqrt()[:, None])[weights > 0])
        for weights, mean in zip(best, means, strict=True)
    ]


def _maximise(rows: Tensor, weights: Tensor) -> tuple[Tensor, float]:
    previous = -math.inf
    for _ in range(100):
        weights, likelihood = _expectation(rows, weights)
        if likelihood - previous < 1e-3 * len(rows):
            break
        previous = likelihood
    return weights, likelihood


def _expectation(rows: Tensor, weights: Tensor) -> tuple[Tensor, float]:
    """Fit the components to responsibilities (J, n). Returns new ones, and the log-likelihood up to a constant."""
    floor = 1e-6 * torch.linalg.vector_norm(rows).square() / rows.numel()
    joint = torch.empty_like(weights)
    for component, own in enumerate(weights):
        size = own.sum().clamp_min(1e-10)
        centred = rows - own @ rows / size
        scaled = centred[own > 0].mul_((own[own > 0] / size).sqrt()[:, None])
        covariance = (scaled.T @ scaled).double()
        covariance.diagonal().mul_(1 + 1e-4).add_(floor)  # covers float32 rounding, and rows that are all alike
        factor = torch.linalg.cholesky(covariance)
        inverse = torch.linalg.solve_triangular(factor, torch.eye(len(factor)).to(factor), upper=False).float()
        distances = torch.linalg.vector_norm(centred @ inverse.T, dim=1)
        joint[component] = (size / len(rows)).log() - factor.diagonal().log().sum() - distances.square() / 2
    weights = joint.softmax(0)
    return weights.where(weights > 1e-6, 0), float(joint.logsumexp(0).double().sum())


def _k_means(rows: Tensor, components: int) -> Tensor:
    """Return hard responsibilities (J, n), from greedy k-means++ seeds."""
    generator = torch.Generator().manual_seed(components)
    centres = rows[:1]
    for _ in range(components - 1):
        nearest = torch.cdist(rows, centres).amin(1)
        trials = rows[
            torch.multinomial(nearest.square().cpu().double() + 1e-300, 8, replacement=True, generator=generator)
        ]
        costs = torch.cdist(trials, rows).minimum(nearest).square().sum(1)
        centres = torch.cat([centres, trials[costs.argmin(), None]])
    for _ in range(10):
        weights = torch.nn.functional.one_hot(torch.cdist(rows, centres).argmin(1), components).T.to(rows.dtype)
        centres = weights @ rows / weights.sum(1, keepdim=True).clamp_min(1)
    return weights

"""Gaussian mixtures by expectation maximisation, with the number of components chosen by BIC."""

import math

import torch
from torch import Tensor

from ...statistics.layer import ClassRows


def fit_mixture(rows: Tensor, max_components: int) -> list[ClassRows]:
    """Add components to the mixture of rows (n, k) for as long as BIC falls."""
    rows = rows.double()
    count, width = rows.shape
    best = rows.new_ones(1, count)
    most = min(max_components, count // (width + 1))
    if most > 1 and rows.var(0).any():
        penalty = (1 + width + width * (width + 1) / 2) * math.log(count)  # per component
        likelihood = _expectation(rows, best)[1]
        for components in range(2, most + 1):
            weights, improved = _maximise(rows, _k_means(rows, components))
            if weights.sum(1).min() <= width or 2 * (improved - likelihood) <= penalty:
                break
            best, likelihood = weights, improved
    means = best @ rows / best.sum(1, keepdim=True)
    return [
        ClassRows(float(weights.sum()), mean, ((rows - mean) * weights.sqrt()[:, None]).float())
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
    sizes = weights.sum(1, keepdim=True).clamp_min(1e-10)
    centred = rows - (weights @ rows / sizes)[:, None]  # (J, n, k)
    covariances = (centred * weights[..., None]).mT @ centred / sizes[..., None]
    covariances.diagonal(dim1=1, dim2=2).add_(1e-6 * rows.var(0).mean())
    factors = torch.linalg.cholesky(covariances)
    whitened = torch.linalg.solve_triangular(factors.mT, centred, upper=True, left=False)
    log_determinants = factors.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True)
    joint = (sizes / len(rows)).log() - log_determinants - torch.linalg.vector_norm(whitened, dim=2).square() / 2
    return joint.softmax(0).where(joint > joint.amax(0) - 60, 0), float(joint.logsumexp(0).sum())


def _k_means(rows: Tensor, components: int) -> Tensor:
    """Return hard responsibilities (J, n), from greedy k-means++ seeds."""
    generator = torch.Generator().manual_seed(components)
    centres = rows[:1]
    for _ in range(components - 1):
        nearest = torch.cdist(rows, centres).amin(1)
        trials = rows[torch.multinomial(nearest.square().cpu() + 1e-300, 8, replacement=True, generator=generator)]
        costs = torch.cdist(trials, rows).minimum(nearest).square().sum(1)
        centres = torch.cat([centres, trials[costs.argmin(), None]])
    for _ in range(10):
        weights = torch.nn.functional.one_hot(torch.cdist(rows, centres).argmin(1), components).T.to(rows.dtype)
        centres = weights @ rows / weights.sum(1, keepdim=True).clamp_min(1)
    return weights

"""What is learned from outliers: hyper-parameters, and the weights of the layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .separation import ascending, separation

PENALTY = 1e-2  # on the squared weights, against the mean loss with both kinds of rows weighted equally


def best_candidates(keys: Sequence[str], inliers: Tensor, outliers: Tensor) -> list[int]:
    """Return, of the columns that share a key, the one with the highest AUROC. The first, the default, wins ties."""
    best: dict[str, tuple[float, int]] = {}
    for column, key in enumerate(keys):
        auroc = separation(ascending(inliers[:, column]), ascending(outliers[:, column]))["auroc"]
        if key not in best or auroc > best[key][0]:
            best[key] = (auroc, column)
    return [column for _, column in best.values()]


def logistic_weights(inliers: Tensor, outliers: Tensor, penalty: float = PENALTY, reach: float = 1e3) -> Tensor:
    """Fit a logistic regression with no negative weight, which would let a far outlier pass as normal."""
    # Far outliers are on the right side already; at full size they would only spoil the conditioning.
    x = torch.cat([inliers, outliers]).double().clamp(-reach, reach)
    y = torch.cat([x.new_zeros(len(inliers)), x.new_ones(len(outliers))])
    share = torch.where(y > 0, 0.5 / len(outliers), 0.5 / len(inliers)).double()
    active = torch.ones(x.shape[1], dtype=torch.bool)
    weights = x.new_zeros(x.shape[1])
    while active.any():
        weights = torch.zeros_like(weights).masked_scatter(active, _newton(x[:, active], y, share, penalty))
        if weights.min() >= 0:
            return weights
        active[weights.argmin()] = False
    return torch.zeros_like(weights)


def _newton(x: Tensor, y: Tensor, share: Tensor, strength: float) -> Tensor:
    x = torch.cat([x, torch.ones_like(x[:, :1])], dim=1)
    penalty = torch.full_like(x[0], strength)
    penalty[-1] = 1e-10  # the intercept is free

    def loss(weights: Tensor) -> Tensor:
        return share @ torch.nn.functional.softplus((1 - 2 * y) * (x @ weights)) + penalty @ weights.square() / 2

    weights = torch.zeros_like(penalty)
    for _ in range(100):
        p = (x @ weights).sigmoid()
        hessian = x.T @ (x * (share * p * (1 - p))[:, None]) + penalty.diag()
        step = torch.linalg.solve(hessian, x.T @ (share * (p - y)) + penalty * weights)
        while loss(weights - step) > loss(weights) and step.abs().max() > 1e-9:
            step /= 2
        weights -= step
        if step.abs().max() < 1e-8:
            break
    return weights[:-1]

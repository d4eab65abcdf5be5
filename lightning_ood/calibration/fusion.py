"""One score from several: weighted sums of standardised scores within groups, and a soft maximum over the groups."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..fitted import Fitted
from ..recipe import HANDICAPS
from .supervised import logistic_weights

SHARPNESS = 2.0  # of the soft maximum, per standard deviation


def standardisation(reference: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and deviation, such that a few wild rows cannot mute a column."""
    low, median, high = reference.quantile(reference.new_tensor([0.1, 0.5, 0.9]), dim=0)
    reach = (10 * (high - low)).where(high > low, torch.inf)
    reference = reference.clamp(median - reach, median + reach)
    mean = reference.mean(0)
    # A constant column must not turn rounding into evidence.
    deviation = reference.std(0, correction=0).maximum(1e-4 * mean.abs())
    return mean, deviation.where(deviation > 0, 1.0)


class Fusion(Fitted):
    """Fuses single scores (..., K), given each column's weight in each group. A lone member is passed through.

    A mean over L tokens is scaled by √L around the typical token's score, so that short sequences, whose means
    scatter more, do not take all the flags. `token_means` has that score for token columns, and NaN for the others.
    """

    def __init__(
        self,
        weights: Sequence[Mapping[str, float]],
        reference: tuple[Tensor, Tensor | None],
        outliers: tuple[Tensor, Tensor | None] | None = None,
        token_means: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.columns = [column for column, groups in enumerate(weights) if groups]
        self.index = torch.tensor(self.columns)
        self.per_token = None
        if len(self.columns) == 1:
            return
        if token_means is not None:
            self.per_token, self.token_means = ~token_means[self.index].isnan(), token_means[self.index].nan_to_num()
        members = self._members(*reference).double()
        self.mean, self.deviation = standardisation(members)
        standard = (members - self.mean) / self.deviation

        groups = sorted({group for column in self.columns for group in weights[column]})
        mixing = standard.new_tensor([[weights[column].get(group, 0.0) for column in self.columns] for group in groups])
        if outliers is not None:
            learned = logistic_weights(standard, (self._members(*outliers) - self.mean) / self.deviation)
            groups, mixing = ([""], learned[None]) if learned.any() else (groups, mixing)
        mean, deviation = standardisation(standard @ mixing.T)
        self.mixing = mixing / deviation[:, None]
        self.offsets = -mean / deviation - mean.new_tensor([HANDICAPS.get(group, 0.0) for group in groups])

    def _members(self, scores: Tensor, lengths: Tensor | None) -> Tensor:
        members = scores.index_select(-1, self.index)
        if self.per_token is None or lengths is None:
            return members
        return torch.where(self.per_token, (members - self.token_means) * lengths[:, None].float().sqrt(), members)

    def forward(self, scores: Tensor, lengths: Tensor | None = None) -> Tensor:
        members = self._members(scores, lengths)
        if len(self.columns) == 1:
            return members[..., 0]
        groups = self._groups((members - self.mean) / self.deviation)
        largest = groups.amax(-1)  # taken out by hand: not every runtime's logsumexp is safe from overflow
        fused = largest + (SHARPNESS * (groups - largest[..., None])).exp().sum(-1).log() / SHARPNESS
        return fused.where(members.sum(-1) + fused < torch.inf, torch.inf)

    def _groups(self, standard: Tensor) -> Tensor:
        return (standard[..., None, :] * self.mixing).sum(-1) + self.offsets  # no matrix product, which autocast rounds

    def contributions(self, scores: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return how many points of the fused score each member (n, M) adds, compared with its typical value."""
        members = self._members(scores, lengths)
        if len(self.columns) == 1:
            return members
        standard = (members - self.mean) / self.deviation
        return standard * linear((SHARPNESS * self._groups(standard)).softmax(-1), self.mixing.T).float()

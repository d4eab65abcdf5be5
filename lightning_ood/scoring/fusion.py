"""One score from several: weighted sums of standardised scores within groups, and a soft maximum over the groups."""

import copy
from collections.abc import Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..base.precision import full_precision
from ..base.records import Storable
from .supervised import logistic_weights

SHARPNESS = 2.0  # of the soft maximum, per standard deviation
MADE_UP_PENALTY, MADE_UP_REACH = 0.03, 10.0  # they only stand in for real outliers, so the weights are held down more
_ABOVE_ROUNDING = 20  # a deviation is at least this many times what rounding alone can do


def standardisation(reference: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and deviation, such that a few wild rows cannot mute a column."""
    low, median, high = reference.quantile(reference.new_tensor([0.1, 0.5, 0.9]), dim=0)
    reach = (10 * (high - low)).where(high > low, torch.inf)
    reference = reference.clamp(median - reach, median + reach)
    mean = reference.mean(0)
    # A constant column must not turn rounding into evidence.
    deviation = reference.std(0, correction=0).maximum(1e-4 * mean.abs())
    return mean, deviation.where(deviation > 0, 1.0)


class Fusion(Storable, record="fusion"):
    """Fuses single scores (..., K), given each column's weight in each group. A lone member is passed through.

    A mean over L tokens is scaled by √L around the typical token's score, so that short sequences, whose means
    scatter more, do not take all the flags. `token_means` has that score for token columns, and NaN for the others.
    `rounding` is how far each single score may move from one batch to another.

    The groups that have `made_up` outliers learn their weights from them. Real `outliers` teach one group for all.
    """

    def __init__(
        self,
        weights: Sequence[Mapping[str, float]],
        handicaps: Mapping[str, float],
        rounding: Tensor,
        reference: tuple[Tensor, Tensor | None],
        outliers: tuple[Tensor, Tensor | None] | None = None,
        token_means: Tensor | None = None,
        made_up: Mapping[str, Tensor] | None = None,
        head_start: Sequence[float] = (),
    ) -> None:
        super().__init__()
        self.columns = [column for column, groups in enumerate(weights) if groups]
        self.index, self.sharpness, self.per_token = torch.tensor(self.columns), SHARPNESS, None
        self.groups = sorted({group for column in self.columns for group in weights[column]})
        self.rounding = float(rounding[self.columns[0]])
        self.lone, self.learned_from = len(self.columns) == 1, None
        if self.lone:
            return
        if token_means is not None:
            self.per_token, self.token_means = ~token_means[self.index].isnan(), token_means[self.index].nan_to_num()
        members = self._members(*reference).double()
        self.mean, deviation = standardisation(members)
        self.deviation = deviation.maximum(_ABOVE_ROUNDING * rounding[self.index])
        standard = (members - self.mean) / self.deviation

        mixing = standard.new_tensor([[weights[one].get(group, 0.0) for one in self.columns] for group in self.groups])
        if made_up:
            chosen = {
                group: logistic_weights(
                    standard, (self._members(scores, None) - self.mean) / self.deviation, MADE_UP_PENALTY, MADE_UP_REACH
                )
                for group, scores in made_up.items()
            }
            chosen["semantic"] = chosen["semantic"] + standard.new_tensor(head_start)[self.index]
            chosen = {group: learned for group, learned in chosen.items() if learned.any()}
            if "semantic" in chosen:
                chosen["far"] = mixing[self.groups.index("far")]
                self.groups, mixing = list(chosen), torch.stack(list(chosen.values()))
                self.learned_from = "learned from outliers made of validation rows"
        if outliers is not None:
            learned = logistic_weights(standard, (self._members(*outliers) - self.mean) / self.deviation)
            if learned.any():
                self.groups, mixing, self.learned_from = (
                    ["auxiliary"],
                    learned[None],
                    "learned from the auxiliary OOD set",
                )
        mean, deviation = standardisation(standard @ mixing.T)
        moved = mixing @ (rounding[self.index] / self.deviation).double()
        deviation = deviation.maximum(_ABOVE_ROUNDING * moved)
        self.mixing, self.rounding = mixing / deviation[:, None], float((moved / deviation).max())
        self.offsets = -mean / deviation - mean.new_tensor([handicaps.get(group, 0.0) for group in self.groups])
        self.derive()

    def derive(self) -> None:
        if not self.lone:
            self.cached_matrix = self.sharpness * self.mixing / self.deviation
            self.cached_sharpness = self.mean.new_full([1], self.sharpness)  # faster than a Python number
            self.cached_mean, self.cached_offsets = self.mean, self.sharpness * self.offsets

    @property
    def weighed_columns(self) -> list[int]:
        used = [True] if self.lone else self.mixing.any(0).tolist()
        return [column for column, weighed in zip(self.columns, used, strict=True) if weighed]

    def _members(self, scores: Tensor, lengths: Tensor | None) -> Tensor:
        members = scores if scores.shape[-1] == len(self.columns) else scores.index_select(-1, self.index)
        if self.per_token is None or lengths is None:
            return members
        return torch.where(self.per_token, (members - self.token_means) * lengths[:, None].float().sqrt(), members)

    def forward(self, scores: Tensor, lengths: Tensor | None = None) -> Tensor:
        members = self._members(scores, lengths)
        if self.lone:
            return members[..., 0]
        groups = self._sharpened_groups(members)
        if torch.compiler.is_compiling():
            largest = groups.amax(-1)  # taken out by hand: not every runtime's logsumexp is safe from overflow
            fused = largest + (groups - largest[..., None]).exp().sum(-1).log()
        else:
            fused = reduce(torch.logaddexp, groups.unbind(-1)) if len(self.groups) < 4 else groups.logsumexp(-1)
        return (fused / self.cached_sharpness).nan_to_num_(torch.inf, torch.inf, torch.inf)

    def _sharpened_groups(self, members: Tensor) -> Tensor:
        with full_precision(members.device):
            return linear(members - self.cached_mean, self.cached_matrix, self.cached_offsets)

    def shares(self, scores: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return each group's share (n, G) in the soft maximum."""
        members = self._members(scores, lengths)
        return torch.ones_like(members) if self.lone else self._sharpened_groups(members).softmax(-1)

    def contributions(self, scores: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return how many points of the fused score each member (n, M) adds, compared with its typical value."""
        members = self._members(scores, lengths)
        if self.lone:
            return members
        return (members - self.mean) / self.deviation * (self.shares(scores, lengths)[..., None] * self.mixing).sum(-2)

    def restricted(self, columns: Sequence[int]) -> "Fusion | None":
        """Return the fusion of the members among these columns, which become the columns 0, 1, and so on."""
        places = [place for place, column in enumerate(self.columns) if column in columns]
        if not places or not (self.lone or self.mixing[:, places].any()):
            return None
        part = copy.deepcopy(self)
        part.columns = [columns.index(self.columns[place]) for place in places]
        part.index = self.index.new_tensor(part.columns)
        if not self.lone:
            alive = self.mixing[:, places].any(1)
            part.groups = [group for group, kept in zip(self.groups, alive.tolist(), strict=True) if kept]
            part.mean, part.deviation = self.mean[places], self.deviation[places]
            part.mixing, part.offsets = self.mixing[:, places][alive], self.offsets[alive]
            part.derive()
        return part

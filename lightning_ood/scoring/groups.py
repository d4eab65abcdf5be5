"""P-values within groups of rows, such as a predicted class, a site or a device."""

import math
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.records import Storable
from ..base.transfers import to_device
from .conformal import count_below

_NAMED = 2**40  # the ids of groups with a name lie past any number that is likely to be one


def _names_in(groups: Any) -> set[str]:
    listed = [] if isinstance(groups, (Tensor, int)) else [groups] if isinstance(groups, str) else groups
    return {str(group) for group in listed if isinstance(group, str)}


def group_ids(groups: Any, rows: int, device: torch.device, names: dict[str, str] | None = None) -> Tensor:
    """Return an integer for each row's group, which is a whole number or a string. Strings are added to `names`."""
    groups = [groups] * rows if isinstance(groups, (str, int)) else groups
    if _names_in(groups):
        named = {group: _NAMED + zlib.crc32(str(group).encode()) for group in groups}
        if names is not None:
            names |= {str(number): str(group) for group, number in named.items()}
        groups = [named[group] for group in groups]
    groups = torch.as_tensor(groups)
    if groups.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"group_fn must give one group for each of {rows} rows, not shape {list(groups.shape)}.")
    return to_device(groups.flatten().long(), device)


class GroupCalibration(Storable, record="group_calibration"):
    """Each group's own calibration scores.

    A group with too few to ever flag a row, or with none, has a row flagged if it scores above all that the group has
    and the rows of all groups together would flag it. Its n rows then keep its false alarms under 1 / (n + 1).
    """

    def __init__(self, groups: Tensor, fused: Tensor, names: dict[str, str] | None) -> None:
        """`names` is None where the groups are the predicted classes."""
        super().__init__()
        self.ids, places, self.counts = groups.unique(return_inverse=True, return_counts=True)
        self.names = {number: name for number, name in (names or {}).items() if int(number) in self.ids}
        self.by_class = names is None
        self.fused = fused.sort().values
        self.ends = self.counts.cumsum(0)
        # One ascending list for all groups: a score's rank among all, after the place of its group.
        self.keys = (places * (len(fused) + 1) + count_below(self.fused, fused)).sort().values

    def forward(self, groups: Tensor, fused: Tensor, pooled_p_values: Tensor, rate: float) -> Tensor:
        places = count_below(self.ids, groups).clamp_max(self.ids.shape[0] - 1)
        known = self.ids[places] == groups
        below = count_below(self.keys, places * (self.fused.shape[0] + 1) + count_below(self.fused, fused))
        above, size = (self.ends[places] - below) * known, self.counts[places] * known
        p_values = (above + 1).float() / (size + 1).float()
        beyond = (above == 0) & ((p_values > rate) | (fused == torch.inf))
        return p_values.minimum(pooled_p_values).where(beyond, p_values)

    def check(self, groups: Any) -> None:
        """Fail if groups are numbered that were named, or the reverse, and warn of names that calibration never saw."""
        names = _names_in(groups)
        if bool(names) != bool(self.names):
            raise ValueError(
                f"The scorer was calibrated with groups such as {next(iter(self.sizes()))!r}. Give each row's group in "
                f"the same form, as a {'string' if self.names else 'whole number'}."
            )
        if unknown := sorted(names.difference(self.names.values())):
            warnings.warn(
                f"The scorer was not calibrated on the group {unknown[0]!r}, so its rows get the threshold of all "
                f"groups together. It knows {sorted(self.names.values())[:12]}.",
                stacklevel=2,
            )

    def sizes(self) -> dict[str, int]:
        """Return the number of calibration rows by the name of each group."""
        return {self.name_of(group): size for group, size in zip(self.ids.tolist(), self.counts.tolist(), strict=True)}

    def name_of(self, group: int) -> str:
        return self.names.get(str(group), str(group))


def flag_counts(groups: Tensor, flags: Tensor) -> dict[int, tuple[int, int]]:
    """Return how many rows of each group or class are flagged, and how many it has. Negative ones are none."""
    found, places, sizes = groups.unique(return_inverse=True, return_counts=True)
    flagged = torch.zeros_like(sizes).index_add_(0, places, flags.long())
    return {
        group: (count, size) for group, count, size in torch.stack([found, flagged, sizes], 1).tolist() if group >= 0
    }


def far_off(counts: Mapping[int, tuple[int, int]], rate: float) -> str | None:
    """Point out the classes that are flagged at over three times the rate, beyond what chance would do to any."""
    found = []
    for label, (flagged, size) in sorted(counts.items(), key=lambda pair: -pair[1][0] / pair[1][1]):
        share = min(flagged / size, 1 - 1e-9)
        if share > 3 * rate:
            surprise = share * math.log(share / rate) + (1 - share) * math.log((1 - share) / (1 - rate))
            if size * surprise > math.log(100 * len(counts)):  # Chernoff's bound
                found.append(f"class {label} ({flagged / size:.0%} of {size} rows)")
    if not found:
        return None
    listed = ", ".join(found[:3]) + (f" and {len(found) - 3} more" if len(found) > 3 else "")
    return f"flagged far more often than {100 * rate:g}%: {listed}. group_fn='class' holds the rate within each class"

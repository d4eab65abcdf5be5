"""The stored format: a scorer with all that it takes to use it again."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..base.records import from_record, to_record
from ..base.transfers import to_host
from ..capture.plan import Plan
from ..scoring.conditions import Conditions
from ..scoring.fitted import FittedScorer
from . import format_1
from .fingerprint import Fingerprint, checksum

FORMAT = 2


@dataclass(eq=False)
class StoredScorer:
    """What to capture, from which weights, under which settings and conditions, and how to score it."""

    scorer: FittedScorer
    plan: Plan
    fingerprint: Fingerprint
    settings: dict[str, Any]
    conditions: Conditions = field(default_factory=Conditions)
    notes: list[str] = field(default_factory=list)  # which rows were used, for the summary
    fitted_on: Any = None  # not stored: what tells the rows that it was fitted on, should it be calibrated again

    def explains(self, wanted: bool | None) -> bool:
        return bool(self.settings.get("explain") if wanted is None else wanted)

    def state(self) -> dict[str, Any]:
        """Return the stored form: an int, two strings and a flat dict of CPU tensors."""
        parts = {name: asdict(getattr(self, name)) for name in ("plan", "fingerprint", "conditions")}
        header = json.dumps(parts | {"scorer": to_record(self.scorer), "settings": self.settings, "notes": self.notes})
        tensors = {name: _compact(tensor) for name, tensor in to_host(dict(self.scorer.state_dict())).items()}
        return {"format": FORMAT, "header": header, "tensors": tensors, "digest": _digest(header, tensors)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "StoredScorer":
        if isinstance(found := state.get("format"), int) and found > FORMAT:
            raise ValueError(
                f"The stored scorer has format {found}, and this version reads up to {FORMAT}. Upgrade lightning_ood."
            )
        whole = found in (1, FORMAT) and isinstance(state.get("header"), str)
        whole = whole and isinstance(state.get("tensors"), Mapping)
        if not whole or state.get("digest") != _digest(state["header"], state["tensors"]):
            raise ValueError("The stored scorer is damaged or cut short. Fit it again with monitor.fit(…).")
        header, tensors = json.loads(state["header"]), state["tensors"]
        if found == 1:
            header = format_1.migrated_header(header, tensors)
        return cls(
            from_record(header["scorer"], tensors),
            Plan.from_dict(header["plan"]),
            Fingerprint(**header["fingerprint"]),
            header["settings"],
            Conditions(**header["conditions"]),
            header["notes"],
        )


def _compact(tensor: Tensor) -> Tensor:
    """Halve a tensor whose values were rounded to float16 when it was fitted."""
    halved = tensor.half() if tensor.is_floating_point() else tensor
    return halved if torch.equal(halved.to(tensor.dtype), tensor) else tensor


def _digest(header: str, tensors: Mapping[str, Any]) -> str:
    sums = {name: checksum(tensor) if isinstance(tensor, Tensor) else None for name, tensor in tensors.items()}
    return hashlib.sha256((header + json.dumps(sums, sort_keys=True)).encode()).hexdigest()

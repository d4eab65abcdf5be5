"""What the user asked of a fit."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..base.records import default_parameters, to_record
from ..capture.layers import as_layers
from ..capture.plan import Functions
from ..detectors import Detector
from ..detectors.base import resolve


@dataclass
class Settings:
    detectors: Sequence[Detector] | None
    functions: Functions
    max_fit_samples: int | Literal["all"] | None = None
    explain: bool | None = None
    glance: int | None = None  # the most rows of each kind for a scorer that is only measured, and not kept

    @classmethod
    def checked(
        cls, detectors: Any, layers: Any, max_fit_samples: Any, explain: bool | None, **functions: Any
    ) -> "Settings":
        if max_fit_samples not in (None, "all") and not (isinstance(max_fit_samples, int) and max_fit_samples > 1):
            raise ValueError(f"max_fit_samples is a number of rows, at least 2, or 'all', not {max_fit_samples!r}.")
        if not ((group_fn := functions["group_fn"]) in (None, "class") or callable(group_fn)):
            raise ValueError(f"group_fn is 'class' or a function of the batch, not {group_fn!r}.")
        resolved = None if detectors is None else resolve(detectors)
        layers = None if layers is None else as_layers(layers)
        return cls(resolved, Functions(layers=layers, **functions), max_fit_samples, explain)

    def stored(self) -> dict[str, Any]:
        """Return those that decide the flags. None is no wish, which any stored scorer meets."""
        layers, group_fn = self.functions.layers, self.functions.group_fn
        detectors = [{"name": one.name, "parameters": to_record(one)["parameters"]} for one in self.detectors or ()]
        settings = {
            "layers": layers and {name: "function" if callable(one) else one for name, one in layers.items()},
            "detectors": detectors or None,
            "group_fn": "function" if callable(group_fn) else group_fn,
            "explain": self.explain or None,
        }
        return json.loads(json.dumps(settings))

    def objection(self, stored: Mapping[str, Any]) -> str | None:
        """Say which wish a stored scorer does not meet, or return None."""
        for name, wanted in self.stored().items():
            found = stored.get(name)
            if name == "detectors" and wanted and found and len(wanted) == len(found):
                found = list(map(_with_newer_options, found, wanted, self.detectors or ()))
            if wanted is not None and wanted != found:
                return f"the scorer was fitted with {name}={stored.get(name)}, not those of this monitor"
        return None


def _with_newer_options(found: dict[str, Any], wanted: dict[str, Any], detector: Detector) -> dict[str, Any]:
    """An option that a detector has gained since the scorer was stored counts as having had its default."""
    defaults = json.loads(json.dumps(default_parameters(type(detector))))
    known = found["parameters"] if found["parameters"] is not None else wanted["parameters"]
    newer = {name: defaults.get(name, value) for name, value in wanted["parameters"].items() if name not in known}
    return {"name": found["name"], "parameters": known | newer}

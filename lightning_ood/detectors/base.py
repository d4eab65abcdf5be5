"""What a detector is, and how names become detectors."""

import copy
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from torch import Tensor

from ..base.names import unknown_name
from ..base.records import USER, Storable, is_proxy, to_record
from ..statistics import LayerStatistics, Need

LOGITS_LAYER = "output"
LAYOUT = ":layout"  # ends the name of a second view of a feature map: where it is active
RERUNS = Need.DROPOUT | Need.GRADIENT


def is_stage(layer: str) -> bool:
    return layer != LOGITS_LAYER and not layer.endswith(LAYOUT)


class Model(Protocol):
    """The model, on the batch being scored, for the detectors that must run it again."""

    def with_dropout(self, seed: int) -> Tensor:
        """Return the logits with dropout on."""

    def perturbed(self, layer: str, objective: Callable[[Tensor], Tensor], epsilon: float) -> Tensor:
        """Return the layer's embedding after a signed step of the input down the objective's gradient."""


class Detector(Storable):
    """Scores the rows of one layer; higher means more out of distribution.

    A subclass declares its `needs`, assigns tensors in `fit` and scores in `forward`. The tensors and plain values
    that it keeps as attributes are stored with the scorer. Its name is the class's in snake case unless it sets one.
    """

    name: str
    needs: Need = Need.MOMENTS
    keeps_rows: ClassVar[bool] = False  # then it scores the very rows it was fitted on far lower than new ones
    grid: ClassVar[Mapping[str, Sequence[float]]] = {}  # what an auxiliary OOD set may choose from
    by_name: ClassVar[dict[str, type["Detector"]]] = {}

    def __init_subclass__(cls, abstract: bool = False, listed: bool = True) -> None:
        if is_proxy(cls):
            return
        cls.name = vars(cls).get("name") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        super().__init_subclass__(record=None if abstract else f"detector/{cls.name}")
        if listed and not abstract and Detector.by_name.get(cls.name, cls).record_type in (USER, cls.record_type):
            Detector.by_name[cls.name] = cls

    def fit(self, statistics: LayerStatistics) -> None:
        """Build the tensors that `forward` uses."""

    def forward(self, z: Tensor) -> Tensor:
        """Map float32 rows (n, p) to scores (n,)."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, z).")

    def observe(self, model: Model, layer: str) -> Tensor:
        """Return the rows to score, for a detector that needs `DROPOUT` or `GRADIENT`."""
        raise NotImplementedError

    def named(self, name: str) -> "Detector":
        """Set the name under which scores are logged, to run one method with two settings."""
        self.name = name
        return self

    def open_settings(self) -> list[str]:
        """Name the hyper-parameters that the user left to be chosen."""
        return [setting for setting in self.grid if getattr(self, setting) is None]

    def candidates(self) -> list["Detector"]:
        """Return an unfitted copy for each combination of the open hyper-parameters."""
        settings = self.open_settings()
        if not settings:
            return []
        candidates = []
        for values in itertools.product(*(self.grid[setting] for setting in settings)):
            candidates.append(copy.deepcopy(self))
            vars(candidates[-1]).update(zip(settings, values, strict=True))
        return candidates

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in to_record(self)["parameters"].items())


def resolve(detectors: Any) -> list[Detector]:
    """Turn one or more names and instances into unfitted detectors of our own."""
    resolved: list[Detector] = []
    for detector in [detectors] if isinstance(detectors, str | Detector) else detectors:
        if isinstance(detector, str):
            if detector not in Detector.by_name:
                raise unknown_name("detector", detector, sorted(Detector.by_name))
            detector = Detector.by_name[detector]()
        if not isinstance(detector, Detector):
            raise TypeError(f"detectors takes names and Detector instances such as DIME(rank=64), not {detector!r}.")
        if any(detector.name == other.name for other in resolved):
            raise ValueError(f"Two detectors are named {detector.name!r}. Rename one with .named('…').")
        to_record(detector)  # what cannot be stored must fail now, not after training
        resolved.append(copy.deepcopy(detector))
    if not resolved:
        raise ValueError("detectors is empty. Name at least one, or leave it out for the default set.")
    return resolved


def check_positive(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be above 0, not {value!r}.")

"""What was inferred about a model and its batches, as plain values that are stored with the scorer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import nn

from .batches import Path, describe_path

Side = Literal["input", "output"]
WRAPPED = ("_orig_mod", "_forward_module", "_original_module")  # what torch.compile and Fabric add to names


class Functions(NamedTuple):
    """The user's functions. They cannot be stored, so a plan only notes which of them it relies on."""

    forward_fn: Callable | None = None
    label_fn: Callable | Literal[False] | None = None
    mask_fn: Callable | None = None
    layers: Mapping[str, str | Callable | None] | None = None
    group_fn: Callable | Literal["class"] | None = None


@dataclass
class Tap:
    """One watched layer."""

    name: str
    module: str
    side: Side
    pooling: str
    shape: list[int]  # as first seen
    batch_axis: int = 0
    channel_axis: int = 1
    masked: bool = False
    width: int = 0
    call: int = 0  # which of the module's calls in a step
    repeats: bool = False  # whether the fitted step calls the module again after that
    mask_call: int = 0  # which call of the mask's module gives its mask
    constants: dict[str, Any] = field(default_factory=dict)  # of its pooling
    parts: int = 0  # not 0 if each sample has several rows, such as frames; negative if those are next to each other


@dataclass
class MaskSource:
    """Where the padding mask is read. Reading it at a module lets it be found however the model is called."""

    kind: Literal["function", "batch", "argument", "lengths", "packed", "padding_idx", "value"]
    module: str | None = None
    path: Path = field(default_factory=list)  # into the batch; for an argument, its position and name
    inverted: bool = False
    value: float = 0  # what the input is padded with
    axis: int = 1  # of the input's positions

    def __str__(self) -> str:
        if self.kind in ("function", "batch"):
            return "mask_fn" if self.kind == "function" else describe_path(self.path)
        kinds = {"packed": "the packed sequence", "padding_idx": "padding_idx", "value": f"{self.value:g} in the input"}
        what = kinds.get(self.kind) or self.path[1]
        return f"{what} of {self.module or 'the module'}"


@dataclass
class LabelSource:
    """Where the classes are read: at a path into the batch, or else by `label_fn`."""

    path: Path | None
    per_position: bool
    count: int  # the head's width, or 0
    ignored: int = -100
    bounded: bool = False  # labels from `count` on are no classes
    binary: bool = False  # they are 0 or 1, or shares, for a head of one logit
    one_hot: bool = False  # a map has a channel for each class

    def __str__(self) -> str:
        return "label_fn" if self.path is None else describe_path(self.path)


@dataclass
class Field:
    """One top-level part of a batch. One that the watched layers do not depend on may be made up if it is absent."""

    key: int | str
    optional: bool
    dtype: str | None = None
    shared_axes: int = 0  # how many leading axes it shares with the batch's first tensor
    shape: list[int] = field(default_factory=list)  # the axes after those


@dataclass
class Plan:
    taps: list[Tap]
    step: str  # the method that the extra passes call
    mask: MaskSource | None = None
    labels: LabelSource | None = None
    head: str | None = None  # the linear module that gives the logits
    head_layer: str | None = None  # the tap that holds what enters it
    entry: str | None = None  # the first module with parameters
    checks_input: bool = False  # whether what enters it has one unpadded row per sample, to be checked for NaN
    dropouts: list[str] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    container: Literal["mapping", "sequence", "tensor", "other"] = "other"
    time_major: bool = False
    views: int = 1  # of each sample, stacked into the batch's rows; negative if a sample's are next to each other
    unrelated: list[str] = field(default_factory=list)  # the model's children that no watched layer depends on
    attribution: str | None = None  # the tap that only explanations read
    multi_label: bool = False  # each logit is a yes or no of its own

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Plan":
        nested = {
            "taps": [Tap(**tap) for tap in stored["taps"]],
            "mask": stored["mask"] and MaskSource(**stored["mask"]),
            "labels": stored["labels"] and LabelSource(**stored["labels"]),
            "fields": [Field(**part) for part in stored["fields"]],
        }
        return cls(**{**stored, **nested})


def plain_name(name: str) -> str:
    """Return a module's or parameter's name as it is without wrappers."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    return {plain_name(name): module for name, module in model.named_modules()}

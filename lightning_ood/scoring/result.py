"""What a scorer or a guard returns."""

from collections import UserDict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import _register_namedtuple


class OODResult(NamedTuple):
    """The flags of a batch of B rows. A field that does not apply to the model is None.

    Attributes:
        score: The fused score, (B,). Higher is more out of distribution.
        p_value: The share of calibration rows that score at least as high, (B,).
        is_ood: Whether the p-value is at most the false-alarm rate, (B,).
        scores: The single scores by `"layer/detector"`, each (B,).
        token_p_value: For a model with a label per token, (B, T). Padding has 1.
        token_is_ood: The flags of the tokens, (B, T).
        token_mask: True at the real tokens, (B, T).
        pixel_score: For a model with a label per pixel, at the size of its logits: (B, H, W) or (B, D, H, W).
        pixel_p_value: The p-values of the pixels.
        pixel_is_ood: The flags of the pixels.
        ood_reason: With `explain=True`, a few words for each flagged row, and `""` for the others.
        ood_attribution: With `explain=True`, how unusual each column, token or pixel of the input is.
    """

    score: Tensor
    p_value: Tensor
    is_ood: Tensor
    scores: Mapping[str, Tensor]
    token_p_value: Tensor | None = None
    token_is_ood: Tensor | None = None
    token_mask: Tensor | None = None
    pixel_score: Tensor | None = None
    pixel_p_value: Tensor | None = None
    pixel_is_ood: Tensor | None = None
    ood_reason: list[str] | None = None
    ood_attribution: Tensor | None = None


# torch.export.save writes a named tuple only under a registered name.
_register_namedtuple(OODResult, serialized_type_name="lightning_ood.OODResult")


def named_outputs(result: OODResult, name: str = "ood") -> dict[str, Any]:
    """Return the flags under the keys that they have in predict outputs and in ONNX."""
    outputs: dict[str, Any] = {
        f"{name}_score": result.score,
        f"{name}_p_value": result.p_value,
        f"is_{name}": result.is_ood,
    }
    for field, value in zip(result._fields[4:], result[4:], strict=True):
        if value is not None and field != "token_mask":
            outputs[field if name == "ood" else f"{name}_{field.removeprefix('ood_')}"] = value
    return outputs


class LazyScores(UserDict):
    """Single scores that are computed when they are first read. Flags need only those that are fused."""

    def __init__(self, scores: Callable[[], dict[str, Tensor]] | Mapping[str, Tensor]) -> None:
        self._compute = scores if callable(scores) else lambda: dict(scores)

    @cached_property
    def data(self) -> dict[str, Tensor]:  # type: ignore[override]
        return self._compute()

    def copy(self) -> Any:
        return dict(self.data)

    __copy__ = copy

    def __reduce__(self) -> tuple:
        return dict, (self.data,)

"""Calibrated out-of-distribution flags and metrics for PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .drift import DriftAlarm
from .guard import OODGuard
from .scorer import OODScorer
from .scoring.result import OODResult

if TYPE_CHECKING:
    from .callback import OODMonitorCallback
    from .metrics import OODMetrics

__version__ = "0.2.0"
__all__ = ["DriftAlarm", "OODGuard", "OODMetrics", "OODMonitorCallback", "OODResult", "OODScorer"]

# Serving must not pay for importing Lightning.
_LAZY = {"OODMonitorCallback": ".callback", "OODMetrics": ".metrics"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

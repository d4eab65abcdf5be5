"""Keep our matrix products in true float32, whatever the model around them runs in."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_BACKENDS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
_lock = threading.Lock()
_entered: list[list[str]] = []  # the setting is global, so the last thread to leave restores what the first one found


@contextmanager
def _without_tf32() -> Iterator[None]:
    with _lock:
        _entered.append([backend.fp32_precision for backend in _BACKENDS])
        for backend, found in zip(_BACKENDS, _entered[-1], strict=True):
            if found not in ("none", "ieee"):
                backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _lock:
            for backend, found in zip(_BACKENDS, _entered.pop(), strict=True):
                if found not in ("none", "ieee"):
                    backend.fp32_precision = found


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TF32, whose three decimal digits do not survive whitening."""
    if torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False), full_precision(device):
            yield
    elif torch.compiler.is_compiling():
        yield
    else:
        with _without_tf32():
            yield

"""Keep our matrix products in true float32, whatever the model around them runs in."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_BACKENDS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
_EXACT = ("none", "ieee")


class _WithoutTF32:
    """The setting is global, so the last thread to leave restores what the first one found."""

    def __init__(self) -> None:
        self.lock, self.inside = threading.Lock(), 0
        self.reduced: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        with self.lock:
            self.inside += 1
            for backend in _BACKENDS:
                if (found := backend.fp32_precision) not in _EXACT:
                    self.reduced.append((backend, found))
                    backend.fp32_precision = "ieee"

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.inside -= 1
            while self.reduced and not self.inside:
                backend, found = self.reduced.pop(0)
                backend.fp32_precision = found


_without_tf32 = _WithoutTF32()


@contextmanager
def _without_autocast(device: torch.device) -> Iterator[None]:
    with torch.autocast(device.type, enabled=False), full_precision(device):
        yield


def full_precision(device: torch.device) -> AbstractContextManager:
    """Switch off autocast and TF32, whose three decimal digits do not survive whitening."""
    if torch.is_autocast_enabled(device.type):
        return _without_autocast(device)
    return nullcontext() if torch.compiler.is_compiling() else _without_tf32

"""Keep our matrix products in true float32, whatever the model around them runs in."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

_BACKENDS = (torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None))


def _switch_off(undo: list[Callable]) -> None:
    if not hasattr(torch.backends, "fp32_precision"):  # before torch 2.9 there is one setting, and it inherits nothing
        undo.append(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
        torch.set_float32_matmul_precision("highest")
        return
    backend: Any
    for backend in _BACKENDS:
        if (found := backend.fp32_precision) not in ("none", "ieee"):
            backend.fp32_precision = "none"  # what it reads now is inherited, and writing that back would pin it
            own = "none" if backend.fp32_precision == found else found
            undo.append(partial(setattr, backend, "fp32_precision", own))
            backend.fp32_precision = "ieee"


class _WithoutTF32:
    """The setting is global, so the last thread to leave restores what the first one found."""

    def __init__(self) -> None:
        self.lock, self.inside = threading.Lock(), 0
        self.undo: list[Callable] = []

    def __enter__(self) -> None:
        with self.lock:
            self.inside += 1
            if self.inside == 1:
                _switch_off(self.undo)

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.inside -= 1
            while self.undo and not self.inside:
                self.undo.pop()()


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


@contextmanager
def learning(device: torch.device) -> Iterator[None]:
    """Tensors made in inference mode could neither be updated later nor carry deep_mahalanobis's gradient."""
    with torch.inference_mode(False), torch.no_grad(), full_precision(device):
        yield


def is_exporting() -> bool:
    """Whether a graph without breaks is being made. Before torch 2.7, any compilation may be one."""
    return getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)()

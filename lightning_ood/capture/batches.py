"""Reading batches of any shape: tensors, sequences, mappings, dataclasses, packed sequences and objects."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Path = list[int | str]


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes, PackedSequence))


def parts(value: Any) -> list[tuple[Any, Any]]:
    """Return the keys and items of a container, and nothing for anything else."""
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if is_sequence(value):
        return list(enumerate(value))
    # An object that can be moved to a device, such as a batch of graphs, holds tensors.
    movable = hasattr(type(value), "to") and not isinstance(value, (Tensor, PackedSequence, nn.Module))
    return list(getattr(value, "__dict__", {}).items()) if movable else []


def leaves(value: Any) -> Iterator[tuple[Path, Tensor | PackedSequence]]:
    if isinstance(value, (Tensor, PackedSequence)):
        yield [], value
        return
    for key, item in parts(value):
        for path, leaf in leaves(item):
            yield [key, *path], leaf


def tensors_of(value: Any) -> list[Tensor]:
    return [leaf.data if isinstance(leaf, PackedSequence) else leaf for _, leaf in leaves(value)]


def find(value: Any, path: Path) -> Any:
    """Return what lies at the path, or None."""
    for key in path:
        value = dict(parts(value)).get(key)
    return value


def describe_path(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path if not str(key).startswith("_"))


def main_tensor(value: Any) -> Tensor | PackedSequence | None:
    """Return the activation in what a module takes or gives: its first tensor, or `last_hidden_state`."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Mapping) and "last_hidden_state" in value:
        return value["last_hidden_state"]
    return next((leaf for _, leaf in leaves(value) if isinstance(leaf, PackedSequence) or leaf.ndim), None)


def sizes(batch: Any, time_major: bool = False) -> list[int]:
    """Return each length in the batch that may be its number of samples, the likeliest first."""
    if isinstance(batch, Tensor) and batch.ndim > 1:
        return [batch.shape[int(time_major)]]
    found = [
        int(leaf.batch_sizes[0]) if isinstance(leaf, PackedSequence) else leaf.shape[int(time_major and leaf.ndim > 1)]
        for _, leaf in leaves(batch)
        if isinstance(leaf, PackedSequence) or leaf.ndim
    ]
    if is_sequence(batch) and batch and isinstance(batch[0], str):
        found.append(len(batch))
    return found + [len(item) for _, item in parts(batch) if is_sequence(item)]


def replaced(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Copy a batch, with each of its tensors changed."""
    return copy.deepcopy(batch, {id(tensor): change(tensor) for tensor in tensors_of(batch)})


def cloned(batch: Any) -> Any:
    """Copy a batch, so that a step which edits it in place can run again."""
    return replaced(batch, lambda tensor: tensor.detach().clone())

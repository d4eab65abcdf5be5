"""Checking the user's loaders, and copying them so that reading leaves them as they were."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader

from ..capture.batches import leaves


def sized_len(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def flattened(loaders: Any) -> list[Any]:
    """Return the single loaders in a loader, or in a list, dict or `CombinedLoader` of them."""
    if hasattr(loaders, "flattened"):
        return loaders.flattened
    members = list(loaders.values()) if isinstance(loaders, dict) else loaders
    if isinstance(members, list | tuple) and members and not any(True for _ in leaves(members)):
        return [loader for member in members for loader in flattened(member)]
    return [getattr(loaders, "_dataloader", loaders)]  # inside Fabric's wrapper; or a plain list of batches


def check_loader(loader: Any, argument: str) -> None:
    for one in flattened(loader):
        if isinstance(one, Iterator):
            raise TypeError(f"{argument} is an iterator, which is used up after one pass. Give a DataLoader or a list.")
        if (
            isinstance(one, Tensor | str)
            or not isinstance(one, Iterable)
            or (isinstance(one, data.Dataset) and not isinstance(one, data.IterableDataset))
        ):
            raise TypeError(
                f"{argument} must be a DataLoader or another iterable of batches, not {type(one).__name__}."
            )
        if sized_len(one) == 0 and not (isinstance(one, DataLoader) and one.drop_last and sized_len(one.dataset)):
            raise ValueError(f"{argument} is empty. Give it some rows, or leave it out.")


def has_indices(loader: Any) -> bool:
    """A list or a Hugging Face data set is no `Dataset`, and has them too."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, data.IterableDataset)


def copied_sampler(sampler: Any, dataset: Any) -> Any:
    """Copy a sampler with its random state, but not the data set that it refers to."""
    return copy.deepcopy(sampler, {id(dataset): dataset})


def private(loader: Any, **changes: Any) -> Any:
    """Copy a DataLoader without its live workers and random state, which iterating would disturb."""
    if not isinstance(loader, DataLoader):
        return loader
    copied = copy.copy(loader)
    if "batch_sampler" not in changes and has_indices(loader):
        samplers = loader.sampler, loader.batch_sampler
        changes["sampler"], changes["batch_sampler"] = copied_sampler(samplers, loader.dataset)
    vars(copied).update(_iterator=None, persistent_workers=False, generator=None, **changes)
    return copied


def user_sampler(loader: DataLoader) -> Any:
    """Return the sampler of single rows, out of the wrapper that Lightning shards it with."""
    sampler = loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def base_dataset(dataset: Any) -> Any:
    while isinstance(dataset, data.Subset):
        dataset = dataset.dataset
    return dataset


def with_transforms_of(loader: Any, other: Any) -> Any:
    """Return a loader of the same rows with the other's functions: its data set's transforms, and its collation.

    Returns None if they have no function that differs.
    """
    if not (has_indices(loader) and has_indices(other)):
        return None
    dataset = _with_functions_of(loader.dataset, other.dataset)
    if dataset is loader.dataset and loader.collate_fn is other.collate_fn:
        return None
    samplers = {"sampler": loader.sampler, "batch_sampler": loader.batch_sampler}
    return private(loader, dataset=dataset, collate_fn=other.collate_fn, **samplers)


def _with_functions_of(dataset: Any, other: Any) -> Any:
    if isinstance(dataset, data.Subset):
        changes = {"dataset": _with_functions_of(dataset.dataset, other)}
    elif isinstance(dataset, data.ConcatDataset) and not isinstance(other, data.ConcatDataset):
        changes = {"datasets": [_with_functions_of(part, other) for part in dataset.datasets]}
    elif type(dataset) is type(other := base_dataset(other)):
        changes = {}
        for name, theirs in getattr(other, "__dict__", {}).items():
            own = vars(dataset).get(name)
            if isinstance(own, data.Dataset):
                changes[name] = _with_functions_of(own, theirs)
            # A bound method would read the other's rows.
            elif (callable(own) or callable(theirs)) and not hasattr(theirs, "__self__"):
                changes[name] = theirs
    else:
        return dataset
    if all(vars(dataset).get(name) is value for name, value in changes.items()):
        return dataset
    changed = copy.copy(dataset)
    vars(changed).update(changes)
    return changed

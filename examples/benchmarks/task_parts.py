"""What a benchmark task is, and the parts that tasks of every modality are built from."""

from collections.abc import Sequence
from dataclasses import dataclass

import lightning as L
import torch
from sources import OOD_ROWS
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

BATCH_SIZE = 256


@dataclass
class Task:
    """Every loader gives (inputs, targets) in a fixed order. The targets of an OOD loader mean nothing."""

    name: str
    module: L.LightningModule
    train: DataLoader
    validation: DataLoader
    test: DataLoader
    ood: dict[str, DataLoader]
    new_classes: tuple[str, ...] = ()  # the keys of `ood` that look like the training rows, but are of other classes


def tensor_task(
    module: L.LightningModule, splits: Sequence[tuple], new_classes: dict[str, Tensor], others: dict[str, Tensor]
) -> Task:
    """Make a task, which `load_task` names, of three (inputs, targets) splits and the inputs of its OOD sets."""

    def loader(inputs: Tensor, targets: Tensor) -> DataLoader:
        return DataLoader(TensorDataset(inputs, targets), batch_size=BATCH_SIZE)

    def ood_loader(inputs: Tensor) -> DataLoader:
        targets = splits[0][1]
        return loader(inputs, targets.new_zeros(len(inputs), *targets.shape[1:]))

    loaders = {key: ood_loader(inputs[:OOD_ROWS]) for key, inputs in (new_classes | others).items()}
    return Task("", module, *(loader(*split) for split in splits), ood=loaders, new_classes=tuple(new_classes))


def random_split(rows: int) -> tuple[Tensor, ...]:
    """Train, validation and test indices: a fifth is for testing, and a fifth of the rest for validation."""
    return torch.randperm(rows).tensor_split([int(0.64 * rows), int(0.8 * rows)])


def known_rows(inputs: Tensor, labels: Tensor, known: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inputs of the `known` classes, their labels renumbered in ascending order, and the other inputs."""
    classes = torch.tensor(sorted(known))
    kept = torch.isin(labels, classes)
    return inputs[kept], torch.searchsorted(classes, labels[kept]), inputs[~kept]

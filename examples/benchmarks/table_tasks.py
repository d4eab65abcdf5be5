"""The benchmark tasks on tables."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from backbones import MLP, Classifier, MultiLabel, Regressor, Supervised, WineMLP
from sources import Sources
from task_parts import Task, known_rows, random_split, tensor_task
from torch import Tensor

Example = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # from rows and their letters to inputs and targets


def letters_task(sources: Sources) -> Task:
    return _letters(sources, Classifier(MLP(16, [256, 128, 64], 20)), range(20))


def letters_late_task(sources: Sources) -> Task:
    return _letters(sources, Classifier(MLP(16, [128, 128], 18, batch_norm=True)), range(8, 26))


def letters_few_task(sources: Sources) -> Task:
    return _letters(sources, Classifier(MLP(16, [64, 64, 64, 32], 6)), range(1, 22, 4))


def letters_vowels_task(sources: Sources) -> Task:
    """Two classes, vowels and consonants, among A to P."""
    module, vowels = Classifier(MLP(16, [96, 96, 96], 2)), torch.tensor([0, 4, 8, 14])
    return _letters(sources, module, range(16), lambda rows, labels: (rows, torch.isin(labels, vowels).long()))


def letters_wide_task(sources: Sources) -> Task:
    return _letters(sources, Classifier(MLP(16, [512, 512], 13)), range(1, 26, 2))


def letters_binary_task(sources: Sources) -> Task:
    """One logit: is the letter at an odd place among the known ones?"""
    module = MultiLabel(MLP(16, [128, 64], 1))
    return _letters(sources, module, range(4, 20), lambda rows, labels: (rows, (labels[:, None] % 2).float()))


def letters_multilabel_task(sources: Sources) -> Task:
    """Five logits: the binary digits of the letter's place among the known ones."""
    module, bits = MultiLabel(MLP(16, [256, 128], 5)), torch.arange(5)
    return _letters(sources, module, range(6, 26), lambda rows, labels: (rows, (labels[:, None] >> bits & 1).float()))


def letters_regression_task(sources: Sources) -> Task:
    """Predict the last two columns from the others."""
    module = Regressor(MLP(14, [128, 128, 64], 2))
    return _letters(sources, module, range(0, 26, 2), lambda rows, _: (rows[:, :14], rows[:, 14:]))


def regression_task(sources: Sources) -> Task:
    return _wine(sources, Regressor(WineMLP()), lambda quality: quality)


def red_wine_task(sources: Sources) -> Task:
    """Few rows: under 900 to fit on."""
    return _wine(sources, Regressor(MLP(11, [128, 64, 32], 1)), lambda quality: quality, "red", "white")


def wine_grades_task(sources: Sources) -> Task:
    """Three grades that overlap, so the logits are weak: quality below 6, of 6, and above."""
    edges = torch.tensor([-0.4, 0.7])  # in standard deviations
    return _wine(sources, Classifier(MLP(11, [64, 64], 3)), lambda quality: torch.bucketize(quality, edges)[:, 0])


def _letters(sources: Sources, module: Supervised, known: Sequence[int], example: Example = lambda *pair: pair) -> Task:
    table = torch.from_numpy(np.unique(sources.letters(), axis=0))
    table = table[torch.randperm(len(table))]
    rows, labels, new = known_rows(table[:, 1:].float(), table[:, 0], known)
    fitting = int(0.6 * len(rows))
    size = min(2000, (len(rows) - fitting) // 2)
    mean, std = rows[:fitting].mean(0), rows[:fitting].std(0)
    parts = slice(fitting), slice(fitting, fitting + size), slice(fitting + size, fitting + 2 * size)
    splits = [example((rows[part] - mean) / std, labels[part]) for part in parts]
    test, new = splits[2][0], example((new - mean) / std, labels)[0]
    raised = test + 3 * torch.eye(test.shape[1])[torch.randint(test.shape[1], (len(test),))]
    return tensor_task(module, splits, {"new_letters": new}, {"shuffled": _shuffled(test), "raised": raised})


def _wine(
    sources: Sources, module: Supervised, target: Callable[[Tensor], Tensor], known: str = "white", other: str = "red"
) -> Task:
    wines = torch.from_numpy(np.unique(sources.wine(known), axis=0))
    train, validation, test = (wines[rows] for rows in random_split(len(wines)))
    mean, std = train.mean(0), train.std(0)
    *splits, (other_wines, _) = (
        ((rows - mean) / std).split([11, 1], dim=1)
        for rows in (train, validation, test, torch.from_numpy(sources.wine(other)))
    )
    inputs = splits[2][0]
    others = {other: other_wines, "shuffled": _shuffled(inputs), "doubled": 2 * inputs}
    return tensor_task(module, [(rows, target(quality)) for rows, quality in splits], {}, others)


def _shuffled(rows: Tensor) -> Tensor:
    """Shuffle each column on its own."""
    return rows.gather(0, torch.rand(rows.shape).argsort(0))

"""The four benchmark tasks: a trained model, its data, and the OOD sets that it is measured against."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from backbones import IGNORED_LABEL, PADDING, BiLSTMTagger, Classifier, FashionCNN, Regressor, ResNet8, WineMLP
from sources import OOD_ROWS, Images, Sentence, Sources
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

DEFAULT_CACHE = Path.home() / ".cache" / "lightning_ood"
BATCH_SIZE = 256
GARMENTS = [0, 1, 2, 3, 4, 6, 8]
SHOES = [5, 7, 9]
UNKNOWN_WORD = 1


@dataclass
class Task:
    """Every loader gives (inputs, targets) in a fixed order. The targets of an OOD loader mean nothing."""

    name: str
    module: L.LightningModule
    train: DataLoader
    validation: DataLoader
    test: DataLoader
    ood: dict[str, DataLoader]


def fashion_task(sources: Sources) -> Task:
    def garments(images: np.ndarray, labels: np.ndarray) -> Images:
        kept = np.isin(labels, GARMENTS)
        return images[kept], np.searchsorted(GARMENTS, labels[kept])

    images, labels = sources.fashion_mnist(train=False)
    train, held_out = garments(*sources.fashion_mnist(train=True)), garments(images, labels)
    splits = [
        (_scaled(pixels[rows]), torch.from_numpy(classes[rows]))
        for (pixels, classes), rows in [(train, slice(10_000)), (held_out, slice(2000)), (held_out, slice(2000, 5000))]
    ]
    ood = {"shoes": _scaled(images[np.isin(labels, SHOES)]), "mnist": _scaled(sources.images("mnist")[0])}
    return _tensor_task("fashion", Classifier(FashionCNN()), splits, ood | _made_up_images(splits[2][0]))


def cifar10_task(sources: Sources) -> Task:
    splits = [sources.images(f"cifar10_{split}") for split in ("train", "val", "test")]
    splits = [(_scaled(images), torch.from_numpy(labels)) for images, labels in splits]
    ood = {name: _scaled(sources.images(name)[0]) for name in ("cifar100", "tiny_imagenet", "svhn", "dtd", "mnist")}
    ood["mnist"] = F.interpolate(ood["mnist"], 32, mode="bilinear").expand(-1, 3, -1, -1)
    return _tensor_task("cifar10", Classifier(ResNet8()), splits, ood | _made_up_images(splits[2][0]))


def tagging_task(sources: Sources) -> Task:
    sentences = sources.treebank()
    train, validation, test = ([sentences[row] for row in rows] for rows in _random_split(len(sentences)))
    vocabulary = sorted({token for sentence in train for token, _ in sentence})
    words = {word: index for index, word in enumerate(vocabulary, start=UNKNOWN_WORD + 1)}
    tags = {tag: index for index, tag in enumerate(sorted({tag for sentence in sentences for _, tag in sentence}))}

    def loader(sentences: list[Sentence], tagged: bool = True) -> DataLoader:
        rows = [
            torch.tensor([(words.get(token, UNKNOWN_WORD), tags[tag] if tagged else 0) for token, tag in sentence]).T
            for sentence in sentences
        ]
        return DataLoader(rows, batch_size=64, collate_fn=_pad)

    # As long as real sentences, so that length alone does not give them away.
    random_words = [
        [(vocabulary[index], "") for index in torch.randint(len(vocabulary), (len(sentence),))]
        for sentence in sentences[:OOD_ROWS]
    ]
    ood = {"tweets": sources.tweets()[:OOD_ROWS], "random_words": random_words}
    return Task(
        "tagging",
        Classifier(BiLSTMTagger(len(words) + 2, len(tags))),
        *(loader(split) for split in (train, validation, test)),
        ood={name: loader(rows, tagged=False) for name, rows in ood.items()},
    )


def regression_task(sources: Sources) -> Task:
    white = torch.from_numpy(np.unique(sources.wine("white"), axis=0))
    train, validation, test = (white[rows] for rows in _random_split(len(white)))
    mean, std = train.mean(0), train.std(0)
    *splits, (red, _) = (
        ((rows - mean) / std).split([11, 1], dim=1)
        for rows in (train, validation, test, torch.from_numpy(sources.wine("red")))
    )
    inputs = splits[2][0]
    ood = {"red": red, "shuffled": inputs.gather(0, torch.rand(inputs.shape).argsort(0)), "doubled": 2 * inputs}
    return _tensor_task("regression", Regressor(WineMLP()), splits, ood)


# name: (how it is built, the file of its weights, the epochs that train it)
TASKS: dict[str, tuple[Callable[[Sources], Task], str, int]] = {
    "fashion": (fashion_task, "fashion_cnn.pt", 20),
    "cifar10": (cifar10_task, "cifar10_resnet8.pt", 20),
    "tagging": (tagging_task, "bilstm_tagger.pt", 25),
    "regression": (regression_task, "wine_mlp.pt", 20),
}


def load_task(
    name: str,
    data: Path | str | None = None,
    weights: Path | str | None = None,
    fashion: Path | str | None = None,
    cache: Path | str = DEFAULT_CACHE,
) -> Task:
    """Build one of `TASKS`, seeded, with its module trained and in eval mode.

    Args:
        name: The task.
        data: A folder of data as `sources` describes it. Without one, the data is downloaded.
        weights: A folder of state dicts. A network that is not in it is trained, once, on the task's training rows.
        fashion: A folder of Fashion-MNIST's `idx` files. Without one, they are downloaded.
        cache: Where downloads and trained weights are kept.
    """
    build, file_name, epochs = TASKS[name]
    cache = Path(cache)
    cache.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    task = build(Sources(cache, Path(data) if data else None, Path(fashion) if fashion else None))

    path = cache / file_name
    if weights and file_name in {file.name for file in Path(weights).iterdir()}:
        path = Path(weights) / file_name
    elif not path.exists():
        _train(task, epochs)
        torch.save(task.module.net.state_dict(), path)
    task.module.net.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
    task.module.eval()
    return task


def _train(task: Task, epochs: int) -> None:
    loader = DataLoader(task.train.dataset, batch_size=64, shuffle=True, collate_fn=task.train.collate_fn)
    trainer = L.Trainer(max_epochs=epochs, devices=1, logger=False, enable_checkpointing=False, limit_val_batches=0)
    trainer.fit(task.module, loader)


def _tensor_task(name: str, module: L.LightningModule, splits: list[tuple], ood: dict[str, Tensor]) -> Task:
    def loader(inputs: Tensor, targets: Tensor) -> DataLoader:
        return DataLoader(TensorDataset(inputs, targets), batch_size=BATCH_SIZE)

    def ood_loader(inputs: Tensor) -> DataLoader:
        targets = splits[0][1]
        return loader(inputs, targets.new_zeros(len(inputs), *targets.shape[1:]))

    loaders = {key: ood_loader(inputs[:OOD_ROWS]) for key, inputs in ood.items()}
    return Task(name, module, *(loader(*split) for split in splits), ood=loaders)


def _random_split(rows: int) -> tuple[Tensor, ...]:
    """Train, validation and test indices: a fifth is for testing, and a fifth of the rest for validation."""
    return torch.randperm(rows).tensor_split([int(0.64 * rows), int(0.8 * rows)])


def _pad(rows: list[Tensor]) -> list[Tensor]:
    tokens, labels = zip(*rows, strict=True)
    return [
        pad_sequence(tokens, batch_first=True, padding_value=PADDING),
        pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL),
    ]


def _scaled(images: np.ndarray) -> Tensor:
    """uint8 (N, H, W[, 3]) to float (N, C, H, W) within [-1, 1]."""
    pixels = torch.from_numpy(images).reshape(*images.shape[:3], -1)
    return pixels.permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def _made_up_images(test_images: Tensor) -> dict[str, Tensor]:
    images = test_images[:OOD_ROWS]
    channels, size = images.shape[1:3]
    bell = torch.softmax(-0.5 * (torch.arange(-4.0, 5.0) / 2) ** 2, dim=0)  # nine taps, a deviation of 2
    kernel = bell.outer(bell).expand(channels, 1, 9, 9)
    padded = F.pad(images, [14] * 4, value=-1.0)
    corners = torch.randint(2 * 14 + 1, (len(images), 2)).tolist()
    return {
        "uniform": 2 * torch.rand(images.shape) - 1,
        "rademacher": 2.0 * torch.randint(2, images.shape) - 1,
        "blurred": F.conv2d(F.pad(images, [4] * 4, mode="reflect"), kernel, groups=channels),
        "cropped": torch.stack([padded[row, :, y : y + size, x : x + size] for row, (y, x) in enumerate(corners)]),
    }

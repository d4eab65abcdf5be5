"""The benchmark tasks on images."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from backbones import (
    MLP,
    Classifier,
    FashionCNN,
    MultiLabel,
    Regressor,
    ResNet8,
    ResNet18Probe,
    RowGRU,
    SmallViT,
    Supervised,
)
from sources import OOD_ROWS, Sources
from task_parts import Task, known_rows, random_split, tensor_task
from torch import Tensor

GARMENTS = [0, 1, 2, 3, 4, 6, 8]
# Of each garment: is worn on the upper body, covers the legs, has long sleeves, is carried.
ATTRIBUTES = [[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 0], [0, 0, 0, 1]]


def fashion_task(sources: Sources) -> Task:
    return _fashion(sources, Classifier(FashionCNN()), GARMENTS, "shoes")


def fashion_split_task(sources: Sources) -> Task:
    """Dresses, coats, sandals and bags are new, and three of them have a near relative among the known classes."""
    return _fashion(sources, Classifier(FashionCNN(6)), [0, 1, 2, 6, 7, 9])


def fashion_four_task(sources: Sources) -> Task:
    return _fashion(sources, Classifier(FashionCNN(4)), [0, 3, 4, 7])


def fashion_eight_task(sources: Sources) -> Task:
    """Trousers and bags are new."""
    return _fashion(sources, Classifier(FashionCNN(8)), [0, 2, 3, 4, 5, 6, 7, 9])


def fashion_binary_task(sources: Sources) -> Task:
    """One logit: is it footwear?"""
    module = MultiLabel(FashionCNN(1))
    return _fashion(sources, module, [0, 1, 2, 5, 7], target=lambda _, labels: (labels[:, None] >= 3).float())


def fashion_mlp_task(sources: Sources) -> Task:
    return _fashion(sources, Classifier(MLP(784, [256, 128], 7)), [0, 2, 3, 4, 5, 7, 8])


def fashion_vit_task(sources: Sources) -> Task:
    return _fashion(sources, Classifier(SmallViT(7)), [1, 2, 3, 5, 6, 8, 9])


def fashion_gru_task(sources: Sources) -> Task:
    """Each image is a series of 28 steps with 28 channels."""
    return _fashion(sources, Classifier(RowGRU(6)), [0, 1, 4, 5, 6, 9], view=lambda images: images[:, 0])


def fashion_multilabel_task(sources: Sources) -> Task:
    attributes = torch.tensor(ATTRIBUTES, dtype=torch.float32)
    return _fashion(sources, MultiLabel(FashionCNN(4)), GARMENTS, "shoes", lambda _, labels: attributes[labels])


def fashion_regression_task(sources: Sources) -> Task:
    """Predict the share of an image that the article covers."""

    def coverage(images: Tensor, _: Tensor) -> Tensor:
        return 5 * (images > -0.9).float().mean((2, 3)) - 2

    return _fashion(sources, Regressor(FashionCNN(1)), [0, 2, 3, 5, 6, 7], target=coverage)


def cifar10_task(sources: Sources) -> Task:
    splits = [_images(sources, f"cifar10_{split}") for split in ("train", "val", "test")]
    new, others = (
        {name: _images(sources, name)[0] for name in names}
        for names in (("cifar100", "tiny_imagenet"), ("svhn", "dtd", "mnist"))
    )
    others["mnist"] = F.interpolate(others["mnist"], 32, mode="bilinear").expand(-1, 3, -1, -1)
    return tensor_task(Classifier(ResNet8()), splits, new, others | _made_up_images(splits[2][0]))


def cifar6_task(sources: Sources) -> Task:
    return _part_of_cifar10(sources, Classifier(ResNet8(6)), [1, 2, 3, 5, 7, 9], 6000)


def resnet18_probe_task(sources: Sources) -> Task:
    return _part_of_cifar10(sources, Classifier(ResNet18Probe(7)), [0, 1, 2, 3, 4, 6, 8], 4000)


def resnet18_animals_task(sources: Sources) -> Task:
    """The six animals are known, and the vehicles are new."""
    return _part_of_cifar10(sources, Classifier(ResNet18Probe(6)), range(2, 8), 3000)


def cifar3_task(sources: Sources) -> Task:
    return _part_of_cifar10(sources, Classifier(ResNet8(3)), [0, 6, 9], 3000)


def digits_task(sources: Sources) -> Task:
    """Few rows: 800 to fit on and 200 to calibrate on."""
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    inputs, labels, new = known_rows(pixels.float() / 8 - 1, labels.long(), range(7))
    splits = [(inputs[rows], labels[rows]) for rows in random_split(len(inputs))]
    test = splits[2][0]
    others = {"noisy": test + 0.3 * torch.randn(test.shape), "transposed": test.view(-1, 8, 8).mT.flatten(1)}
    return tensor_task(Classifier(MLP(64, [128, 64], 7)), splits, {"new_digits": new}, others)


def _fashion(
    sources: Sources,
    module: Supervised,
    known: Sequence[int],
    new_name: str = "new_articles",
    target: Callable[[Tensor, Tensor], Tensor] = lambda _, labels: labels,
    view: Callable[[Tensor], Tensor] = lambda images: images,
) -> Task:
    train, held_out = (known_rows(*map(torch.from_numpy, sources.fashion_mnist(part)), known) for part in (True, False))
    splits = [
        (_scaled(pixels[rows]), labels[rows])
        for (pixels, labels, _), rows in [
            (train, slice(10_000)),
            (held_out, slice(2000)),
            (held_out, slice(2000, 5000)),
        ]
    ]
    others = {"mnist": _images(sources, "mnist")[0]} | _made_up_images(splits[2][0])
    return tensor_task(
        module,
        [(view(images), target(images, labels)) for images, labels in splits],
        {new_name: view(_scaled(held_out[2]))},
        {name: view(images) for name, images in others.items()},
    )


def _part_of_cifar10(sources: Sources, module: Supervised, known: Sequence[int], train_rows: int) -> Task:
    parts = [known_rows(*_images(sources, f"cifar10_{split}"), known) for split in ("train", "val", "test")]
    sizes = (train_rows, 1200, 1000)
    splits = [(images[:size], labels[:size]) for (images, labels, _), size in zip(parts, sizes, strict=True)]
    made_up = _made_up_images(splits[2][0])
    others = {name: _images(sources, name)[0] for name in ("svhn", "dtd")}
    others |= {name: made_up[name] for name in ("blurred", "cropped")}
    return tensor_task(module, splits, {"new_objects": parts[2][2]}, others)


def _images(sources: Sources, name: str) -> tuple[Tensor, Tensor]:
    pixels, labels = map(torch.from_numpy, sources.images(name))
    return _scaled(pixels), labels


def _scaled(pixels: Tensor) -> Tensor:
    """uint8 (N, H, W[, 3]) to float (N, C, H, W) within [-1, 1]."""
    return pixels.reshape(*pixels.shape[:3], -1).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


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

"""The street scenes: a small U-Net on CamVid, with people and pasted objects as the anomalous pixels.

The data folder holds `camvid.npz`, with uint8 `{train,val,test}_images` (N, 96, 128, 3) and `{train,val,test}_labels`
(N, 96, 128) in SegNet's 11 classes, and `cifar100.npz` and `dtd.npz`, with uint8 `images` (N, 32, 32, 3).
"""

from dataclasses import dataclass
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

DEFAULT_CACHE = Path.home() / ".cache" / "lightning_ood"
IGNORED_LABEL = -100
CLASSES = 9  # the labels from here up are never trained on: pedestrians, cyclists and unlabelled pixels
PEOPLE = (9, 10)
SPLITS = (360, 120, 120)
DISC = 24  # the diameter of a pasted object, in pixels
BATCH_SIZE = 8
EPOCHS = 15


def _block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    """Images (B, 3, H, W) to logits (B, classes, H, W)."""

    def __init__(self, classes: int = CLASSES, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_block, (3, *widths), widths))
        self.up = nn.ModuleList(_block(widths[i + 1] + widths[i], widths[i]) for i in reversed(range(len(widths) - 1)))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = self.down[0](images), []
        for block in self.down[1:]:
            skips.append(x)
            x = block(F.max_pool2d(x, 2))
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = block(torch.cat([F.interpolate(x, skip.shape[2:]), skip], dim=1))
        return self.head(x)


class Segmenter(L.LightningModule):
    """Trains `net` on batches of (images, a label per pixel)."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, labels = (part.flip(-1) for part in batch) if torch.rand(()) < 0.5 else batch
        logits = self(images.contiguous(memory_format=torch.channels_last))  # faster on a CPU
        return F.cross_entropy(logits, labels, ignore_index=IGNORED_LABEL)

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self._log_accuracy("validation", *batch)

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self._log_accuracy("test", *batch)

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self(batch[0])

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _log_accuracy(self, stage: str, images: Tensor, labels: Tensor) -> None:
        correct = (self(images).argmax(1) == labels)[labels != IGNORED_LABEL]
        self.log(f"{stage}/accuracy", correct.float().mean(), batch_size=len(correct))


@dataclass
class Scenes:
    """Every loader has a fixed order. Those of `ood` give (images, marks), and the others (images, labels).

    A mark is 1 at an anomalous pixel, 0 at a normal one, and `IGNORED_LABEL` at one that counts as neither.
    """

    module: Segmenter
    train: DataLoader
    validation: DataLoader
    test: DataLoader
    ood: dict[str, DataLoader]


def load_scenes(data: Path, cache: Path = DEFAULT_CACHE) -> Scenes:
    """Build the task, seeded, with its module trained and in eval mode.

    The OOD sets are made of the test frames: `people` marks their pedestrians and cyclists, and `cifar100` and `dtd`
    each have one disc of such an image pasted into every frame.

    Args:
        data: The folder of the three `.npz` files.
        cache: Where the weights are kept. Without them the network is trained, once: a few minutes on one core.
    """
    train, validation, (images, labels) = _splits(Path(data))
    normal = torch.where(labels < CLASSES, 0, IGNORED_LABEL)
    ood = {"people": _loader(images, normal.masked_fill(torch.isin(labels, torch.tensor(PEOPLE)), 1))}
    for seed, name in enumerate(("cifar100", "dtd")):
        with np.load(Path(data) / f"{name}.npz") as arrays:
            ood[name] = _loader(*_pasted(images, normal, _scaled(arrays["images"][: len(images)]), seed))
    loaders = [_loader(x, y.where(y < CLASSES, IGNORED_LABEL)) for x, y in (train, validation, (images, labels))]
    return Scenes(_trained(loaders[0], Path(cache) / "scenes_unet.pt"), *loaders, ood=ood)


def _splits(data: Path) -> list[tuple[Tensor, Tensor]]:
    """CamVid's own splits come from different drives. Shuffled, the three splits here have one distribution."""
    with np.load(data / "camvid.npz") as arrays:
        images, labels = (
            np.concatenate([arrays[f"{split}_{part}"] for split in ("train", "test")]) for part in ("images", "labels")
        )
    order = np.random.default_rng(0).permutation(len(images))[: sum(SPLITS)]
    images, labels = _scaled(images[order]), torch.from_numpy(labels[order]).long()
    return list(zip(images.split(SPLITS), labels.split(SPLITS), strict=True))


def _pasted(images: Tensor, marks: Tensor, objects: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Paste the central disc of each object at a random place in its image, and mark it."""
    images, marks, random = images.clone(), marks.clone(), np.random.default_rng(seed)
    offsets = torch.arange(DISC) - (DISC - 1) / 2
    disc = offsets[:, None].hypot(offsets) <= DISC / 2
    start = (objects.shape[-1] - DISC) // 2
    for image, mark, source in zip(images, marks, objects, strict=True):
        y, x = (random.integers(size - DISC + 1) for size in mark.shape)
        image[:, y : y + DISC, x : x + DISC][:, disc] = source[:, start : start + DISC, start : start + DISC][:, disc]
        mark[y : y + DISC, x : x + DISC][disc] = 1
    return images, marks


def _trained(train: DataLoader, path: Path) -> Segmenter:
    torch.manual_seed(0)
    module = Segmenter(UNet())
    if not path.exists():
        trainer = L.Trainer(max_epochs=EPOCHS, devices=1, logger=False, enable_checkpointing=False, limit_val_batches=0)
        trainer.fit(module, DataLoader(train.dataset, batch_size=BATCH_SIZE, shuffle=True))
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(module.net.state_dict(), path)
    module.net.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
    return module.eval()


def _loader(images: Tensor, targets: Tensor) -> DataLoader:
    return DataLoader(TensorDataset(images, targets), batch_size=BATCH_SIZE)


def _scaled(images: np.ndarray) -> Tensor:
    """uint8 (N, H, W, 3) to float (N, 3, H, W) within [-1, 1]."""
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 127.5 - 1

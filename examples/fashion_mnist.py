"""Sjögren & Trygg's Fashion-MNIST experiment: train without the shoes, then measure each layer against them."""

import argparse
import gzip
import urllib.request
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_ood import OODMonitorCallback

URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/"
GARMENTS = torch.tensor([0, 1, 2, 3, 4, 6, 8])


def read(folder, name, header):
    if not (folder / name).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(URL + name) as response:
            (folder / name).write_bytes(response.read())
    return torch.frombuffer(bytearray(gzip.decompress((folder / name).read_bytes())), dtype=torch.uint8, offset=header)


def garments_and_shoes(folder, split):
    images = read(folder, f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / 127.5 - 1
    labels = read(folder, f"{split}-labels-idx1-ubyte.gz", 8).long()
    kept = torch.isin(labels, GARMENTS)
    return TensorDataset(images[kept], torch.searchsorted(GARMENTS, labels[kept])), images[~kept]


def block(inputs, outputs):
    first = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, outputs, 3), nn.ReLU()
    return nn.Sequential(*first, nn.BatchNorm2d(outputs), nn.Conv2d(outputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2))


class FashionClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.block1, self.block2 = block(1, 32), block(32, 64)
        self.hidden = nn.Sequential(
            nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 64), nn.ReLU()
        )
        self.drop, self.fc = nn.Dropout(), nn.Linear(64, 7)

    def forward(self, images):
        return self.fc(self.drop(self.hidden(self.block2(self.block1(images)))))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean(), prog_bar=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="holds the four .gz files, or receives them")
    parser.add_argument("--epochs", type=int, default=25)
    arguments = parser.parse_args()

    L.seed_everything(0)
    train, validation = random_split(garments_and_shoes(arguments.data, "train")[0], [0.95, 0.05])
    test, shoes = garments_and_shoes(arguments.data, "t10k")
    sets = {"shoes": DataLoader(shoes, 256), "noise": DataLoader(2 * torch.rand(1000, 1, 28, 28) - 1, 256)}

    model, monitor = FashionClassifier(), OODMonitorCallback(ood_dataloaders=sets, max_fit_samples=10_000)
    best = L.pytorch.callbacks.ModelCheckpoint(monitor="accuracy", mode="max")
    trainer = L.Trainer(max_epochs=arguments.epochs, devices=1, callbacks=[monitor, best])
    trainer.fit(model, DataLoader(train, 64, shuffle=True), DataLoader(validation, 256))
    (metrics,) = trainer.test(model, DataLoader(test, 256), ckpt_path="best")

    print(f"\n{'AUROC / AUPR':44}", *(f"{name:13}" for name in sets))
    for key in monitor.scorer.keys:
        print(
            f"{key:44}",
            *(f"{metrics[f'ood/{name}/{key}/auroc']:.3f} / {metrics[f'ood/{name}/{key}/aupr']:.3f}" for name in sets),
        )

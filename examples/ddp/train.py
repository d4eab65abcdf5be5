"""DDP from a YAML file. The datamodule's `ood_dataloader` gives the monitor its OOD sets."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Digits(L.LightningDataModule):
    def setup(self, stage):
        pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
        known, self.unseen = (
            TensorDataset(pixels[digits < 7].float() / 16, digits[digits < 7]),
            pixels[digits >= 7].float() / 16,
        )
        self.train, self.validation, self.test = random_split(known, [0.6, 0.2, 0.2], torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.train, 32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.validation, 64)

    def test_dataloader(self):
        return DataLoader(self.test, 64)

    def ood_dataloader(self):
        return {"unseen digits": DataLoader(self.unseen, 64)}


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 7))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    test_step = validation_step


if __name__ == "__main__":
    LightningCLI(Classifier, Digits, save_config_kwargs={"overwrite": True})

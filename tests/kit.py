"""Small models, data and Trainers that the tests share."""

import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ood import OODMonitorCallback

ROOT = Path(__file__).parent.parent
needs_onnx_export = pytest.mark.skipif(torch.__version__ < "2.9", reason="older torch cannot export a guard")


def blobs(rows, seed=0, width=8, classes=3, shift=0.0):
    centres = 3 * torch.randn(classes, width, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (rows,), generator=generator)
    return centres[labels] + torch.randn(rows, width, generator=generator) + shift, labels


def loader(*tensors, batch_size=32, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


def as_loader(batches):
    """Lightning would take a plain list for a list of loaders."""
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def blob_loader(rows, seed=0, shift=0.0, **options):
    return loader(*blobs(rows, seed, shift=shift), **options)


def mlp(outputs=3):
    return nn.Sequential(
        *(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True)),
        *(nn.Linear(16, 12), nn.ReLU(), nn.Dropout(0.2), nn.Linear(12, outputs)),
    )


def cnn():
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    pool = nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(block(3, 6), block(6, 8), nn.MaxPool2d(2), block(8, 10), pool, nn.Flatten(), nn.Linear(10, 3))


def images(rows, shape=(3, 10, 10)):
    return torch.randn(rows, *shape), torch.arange(rows) % 3


def sentences(rows, steps=9, words=20):
    """Token ids padded on the right with 0."""
    lengths = torch.randint(2, steps + 1, (rows,))
    return torch.randint(1, words, (rows, steps)) * (torch.arange(steps) < lengths[:, None])


def tiny_bert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    config = DistilBertConfig(vocab_size=20, dim=16, n_layers=3, n_heads=2, hidden_dim=24, num_labels=3)
    return DistilBertForSequenceClassification(config)


def text_batches(rows, steps=9):
    from transformers import BatchEncoding

    return as_loader(
        [
            BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids[:, 0] % 3})
            for ids in sentences(rows, steps).split(16)
        ]
    )


class Classifier(L.LightningModule):
    def __init__(self, net=None):
        super().__init__()
        self.net = mlp() if net is None else net

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        x, y = batch
        return F.cross_entropy(self(x).flatten(0, -2), y.flatten())

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), batch_size=1)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test_loss", self.loss(batch), batch_size=1)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Regressor(Classifier):
    def __init__(self, outputs=1):
        super().__init__(mlp(outputs))

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self(x), y)


class TextClassifier(Classifier):
    def loss(self, batch):
        return self.net(**batch).loss

    def predict_step(self, batch, batch_idx):
        return self.net(batch["input_ids"], attention_mask=batch["attention_mask"])


class Tagger(nn.Module):
    def __init__(self, per_token=True):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.lstm = nn.LSTM(8, 6, batch_first=True, bidirectional=True)
        self.drop, self.fc, self.per_token = nn.Dropout(0.2), nn.Linear(12, 3), per_token

    def forward(self, ids):
        lengths = (ids > 0).sum(1).cpu()
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(ids), lengths, True, enforce_sorted=False)
        states, (last, _) = self.lstm(packed)
        if not self.per_token:
            return self.fc(self.drop(torch.cat(list(last), dim=1)))
        return self.fc(self.drop(nn.utils.rnn.pad_packed_sequence(states, True, total_length=ids.shape[1])[0]))


def tagged(rows, steps=9):
    ids = sentences(rows, steps)
    return ids, (ids % 3).masked_fill(ids == 0, -100)


class Segmenter(nn.Module):
    """A small U-Net, whose logits have the classes last."""

    def __init__(self, axes=2):
        super().__init__()
        convolution = getattr(nn, f"Conv{axes}d")
        self.first = nn.Sequential(convolution(3, 6, 3, padding=1), nn.ReLU())
        self.down = nn.Sequential(convolution(6, 8, 2, 2), nn.ReLU())
        self.last, self.out = nn.Sequential(convolution(14, 6, 1), nn.ReLU()), convolution(6, 2, 1)

    def forward(self, x):
        skip = self.first(x)
        return self.out(self.last(torch.cat([skip, F.interpolate(self.down(skip), x.shape[2:])], 1))).movedim(1, -1)


def scenes(rows, size=(16, 20), foreign=False):
    """A red sky over green ground, and their classes. With `foreign`, a small blue object, and 1 where it is."""
    ground = torch.arange(size[0]).view(-1, *[1] * (len(size) - 1)) > torch.randint(4, 12, (rows, *[1] * len(size)))
    labels = ground.expand(rows, *size).long().contiguous()
    x = F.one_hot(labels, 3).movedim(-1, 1) + 0.1 * torch.randn(rows, 3, *size)
    if foreign:
        labels.zero_()
        for row in range(rows):
            box = tuple(slice(start := int(torch.randint(side - 3, ())), start + 4) for side in size)
            x[(row, 2, *box)] += 2
            labels[(row, *box)] = 1
    return x, labels


class BestIsFirst(Classifier):
    """Its best checkpoint is that of the first epoch."""

    def on_validation_epoch_end(self):
        self.log("badness", float(self.current_epoch))


def trainer_with(*callbacks, **options):
    defaults = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_progress_bar": False}
    return L.Trainer(callbacks=list(callbacks), enable_model_summary=False, **defaults | options)


def fitted(model=None, train=None, validation=None, trainer_options=None, **arguments):
    """Train for one epoch with a monitor. Returns trainer, model and monitor."""
    model, monitor = Classifier() if model is None else model, OODMonitorCallback(**arguments)
    trainer = trainer_with(monitor, **trainer_options or {})
    train, validation = (
        blob_loader(200) if train is None else train,
        blob_loader(100, 1) if validation is None else validation,
    )
    trainer.fit(model, train, validation)
    return trainer, model, monitor


def predicted(trainer, model, data, key="ood_score", **options):
    return torch.cat(
        [batch[key] for batch in trainer.predict(model, as_loader(data) if isinstance(data, list) else data, **options)]
    )


def plan_of(monitor):
    return monitor._fitted_cache().current.plan


def calibration_scores(monitor):
    return monitor.scorer._scorer.calibration().fused


def layers_of(monitor):
    return {tap.name: tap.pooling for tap in plan_of(monitor).taps}


def flagged(trainer, model, data, **options):
    return float(predicted(trainer, model, data, "is_ood", **options).float().mean())


def run_python(*arguments, check=True):
    """Run a fresh interpreter that can import the package and these tests."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result

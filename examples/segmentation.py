"""Train a small network to find squares and discs, then see where it meets a striped object. No download."""

import lightning as L
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ood import OODMonitorCallback

SIDE = 64


def scenes(count, foreign=False):
    """Return images with a class per pixel or, with a foreign object, with 1 on that and 0 elsewhere."""
    down, across = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
    images = (0.3 + 0.3 * torch.rand(count, 3, 1, 1)).repeat(1, 1, SIDE, SIDE)
    labels = torch.zeros(count, SIDE, SIDE, dtype=torch.long)
    for label, colour in enumerate([(0.9, 0.3, 0.2), (0.2, 0.4, 0.9), (0.9, 0.6, 0.2)][: 2 + foreign], start=1):
        dy, dx = (axis - torch.randint(10, SIDE - 10, (count, 1, 1)) for axis in (down, across))
        inside = torch.maximum(dy.abs(), dx.abs()) < 9 if label == 1 else dy**2 + dx**2 < (100 if label == 2 else 49)
        paint = torch.tensor(colour)[:, None, None] * (1 if label < 3 else (down + across) // 2 % 2)
        images, labels = torch.where(inside[:, None], paint, images), labels.masked_fill(inside, label)
    images = images + 0.03 * torch.randn_like(images)
    return DataLoader(TensorDataset(images, (labels == 3).long() if foreign else labels), 16)


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.top, self.middle, self.bottom, self.up = block(3, 8), block(8, 16), block(16, 16), block(24, 8)
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, images):
        top = self.top(images)
        bottom = self.bottom(self.middle(F.max_pool2d(top, 2)))
        return self.head(self.up(torch.cat([top, F.interpolate(bottom, scale_factor=2)], 1)))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    validation_step = test_step = training_step

    def predict_step(self, batch):
        return self(batch[0]).argmax(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


L.seed_everything(0)
striped = scenes(32, foreign=True)
model, monitor = Segmenter(), OODMonitorCallback(ood_dataloaders={"striped": striped}, false_alarm_rate=0.02)
trainer = L.Trainer(max_epochs=3, devices=1, callbacks=[monitor], logger=False)
trainer.fit(model, scenes(256), scenes(160))
trainer.test(model, scenes(64))  # the marks of the OOD set give pixel AUROC and AUPR
batch = trainer.predict(model, striped)[0]

figure = Figure((6.4, 3.5), layout="constrained")
panels = {"input": striped.dataset.tensors[0].clamp(0, 1).movedim(1, 3), "prediction": batch["prediction"]}
panels |= {key: batch[key] for key in ("pixel_score", "pixel_is_ood")}
for axes, (title, pictures) in zip(figure.subplots(2, 4).T, panels.items(), strict=True):
    axes[0].set_title(title)
    for axis, picture in zip(axes, pictures, strict=False):
        axis.imshow(picture, cmap="viridis" if title == "prediction" else "inferno")
        axis.set_axis_off()
figure.savefig("segmentation.png", dpi=110)
print("Wrote segmentation.png")

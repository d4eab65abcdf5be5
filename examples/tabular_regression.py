"""A regressor on scikit-learn's diabetes data, and two ways in which a feature pipeline breaks."""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_ood import OODMonitorCallback


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 1))

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0])[:, 0], batch[1])

    def validation_step(self, batch):
        self.log("mse", self.training_step(batch))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


L.seed_everything(0)
x, y = (torch.tensor((values - values.mean(0)) / values.std(0)).float() for values in load_diabetes(return_X_y=True))
train, validation, test = random_split(TensorDataset(x, y), [0.55, 0.25, 0.2])
rows = x[test.indices]
broken = {
    "swapped columns": rows[:, [0, 1, 2, 3, 6, 5, 4, 7, 8, 9]],
    "wrong unit": rows * torch.tensor([1, 1, 10, *[1] * 7]),
}

monitor = OODMonitorCallback(ood_dataloaders={name: DataLoader(values, 64) for name, values in broken.items()})
model, trainer = Regressor(), L.Trainer(max_epochs=15, devices=1, callbacks=[monitor], logger=False)
trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(validation, 64))
trainer.test(model, DataLoader(test, 64))

"""Train on the digits 0 to 6, then see the monitor flag 7, 8, 9 and noise. No download, seconds on a CPU."""

import warnings

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_ood import OODMonitorCallback


class DigitClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 7))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0]).softmax(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec)")
L.seed_everything(42)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
pixels, known = pixels.float() / 16, digits < 7
train, validation, test = random_split(TensorDataset(pixels[known], digits[known]), [0.6, 0.2, 0.2])
unseen = {"unseen digits": DataLoader(pixels[~known], 256), "noise": DataLoader(torch.rand(300, 64), 256)}

model, monitor = DigitClassifier(), OODMonitorCallback(ood_dataloaders=unseen)
trainer = L.Trainer(max_epochs=20, devices=1, callbacks=[monitor], logger=CSVLogger("logs"), log_every_n_steps=10)
trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(validation, 256))
trainer.test(model, DataLoader(test, 256), ckpt_path="best")

new = [*test.indices[:4]], (~known).nonzero()[:4, 0]
inputs, truth = (torch.cat([values[known][new[0]], values[new[1]]]) for values in (pixels, digits))
(batch,) = trainer.predict(model, DataLoader(TensorDataset(inputs), 8))
print("\ndigit  predicted  confidence  p-value  flag")
for digit, softmax, p_value, is_ood in zip(
    truth, batch["prediction"], batch["ood_p_value"], batch["is_ood"], strict=True
):
    print(f"{digit:5}  {softmax.argmax():9}  {softmax.max():10.0%}  {p_value:7.3f}  {'OOD' if is_ood else ''}")

"""Break one column of a table of measurements, and have the monitor say which. No download."""

import lightning as L
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_ood import OODMonitorCallback


class Diagnosis(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 2))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    validation_step = training_step

    def predict_step(self, batch):
        return self.net(batch[0]).argmax(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


L.seed_everything(0)
table = load_breast_cancer()
names, columns = list(table.feature_names[:10]), torch.tensor(table.data[:, :10]).float()
columns = (columns - columns.mean(0)) / columns.std(0)
train, validation, new = random_split(TensorDataset(columns, torch.tensor(table.target)), [400, 164, 5])

model = Diagnosis()
monitor = OODMonitorCallback(explain=True, false_alarm_rate=0.02)
trainer = L.Trainer(max_epochs=10, devices=1, callbacks=[monitor], logger=False)
trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(validation, 256))

rows, faults = columns[new.indices], ["as measured", "as measured"]
for row, name, change in [(2, "mean texture", 8), (3, "mean area", -2), (4, "mean symmetry", -7)]:
    rows[row, names.index(name)] += change
    faults.append(f"{name} {change:+}σ")
(batch,) = trainer.predict(model, DataLoader(TensorDataset(rows), 5))
for fault, reason in zip(faults, batch["ood_reason"], strict=True):
    print(f"{fault:20} {reason or 'not flagged'}")

figure = Figure((6.4, 2.9), layout="constrained")
axis = figure.subplots()
figure.colorbar(axis.imshow(batch["ood_attribution"], cmap="Reds", aspect="auto"), label="ood_attribution")
axis.set_xticks(range(10), [f"{place} {name[5:]}" for place, name in enumerate(names)], rotation=35, ha="right")
axis.set_yticks(range(5), faults)
figure.savefig("reasons.png", dpi=110)
print("Wrote reasons.png")

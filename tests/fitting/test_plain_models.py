"""`OODGuard.fit`: the callback's engine, with no Trainer."""

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader

from lightning_ood import OODGuard
from tests.kit import (
    Classifier,
    Tagger,
    blob_loader,
    blobs,
    cnn,
    fitted,
    images,
    loader,
    mlp,
    run_python,
    tagged,
    text_batches,
    tiny_bert,
)


@pytest.mark.parametrize(("net", "rows"), [(mlp, lambda n: blobs(n, n)), (cnn, images), (Tagger, tagged)])
def test_the_bare_network_gets_the_callbacks_flags(net, rows):
    train, validation, x = loader(*rows(300)), loader(*rows(700)), rows(200)[0]
    trainer, model, _ = fitted(Classifier(net()), train, validation)
    result = OODGuard.fit(model.net, train, validation)(x)[1]
    (expected,) = trainer.predict(model, loader(x, batch_size=200))
    torch.testing.assert_close(result.score, expected["ood_score"], rtol=1e-3, atol=2e-3)
    assert torch.equal(result.is_ood, expected["is_ood"])
    assert all(one.training for one in model.net.modules())


def test_a_mapping_goes_in_as_keywords():
    guard = OODGuard.fit(tiny_bert(), text_batches(200), text_batches(100))
    ids = torch.full((4, 30), 7)
    prediction, result = guard(input_ids=ids, attention_mask=torch.ones_like(ids))
    assert prediction.logits.shape == (4, 3)
    assert result.is_ood.all()
    assert any(key.startswith("output/") for key in guard.scorer.keys)


def test_a_forward_fn_and_rows_without_labels():
    net = mlp()
    rows = [DataLoader([{"columns": x / 2} for x in blobs(200, seed)[0]], 32) for seed in (0, 1)]
    guard = OODGuard.fit(net, *rows, forward_fn=lambda module, batch: module(2 * batch["columns"]))
    guard.save("scorer.safetensors")
    guard = OODGuard.load("scorer.safetensors", net)
    assert guard(blobs(300, 2)[0])[1].is_ood.float().mean() < 0.12
    assert guard(blobs(30, 2, shift=9)[0])[1].is_ood.all()


def test_a_fabric_loop():
    fabric, net = Fabric(accelerator="cpu", devices=1), mlp()
    model, loaders = fabric.setup(net), fabric.setup_dataloaders(blob_loader(200), blob_loader(100, 1))
    x = blobs(9, 2)[0]
    expected = OODGuard.fit(net, blob_loader(200), blob_loader(100, 1))(x)[1].score
    torch.testing.assert_close(OODGuard.fit(model, *loaders)(x)[1].score, expected)


def test_an_autoencoders_encoder_is_guarded_alone():
    class Autoencoder(Classifier):
        def __init__(self):
            super().__init__(mlp(4))
            self.decoder = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8))

        def forward(self, x):
            return self.decoder(self.net(x))

        def loss(self, batch):
            return nn.functional.mse_loss(self(batch[0]), batch[0])

    _, model, monitor = fitted(Autoencoder(), validation=blob_loader(400, 1))
    guard = OODGuard.from_monitor(monitor, model, submodule="net")
    assert guard(blobs(500, 2)[0])[1].is_ood.float().mean() < 0.1
    assert guard(blobs(50, 2, shift=5)[0])[1].is_ood.all()


def test_fitting_and_serving_import_neither_lightning_nor_wandb():
    script = """
import sys, torch
from lightning_ood import DriftAlarm, OODGuard
net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
OODGuard.fit(net, *(list(torch.randn(5, 40, 8)) for _ in range(2)), verbose=False).save("scorer.safetensors")
guard = OODGuard.load("scorer.safetensors", net)
assert DriftAlarm.for_scorer(guard.scorer).update(guard(torch.full((50, 8), 30.0))[1].p_value)
print(sorted({"lightning", "wandb", "torchmetrics", "matplotlib"} & set(sys.modules)))
"""
    assert run_python("-c", script).stdout == "[]\n"


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="val_dataloader must be a DataLoader"):
        OODGuard.fit(mlp(), blob_loader(50), None)
    with pytest.raises(TypeError, match="model must be a module"):
        OODGuard.fit(mlp, blob_loader(50), blob_loader(50, 1))
    with pytest.warns(UserWarning, match="no flags"), pytest.raises(RuntimeError, match="are training rows"):
        OODGuard.fit(mlp(), blob_loader(50), blob_loader(50))

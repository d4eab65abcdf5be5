"""Where serving differs from calibration, the false-alarm rate holds or there is an error that says why."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_ood import OODGuard, OODMonitorCallback
from tests.kit import (
    Classifier,
    blob_loader,
    blobs,
    cnn,
    fitted,
    flagged,
    images,
    loader,
    mlp,
    predicted,
    sentences,
    trainer_with,
)


def share(guard, batches):
    return float(torch.cat([guard(batch)[1].is_ood for batch in batches]).float().mean())


def readings(rows, seed):
    """One column has its information in digits that half precision lacks."""
    x, y = blobs(rows, seed)
    x[:, 7] = 30.06 + 0.01 * x[:, 6] + 0.002 * torch.randn(rows)
    return x, y


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_a_harmful_cast_is_refitted_or_refused(precision):
    model = Classifier(nn.Sequential(nn.BatchNorm1d(8), *mlp()))
    loaders = loader(*readings(2000, 0)), loader(*readings(500, 1))
    trainer, _, monitor = fitted(model, *loaders, detectors="class_mahalanobis")
    path, dtype = trainer.checkpoint_callback.best_model_path, torch.bfloat16 if "bf" in precision else torch.half
    with pytest.warns(UserWarning, match="Refitting.*precision"):
        assert flagged(trainer_with(monitor, precision=precision), model, loader(*readings(500, 2))) < 0.1
    with pytest.raises(RuntimeError, match=r"precision float32.*would flag about"):
        trainer_with(OODMonitorCallback(), precision=precision).predict(model, blob_loader(9), ckpt_path=path)
    with pytest.raises(ValueError, match="Serve in that precision"):
        OODGuard.from_checkpoint(path, model)(readings(9, 2)[0].to(dtype))


@pytest.mark.filterwarnings("error:Refitting")
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_a_harmless_cast_keeps_its_scorer(precision):
    _, model, monitor = fitted(Classifier(cnn()), loader(*images(400)), loader(*images(300)))
    assert flagged(trainer_with(monitor, precision=precision), model, loader(*images(500))) < 0.12


@pytest.mark.parametrize("how", ["hook", "step", "functional"])
def test_dropout_that_is_on_in_predict_does_not_reach_the_flags(how):
    trainer, model, _ = fitted()
    expected = predicted(trainer, model, blob_loader(70, 2))

    def step(batch):
        model.net[5].train(how != "functional")
        return model(F.dropout(batch[0], 0.5) if how == "functional" else batch[0])

    setattr(model, *(("on_predict_start", model.net[5].train) if how == "hook" else ("predict_step", step)))
    torch.testing.assert_close(predicted(trainer, model, blob_loader(70, 2)), expected)


def test_batch_norm_that_learns_in_predict_is_an_error():
    trainer, model, _ = fitted()
    model.on_predict_start = model.train
    with pytest.raises(RuntimeError, match=r"weights changed during predict.*eval mode"):
        trainer.predict(model, blob_loader(70, 2))


class Averaging(nn.Module):
    """Padding reaches its embedding, and nothing names it."""

    def __init__(self):
        super().__init__()
        self.embedding, self.mix, self.rest = nn.Embedding(20, 8), nn.Linear(8, 8), mlp()

    def forward(self, ids):
        return self.rest(self.mix(self.embedding(ids)).tanh().mean(1))


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn, self.fc = nn.Embedding(20, 8, 0), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, ids):
        return self.fc(self.rnn(self.embedding(ids))[0][:, -1])


def on_sentences(net, pad):
    return fitted(Classifier(net), *(loader(pad(sentences(rows)), torch.arange(rows) % 3) for rows in (600, 400)))


def test_rows_that_were_padded_to_a_fixed_length_are_served_without_padding():
    _, model, monitor = on_sentences(Averaging(), lambda ids: F.pad(ids, (0, 20)))
    assert share(OODGuard.from_monitor(monitor, model), [row[row > 0][None] for row in sentences(200)]) < 0.12


def test_rows_that_were_padded_on_the_left_are_served_padded_on_the_right():
    trainer, model, monitor = on_sentences(Causal(), lambda ids: ids.flip(1))
    assert flagged(trainer, model, loader(sentences(500))) < 0.1
    assert share(OODGuard.from_monitor(monitor, model), [sentences(500)]) < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_tied_rows_keep_their_flag_in_a_batch_of_any_size(seed):
    torch.manual_seed(seed)
    x = torch.randn(6, 8)[torch.randint(6, (1000,))]
    guard = OODGuard.fit(mlp(), loader(x[:500], torch.arange(500) % 3), loader(x[500:], torch.arange(500) % 3))
    assert share(guard, x[:60].split(1)) == share(guard, [x]) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.load_state_dict(mlp().state_dict(), assign=True),
        lambda net: setattr(net[3], "weight", nn.Parameter(torch.randn(12, 16))),
        lambda net: net[0].weight.data.mul_(2),
        lambda net: net[1].running_mean.add_(1),
    ],
)
def test_weights_that_change_under_a_live_guard_are_an_error(change):
    guard = OODGuard.fit(net := mlp(), blob_loader(100), blob_loader(50, 1))
    change(net)
    with pytest.raises(ValueError, match="weights are not those"):
        guard(blobs(3)[0])


def test_quantised_weights_are_part_of_the_fingerprint():
    first, second = (torch.ao.quantization.quantize_dynamic(mlp().eval(), {nn.Linear}) for _ in range(2))
    OODGuard.fit(first, blob_loader(100), blob_loader(50, 1)).save("scorer.safetensors")
    assert OODGuard.load("scorer.safetensors", first)(blobs(9, shift=9)[0])[1].is_ood.all()
    with pytest.raises(ValueError, match="weights are not those"):
        OODGuard.load("scorer.safetensors", second)

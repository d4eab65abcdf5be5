"""A script that works without the monitor works with it, and ends with the same model."""

import copy
import io
import pickle
import sys
import tracemalloc
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import wandb
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils import data
from torch.utils.checkpoint import checkpoint

from lightning_ood import OODGuard, OODMonitorCallback, OODScorer
from tests.integration import failures
from tests.kit import BestIsFirst, Classifier, blob_loader, blobs, fitted, flagged, loader, predicted, trainer_with


class Merging(nn.Linear):
    """An adapter that eval mode adds to the weight, and training mode takes out."""

    def __init__(self):
        super().__init__(8, 8)
        self.weight.requires_grad_(False)
        self.change, self.merged = nn.Parameter(0.3 * torch.randn(8, 8)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += self.change.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight + self.change * (not self.merged), self.bias)


class Initialising(nn.Linear):
    """Sets its bias from the first batch that it sees, as ActNorm does."""

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.bias.data.copy_(-x.mean(0))
            self.ready.fill_(True)
        return super().forward(x)


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.calls, self.history, self.generator = 0, {"means": []}, torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.history["means"].append(x.mean().item())
        noise = torch.randn(8, generator=self.generator) + self.calls + sum(self.history["means"])
        return super().forward(x) + 0.01 * noise * self.training


class Growing(nn.Module):
    def forward(self, x):
        if not hasattr(self, "table"):
            self.register_buffer("table", torch.randn(8) + x.mean().item())
        return x + self.table


def observed():
    return nn.Sequential(nn.Linear(8, 8), torch.ao.quantization.FakeQuantize())


LAYERS = {
    "adapter": Merging,
    "first batch": Initialising,
    "memory": Remembering,
    "late buffer": Growing,
    "lazy": lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.3),
    "observer": observed,
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))),
}


def around(layer):
    return Classifier(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), LAYERS[layer](), nn.ReLU(), nn.Linear(8, 3)))


@pytest.mark.filterwarnings("error:OOD monitor")
@pytest.mark.parametrize("layer", LAYERS)
def test_training_ends_with_the_same_model(layer):
    def run(*callbacks):
        torch.manual_seed(1)
        model = around(layer)
        trainer_with(*callbacks, max_epochs=2, limit_val_batches=0).fit(model, blob_loader(100, shuffle=True))
        return model.state_dict(), model(blobs(9)[0]), torch.get_rng_state(), [one.training for one in model.modules()]

    arguments = {"calibration_dataloader": blob_loader(60, 1), "ood_dataloaders": blob_loader(9, shift=9)}
    monitor = OODMonitorCallback(every_n_epochs=1, **arguments)
    torch.testing.assert_close(run(monitor), run(), rtol=0, atol=0)
    assert monitor.scorer.is_calibrated


@pytest.mark.filterwarnings("error:Refitting")
@pytest.mark.parametrize("layer", LAYERS)
def test_flags_are_right_and_a_guard_leaves_the_model_alone(layer):
    trainer, model, monitor = fitted(around(layer), validation=blob_loader(300, 1))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    guard = OODGuard.from_monitor(monitor, model)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert guard(blobs(300, 2)[0])[1].is_ood.float().mean() < 0.12
    assert flagged(trainer, model, blob_loader(300, 2)) < 0.12
    assert flagged(trainer, model, blob_loader(30, shift=9)) == 1


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_fit_end", "on_test_batch_end", "on_predict_end"])
def test_other_callbacks_can_copy_pickle_and_script_the_model(hook):
    def export(self, trainer, module, *_):
        copies.append(pickle.loads(pickle.dumps(copy.deepcopy(module.net))))
        torch.jit.script(module.net)

    copies, model = [], Classifier()
    trainer = trainer_with(OODMonitorCallback(), type("Exports", (L.Callback,), {hook: export})())
    trainer.fit(model, blob_loader(100), blob_loader(50, 1))
    trainer.test(model, blob_loader(9))
    trainer.predict(model, blob_loader(9))
    assert not any(one._forward_hooks or one._forward_pre_hooks for one in copies[0].modules())


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="older torch has one setting")
def test_an_inherited_precision_setting_stays_inherited():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.fc = nn.GRU(2, 6, batch_first=True), nn.Linear(6, 3)

        def forward(self, x):
            return self.fc(self.rnn(x.unflatten(1, (4, 2)))[0][:, -1])

    torch.backends.fp32_precision = "tf32"
    try:
        assert fitted(Classifier(Recurrent()), detectors="deep_mahalanobis")[2].scorer.is_calibrated
        torch.backends.fp32_precision = "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    finally:
        torch.backends.fp32_precision = "none"


def test_compiled_code_is_kept_and_a_second_prediction_compiles_nothing():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    unrelated, model = torch.compile(lambda x: x.sin() + 1, backend=backend), Classifier()
    unrelated(torch.ones(2))
    model.net = torch.compile(model.net, backend=backend)
    trainer = fitted(model)[0]
    first, count = predicted(trainer, model, blob_loader(64, 2)), len(graphs)
    assert torch.equal(predicted(trainer, model, blob_loader(64, 2)), first)
    unrelated(torch.ones(2))
    assert len(graphs) == count


@pytest.mark.parametrize("step", failures.STEPS)
def test_a_failure_at_any_step_of_the_end_of_the_fit_costs_nothing(step):
    failures.check(step, {}, failures.run({}))


def test_a_failed_fit_can_be_finished_later():
    with failures.injected("gathering"), pytest.warns(UserWarning, match=r"The run goes on.*monitor\.fit"):
        trainer, model, monitor = fitted()
    monitor.fit(trainer, model, blob_loader(200), blob_loader(100, 1))
    assert OODMonitorCallback.from_checkpoint(trainer.checkpoint_callback.best_model_path).scorer.is_calibrated
    assert flagged(trainer, model, blob_loader(9, shift=9)) == 1


def test_a_stream_that_training_uses_up_is_replaced_by_validation_rows():
    class Queue(data.IterableDataset):
        rows = zip(*blobs(200), strict=True)

        def __iter__(self):
            return self.rows

    with pytest.warns(UserWarning, match="fitted on .* validation rows"):
        trainer, model, _ = fitted(train=data.DataLoader(Queue(), 20), validation=blob_loader(600, 1))
    assert trainer.global_step == 10
    assert flagged(trainer, model, blob_loader(500, 2)) < 0.1
    assert flagged(trainer, model, blob_loader(9, shift=9)) == 1


def test_a_console_that_prints_only_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    trainer, model, _ = fitted(ood_dataloaders={"→": blob_loader(9, shift=9)})
    trainer.test(model, blob_loader(9), verbose=False)
    assert rb"\u2192" in console.buffer.getvalue()


@pytest.mark.filterwarnings("error:OOD monitor")
@pytest.mark.parametrize("change", ["frozen left out", "a key added"])
def test_a_checkpoint_with_other_keys_than_the_model_gets_its_scorer(change):
    class Editing(BestIsFirst):
        def on_save_checkpoint(self, checkpoint):
            if change == "frozen left out":
                del checkpoint["state_dict"]["net.3.weight"]
            else:
                checkpoint["state_dict"]["teacher.weight"] = torch.ones(2)

    model, saver = Editing(), ModelCheckpoint("run", monitor="badness")
    model.net[3].requires_grad_(False)
    trainer_with(OODMonitorCallback(), saver, max_epochs=2).fit(model, blob_loader(200), blob_loader(100, 1))
    model.load_state_dict(torch.load(saver.best_model_path, weights_only=True)["state_dict"], strict=False)
    assert OODGuard.from_checkpoint(saver.best_model_path, model)(blobs(9, shift=9)[0])[1].is_ood.all()


def test_a_step_that_needs_what_a_validation_hook_makes():
    class Hooked(Classifier):
        def on_validation_start(self):
            self.scale = 2.0

        def validation_step(self, batch):
            self.log("loss", self.loss([self.scale * batch[0], batch[1]]))

        def on_validation_end(self):
            del self.scale

        def predict_step(self, batch):
            return self(2 * batch[0])

    trainer, model, _ = fitted(Hooked(), trainer_options={"num_sanity_val_steps": 0})
    assert not hasattr(model, "scale")
    assert flagged(trainer, model, blob_loader(300, 2)) < 0.15


def test_steps_that_take_one_batch_of_each_loader():
    class Paired(Classifier):
        def loss(self, batch):
            return super().loss(batch["labelled"]) + 0 * batch["other"][0].sum()

    loaders = (
        CombinedLoader({"labelled": blob_loader(200, seed), "other": blob_loader(200, 9)}, "min_size")
        for seed in (0, 1)
    )
    _, model, monitor = fitted(Paired(), *loaders)
    assert OODGuard.from_monitor(monitor, model)(blobs(300, 2)[0])[1].is_ood.float().mean() < 0.12


@pytest.mark.parametrize("reentrant", [False, True])
def test_deep_mahalanobis_under_activation_checkpointing(reentrant):
    class Checkpointed(Classifier):
        def forward(self, x):
            return checkpoint(self.net[3:], self.net[:3](x), use_reentrant=reentrant)

    trainer, model, _ = fitted(Checkpointed(), detectors="deep_mahalanobis")
    expected = OODGuard.fit(model.net, blob_loader(200), blob_loader(100, 1), detectors="deep_mahalanobis")
    torch.testing.assert_close(predicted(trainer, model, blob_loader(9, 2)), expected(blobs(9, 2)[0])[1].score)


def has_scorer(path):
    return "OODMonitorCallback" in torch.load(path, weights_only=True)["callbacks"]


@pytest.mark.parametrize("options", [{"monitor": "badness"}, {"monitor": "badness", "save_top_k": -1}])
def test_what_wandb_uploads_as_best_and_latest_has_its_scorer(options):
    logger, by_alias = L.pytorch.loggers.WandbLogger(save_dir=Path.cwd(), log_model="all"), {}

    def note(artifact, aliases):
        (entry,) = artifact.manifest.entries.values()
        by_alias.update(dict.fromkeys(aliases, has_scorer(entry.local_path)))

    logger.experiment.log_artifact = note
    trainer = trainer_with(OODMonitorCallback(), ModelCheckpoint("run", **options), logger=logger, max_epochs=3)
    trainer.fit(BestIsFirst(), blob_loader(100), blob_loader(50, 1))
    wandb.finish()
    assert by_alias == {"best": True, "latest": True}


@pytest.mark.parametrize("log_model", ["all", True])
def test_what_mlflow_uploads_has_its_scorer(log_model, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = L.pytorch.loggers.MLFlowLogger(tracking_uri=(tmp_path / "store").as_uri(), log_model=log_model)
    trainer = trainer_with(OODMonitorCallback(), ModelCheckpoint("run", monitor="badness"), logger=logger, max_epochs=2)
    trainer.fit(BestIsFirst(), blob_loader(100), blob_loader(50, 1))
    assert [has_scorer(path) for path in Path("store").rglob("*.ckpt")] == [True]


@pytest.mark.parametrize("sampler", [data.SequentialSampler, data.RandomSampler])
def test_neither_time_nor_memory_grows_with_the_data_set(sampler):
    class Huge(data.Dataset):
        rows, reads = list(zip(*blobs(997), strict=True)), 0

        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            self.reads += 1
            return self.rows[index % 997]

    rows, monitor = Huge(), OODMonitorCallback(detectors="mahalanobis")
    trainer = trainer_with(monitor)
    tracemalloc.start()
    monitor.fit(trainer, Classifier(), data.DataLoader(rows, 500, sampler=sampler(rows)), blob_loader(50, 1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows.reads < 15_000
    assert peak < 30e6


@pytest.mark.parametrize("rare", [1, 2, 4])
def test_no_stored_mean_rests_on_fewer_than_five_rows(rare):
    """Scores dip at a class's mean. They must not at the mean of a few far rows with a label of their own."""
    x, y = blobs(600)
    x[:rare], y[:rare] = 30 + torch.randn(rare, 8), 3
    scorers = [OODScorer(), OODScorer()]
    for scorer, rows in zip(scorers, (slice(None), slice(rare, None)), strict=True):
        for part, labels in zip(x[rows].split(100), y[rows].split(100), strict=True):
            scorer.update({"first": part, "last": part.abs()}, labels)
        scorer.finalize()
    mean = x[:rare].mean(0, keepdim=True)
    with_them, without = (scorer.raw_scores({"first": mean, "last": mean.abs()}) for scorer in scorers)
    torch.testing.assert_close(with_them, without, rtol=1e-3, atol=1e-3)


def test_set_names_that_would_merge_are_refused():
    with pytest.raises(ValueError, match="Two OOD sets would be logged as '1'"):
        OODMonitorCallback(ood_dataloaders={1: loader(torch.ones(2)), "1": loader(torch.ones(2))})

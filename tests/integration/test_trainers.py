import copy
import sys

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner

from lightning_ood import OODGuard, OODMonitorCallback
from tests.kit import BestIsFirst, Classifier, blob_loader, blobs, calibration_scores, fitted, predicted, trainer_with


def scores_match_a_direct_fit(trainer, model, **options):
    found = predicted(trainer, model, blob_loader(9, 2), **options)
    direct, twin = trainer_with(monitor := OODMonitorCallback()), Classifier(copy.deepcopy(model.net))
    monitor.fit(direct, twin, blob_loader(200), blob_loader(100, 1))
    return torch.allclose(found, predicted(direct, twin, blob_loader(9, 2)), rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("error:Refitting")
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])
def test_precisions(precision):
    trainer, model, monitor = fitted(trainer_options={"precision": precision}, ood_dataloaders=blob_loader(30, shift=9))
    assert trainer.test(model, blob_loader(50, 2), ckpt_path="best")[0]["ood/ood/auroc"] == 1
    # The extra pass saw exactly what the live loop sees.
    live = predicted(trainer, model, blob_loader(100, 1))
    assert live.dtype == torch.float32
    torch.testing.assert_close(live.sort().values, calibration_scores(monitor))


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "64-true"])
def test_a_float32_fit_is_still_its_weights_after_a_cast(precision):
    path = fitted()[0].checkpoint_callback.best_model_path
    trainer = trainer_with(OODMonitorCallback(), precision=precision)
    assert predicted(trainer, Classifier(), blob_loader(9, shift=9), "is_ood", ckpt_path=path).all()


@pytest.mark.parametrize("what", ["module", "network", "in place"])
def test_torch_compile(what):
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    torch.compiler.reset()
    model = plain = Classifier()
    net = model.net
    if what == "module":
        model = torch.compile(model, backend=backend)
    elif what == "network":
        model.net = torch.compile(net := torch.nn.Sequential(*net), backend=backend)
    else:
        model.compile(backend=backend)
    trainer, _, monitor = fitted(model)
    trainer.validate(model, blob_loader(32))  # compiles the eval graph, without hooks
    assert "net.2/dime" in monitor.scorer.keys
    runs.clear()
    found = predicted(trainer, model, blob_loader(64, 2))
    assert runs
    expected = OODGuard.from_checkpoint(trainer.checkpoint_callback.best_model_path, Classifier(net))(blobs(64, 2)[0])[
        1
    ]
    torch.testing.assert_close(found, expected.score, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(OODGuard.from_monitor(monitor, plain)(blobs(64, 2)[0])[1].score, expected.score)


@pytest.mark.filterwarnings("error:Refitting")
@pytest.mark.parametrize(
    "callback",
    [
        lambda: EarlyStopping("badness", patience=1),
        lambda: StochasticWeightAveraging(0.05, 2),
        lambda: ema(decay=0.5),
    ],
)
def test_callbacks_that_stop_training_or_swap_weights(callback):
    trainer, model = trainer_with(OODMonitorCallback(), callback(), max_epochs=4), BestIsFirst()
    trainer.fit(model, blob_loader(200), blob_loader(100, 1))
    assert scores_match_a_direct_fit(trainer, model)
    path = trainer.checkpoint_callback.best_model_path
    assert scores_match_a_direct_fit(trainer_with(OODMonitorCallback()), Classifier(), ckpt_path=path)


def ema(**arguments):
    return pytest.importorskip("lightning.pytorch.callbacks.weight_averaging").EMAWeightAveraging(**arguments)


def test_loading_the_raw_weights_of_an_ema_run_is_said():
    trainer, model = trainer_with(OODMonitorCallback(), ema(decay=0.5)), Classifier()
    trainer.fit(model, blob_loader(200), blob_loader(100, 1))
    with pytest.warns(UserWarning, match="raw weights were loaded"):
        assert scores_match_a_direct_fit(trainer, model, ckpt_path="best")


@pytest.mark.filterwarnings("error:Refitting")
def test_a_second_fit():
    trainer, model, _ = fitted()
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, blob_loader(200), blob_loader(100, 1))
    assert scores_match_a_direct_fit(trainer, model)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"fast_dev_run": True}, (32, 32)),
        ({"limit_train_batches": 2, "limit_val_batches": 0.5}, (64, 50)),
        ({"limit_val_batches": 0}, (200, 0)),
        ({"max_steps": 2}, (200, 100)),
        ({"check_val_every_n_epoch": 5, "num_sanity_val_steps": 0}, (200, 100)),
        ({"barebones": True, "logger": None, "enable_progress_bar": None}, (200, 100)),
    ],
)
def test_limits(options, rows):
    trainer, model, monitor = fitted(trainer_options=options, ood_dataloaders=blob_loader(90, shift=9))
    assert (monitor.metrics["ood/fit/samples"], monitor.metrics["ood/fit/calibration_samples"]) == rows
    assert trainer.test(model, blob_loader(50, 2))[0]["ood/ood/net.2/dime/auroc"] > 0.9


def test_fast_dev_run_with_a_batch_of_two():
    train, small = (blob_loader(9, seed, batch_size=2) for seed in (0, 1))
    trainer, model, _ = fitted(train=train, validation=small, trainer_options={"fast_dev_run": True})
    assert predicted(trainer, model, small).isfinite().all()


def test_the_tuner():
    trainer, model = trainer_with(OODMonitorCallback()), Classifier()
    model.lr = 0.05
    Tuner(trainer).lr_find(model, blob_loader(200), blob_loader(100, 1), num_training=20)
    trainer.fit(model, blob_loader(200), blob_loader(100, 1))
    assert scores_match_a_direct_fit(trainer, model)


@pytest.mark.filterwarnings("error:Refitting")
def test_configure_callbacks():
    class Configured(Classifier):
        def configure_callbacks(self):
            return OODMonitorCallback()

    trainer, model = trainer_with(), Configured()
    trainer.fit(model, blob_loader(200), blob_loader(100, 1))
    assert scores_match_a_direct_fit(trainer, model)
    assert scores_match_a_direct_fit(trainer, model, ckpt_path="best")


def test_two_monitors():
    def monitors():
        return [
            OODMonitorCallback(detectors=name, ood_dataloaders=blob_loader(9, shift=9))
            for name in ("mc_dropout", "knn")
        ]

    trainer, model = trainer_with(*monitors()), Classifier()
    trainer.fit(model, blob_loader(200), blob_loader(100, 1))
    assert {"ood/ood/output/mc_dropout/auroc", "ood_2/ood/net.2/knn/auroc"} < set(
        trainer.test(model, blob_loader(9))[0]
    )
    (batch,) = trainer.predict(model, blob_loader(9))
    assert batch["prediction"].shape == (9, 3)
    assert "predict_step" not in vars(trainer.strategy)
    path = trainer.checkpoint_callback.best_model_path
    (swapped,) = trainer_with(*monitors()[::-1]).predict(Classifier(), blob_loader(9), ckpt_path=path)
    assert torch.equal(swapped["ood_score"], batch["ood_2_score"])
    assert torch.equal(swapped["is_ood_2"], batch["is_ood"])


class WithData(Classifier):
    def __init__(self):
        super().__init__()
        self.add_module("0", torch.nn.Identity())

    def forward(self, x):
        return self.net(self._modules["0"](x))

    def train_dataloader(self):
        return blob_loader(200)

    def val_dataloader(self):
        return blob_loader(100, 1)

    def ood_dataloader(self):
        return {"far": blob_loader(20, shift=9)}


def test_a_yaml_configuration(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("""
trainer:
  max_epochs: 1
  accelerator: cpu
  enable_progress_bar: false
  callbacks:
    class_path: lightning_ood.OODMonitorCallback
    init_args:
      layers: [0, net.2]
      label_fn: false
      log_figures: false
      detectors: [knn, {class_path: lightning_ood.detectors.DIME, init_args: {rank: 3}}]
""")
    monkeypatch.setattr(sys, "argv", ["train"])
    cli = LightningCLI(WithData, args=["--config", "config.yaml"], run=False)
    cli.trainer.fit(cli.model)
    (metrics,) = cli.trainer.test(cli.model, blob_loader(50, 2))
    assert metrics["ood/far/0/dime/auroc"] == 1
    assert "ood/far/net.2/knn/auroc" in metrics


def test_other_sharded_strategies_are_refused_with_the_way_out():
    from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

    # Neither can be made without a GPU, and the refusal comes before any use.
    for kind in (FSDPStrategy, DeepSpeedStrategy):
        trainer = trainer_with(monitor := OODMonitorCallback())
        trainer._accelerator_connector.strategy = object.__new__(kind)
        with pytest.raises(ValueError, match=f"does not support {kind.__name__}.*ModelParallelStrategy"):
            monitor.setup(trainer, Classifier(), "fit")


@pytest.mark.parametrize("enabled", [False, True])
def test_progress_bars_follow_the_trainer(enabled, capfd):
    fitted(trainer_options={"enable_progress_bar": enabled})
    assert ("OOD calibration" in "".join(capfd.readouterr())) == enabled

import os
import signal
import sys
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from lightning_ood import OODMonitorCallback
from tests.kit import (
    BestIsFirst,
    Classifier,
    blob_loader,
    fitted,
    loader,
    mlp,
    predicted,
    run_python,
    sentences,
    trainer_with,
)

FIXTURES = Path(__file__).parent.parent / "fixtures"


def train(saver=None, model=None, plugins=None, **arguments):
    saver = ModelCheckpoint(**{"dirpath": "run", "monitor": "badness"} | (saver or {}))
    monitor, model = OODMonitorCallback(**arguments), model or BestIsFirst()
    trainer = trainer_with(monitor, saver, max_epochs=3, plugins=plugins)
    trainer.fit(model, blob_loader(200), blob_loader(100, 1))
    return trainer, model, monitor, saver


def from_scratch(path):
    """The scores of a scorer that is fitted directly on a checkpoint's weights."""
    model, monitor = Classifier.load_from_checkpoint(path), OODMonitorCallback()
    trainer = trainer_with(monitor)
    monitor.fit(trainer, model, blob_loader(200), blob_loader(100, 1))
    return predicted(trainer, model, blob_loader(9, 2))


def stored(path):
    return predicted(trainer_with(OODMonitorCallback()), Classifier(), blob_loader(9, 2), ckpt_path=path)


def test_a_fresh_process_gets_the_scorer_of_the_best_weights():
    paths = [train({"save_weights_only": only, "dirpath": f"run{only}"})[3].best_model_path for only in (False, True)]
    script = """
import sys, torch
from tests.kit import *
for path in sys.argv[1:]:
    trainer = trainer_with(OODMonitorCallback(ood_dataloaders=blob_loader(20, shift=9)))
    assert trainer.test(Classifier(), blob_loader(50, 2), ckpt_path=path)[0]["ood/ood/auroc"] == 1
    torch.save(predicted(trainer, Classifier(), blob_loader(9, 2), ckpt_path=path), path + ".scores")
"""
    run_python("-c", script, *paths)
    for path in paths:
        assert "epoch=0" in path
        torch.testing.assert_close(torch.load(path + ".scores"), from_scratch(path))


@pytest.mark.filterwarnings("error:Refitting")
@pytest.mark.parametrize(
    ("options", "plugins"),
    [
        ({"save_last": True}, None),
        ({"save_last": True}, AsyncCheckpointIO),
        ({"save_last": "link"}, None),
        ({"save_last": True, "dirpath": "memory://run"}, None),
    ],
)
def test_best_last_and_final_weights_each_meet_their_own_scorer(options, plugins, tmp_path):
    if "dirpath" in options:
        options = options | {"dirpath": f"memory://{tmp_path.name}"}
    trainer, model, _, saver = train(options, plugins=plugins and plugins())
    last = saver.last_model_path
    torch.save({"state_dict": model.state_dict(), "pytorch-lightning_version": "2.6.0"}, "final.ckpt")
    final = predicted(trainer, model, blob_loader(9, 2))
    torch.testing.assert_close(final, from_scratch("final.ckpt"))
    torch.testing.assert_close(
        predicted(trainer, model, blob_loader(9, 2), ckpt_path="best"), from_scratch(saver.best_model_path)
    )
    torch.testing.assert_close(stored(last), from_scratch(last))
    assert os.path.islink(last) == (options["save_last"] == "link")


@pytest.mark.parametrize(
    ("saver", "which", "expected"),
    [
        ({"save_top_k": 2}, "all", 2),
        ({"save_top_k": -1, "monitor": None}, "all", 3),
        ({"save_top_k": 3}, "best", 2),
        ({}, "none", 0),
    ],
)
def test_which_files_get_a_scorer(saver, which, expected):
    Path("run").mkdir()
    Path("run/other.ckpt").write_text("another run's")
    train(saver, checkpoints=which)
    paths = [
        path
        for path in Path("run").glob("epoch*")
        if "OODMonitorCallback" in torch.load(path, weights_only=True)["callbacks"]
    ]
    assert len(paths) == expected
    for path in paths:
        torch.testing.assert_close(stored(path), from_scratch(path))
    assert Path("run/other.ckpt").read_text() == "another run's"


def test_a_resumed_run_leaves_the_first_runs_files_alone():
    best = train()[3].best_model_path
    before, monitor = Path(best).read_bytes(), OODMonitorCallback()
    for epochs in (1, 4):  # a finished run, then one that goes on
        trainer = trainer_with(monitor, ModelCheckpoint("second", monitor="badness"), max_epochs=epochs)
        trainer.fit(model := BestIsFirst(), blob_loader(200), blob_loader(100, 1), ckpt_path=best)
        trainer.save_checkpoint("resumed.ckpt")
        torch.testing.assert_close(predicted(trainer, model, blob_loader(9, 2)), from_scratch("resumed.ckpt"))
    assert Path(best).read_bytes() == before


def test_changed_weights_get_an_announced_refit_or_an_error():
    trainer, model, _, saver = train()
    model.net[0].weight.data[0, 0] += 1
    with pytest.warns(UserWarning, match=r"Refitting.*1 of \d+ tensors differ, first 'net.0.weight'"):
        scores = predicted(trainer, model, blob_loader(9, 2))
    trainer.save_checkpoint("changed.ckpt")
    torch.testing.assert_close(scores, from_scratch("changed.ckpt"))
    for other in (model, Classifier(mlp(5)), Classifier(torch.nn.Linear(8, 3))):
        with pytest.raises(RuntimeError, match=r"fitted on other weights.*monitor\.fit"):
            trainer_with(OODMonitorCallback.from_checkpoint(saver.best_model_path)).predict(other, blob_loader(9))


def test_a_scorer_of_other_settings_is_not_passed_off():
    path = train(detectors="knn")[3].best_model_path
    assert stored(path).isfinite().all()
    with pytest.raises(RuntimeError, match="fitted with detectors"):
        trainer_with(OODMonitorCallback(detectors="dime")).predict(Classifier(), blob_loader(9), ckpt_path=path)


@pytest.mark.parametrize(
    "functions", [{"forward_fn": lambda module, batch: module(batch[0])}, {"layers": {"net.2": lambda x: x[:, :4]}}]
)
def test_functions_must_be_given_again(functions):
    path = train(**functions)[3].best_model_path
    assert OODMonitorCallback.from_checkpoint(path, **functions).scorer.is_calibrated
    with pytest.raises(ValueError, match=f"fitted with {next(iter(functions))}.*pass the same again"):
        OODMonitorCallback.from_checkpoint(path)


def cut_tensor(state):
    name = max(state["tensors"], key=lambda name: state["tensors"][name].numel())
    state["tensors"][name] = state["tensors"][name][:-1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(format=3), "format 3.*Upgrade"),
        (lambda state: state.pop("header"), "damaged"),
        (lambda state: state.update(header=state["header"][:-9]), "damaged"),
        (lambda state: state["tensors"].popitem(), "damaged"),
        (cut_tensor, "damaged"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(damage, message):
    checkpoint = torch.load(FIXTURES / "format_1.ckpt", weights_only=True)
    damage(checkpoint["callbacks"]["OODMonitorCallback"])
    torch.save(checkpoint, "damaged.ckpt")
    for use in (OODMonitorCallback.from_checkpoint, stored):
        with pytest.raises(ValueError, match=message):
            use("damaged.ckpt")


def test_a_checkpoint_loads_without_this_package():
    script = "import sys, torch; torch.load(sys.argv[1], weights_only=True); assert 'lightning_ood' not in sys.modules"
    assert run_python("-c", script, train()[3].best_model_path).returncode == 0


class FullDisk(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if "OODMonitorCallback" not in checkpoint["callbacks"]:
            return super().save_checkpoint(checkpoint, path)
        Path(path).write_bytes(b"half a file")
        self.fail()

    def fail(self):
        raise OSError(28, "No space left on device")


def test_a_full_disk_leaves_the_old_file_whole():
    with pytest.warns(UserWarning, match="No space.*The run goes on"):
        train(plugins=FullDisk())
    (path,) = Path("run").iterdir()
    assert torch.load(path, weights_only=True)["epoch"] == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_process_leaves_the_old_file_whole():
    script = """
import os, signal
from tests.integration.test_checkpoints import FullDisk, train
FullDisk.fail = lambda self: os.kill(os.getpid(), signal.SIGKILL)
train(plugins=FullDisk())
"""
    assert run_python("-c", script, check=False).returncode == -signal.SIGKILL
    (path,) = Path("run").glob("*.ckpt")
    assert torch.load(path, weights_only=True)["epoch"] == 0


def test_an_exception_in_an_extra_pass_leaves_everything_as_it_was():
    class Failing(BestIsFirst):
        final = None

        def on_train_end(self):
            self.final = {name: tensor.clone() for name, tensor in self.state_dict().items()}
            self.random_state = torch.get_rng_state()

        def forward(self, x):
            if self.final and not torch.equal(self.final["net.0.weight"], self.net[0].weight):
                raise ZeroDivisionError  # while the best weights are loaded
            return super().forward(x)

    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        train(model=(model := Failing()))
    torch.testing.assert_close(model.state_dict(), model.final, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), model.random_state)
    assert all(one.training and not one._forward_hooks and not one._forward_pre_hooks for one in model.modules())
    assert [torch.load(path, weights_only=True)["epoch"] for path in Path("run").iterdir()] == [0]


def test_diverged_final_weights_do_not_cost_the_best_checkpoint_its_scorer():
    class Diverging(BestIsFirst):
        def on_train_end(self):
            self.net[0].weight.data.fill_(torch.nan)

    with pytest.warns(UserWarning, match="for the final weights failed.*diverged"):
        path = train(model=Diverging())[3].best_model_path
    torch.testing.assert_close(stored(path), from_scratch(path))


def test_monitor_fit_completes_an_interrupted_run():
    class Interrupted(BestIsFirst):
        def on_train_epoch_start(self):
            if self.current_epoch:
                raise InterruptedError

    trainer = trainer_with(monitor := OODMonitorCallback(), max_epochs=2)
    with pytest.raises(InterruptedError):
        trainer.fit(model := Interrupted(), blob_loader(200), blob_loader(100, 1))
    path = trainer.checkpoint_callback.best_model_path
    with pytest.raises(ValueError, match="holds no OOD scorer"):
        OODMonitorCallback.from_checkpoint(path)
    monitor.fit(trainer, model, blob_loader(200), blob_loader(100, 1))
    torch.testing.assert_close(stored(path), from_scratch(path))


def test_the_file_keeps_its_mode_and_time():
    class Marking(Classifier):
        def on_train_end(self):
            os.chmod(self.trainer.checkpoint_callback.best_model_path, 0o640)
            os.utime(self.trainer.checkpoint_callback.best_model_path, (1e9, 1e9))

    status = os.stat(fitted(Marking())[0].checkpoint_callback.best_model_path)
    assert (status.st_mode & 0o777, status.st_mtime) == (0o640, 1e9)


@pytest.mark.parametrize("hook", ["on_predict_start", "on_predict_epoch_start"])
def test_weights_that_the_module_swaps_in_are_noticed(hook):
    trainer, model, _ = fitted()
    setattr(model, hook, lambda: model.net[0].weight.data.mul_(3))
    with pytest.warns(UserWarning, match="Refitting"):
        assert predicted(trainer, model, blob_loader(300, 2), "is_ood").float().mean() < 0.15


def test_a_new_calibration_also_reaches_the_best_checkpoints_scorer():
    trainer, model, monitor, _ = train()
    monitor.calibrate(trainer, model, blob_loader(300, 3, shift=1))
    flags = predicted(trainer, model, blob_loader(500, 4, shift=1), "is_ood", ckpt_path="best")
    assert monitor.scorer.calibration_samples == 300
    assert flags.float().mean() < 0.1


def test_the_modules_load_hook_runs_only_where_the_weights_need_it():
    class Hooked(BestIsFirst):
        loads: ClassVar[list] = []
        strips = False

        def on_save_checkpoint(self, checkpoint):
            if self.strips:
                checkpoint["aside"] = checkpoint["state_dict"].pop("net.0.bias")

        def on_load_checkpoint(self, checkpoint):
            self.loads.append(checkpoint["epoch"])
            checkpoint["state_dict"]["net.0.bias"] = checkpoint["aside"]

    train(model=Hooked())
    assert not Hooked.loads
    Hooked.strips = True
    path = train({"dirpath": "stripped"}, model=Hooked())[3].best_model_path
    assert predicted(trainer_with(OODMonitorCallback()), Hooked(), blob_loader(9), ckpt_path=path).isfinite().all()


def test_weights_that_change_as_they_are_used_still_match_their_checkpoint():
    def model():
        return Classifier(torch.nn.Sequential(torch.nn.EmbeddingBag(20, 8, max_norm=1.0), torch.nn.Linear(8, 3)))

    train_rows, validation = (loader(sentences(rows), torch.arange(rows) % 3) for rows in (99, 50))
    options = {"trainer_options": {"limit_val_batches": 0}, "calibration_dataloader": validation}
    path = fitted(model(), train_rows, **options)[0].checkpoint_callback.best_model_path
    assert len(predicted(trainer_with(OODMonitorCallback()), model(), validation, ckpt_path=path)) == 50

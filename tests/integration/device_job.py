"""Run by test_devices.py in a process of its own, which the simulated device needs: `pytest device_job.py`."""

import pytest
import torch

from lightning_ood import OODGuard, OODMonitorCallback, OODScorer
from lightning_ood.base.transfers import float64_device
from lightning_ood.detectors import Detector
from tests.kit import (
    Classifier,
    Segmenter,
    Tagger,
    blob_loader,
    blobs,
    cnn,
    images,
    loader,
    mlp,
    predicted,
    scenes,
    tagged,
    trainer_with,
)
from tests.simulated_device import DEVICE, state, trainer_options

EVERY_DETECTOR = [name for name, kind in Detector.by_name.items() if kind.__module__.startswith("lightning_ood")]
MODELS = {
    "table": (mlp, lambda rows: blobs(rows, rows), {"group_fn": "class", "explain": True}),
    "images": (cnn, images, {"explain": True, "log_inputs": True}),
    "tokens": (Tagger, tagged, {}),
    "pixels": (Segmenter, scenes, {"log_inputs": True}),
    "every detector": (mlp, lambda rows: blobs(rows, rows), {"detectors": EVERY_DETECTOR, "layers": "net.6:input"}),
}


@pytest.fixture(autouse=True)
def _asks_anew_for_float64():
    float64_device.cache_clear()


def assert_close(first, second):
    torch.testing.assert_close(first.cpu(), second.cpu(), rtol=0.02, atol=0.02)


@pytest.mark.filterwarnings("error:Refitting", "error:OOD monitor")
@pytest.mark.parametrize("float64", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_the_life_cycle_and_checkpoints_both_ways(name, float64, monkeypatch):
    monkeypatch.setattr(state, "float64", float64)
    net, rows, arguments = MODELS[name]
    train, validation, test = (loader(*rows(count)) for count in (150, 80, 30))
    model, monitor = Classifier(net()), OODMonitorCallback(ood_dataloaders=test, **arguments)
    trainer = trainer_with(monitor, **trainer_options())
    trainer.fit(model, train, validation)
    assert monitor.scorer.device == model.device == torch.device("cpu")
    assert trainer.test(model, test, ckpt_path="best")[0]["ood/ood/auroc"] == pytest.approx(0.5, abs=0.01)
    scores, path = predicted(trainer, model, test), trainer.checkpoint_callback.best_model_path
    assert monitor.scorer.device == torch.device("cpu")
    assert_close(predicted(trainer_with(OODMonitorCallback()), Classifier(net()), test, ckpt_path=path), scores)

    on_cpu = trainer_with(monitor := OODMonitorCallback(**arguments))
    monitor.fit(on_cpu, model, train, validation)
    on_cpu.save_checkpoint("cpu.ckpt")
    expected = predicted(on_cpu, model, test)
    if name != "every detector":  # mixtures and landmarks may fall otherwise
        assert_close(scores, expected)
    fresh = trainer_with(OODMonitorCallback(), **trainer_options())
    assert_close(predicted(fresh, Classifier(net()), test, ckpt_path="cpu.ckpt"), expected)

    guard, x = OODGuard.from_checkpoint("cpu.ckpt", model), test.dataset.tensors[0]
    model.to(DEVICE)
    result = guard(x.to(DEVICE))[1]
    assert result.is_ood.device == DEVICE
    assert_close(result.score, expected)
    assert_close(guard.cpu()(x)[1].score, expected)


def test_a_plain_model_is_fitted_where_it_is():
    net, x = mlp(), blobs(9, 2)[0]
    expected = OODGuard.fit(net, blob_loader(150), blob_loader(80, 1))(x)[1].score
    assert_close(OODGuard.fit(net.to(DEVICE), blob_loader(150), blob_loader(80, 1))(x.to(DEVICE))[1].score, expected)


def test_a_scorer_keeps_its_device_when_it_loads_a_state():
    scorer, (z, labels) = OODScorer(), blobs(200)
    scorer.update({"z": z.to(DEVICE)}, labels.to(DEVICE))
    scorer.finalize()
    scorer.calibrate({"z": blobs(50, 1)[0].to(DEVICE)})
    on_cpu, on_device = OODScorer(), OODScorer().to(DEVICE)
    on_cpu.load_state_dict(scorer.state_dict())
    on_device.load_state_dict(on_cpu.state_dict())
    assert_close(on_cpu({"z": z}).score, on_device({"z": z.to(DEVICE)}).score)


def ours(counter):
    """The count of what happened within the package, and not in the model or in Lightning under it."""
    passing_through = ("capture/extractor.py", "fitting/backend.py", "integration/backend.py", "integration/live.py")
    return {
        key: count for key, count in counter.items() if key[0] and not key[0].startswith((*passing_through, "guard"))
    }


@pytest.mark.parametrize("name", ["table", "images", "tokens", "pixels"])
def test_at_most_one_wait_for_ten_batches(name):
    net, rows, _ = MODELS[name]

    def waits(batches):
        model, data, found = Classifier(net()), [loader(*rows(2 * batches + more), batch_size=2) for more in (0, 2)], []
        trainer = trainer_with(monitor := OODMonitorCallback(), **trainer_options())
        for stage in (monitor.fit, trainer.test, trainer.predict):
            state.syncs.clear()
            stage(trainer, model, *data) if stage == monitor.fit else stage(model, data[1])
            found.append(ours(state.syncs))
        return found

    for passes, few, many in zip((2, 1, 1), waits(32), waits(52), strict=True):
        assert sum(many.values()) - sum(few.values()) <= passes * 20 / 10, {
            key: count - few.get(key, 0) for key, count in many.items() if count > few.get(key, 0)
        }


def test_a_guarded_call_never_waits_and_launches_few_operations():
    guard = OODGuard.fit(net := cnn().eval(), loader(*images(150)), loader(*images(700))).to(DEVICE)
    guard(x := images(1)[0].to(DEVICE))
    counts = []
    for call in (net, guard):
        state.syncs.clear()
        state.operations.clear()
        with torch.no_grad():
            call(x)
        counts.append(state.operations.total())
    assert not state.syncs
    assert counts[1] - counts[0] <= 60, state.operations

"""Stored scorers keep their answers. The fixtures are never written again: they stand for files that users hold."""

import os
import sys
from pathlib import Path

import pytest
import torch

from lightning_ood import OODGuard, OODMonitorCallback, OODScorer
from lightning_ood.detectors import DIME, Detector
from tests.fixtures.models import CASES
from tests.kit import Classifier, blob_loader, blobs, cnn, fitted, images, loader, predicted, trainer_with

FIXTURES = Path(__file__).parent.parent / "fixtures"
STORED = sorted(FIXTURES.glob("format_*/*.ckpt"))


@pytest.mark.filterwarnings("error:Refitting")
@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_fixture_gives_its_p_values_in_every_way(path):
    make, _, arguments = CASES[path.stem]
    expected, model = torch.load(path.with_suffix(".pt"), weights_only=True), make()
    inputs = expected.pop("inputs")
    for monitor in (OODMonitorCallback(), OODMonitorCallback(**arguments)):
        (batch,) = trainer_with(monitor).predict(model, loader(inputs, batch_size=99), ckpt_path=path)
        torch.testing.assert_close(batch["ood_p_value"], expected["p_value"])
    OODGuard.load(path.with_suffix(".safetensors"), model).save("again.safetensors")
    for guard in (
        OODGuard.from_checkpoint(path, model),
        OODGuard.load(path.with_suffix(".safetensors"), model),
        OODGuard.load("again.safetensors", model),
    ):
        result = guard(inputs)[1]
        assert torch.equal(result.p_value, expected["p_value"])
        for field, value in expected.items():
            found = dict(result.scores) if field == "scores" else getattr(result, field)
            if field == "ood_reason":
                assert found == value
            else:
                torch.testing.assert_close(found, value, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["ood", "every_detector"])
def test_every_detector_of_format_1_scores_the_same(name):
    path, expected = FIXTURES / "format_1.ckpt", torch.load(FIXTURES / "format_1_scores.pt", weights_only=True)
    model = Classifier.load_from_checkpoint(path)
    guards = [OODGuard.from_checkpoint(path, model, name=name)]
    guards += [OODGuard.load(FIXTURES / "format_1.safetensors", model)] * (name == "ood")
    for guard in guards:
        result = guard(expected["inputs"])[1]
        torch.testing.assert_close(result.scores | {"fused": result.score}, expected[name], rtol=1e-3, atol=1e-3)


def change_every_constant(monkeypatch):
    changed = []
    for name, module in list(sys.modules.items()):
        if name.startswith(
            tuple(f"lightning_ood.{part}" for part in ("scoring", "detectors", "statistics", "capture"))
        ):
            for constant, value in list(vars(module).items()):
                if constant.isupper() and type(value) in (int, float):
                    monkeypatch.setattr(module, constant, 3 * value)
                    changed.append(constant)
                elif constant.endswith("HANDICAPS"):
                    monkeypatch.setattr(module, constant, {group: 3 * one for group, one in value.items()})
    return changed


@pytest.mark.parametrize("every_detector", [False, True])
def test_a_stored_scorers_answers_do_not_follow_the_constants(every_detector, monkeypatch):
    names = [name for name, kind in Detector.by_name.items() if kind.__module__.startswith("lightning_ood")]
    net = cnn()
    net.insert(6, torch.nn.Dropout(0.2))
    arguments = {"detectors": names, "layers": "net.7:input"} if every_detector else {}
    _, model, monitor = fitted(Classifier(net), loader(*images(200)), loader(*images(100)), explain=True, **arguments)
    guard, x = OODGuard.from_monitor(monitor, model), 1.2 * images(30)[0]
    guard.save("scorer.safetensors")
    before = guard(x)[1]
    before = before._replace(scores=dict(before.scores))
    assert {"SHARPNESS", "LAYOUT_CELLS", "DEFAULT_EPSILON"} < set(change_every_constant(monkeypatch))
    after = OODGuard.load("scorer.safetensors", model)(x)[1]
    for field in ("score", "p_value", "ood_attribution"):
        assert torch.equal(getattr(after, field), getattr(before, field))
    assert all(torch.equal(after.scores[key], scores) for key, scores in before.scores.items())


@pytest.mark.filterwarnings("error:Refitting")
def test_a_detector_may_gain_an_option(monkeypatch):
    trainer, model, _ = fitted(detectors=DIME(rank=3))
    expected, original = predicted(trainer, model, blob_loader(9, 2)), DIME.__init__

    def newer(self, explained_variance=None, rank=None, centred=False):
        original(self, explained_variance, rank)
        self.centred = centred

    monkeypatch.setattr(DIME, "__init__", newer)
    path, later = trainer.checkpoint_callback.best_model_path, trainer_with(OODMonitorCallback(detectors=DIME(rank=3)))
    assert torch.equal(predicted(later, model, blob_loader(9, 2), ckpt_path=path), expected)
    with pytest.raises(RuntimeError, match="fitted with detectors"):
        predicted(
            trainer_with(OODMonitorCallback(detectors=DIME(rank=3, centred=True))),
            model,
            blob_loader(9),
            ckpt_path=path,
        )


def test_two_user_detectors_with_one_name_load_as_themselves():
    def largest():
        class Extreme(Detector):
            def forward(self, z):
                return z.amax(1)

        return Extreme()

    def smallest():
        class Extreme(Detector):
            def forward(self, z):
                return z.amin(1)

        return Extreme()

    rows, scorers = {"z": blobs(20)[0]}, [OODScorer(make()) for make in (largest, smallest)]
    for scorer, expected in zip(scorers, (rows["z"].amax(1), rows["z"].amin(1)), strict=True):
        scorer.update(rows)
        scorer.finalize()
        (loaded := OODScorer()).load_state_dict(scorer.state_dict())
        assert torch.equal(loaded.raw_scores(rows)["z/extreme"], expected)


def test_files_that_cannot_be_read_or_written_are_named():
    trainer, model, monitor = fitted()
    content = Path(trainer.checkpoint_callback.best_model_path).read_bytes()
    for length in (0, 100, len(content) // 2):
        Path("cut.ckpt").write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"cut\.ckpt is damaged or cut short"):
            OODGuard.from_checkpoint("cut.ckpt", model)
    Path("locked").mkdir(0o500)
    for folder in ["missing", *["locked"] * (not os.access("locked", os.W_OK))]:
        with pytest.raises(OSError, match=f"Cannot write to the folder .*{folder}.*read-only"):
            OODGuard.from_monitor(monitor, model).save(f"{folder}/scorer.safetensors")

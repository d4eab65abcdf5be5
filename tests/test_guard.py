from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from lightning_ood import OODGuard
from lightning_ood.detectors import Detector
from lightning_ood.detectors.base import RERUNS
from tests.capture.test_models import Pooled
from tests.kit import (
    Classifier,
    Regressor,
    TextClassifier,
    as_loader,
    blobs,
    cnn,
    fitted,
    images,
    loader,
    needs_onnx_export,
    predicted,
    sentences,
    text_batches,
    tiny_bert,
)


def on_images(**arguments):
    return fitted(Classifier(cnn()), loader(*images(200)), loader(*images(100)), **arguments)


def test_every_way_to_make_a_guard_agrees_with_predict():
    trainer, model, monitor = on_images()
    path, x = trainer.checkpoint_callback.best_model_path, images(9)[0]
    expected = predicted(trainer, model, loader(x))
    OODGuard.from_checkpoint(path, model, submodule="net").save("scorer.safetensors")
    guards = [
        OODGuard.from_checkpoint(path, model),
        OODGuard.from_checkpoint(path, model.net, submodule="net"),
        OODGuard.from_monitor(monitor, model, submodule="net"),
        OODGuard.load("scorer.safetensors", model.net).train(),
    ]
    for guard in guards:
        torch.testing.assert_close(guard(x)[1].score, expected)
    prediction, result = guards[0](x=x)
    assert all(one.training and not one._forward_hooks for one in model.modules())
    assert torch.equal(prediction, model.eval()(x))
    assert torch.equal(result.p_value, predicted(trainer, model, loader(x), "ood_p_value"))


def test_other_weights_and_other_files_are_refused():
    trainer, model, monitor = fitted()
    path, guard = trainer.checkpoint_callback.best_model_path, OODGuard.from_monitor(monitor, model)
    with pytest.raises(ValueError, match="tensors differ"):
        OODGuard.from_checkpoint(path, Classifier())
    with pytest.raises(ValueError, match="pass submodule"):
        OODGuard.from_checkpoint(path, model.net)
    with pytest.raises(ValueError, match="Did you mean 'net'"):
        OODGuard.from_checkpoint(path, model, submodule="nett")
    guard.save("scorer.safetensors")
    Path("cut.safetensors").write_bytes(Path("scorer.safetensors").read_bytes()[:-9])
    for file in (path, "cut.safetensors"):
        with pytest.raises(ValueError, match="damaged, or was not written by"):
            OODGuard.load(file, model)
    model.load_state_dict(Classifier().state_dict())
    with pytest.raises(ValueError, match="tensors differ"):
        guard(blobs(3)[0])


@pytest.mark.parametrize("detectors", [None, ["mc_dropout", "deep_mahalanobis"]])
def test_threads_do_not_mix_their_rows(detectors):
    _, model, monitor = fitted(detectors=detectors)
    guard, batches = OODGuard.from_monitor(monitor, model), [blobs(1 + seed % 7, seed)[0] for seed in range(40)]
    with ThreadPoolExecutor(8) as pool:
        for x, (_, result) in zip(batches, list(pool.map(guard, batches)), strict=True):
            torch.testing.assert_close(result.score, guard(x)[1].score)


def check_onnx(guard, example, batches, expected):
    guard.export_onnx("model.onnx", example)
    session = onnxruntime.InferenceSession("model.onnx")
    names = [output.name for output in session.get_outputs()]
    assert names[:4] == ["prediction", "ood_score", "ood_p_value", "is_ood"]
    for inputs, wanted in zip(batches, expected, strict=True):
        found = dict(zip(names, session.run(None, {name: x.numpy() for name, x in inputs.items()}), strict=True))
        np.testing.assert_allclose(found["ood_score"], wanted["ood_score"], rtol=1e-3, atol=1e-3)
        for name in names[2:]:
            np.testing.assert_array_equal(
                found[name], wanted[name]
            ) if "is_ood" in name else np.testing.assert_allclose(found[name], wanted[name], atol=0.011)
    return found


@needs_onnx_export
def test_onnx_of_a_cnn():
    trainer, model, monitor = on_images()
    batches = [images(1)[0], images(5, (3, 14, 9))[0], images(30)[0] * torch.linspace(1, 2, 30)[:, None, None, None]]
    batches[2][1, 0, 0, 0] = torch.nan
    expected = trainer.predict(model, as_loader([[x] for x in batches]))
    found = check_onnx(OODGuard.from_monitor(monitor, model), images(1)[0], [{"x": x} for x in batches], expected)
    assert found["ood_score"][1] == np.inf
    assert 1 < found["is_ood"].sum() < 30


@needs_onnx_export
def test_onnx_of_a_padded_text_model():
    trainer, model, monitor = fitted(TextClassifier(tiny_bert()), text_batches(200), text_batches(100))
    example, *batches = (
        {"input_ids": ids, "attention_mask": (ids > 0).long()}
        for ids in (sentences(3, 5), sentences(1, 4), sentences(20, 13))
    )
    batches[1]["attention_mask"][2] = 0  # a row without tokens has no embedding
    guard = OODGuard.from_monitor(monitor, model, submodule="net")
    assert check_onnx(guard, example, batches, trainer.predict(model, as_loader(batches)))["is_ood"][2]


@needs_onnx_export
def test_onnx_with_token_flags():
    train, validation = (loader(sentences(rows), torch.arange(rows) % 3) for rows in (200, 150))
    trainer, model, monitor = fitted(
        Classifier(Pooled(0)), train, validation, layers={"net.embedding": "token", "net.mix": "max"}
    )
    ids, guard = sentences(7, 12), OODGuard.from_monitor(monitor, model)
    guard.export_onnx("model.onnx", sentences(3))
    found = onnxruntime.InferenceSession("model.onnx").run(["ood_score", "token_p_value"], {"x": ids.numpy()})
    np.testing.assert_allclose(found[0], predicted(trainer, model, [[ids]]), rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(found[1], predicted(trainer, model, [[ids]], "token_p_value"), atol=1e-6)
    assert found[1][(ids > 0).numpy()].std() > 0.1


@needs_onnx_export
def test_onnx_of_every_detector_without_extra_passes():
    names = [
        name
        for name, kind in Detector.by_name.items()
        if kind.__module__.startswith("lightning_ood") and not kind.needs & RERUNS
    ]
    trainer, model, monitor = fitted(detectors=names, layers="net.6:input")
    x = torch.cat([blobs(20, 3)[0], blobs(3, shift=2)[0], torch.full((1, 8), torch.nan)])
    assert check_onnx(OODGuard.from_monitor(monitor, model), x[:2], [{"x": x}], trainer.predict(model, loader(x)))[
        "is_ood"
    ][-1]


@needs_onnx_export
def test_detectors_with_extra_passes_are_refused_by_name():
    _, model, monitor = fitted(detectors=["mc_dropout", "knn"])
    with pytest.raises(ValueError, match="extra passes of mc_dropout"):
        OODGuard.from_monitor(monitor, model).export_onnx("model.onnx", blobs(2)[0])


def test_torch_export_and_compile():
    _, model, monitor = on_images()
    guard, x = OODGuard.from_monitor(monitor, model, submodule="net"), images(7)[0]
    exported = torch.export.export(guard, (x[:3],), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),)).module()
    torch.compiler.reset()
    for served in (exported, torch.compile(guard, backend="aot_eager", fullgraph=True)):
        for rows in (x, x[:4]):
            torch.testing.assert_close(served(rows)[1][:3], guard(rows)[1][:3], rtol=1e-4, atol=1e-4)
    torch.export.save(torch.export.export(guard, (x,)), "guard.pt2")
    torch.testing.assert_close(torch.export.load("guard.pt2").module()(x)[1].score, guard(x)[1].score)


def test_export_leaves_no_stand_in_classes_among_the_detectors():
    class Length(Detector):
        def forward(self, z):
            return z.norm(dim=1)

    _, model, monitor = fitted(detectors=[Length(), "mahalanobis", "class_mahalanobis", "relative_mahalanobis"])
    guard, known = OODGuard.from_monitor(monitor, model), dict(Detector.by_name)
    torch.export.export(guard, (torch.randn(3, 8),))
    guard.save("scorer.safetensors")
    assert Detector.by_name == known
    assert type(OODGuard.load("scorer.safetensors", model).scorer.detectors["net.2/length"]) is Length
    del Detector.by_name["length"]


def test_a_cast_guard_keeps_its_scorer_in_float32():
    _, model, monitor = fitted(Regressor(), *(loader(torch.randn(100, 8), torch.randn(100, 1)) for _ in range(2)))
    prediction, result = OODGuard.from_monitor(monitor, model).bfloat16()(torch.full((2, 8), 9.0).bfloat16())
    assert (prediction.dtype, result.score.dtype, result.is_ood.tolist()) == (torch.bfloat16, torch.float32, [True] * 2)


@needs_onnx_export
def test_onnx_inputs_may_be_named_like_operations():
    class TwoInputs(Classifier):
        def forward(self, cat, relu):
            return self.net(torch.cat([cat, relu], 1))

        def loss(self, batch):
            return torch.nn.functional.cross_entropy(self(*batch[0].split(4, 1)), batch[1])

    _, model, monitor = fitted(TwoInputs())
    guard, (cat, relu) = OODGuard.from_monitor(monitor, model), blobs(5)[0].split(4, 1)
    result = guard(cat, relu)[1]
    expected = {"ood_score": result.score, "ood_p_value": result.p_value, "is_ood": result.is_ood}
    assert len(check_onnx(guard, (cat[:2], relu[:2]), [{"cat": cat, "relu": relu}], [expected])["is_ood"]) == 5


def test_inputs_of_another_form_are_named():
    _, model, monitor = fitted(Classifier(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))))
    with pytest.raises(RuntimeError, match="was fitted on the likes of"):
        OODGuard.from_monitor(monitor, model)(torch.ones(2, 4, 8))

"""The code in the manual, and the examples that need no download, run."""

import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch

import lightning_ood
from lightning_ood.detectors import Detector
from tests.kit import ROOT, needs_onnx_export, run_python

FIRST, RECIPES = ROOT / "docs/index.md", ROOT / "docs/recipes.md"
PAGES = [FIRST, *sorted(set((ROOT / "docs").glob("*.md")) - {FIRST}), ROOT / "README.md", ROOT / "CHANGELOG.md"]


def run(*pages):
    namespace = {"__name__": "manual"}
    for page in pages:
        for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            exec(compile(block, str(page), "exec"), namespace)
    return namespace


@needs_onnx_export
def test_the_manuals_code_runs():
    namespace = run(*(page for page in PAGES if page != RECIPES))  # later pages go on from the first one's model
    assert namespace["metrics"]["ood/far/auroc"] > 0.9
    assert Path("model.onnx").exists()


@pytest.mark.filterwarnings("error:OOD monitor", "error:The OOD scorer")
def test_the_recipes_run():
    namespace = run(RECIPES)
    assert namespace["flags"]["pixel_is_ood"].shape == (4, 16, 16)
    assert namespace["image_guard"](5 * torch.randn(2, 3, 16, 16))[1].is_ood.all()


def test_every_public_class_is_in_the_reference_with_its_arguments():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    kinds = [getattr(lightning_ood, name) for name in lightning_ood.__all__]
    for kind in kinds + [one for one in Detector.by_name.values() if one.__module__.startswith("lightning_ood")]:
        assert f".{kind.__name__}\n" in page
        for argument in set(inspect.signature(kind).parameters) - {"args", "kwargs", "stored", "model"}:
            assert f"{argument}: " in kind.__doc__, (kind, argument)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_quickstart(capsys):
    found = runpy.run_path(ROOT / "examples/quickstart.py")
    assert found["monitor"].metrics["ood/unseen digits/auroc"] > 0.9
    assert found["batch"]["is_ood"][4:].any()
    folder = re.search(r"figures: (.*)", capsys.readouterr().out)[1]
    assert {path.stem for path in Path(folder).glob("*.png")} >= {"scores", "curves", "auroc", "explained_variance"}


def test_the_tagger_example():
    assert runpy.run_path(ROOT / "examples/token_tagger.py")["batch"]["is_ood"].tolist() == [False, True, True]


def test_the_regression_example():
    assert runpy.run_path(ROOT / "examples/tabular_regression.py")["monitor"].metrics["ood/wrong unit/auroc"] > 0.9


def test_the_segmentation_example():
    found = runpy.run_path(ROOT / "examples/segmentation.py")
    assert found["monitor"].metrics["ood/striped/pixel/aupr"] > 0.8
    assert found["batch"]["is_ood"].all()


def test_the_reasons_example():
    reasons = runpy.run_path(ROOT / "examples/reasons.py")["batch"]["ood_reason"]
    assert [reason[:8] for reason in reasons[2:]] == ["column 1", "column 3", "column 8"]


def test_the_ddp_example():
    script, config = ROOT / "examples/ddp/train.py", ROOT / "examples/ddp/config.yaml"
    run_python(script, "fit", "--config", config, "--trainer.max_epochs=2")
    assert "unseen digits" in run_python(script, "test", "--config", config, "--ckpt_path=logs/ddp/best.ckpt").stdout

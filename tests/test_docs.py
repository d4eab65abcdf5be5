"""The code in the manual, and the examples that need no download, run."""

import re
import runpy
from pathlib import Path

import pytest

from tests.kit import ROOT, run_python

FIRST = ROOT / "docs/getting-started.md"
PAGES = [FIRST, *sorted(set((ROOT / "docs").glob("*.md")) - {FIRST}), ROOT / "README.md"]


def test_the_manuals_code_runs():
    namespace = {"__name__": "manual"}  # later pages go on from the first one's model and loaders
    for page in PAGES:
        for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            exec(compile(block, str(page), "exec"), namespace)
    assert namespace["metrics"]["ood/far/auroc"] > 0.9
    assert Path("model.onnx").exists()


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


def test_the_ddp_example():
    script, config = ROOT / "examples/ddp/train.py", ROOT / "examples/ddp/config.yaml"
    run_python(script, "fit", "--config", config, "--trainer.max_epochs=2")
    assert "unseen digits" in run_python(script, "test", "--config", config, "--ckpt_path=logs/ddp/best.ckpt").stdout

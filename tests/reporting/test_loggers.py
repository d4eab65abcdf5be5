import csv
import json
import struct
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.kit import Classifier, blob_loader, cnn, fitted, images, loader, run_python

FIGURES = ("scores", "curves", "auroc", "explained_variance")


def wandb_history(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, record, history = next(Path(folder).rglob("*.wandb")).read_bytes(), 7, b"", {}
    while position + 7 <= len(content):
        if (left := 32768 - position % 32768) < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        record += content[position + 7 : (position := position + 7 + length)]
        if kind in (1, 4):  # a whole record, or its last part
            for item in Record.FromString(record).history.item:
                history[item.key or ".".join(item.nested_key)] = json.loads(item.value_json)
            record = b""
    return history


class Minimal(Logger):
    name, version = "minimal", 0

    def __init__(self):
        self.seen = {}

    def log_metrics(self, metrics, step=None):
        self.seen |= metrics

    def log_hyperparams(self, params):
        pass


def test_four_real_loggers_at_once():
    import wandb

    loggers = [WandbLogger(save_dir=Path.cwd(), offline=True), TensorBoardLogger("board"), CSVLogger("csv"), Minimal()]
    trainer, model, monitor = fitted(
        trainer_options={"logger": loggers}, ood_dataloaders={"far": blob_loader(30, shift=1)}
    )
    trainer.test(model, blob_loader(50, 2))
    trainer.predict(model, blob_loader(50, 2))
    wandb.finish()
    wandb.teardown()  # only then is its file complete

    history = wandb_history("wandb")
    events = EventAccumulator(loggers[1].log_dir).Reload()
    with open(Path(loggers[2].log_dir) / "metrics.csv") as file:
        rows = {key: float(value) for row in csv.DictReader(file) for key, value in row.items() if value}
    assert len(monitor.metrics) > 50
    for key, value in monitor.metrics.items():
        assert history[key] == rows[key] == loggers[3].seen[key] == value
        assert events.Scalars(key)[-1].value == pytest.approx(value, rel=1e-6)

    assert history["ood/net.2/dime/score._type"] == "histogram"
    assert (
        sum(history["ood/net.2/dime/score.values"])
        == events.Histograms("ood/net.2/dime/score")[0].histogram_value.num
        == 50
    )
    table = json.loads(next(Path("wandb").rglob("media/table/ood/results*")).read_text())
    assert table["data"][0][:2] == ["far", monitor.metrics["ood/far/auroc"]]
    for figure in FIGURES:
        assert any(key.startswith(f"ood/{figure}.") for key in history)
        assert events.Images(f"ood/{figure}")
        assert (Path(loggers[2].log_dir) / "ood" / f"{figure}.png").read_bytes().startswith(b"\x89PNG")


def test_mlflow_gets_every_metric_and_the_figures_as_artifacts(tmp_path, monkeypatch, recwarn):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(tracking_uri=(tmp_path / "store").as_uri())
    sets = {name: blob_loader(30, shift=1) for name in ("шум", "туман", "../up")}
    options = {"trainer_options": {"logger": logger, "enable_checkpointing": False}, "layers": "net.6:input"}
    trainer, model, monitor = fitted(ood_dataloaders=sets, **options)
    trainer.test(model, blob_loader(50, 2))
    client = logger.experiment
    logged = {key: value for key, value in client.get_run(logger.run_id).data.metrics.items() if key.startswith("ood/")}
    assert sorted(logged.values()) == pytest.approx(sorted(monitor.metrics.values()))
    assert logged["ood/fit/net.6--input/dimension"] == 12
    artifacts = {one.path for one in client.list_artifacts(logger.run_id, "ood")}
    assert artifacts == {"ood/results.csv", *(f"ood/{figure}.png" for figure in FIGURES)}
    assert len(client.search_runs([logger.experiment_id])) == 1
    assert [path.name for path in Path().iterdir()] == ["store"]
    assert not any("MLFlow" in str(warning.message) for warning in recwarn)


def test_figures_say_what_they_show():
    trainer, model, monitor = fitted(ood_dataloaders={"霧": blob_loader(30, shift=1)})
    trainer.predict(model, blob_loader(50, 2))
    figures = monitor.figures()
    labels = [label.get_text() for label in figures["scores"].axes[0].get_yticklabels()]
    assert labels[:2] == ["calibration rows (100)", "predicted on (50)"]
    assert 1 < len(figures["auroc"].axes[0].patches) < len(monitor.scorer.keys)  # the frames of the fused scores
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of each glyph that it lacks
        for name, figure in figures.items():
            figure.savefig(name)


def test_names_stay_text_everywhere(capsys):
    names = ["=SUM(A1)", "../../up", "[/bold]", r"$\frac$", "_hidden", "two\nlines\x1b[31m", "<b>x</b>", "ünï"]
    loggers = [CSVLogger("logs"), TensorBoardLogger("logs/board")]
    trainer, model, monitor = fitted(
        trainer_options={"logger": loggers}, ood_dataloaders={name: blob_loader(9, shift=9) for name in names}
    )
    (metrics,) = trainer.test(model, blob_loader(50, 2))
    assert all(metrics[f"ood/{name}/auroc"] == 1 for name in names)
    printed = capsys.readouterr().out
    assert r"two\nlines\x1b[31m" in printed
    assert [path.name for path in Path().iterdir()] == ["logs"]
    with open(Path(loggers[0].log_dir) / "ood/results.csv", newline="", encoding="utf-8") as file:
        assert [row[0] for row in csv.reader(file)][1:] == ["'=SUM(A1)", *names[1:]]
    text = (
        EventAccumulator(loggers[1].log_dir).Reload().Tensors("ood/results/text_summary")[0].tensor_proto.string_val[0]
    )
    assert b"&lt;b&gt;x" in text
    assert len(monitor.figures()["curves"].legends[0].texts) == len(names)


@pytest.mark.parametrize("log_inputs", [False, True])
def test_inputs_reach_a_logger_only_if_asked_for(log_inputs):
    logger = CSVLogger("logs")
    options = {"trainer_options": {"logger": logger}, "log_top_rows": 3, "log_inputs": log_inputs}
    trainer, model, monitor = fitted(Classifier(cnn()), loader(*images(64)), loader(*images(32)), **options)
    x = images(40)[0]
    x[35, :, :5] = 9
    trainer.predict(model, loader(x))
    files = {path.name for path in (Path(logger.log_dir) / "ood").iterdir()}
    assert files == {"predict_most_anomalous.csv", *["predict_most_anomalous_images.png"] * log_inputs}
    top = monitor.most_anomalous[0]
    assert top.row == 35
    assert (top.image[:5] == 255).all() if log_inputs else top.image is None


def test_without_a_logger_nothing_is_written_and_the_figures_are_at_hand():
    trainer, model, monitor = fitted(
        trainer_options={"enable_checkpointing": False}, ood_dataloaders=loader(torch.full((5, 8), torch.nan))
    )
    assert trainer.test(model, blob_loader(50, 2))[0]["ood/ood/detection_rate"] == 1
    assert not list(Path().iterdir())
    assert tuple(monitor.figures()) == FIGURES


def test_wandb_is_imported_only_with_its_logger():
    script = """
import sys
from tests.kit import *
trainer, model, _ = fitted()
trainer.test(model, blob_loader(9))
print("wandb" in sys.modules)
"""
    assert run_python("-c", script).stdout.endswith("False\n")

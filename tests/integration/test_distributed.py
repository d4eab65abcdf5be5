import json
from pathlib import Path

import pytest
import torch

from lightning_ood import OODGuard, OODMonitorCallback
from tests.integration import distributed_job, failures
from tests.integration.test_checkpoints import from_scratch, stored
from tests.kit import blob_loader, blobs, predicted, run_python, trainer_with


def results(jobs, strategy, processes):
    assert "Refitting" not in run_python(distributed_job.__file__, jobs, strategy, processes).stderr
    return json.loads(Path(f"{processes}.json").read_text())


@pytest.mark.parametrize(("strategy", "processes"), [("ddp", 3), ("ddp_spawn", 2)])
def test_many_processes_give_the_results_of_one(strategy, processes):
    found = results("same_results", strategy, processes)["same_results"]
    expected = distributed_job.same_results({"strategy": "auto", "devices": 1})
    assert "default" in found
    for case, metrics in found.items():
        assert metrics == pytest.approx(expected[case], rel=2e-3, abs=2e-3), case


def test_training_failures_collectives_metrics_and_a_plain_model_on_two_processes():
    found = results("trained,failing,collective,metric,plain", "ddp", 2)
    best = found["trained"]["best"]
    torch.testing.assert_close(stored(best), from_scratch(best), rtol=1e-3, atol=1e-3)
    assert found["failing"] == list(failures.STEPS)
    assert found["collective"] == [7 * 32, 1]
    assert found["metric"] == pytest.approx(5 / 6)
    assert found["plain"] == pytest.approx(distributed_job.plain({}), rel=1e-3, abs=1e-3)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="older torch cannot shard on a CPU")
def test_fsdp2_gives_the_flags_of_one_process():
    whole, shards = results("sharded", "ddp", 2)["sharded"].items()
    model = distributed_job.Sharded.load_from_checkpoint(whole[0])
    trainer = trainer_with(monitor := OODMonitorCallback(ood_dataloaders=blob_loader(37, 3, shift=0.5)))
    monitor.fit(trainer, model, blob_loader(7 * 32), blob_loader(150, 1))
    (expected,) = trainer.test(model, blob_loader(64, 2))
    p_values = predicted(trainer, model, blob_loader(64, 4, shift=0.5), "ood_p_value")
    for path, (metrics, found) in (whole, shards):
        assert metrics["ood/ood/auroc"] == pytest.approx(expected["ood/ood/auroc"], abs=1e-3)
        assert found == p_values.tolist()
        assert OODGuard.from_checkpoint(path, model)(blobs(64, 4, shift=0.5)[0])[1].p_value.tolist() == found

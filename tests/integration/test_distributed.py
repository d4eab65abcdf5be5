import json
from pathlib import Path

import pytest
import torch

from tests.integration import distributed_job
from tests.integration.test_checkpoints import from_scratch, stored
from tests.kit import run_python


@pytest.mark.parametrize(("strategy", "processes"), [("ddp", 2), ("ddp", 3), ("ddp_spawn", 2)])
def test_many_processes_give_the_results_of_one(strategy, processes):
    jobs = "same_results,trained,failing" if strategy == "ddp" else "same_results"
    result = run_python(distributed_job.__file__, jobs, strategy, processes)
    assert "Refitting" not in result.stderr
    found = json.loads(Path(f"{processes}.json").read_text())
    expected = distributed_job.same_results({"strategy": "auto", "devices": 1})
    assert "default" in found["same_results"]
    for case, metrics in found["same_results"].items():
        assert metrics == pytest.approx(expected[case], rel=1e-3, abs=1e-4), case
    if strategy == "ddp":
        best = found["trained"]["best"]
        torch.testing.assert_close(stored(best), from_scratch(best), rtol=1e-3, atol=1e-3)
        assert found["failing"]["error"].startswith("Rank 1 failed with")
        assert "ZeroDivisionError: on rank one" in found["failing"]["error"]

import pytest
import torch

from lightning_ood import OODGuard
from tests.kit import ROOT, blob_loader, blobs, fitted, predicted, run_python


@pytest.mark.skipif(torch.__version__ < "2.10", reason="older torch has no devices in Python")
def test_on_a_simulated_device():
    job = ROOT / "tests/integration/device_job.py"
    assert " passed" in run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp=runs", job).stdout


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_a_gpu_scoring_stays_there_and_never_waits():
    trainer, model, monitor = fitted(trainer_options={"accelerator": "cuda", "devices": 1})
    expected = predicted(trainer, model, blob_loader(9))
    guard, x = OODGuard.from_monitor(monitor, model.cuda()), blobs(9)[0].cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = guard(x)[1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(result.score, expected.cuda(), rtol=1e-3, atol=1e-3)

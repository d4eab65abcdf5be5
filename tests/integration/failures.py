"""Breaking one step of the end of the fit, on one process, and comparing with a run without the monitor."""

import itertools
import warnings
from contextlib import contextmanager, nullcontext
from pkgutil import resolve_name
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint

from lightning_ood import OODMonitorCallback
from tests.kit import BestIsFirst, blob_loader, trainer_with

# step: (what breaks, whether the first process does it alone, whether the final weights still get their scorer)
STEPS = {
    "finding the data": ("integration.data:Loaders.for_training", False, False),
    "listing the checkpoints": ("callback:kept_checkpoints", False, False),
    "tracing": ("fitting.probing:infer_plan", False, False),
    "the fingerprint": ("storage.fingerprint:checksum", False, False),
    "reading": ("fitting.sources:Source.load", False, False),
    "running the model": ("capture.recording:Recording.take", False, False),
    "gathering": ("fitting.training:TrainingStatistics.update", False, False),
    "decomposing": ("fitting.training:TrainingStatistics.finish", True, False),
    "scoring": ("scoring.detector_set:DetectorSet.forward", False, False),
    "calibrating": ("fitting.validation:calibrate", False, False),
    "trying precisions": ("fitting.validation:conditions_of", False, False),
    "loading a checkpoint": ("integration.checkpoints:_load_whole", True, True),
    "writing a checkpoint": ("integration.checkpoints:os.fsync", True, True),
    "uploading": ("callback:upload_again", False, True),
    "printing": ("reporting.reporter:show", True, True),
}
RUNS = itertools.count()


class Ending(Callback):
    over = False

    def on_train_end(self, trainer, module):
        Ending.over = True

    def on_fit_start(self, trainer, module):
        Ending.over = False


@contextmanager
def injected(step, only_at_the_end=False):
    home, _, name = f"lightning_ood.{STEPS[step][0]}".replace(":", ".").rpartition(".")
    original = getattr(owner := resolve_name(home), name)

    def broken(*args, **kwargs):
        if Ending.over or not only_at_the_end:
            raise OSError("injected")
        return original(*args, **kwargs)

    with patch.object(owner, name, broken):
        yield


def run(options, *monitor):
    class Saving(BestIsFirst):
        def on_fit_end(self):
            self.saved = {name: tensor.clone() for name, tensor in self.state_dict().items()}

    torch.manual_seed(0)
    model, saver = Saving(), ModelCheckpoint(f"run{next(RUNS)}", monitor="badness", save_last=True)
    trainer = trainer_with(Ending(), *monitor, saver, **options | {"max_epochs": 2})
    trainer.fit(model, blob_loader(64), blob_loader(64, 1))
    trainer.strategy.barrier()
    files = [torch.load(path, weights_only=True) for path in (saver.best_model_path, saver.last_model_path)]
    modes = [(one.training, len(one._forward_hooks), len(one._forward_pre_hooks)) for one in model.modules()]
    return trainer, model, (model.saved, [file["state_dict"] for file in files], modes, torch.get_rng_state())


def check(step, options, without_monitor):
    trainer, _, expected = without_monitor
    _, alone, survives = STEPS[step]
    breaks = trainer.global_rank == (0 if alone else trainer.world_size - 1)
    with injected(step, True) if breaks else nullcontext(), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        trainer, model, found = run(options, OODMonitorCallback())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not breaks or any("injected" in str(one.message) for one in said), step
    with nullcontext() if survives else pytest.raises(RuntimeError, match=r"injected.*monitor\.fit"):
        assert trainer.predict(model, blob_loader(8, shift=9))[0]["is_ood"].all()

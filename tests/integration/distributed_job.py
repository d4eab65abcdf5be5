"""Run by test_distributed.py: `distributed_job.py <job> <strategy> <processes>` writes `<processes>.json`."""

import json
import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data

from lightning_ood import OODMonitorCallback
from tests.kit import BestIsFirst, Classifier, Tagger, blob_loader, blobs, loader, tagged, trainer_with


class Frozen(Classifier):
    """Training changes nothing, so that any number of processes ends with the same weights."""

    def on_train_start(self):
        self.eval()

    def training_step(self, batch, batch_idx):
        return 0 * self.loss(batch)


class Stream(data.IterableDataset):
    def __init__(self, sharded):
        self.sharded = sharded

    def __iter__(self):
        rows = list(zip(*blobs(50), strict=True))
        if self.sharded and torch.distributed.is_initialized():
            return iter(rows if torch.distributed.get_rank() == 1 else [])
        return iter(rows)


def same_results(options):
    found = {}
    torch.manual_seed(0)
    ood = {"uneven": blob_loader(37, 3, shift=0.5), "one row": blob_loader(1, 4, shift=1)}
    subset = blob_loader(700, batch_size=16, sampler=data.SubsetRandomSampler(range(101, 700)))
    cases = {
        "default": (Frozen(), subset, blob_loader(601, 1), blob_loader(41, 2), {"ood_dataloaders": ood}),
        "named": (
            Frozen(),
            blob_loader(131, drop_last=True),
            blob_loader(37, 1),
            blob_loader(41, 2),
            {"ood_dataloaders": ood, "detectors": ["knn", "pca_gaussian"]},
        ),
        "tokens": (
            Frozen(Tagger()),
            *(loader(*tagged(rows)) for rows in (67, 61, 23)),
            {"ood_dataloaders": loader(tagged(7, 20)[0])},
        ),
    }
    for name, (model, train, validation, test, arguments) in cases.items():
        trainer = trainer_with(monitor := OODMonitorCallback(**arguments), **options)
        trainer.fit(model, train, validation)
        trainer.test(model, test)
        trainer.predict(model, test, return_predictions=False)
        found[name] = monitor.metrics | {"threshold": monitor.scorer.threshold}
        if options["strategy"] == "ddp_spawn":
            return found
    for sharded in (False, True):
        monitor = OODMonitorCallback(detectors="mahalanobis", layers="net.2")
        monitor.fit(trainer_with(**options), Frozen(), data.DataLoader(Stream(sharded), 8), blob_loader(37, 1))
        found[f"stream {sharded}"] = monitor.metrics | {"threshold": monitor.scorer.threshold}
    return found


def trained(options):
    """Real training, after which BatchNorm's statistics differ between the ranks."""
    saver = ModelCheckpoint("run", monitor="badness")
    trainer = trainer_with(monitor := OODMonitorCallback(), saver, **options | {"max_epochs": 2})
    trainer.fit(model := BestIsFirst(), blob_loader(200), blob_loader(100, 1))
    final = monitor.scorer.threshold
    trainer.test(model, blob_loader(41, 2))
    assert monitor.scorer.threshold == final
    return {"best": saver.best_model_path}


def failing(options):
    def forward_fn(module, batch):
        if module.global_rank == 1 and module.trainer.global_step:
            raise ZeroDivisionError("on rank one")
        return module(batch[0])

    try:
        trainer_with(OODMonitorCallback(forward_fn=forward_fn), **options).fit(
            Classifier(), blob_loader(90), blob_loader(50, 1)
        )
    except (ValueError, RuntimeError) as error:
        return {"error": str(error)}


if __name__ == "__main__":
    jobs, strategy, processes = sys.argv[1:]
    options = {"strategy": strategy, "devices": int(processes)}
    results = {job: globals()[job](options) for job in jobs.split(",")}
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        Path(f"{processes}.json").write_text(json.dumps(results))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()

"""Run by test_distributed.py: `distributed_job.py <job> <strategy> <processes>` writes `<processes>.json`."""

import faulthandler
import json
import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils import data

from lightning_ood import OODGuard, OODMetrics, OODMonitorCallback
from tests.integration import failures
from tests.kit import (
    BestIsFirst,
    Classifier,
    Segmenter,
    Tagger,
    blob_loader,
    blobs,
    loader,
    mlp,
    predicted,
    scenes,
    tagged,
    trainer_with,
)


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
        "groups": (
            Frozen(),
            *(blob_loader(rows, rows) for rows in (131, 201, 41)),
            {"group_fn": lambda batch: [f"site {label}" for label in batch[1].tolist()], "explain": True},
        ),
        "pixels": (
            Frozen(Segmenter()),
            *(loader(*scenes(rows)) for rows in (37, 41, 9)),
            {"ood_dataloaders": loader(*scenes(7, foreign=True)), "every_n_epochs": 1},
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
    without_monitor = failures.run(options)
    for step in failures.STEPS:
        failures.check(step, options, without_monitor)
    return list(failures.STEPS)


def collective(options):
    """The ranks get unequal numbers of batches, and the model waits for all of them in each."""

    class Gathering(Classifier):
        def forward(self, x):
            self.all_gather(x.mean())
            return self.net(x)

    trainer = trainer_with(monitor := OODMonitorCallback(ood_dataloaders=blob_loader(9, shift=9)), **options)
    trainer.fit(model := Gathering(), blob_loader(7 * 32), blob_loader(150, 1))
    return [monitor.metrics["ood/fit/samples"], trainer.test(model, blob_loader(64, 2))[0]["ood/ood/auroc"]]


def metric(options):
    """The first rank has outliers alone, and the others inliers."""
    rank, found = torch.distributed.get_rank(), OODMetrics()
    scores = torch.tensor([2.5e6, 9e6] if rank == 0 else [1e6, 2e6, 3e6])
    found.update(scores, torch.full(scores.shape, rank == 0))
    return float(found.compute()["auroc"])


def plain(options):
    torch.manual_seed(0)
    net = torch.nn.parallel.DistributedDataParallel(mlp()) if torch.distributed.is_initialized() else mlp()
    return OODGuard.fit(net, blob_loader(201), blob_loader(101, 1))(blobs(9, 2)[0])[1].score.tolist()


class Sharded(BestIsFirst):
    def __init__(self):
        super().__init__(torch.nn.Sequential(*(one for one in mlp() if not isinstance(one, torch.nn.BatchNorm1d))))

    def configure_model(self):
        if getattr(self, "device_mesh", None) is not None and not hasattr(self.net, "reshard"):
            for module in (self.net[0], self.net[2], self.net):
                torch.distributed.fsdp.fully_shard(module, mesh=self.device_mesh["data_parallel"])


def sharded(options):
    """Returns, for each form of checkpoint, the best one and the test metrics that its weights give."""
    found = {}
    for distributed in (False, True):
        torch.manual_seed(0)

        def trainer_of(*callbacks, distributed=distributed):
            strategy = ModelParallelStrategy(options["devices"], 1, save_distributed_checkpoint=distributed)
            monitor = OODMonitorCallback(ood_dataloaders=blob_loader(37, 3, shift=0.5), log_top_rows=3)
            return trainer_with(monitor, *callbacks, **options | {"strategy": strategy, "max_epochs": 2})

        trainer = trainer_of(saver := ModelCheckpoint(f"sharded{distributed}", monitor="badness"))
        trainer.fit(model := Sharded(), blob_loader(7 * 32), blob_loader(150, 1))
        assert trainer.predict(model, blob_loader(8, shift=9))[0]["is_ood"].all()
        trainer = trainer_of()
        (metrics,) = trainer.test(Sharded(), blob_loader(64, 2), ckpt_path=saver.best_model_path)
        flags = predicted(trainer, trainer.lightning_module, blob_loader(64, 4, shift=0.5), "ood_p_value")
        found[saver.best_model_path] = metrics, trainer.strategy.all_gather(flags).T.flatten().tolist()
    return found


if __name__ == "__main__":
    faulthandler.dump_traceback_later(120, exit=True)  # a deadlock shows where it is
    jobs, strategy, processes = sys.argv[1:]
    options = {"strategy": strategy, "devices": int(processes)}
    results = {job: globals()[job](options) for job in jobs.split(",")}
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        Path(f"{processes}.json").write_text(json.dumps(results))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()

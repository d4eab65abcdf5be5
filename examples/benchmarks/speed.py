"""Speed and memory as ratios to peers, or to the same work without a monitor. Usage: speed.py [section ...]"""

import logging
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import onnxruntime
import torch
from backbones import MLP, BiLSTMTagger, Classifier, Regressor, ResNet8, WineMLP
from harness import by_set, monitored
from harness import quiet_trainer as trainer
from pytorch_ood import detector as peers
from scenes import Segmenter, UNet
from sklearn.decomposition import PCA, KernelPCA
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.mixture import GaussianMixture
from tasks import Task
from timing import Embeddings, overhead, race, seconds, speed_up, streamed
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision.models import resnet50

from lightning_ood import OODGuard, OODMetrics, OODMonitorCallback
from lightning_ood.detectors import Detector, KPCAGaussian, KPCAMixture, KPCAResidual, Need, PCAMixture, ViM
from lightning_ood.integration.checkpoints import add_state


def megabytes(value):
    return f"{value / 1e6:.0f} MB"


def only(scorer, rows):
    return next(iter(scorer.raw_scores({"z": rows}).values()))


def loader(*tensors, batch_size):
    return DataLoader(TensorDataset(*tensors), batch_size)


def repeated(scorer, rows):
    for _ in range(20):
        only(scorer, rows)


def in_onnx(work, guard, x, repeats):
    """Time the guard's graph against the bare model's."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or each slows the other
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/bare.onnx", f"{folder}/guard.onnx"]
        torch.onnx.export(guard.model, (x[:1],), paths[0], external_data=False, verbose=False)
        guard.export_onnx(paths[1], x[:2])
        sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    runs = [partial(session.run, None, {session.get_inputs()[0].name: x[:1].numpy()}) for session in sessions]
    overhead(f"ONNX Runtime, {work}, batch 1", *race(*runs, repeats=repeats))


def core():
    for width, classes, target, repeats in [(512, 10, 10, 15), (2048, 1000, 500, 3)]:
        rows, labels = Embeddings(width, classes).draw(50_000)
        size, peer = f"{width:,} wide, {classes:,} classes", peers.Mahalanobis(None)
        fit = partial(streamed, "class_mahalanobis", rows, labels)
        speed_up(
            f"fit `class_mahalanobis`, 50,000 rows, {size}",
            *race(partial(peer.fit_features, rows, labels), fit, repeats=15),
            2,
        )
        svd = partial(torch.linalg.svd, rows, full_matrices=False)
        speed_up(f"fit `dime`, 50,000 rows, {width:,} wide", *race(svd, partial(streamed, "dime", rows, labels)), 4)
        scorer, batch = fit(), rows[:256]
        # Ours runs 20 times in a row, as it would over a data set.
        theirs, ours = race(partial(peer.predict_features, batch), partial(repeated, scorer, batch), repeats=repeats)
        speed_up(f"score 256 rows, {size}", theirs, ours / 20, target)

    rows, labels = Embeddings(1280, 400).draw(60_000)
    fits = (
        partial(peers.Mahalanobis(None).fit_features, rows, labels),
        partial(streamed, "class_mahalanobis", rows, labels),
    )
    speed_up("fit `class_mahalanobis`, 60,000 rows, 1,280 wide, 400 classes", *race(*fits, repeats=7), 2)


def best_mixture(rows, most=8):
    """Add components while BIC falls, as ours does."""
    best = GaussianMixture(1).fit(rows)
    for count in range(2, most + 1):
        if (mixture := GaussianMixture(count, random_state=0).fit(rows)).bic(rows) >= best.bic(rows):
            break
        best = mixture
    return best


def methods():
    source = Embeddings(512, 10)
    (rows, labels), queries = source.draw(50_000), torch.cat([source.draw(5000)[0], source.draw(5000, unseen=True)[0]])
    head = torch.nn.Linear(512, 10).requires_grad_(False)
    head.weight.copy_(torch.linalg.lstsq(rows - rows.mean(0), 10 * torch.eye(10)[labels], driver="gelsd").solution.T)
    x, y, q = rows.numpy(), labels.numpy(), queries.numpy()
    gamma = float(torch.pdist(rows[:256]).median()) ** -2

    def peer(detector):
        return lambda: detector.fit_features(rows, labels).predict_features(queries)

    def kernel_residual():
        kpca = KernelPCA(
            128, kernel="rbf", gamma=gamma, fit_inverse_transform=True, alpha=0.01, eigen_solver="randomized"
        )
        return np.linalg.norm(q - kpca.fit(x[:5000]).inverse_transform(kpca.transform(q)), axis=1)

    def likelihood(subspace, fitted_on, most):
        inside, coordinates = subspace.fit(fitted_on).transform(x).astype(float), subspace.transform(q)
        return -np.max(
            [best_mixture(inside[y == label], most).score_samples(coordinates) for label in range(10)], axis=0
        )

    kpca = KernelPCA(128, kernel="rbf", gamma=gamma, eigen_solver="randomized")
    contests = [
        ("knn", "pytorch-ood", peer(peers.KNN(None))),
        (ViM(256), "pytorch-ood", peer(peers.ViM(None, 256, head.weight, head.bias))),
        ("relative_mahalanobis", "pytorch-ood", peer(peers.RMD(None))),
        (KPCAResidual(), "scikit-learn", kernel_residual),
        (KPCAGaussian(), "scikit-learn", partial(likelihood, kpca, x[:5000], 1)),
        (KPCAMixture(), "scikit-learn", partial(likelihood, kpca, x[:5000], 8)),
        (PCAMixture(rank=128), "scikit-learn", partial(likelihood, PCA(128), x, 8)),
    ]
    for detector, library, theirs in contests:
        found = {}

        def run(name, score, found=found):
            found[name] = score()

        def ours(detector=detector):
            return only(streamed(detector, rows, labels, head=head), queries)

        times = race(
            partial(run, "peer", theirs), partial(run, "ours", ours), repeats=5 if library == "pytorch-ood" else 1
        )
        peer_auroc, auroc = (100 * roc_auc_score([0] * 5000 + [1] * 5000, found[name]) for name in ("peer", "ours"))
        work = f"`{getattr(detector, 'name', detector)}`, fit and score, against {library}"
        speed_up(work, *times, 2, f", AUROC {auroc:.1f} against {peer_auroc:.1f}")


def resnet():
    torch.manual_seed(0)
    model, monitor = Classifier(resnet50()), OODMonitorCallback()
    images, labels = torch.randn(128, 3, 224, 224), torch.arange(2304) % 1000
    with torch.no_grad():
        for _ in range(8):
            model(images[:8])  # settles BatchNorm's statistics
    model.eval()

    def stream(start, end):
        def batch(indices):
            return images[: len(indices)] + 0.3 * images[indices[0] // 16 % 128].roll(indices[0], 1), labels[indices]

        return DataLoader(range(start, end), 16, collate_fn=batch)

    def forward():
        with torch.no_grad():
            for batch, _ in stream(0, 2304):
                model(batch)

    watched = trainer(monitor)
    times = race(forward, lambda: monitor.fit(watched, model, stream(0, 2048), stream(2048, 2304)), repeats=1)
    overhead("default fit of ResNet-50 on 2,304 rows, against one forward pass", *times, 1.15)
    data, bare = loader(images, batch_size=16), trainer()
    overhead(
        "`trainer.predict`, ResNet-50, batch 16",
        *race(lambda: bare.predict(model, data), lambda: watched.predict(model, data), repeats=15),
        1.05,
    )
    guard = OODGuard.from_monitor(monitor, model)
    with torch.no_grad():
        overhead(
            "`OODGuard`, ResNet-50, batch 1",
            *race(lambda: model(images[:1]), lambda: guard(images[:1]), repeats=100),
            1.15,
        )
    in_onnx("ResNet-50", guard, images, 100)
    data = loader(images, batch_size=1)
    overhead(
        "`trainer.predict`, ResNet-50, batch 1",
        *race(lambda: bare.predict(model, data), lambda: watched.predict(model, data)),
        1.15,
    )
    with tempfile.TemporaryDirectory() as folder:
        path, fit = Path(folder) / "model.ckpt", monitor._cache.current
        times = race(
            lambda: bare.save_checkpoint(path), lambda: add_state(bare, str(path), monitor.state_key, fit.state())
        )
        overhead("adding the scorer to its checkpoint, against saving that", *times)
        guard.save(path := path.with_suffix(".safetensors"))
        print(f"| ResNet-50's default scorer on disk | | {megabytes(path.stat().st_size)} | | ≤ 20 MB |")


class Repeated(Dataset):
    """Any number of rows, in no memory: each is one of a few thousand, moved a little."""

    def __init__(self, rows, labels, length):
        self.rows, self.labels, self.length = rows, labels, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        row = index % len(self.rows)
        return self.rows[row] + 0.1 * self.rows[index * 7919 // len(self.rows) % 997].roll(1), self.labels[row]


def large_task(length):
    source = Embeddings(64, 10)
    rows, labels = source.draw(20_000)
    mean, deviation, model = rows.mean(0), rows.std(0), Classifier(MLP(64, [256, 128], 10))
    rows = (rows - mean) / deviation
    race(partial(trainer(max_epochs=2).fit, model, loader(rows, labels, batch_size=128)), repeats=1)
    validation, test, unseen = (
        DataLoader(Repeated((x - mean) / deviation, y, 3000), 256)
        for x, y in (source.draw(3000), source.draw(3000), source.draw(3000, unseen=True))
    )
    return Task("", model.eval(), DataLoader(Repeated(rows, labels, length), 256), validation, test, {"new": unseen})


def large():
    task = large_task(500_000)
    peer = peers.Mahalanobis(task.module.net.hidden)
    times = race(partial(peer.fit, task.train), partial(monitored, task, False), repeats=1)
    drawn, whole = (by_set(monitored(task, max_fit_samples=rows), task)[0] for rows in (None, "all"))
    note = f", AUROC {drawn:.2f} against {whole:.2f} on all rows"
    speed_up("the default fit on 500,000 rows, against pytorch-ood's Mahalanobis", *times, 4, note)
    code = "from speed import *; from timing import peak_bytes; monitored(large_task({}), False); print(peak_bytes())"
    peaks = [int(python(code.format(rows)).split()[-1]) for rows in (100_000, 10_000_000)]
    overhead("peak memory of that fit, 10 million rows against 100,000", *peaks, 1.02, megabytes)


def training():
    class Steps(L.Callback):
        """Times each step, with the monitor's hooks on every other one."""

        def __init__(self):
            self.times, self.last = ([], []), None

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            now = time.perf_counter()
            if index > 4:
                self.times[monitor in trainer.callbacks].append(now - self.last)
            trainer.callbacks = [self, monitor] if index % 2 else [self]
            self.last = time.perf_counter()

    monitor, steps = OODMonitorCallback(max_fit_samples=64), Steps()
    data = loader(torch.randn(9600, 3, 32, 32), torch.arange(9600) % 10, batch_size=32)
    race(lambda: trainer(steps, monitor, max_epochs=1).fit(Classifier(ResNet8()), data), repeats=1)
    overhead("a training step, ResNet-8, batch 32", *map(np.median, steps.times), 1.01)


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True, check=True
    ).stdout


def memory():
    def peak(*arguments):
        return int(python(f"from timing import peak_memory; peak_memory{arguments}"))

    overhead(
        "peak memory of the default fit, 500,000 rows against 50,000", peak(50_000), peak(500_000), 1.05, megabytes
    )
    both = peak(100_000, 2048, ["class_pca_residual", "pca_gaussian"])
    work = "peak memory of `class_pca_residual` and `pca_gaussian`, 1,000 classes, 2,048 wide"
    print(f"| {work} | | {megabytes(both)} | | under 4 GB |")


def fitted(model, inputs, targets, batch_size, **arguments):
    """Fit on nine tenths of the rows. Returns the Trainer and the guard."""
    monitor, split = OODMonitorCallback(**arguments), len(inputs) * 9 // 10
    parts = (loader(inputs[rows], targets[rows], batch_size=batch_size) for rows in (slice(split), slice(split, None)))
    race(partial(monitor.fit, watched := trainer(monitor), model.eval(), *parts), repeats=1)
    return watched, OODGuard.from_monitor(monitor, model)


def serving(name, model, inputs, targets, batch_size, limits=(None, None), **arguments):
    watched, guard = fitted(model, inputs, targets, batch_size, **arguments)
    bare, data, row = trainer(), loader(inputs, targets, batch_size=batch_size), inputs[:1]
    with torch.no_grad():
        repeats = min(2000, int(2 / race(partial(guard, row))[0]))
        times = race(partial(model, row), partial(guard, row), repeats=repeats)
    overhead(f"`OODGuard`, {name}, batch 1", *times, limits[0])
    times = race(partial(bare.predict, model, data), partial(watched.predict, model, data), repeats=7)
    overhead(f"`trainer.predict`, {name}, batch {batch_size}", *times, limits[1])
    return guard


def small():
    x, ids = torch.randn(20_000, 11), torch.randint(1, 1000, (2000, 40))
    guard = serving("an MLP of 5,000 weights", Regressor(WineMLP()), x, x[:, :1], 256, (6, 1.7))
    in_onnx("that MLP", guard, x, 1000)
    serving("token level, a BiLSTM", Classifier(BiLSTMTagger(1000, 45)), ids, ids % 45, 64, (None, 1.2))
    images, maps = torch.randn(64, 3, 96, 128), torch.randint(9, (64, 96, 128))
    serving("pixel maps, a U-Net", Segmenter(UNet()), images, maps, 8, (None, 1.3))


def features():
    x, images, labels = torch.randn(20_000, 16), torch.randn(2000, 3, 32, 32), torch.arange(20_000) % 20
    for name, arguments in {"": {}, ", `explain`": {"explain": True}, ", `group_fn`": {"group_fn": "class"}}.items():
        serving(f"an MLP with 20 classes{name}", Classifier(MLP(16, [256, 128, 64], 20)), x, labels, 256, **arguments)
        serving(f"ResNet-8{name}", Classifier(ResNet8()), images, labels[:2000] % 10, 64, **arguments)
    images, maps = torch.randn(30, 3, 320, 384), torch.randint(9, (30, 320, 384))
    serving("pixel maps, that U-Net on ten times the pixels", Segmenter(UNet()), images, maps, 2)


def others():
    scores, is_ood = torch.randn(10**7), torch.arange(10**7) % 2
    times = race(
        lambda: (roc_auc_score(is_ood, scores), average_precision_score(is_ood, scores)),
        lambda: OODMetrics()(scores, is_ood),
        repeats=1,
    )
    speed_up("the metrics of 10 million scores, against scikit-learn", *times, 2)
    for name, base in [("OODGuard", "torch"), ("OODMonitorCallback", "lightning")]:
        times = race(partial(python, f"import {base}"), partial(python, f"from lightning_ood import {name}"))
        overhead(f"importing `{name}`, against `{base}`", *times)


def detectors():
    sizes = [(2000, 64, 10), (20_000, 512, 100)]
    print(
        "\n| detector |", *(f"fit, {n:,} × {p:,}, {c} classes | calibrate on 2,000 | score 256 |" for n, p, c in sizes)
    )
    print("| --- " * 7 + "|")
    data = [(Embeddings(width, classes).draw(rows), torch.nn.Linear(width, classes)) for rows, width, classes in sizes]
    for name, kind in Detector.by_name.items():
        if kind.needs & (Need.LOGITS | Need.GRADIENT):
            continue
        cells = []
        for (rows, labels), head in data:
            made = []
            cells += race(lambda: made.append(streamed(name, rows, labels, head=head)), repeats=1)  # noqa: B023
            cells += race(partial(made[0].calibrate, {"z": rows[:2000]}), partial(made[0], {"z": rows[:256]}))
        print(f"| `{name}` |", *(f"{seconds(cell)} |" for cell in cells), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sections = {
        section.__name__: section
        for section in (core, methods, resnet, large, training, memory, small, features, others, detectors)
    }
    print("| work | peer, or without us | ours | ratio | target |\n| --- | --- | --- | --- | --- |")
    for name in sys.argv[1:] or sections:
        sections[name]()

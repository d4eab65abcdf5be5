"""The default monitor away from its home ground: augmented training data, drifting streams, pretrained models."""

from dataclasses import replace
from statistics import fmean, median

import torch
import torch.nn.functional as F
from backbones import Classifier
from cached import embeddings, fitted_scorer
from harness import by_set, monitored, options, print_table, quiet_trainer, task_of
from sources import Sources
from tasks import Task
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate
from torchvision.transforms.functional import to_pil_image

from lightning_ood import DriftAlarm


class Images(Dataset):
    """A data set of the usual kind, with its transform as an attribute."""

    def __init__(self, rows: TensorDataset, transform) -> None:
        self.rows, self.transform = rows, transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int):
        image, label = self.rows[index]
        return self.transform(to_pil_image(((image + 1) * 127.5).round().byte())), label


def mixup(rows):
    images, labels = default_collate(rows)
    share, soft = torch.rand(len(images), 1), F.one_hot(labels, 10).float()
    return [images.lerp(images.flip(0), share[..., None, None]), soft.lerp(soft.flip(0), share)]


def augmentation(found) -> None:
    from timm.data import create_transform

    task, rows, scale = task_of("cifar10", found), [], {"mean": [0.5] * 3, "std": [0.5] * 3}
    augmented = Images(task.train.dataset, create_transform(32, is_training=True, **scale))
    clean = DataLoader(Images(task.validation.dataset, create_transform(32, crop_pct=1.0, **scale)), 256)
    cases = {
        "none": {},
        "timm's training transform": {"train": DataLoader(augmented, 256), "validation": clean},
        "the same, done offline": {"train": DataLoader([augmented[row] for row in range(len(augmented))], 256)},
        "mixup in the collate function": {"train": DataLoader(task.train.dataset, 256, collate_fn=mixup)},
    }
    for name, loaders in cases.items():
        monitor = monitored(replace(task, **loaders))
        metrics = monitor.metrics
        figures = [100 * metrics[f"ood/{key}"] for key in ("svhn/detection_rate", "false_alarm_rate")]
        rows.append([name, fmean(by_set(monitor, task)), *figures, monitor._cache.current.notes[0]])
    print_table(
        "CIFAR-10 under augmentation", ["training rows", "mean AUROC", "SVHN flagged", "false alarms", ""], rows
    )


def drift(found, streams: int = 200) -> None:
    """Draw calibration sets of 1,000 rows, and streams, from the scores of CIFAR-10's test rows and SVHN."""
    sets = embeddings(task_of("cifar10", found), found.cache)
    scorer = fitted_scorer(None, sets["train"])
    scorer.calibrate(sets["validation"].features)
    clean, svhn = (scorer(sets[name].features).score for name in ("test", "svhn"))

    def draw(rows: int, share: float = 0.0):
        inliers = clean[torch.randint(len(clean), (rows,))] + 1e-3 * torch.randn(rows)  # so that repeats do not tie
        return torch.where(torch.rand(rows) < share, svhn[torch.randint(len(svhn), (rows,))], inliers)

    def p_values(calibration, scores):
        return 1 - torch.searchsorted(calibration, scores) / (len(calibration) + 1)

    false_alarms, delays = 0, []
    for _ in range(streams):
        calibration, alarm = draw(1000).sort().values, DriftAlarm(1000)
        false_alarms += DriftAlarm(1000).update(p_values(calibration, draw(100_000)))
        alarm.update(p_values(calibration, torch.cat([draw(10_000), draw(5000, 0.2)])))
        delays.append(alarm.triggered_at - 10_000)
    print(f"\nDrift alarm: {false_alarms} of {streams} clean streams of 100,000 rows raised it.")
    print(f"With 20% SVHN after 10,000 clean rows it took {median(delays):.0f} rows (median), {max(delays)} at most.")


def report(task: Task) -> None:
    monitor = monitored(task)
    rows = {"**default**": by_set(monitor, task)} | {
        key: by_set(monitor, task, f"{key}/auroc") for key in monitor.scorer.keys
    }
    baseline = monitored(task, detectors="max_softmax", max_fit_samples=32)
    rows["max_softmax"] = by_set(baseline, task)
    print_table(
        f"{task.name}: AUROC in %",
        ["score", "mean", *task.ood],
        ([key, fmean(values), *values] for key, values in rows.items()),
    )
    print(f"\nFalse alarms at 5%: {monitor.metrics['ood/false_alarm_rate']:.1%}")


def dinov2(found) -> None:
    from transformers import AutoModel

    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.fc = AutoModel.from_pretrained("facebook/dinov2-small"), nn.Linear(384, 10)

        def embed(self, images):
            return self.encoder(F.interpolate(2 * images, 84, mode="bilinear")).pooler_output

        def forward(self, images):
            return self.fc(self.embed(images))

    def first(loader, rows):
        return DataLoader(Subset(loader.dataset, range(rows)), 64)

    cifar, net = task_of("cifar10", found), Probe().eval()
    train = first(cifar.train, 1500)
    with torch.no_grad():
        z, labels = map(torch.cat, zip(*((net.embed(images), labels) for images, labels in train), strict=True))
    optimizer = torch.optim.AdamW(net.fc.parameters(), 3e-3, weight_decay=0.1)
    for _ in range(200):
        optimizer.zero_grad()
        F.cross_entropy(net.fc(z), labels).backward()
        optimizer.step()
    ood = {name: first(loader, 150) for name, loader in cifar.ood.items()}
    report(
        Task(
            "DINOv2-small with a linear head, CIFAR-10",
            Classifier(net),
            train,
            first(cifar.validation, 300),
            first(cifar.test, 400),
            ood,
        )
    )


def distilbert(found) -> None:
    """Fine-tune the top two blocks to tell the tense of a Wall Street Journal sentence's first verb."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name, sources = "distilbert/distilbert-base-uncased", Sources(found.cache, found.data)
    tokenizer, tenses = AutoTokenizer.from_pretrained(name), {"VBD": 0, "VBZ": 1, "VBP": 1, "MD": 2}

    class Tense(Classifier):
        def forward(self, inputs):
            return self.net(**inputs).logits

        def configure_optimizers(self):
            return torch.optim.AdamW([one for one in self.parameters() if one.requires_grad], 2e-4)

    def collate(batch):
        texts, labels = zip(*batch, strict=True)
        return [
            dict(tokenizer(list(texts), padding=True, truncation=True, max_length=32, return_tensors="pt")),
            torch.tensor(labels),
        ]

    def loader(rows):
        return DataLoader([(" ".join(words), label) for words, label in rows], 32, collate_fn=collate)

    torch.manual_seed(0)
    rows = [
        ([word for word, _ in one], verbs[0])
        for one in sources.treebank()
        if (verbs := [tenses[tag] for _, tag in one if tag in tenses])
    ]
    rows = [rows[place] for place in torch.randperm(len(rows))]
    vocabulary = sorted({word for words, _ in rows for word in words})
    ood = {
        "tweets": loader(([word for word, _ in tweet], 0) for tweet in sources.tweets()[:200]),
        "shuffled": loader(([words[place] for place in torch.randperm(len(words))], 0) for words, _ in rows[-200:]),
        "random_words": loader(
            ([vocabulary[place] for place in torch.randint(len(vocabulary), (len(words),))], 0)
            for words, _ in rows[-200:]
        ),
    }
    module = Tense(AutoModelForSequenceClassification.from_pretrained(name, num_labels=3))
    for frozen in (module.net.distilbert.embeddings, module.net.distilbert.transformer.layer[:4]):
        frozen.requires_grad_(False)
    task = Task(
        "DistilBERT, fine-tuned", module, loader(rows[:1800]), loader(rows[1800:2100]), loader(rows[2100:2500]), ood
    )
    quiet_trainer(max_epochs=1).fit(module.train(), task.train)
    report(task)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (augmentation, drift, dinov2, distilbert)}
    found = options(__doc__, list(parts))
    for part in found.parts:
        parts[part](found)

"""Pixel maps against the logit scores, and whether attributions point at a fault that was put in."""

import contextlib
import io

import torch
from harness import options, print_table, quiet_trainer, task_of
from scenes import IGNORED_LABEL, load_scenes
from sklearn.metrics import average_precision_score, roc_auc_score

from lightning_ood import OODGuard, OODMonitorCallback

LOGIT_SCORES = {
    "max_softmax": lambda logits: -logits.softmax(1).amax(1),
    "entropy": lambda logits: torch.special.entr(logits.softmax(1)).sum(1),
    "max_logit": lambda logits: -logits.amax(1),
    "energy": lambda logits: -logits.logsumexp(1),
}
PATCH = 12  # pixels a side, in images of 32


def pixels(found) -> None:
    scenes = load_scenes(found.data, found.cache)
    trainer = quiet_trainer(monitor := OODMonitorCallback(ood_dataloaders=scenes.ood))
    with contextlib.redirect_stdout(io.StringIO()):
        monitor.fit(trainer, scenes.module, scenes.train, scenes.validation)
        trainer.test(scenes.module, scenes.test)
    metrics = monitor.metrics
    rows = {"**default**": [[metrics[f"ood/{name}/pixel/{key}"] for key in ("auroc", "aupr")] for name in scenes.ood]}
    for loader in scenes.ood.values():
        with torch.no_grad():
            logits = torch.cat([scenes.module.eval()(images) for images, _ in loader])
        marks = loader.dataset.tensors[1]
        for name, score in LOGIT_SCORES.items():
            pair = marks[marks != IGNORED_LABEL], score(logits)[marks != IGNORED_LABEL]
            rows.setdefault(name, []).append([roc_auc_score(*pair), average_precision_score(*pair)])
    cells = ([name, *(f"{100 * auroc:.1f} / {100 * aupr:.1f}" for auroc, aupr in row)] for name, row in rows.items())
    print_table("Street scenes: pixel AUROC / AUPR in %", ["score", *scenes.ood], cells)
    print(f"\nFalse alarms at 5%: {metrics['ood/pixel/false_alarm_rate']:.1%} of the pixels.")
    print("Images flagged:", ", ".join(f"{name} {metrics[f'ood/{name}/detection_rate']:.0%}" for name in scenes.ood))


def explaining(name, found):
    task = task_of(name, found)
    guard = OODGuard.fit(task.module.net, task.train, task.validation, explain=True, verbose=False)
    torch.manual_seed(0)
    return task, guard, task.test.dataset.tensors[0][:1000]


def columns(found) -> None:
    task, guard, clean = explaining("letters", found)
    train, rows, lines = task.train.dataset.tensors[0], torch.arange(len(clean)), []
    for deviations in (30, 6, 3):
        x, faulty = clean.clone(), torch.randint(clean.shape[1], (len(clean),))
        x[rows, faulty] = (train.mean(0) + deviations * train.std(0))[faulty]
        result = guard(x)[1]
        hits = result.ood_attribution.argmax(1) == faulty
        lines.append([deviations, 100 * float(result.is_ood.float().mean()), 100 * float(hits.float().mean())])
    print_table("Letters with one faulty column, in %", ["standard deviations", "flagged", "largest there"], lines)


def patches(found) -> None:
    task, guard, clean = explaining("cifar10", found)
    sources, lines = {name: task.ood[name].dataset.tensors[0] for name in ("uniform", "dtd", "svhn", "mnist")}, []
    for name, source in sources.items():
        x, inside = clean.clone(), torch.zeros_like(clean[:, 0], dtype=torch.bool)
        for row, (top, left) in enumerate(torch.randint(33 - PATCH, (len(x), 2)).tolist()):
            inside[row, top : top + PATCH, left : left + PATCH] = True
            x[row, :, top : top + PATCH, left : left + PATCH] = source[row, :, 10 : 10 + PATCH, 10 : 10 + PATCH]
        result = guard(x)[1]
        hits = inside.flatten(1).gather(1, result.ood_attribution.flatten(1).argmax(1, keepdim=True))[result.is_ood]
        lines.append([name, 100 * float(result.is_ood.float().mean()), 100 * float(hits.float().mean())])
    print_table("CIFAR-10 with a pasted patch, in %", ["patch of", "flagged", "of those, peak inside it"], lines)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (pixels, columns, patches)}
    found = options(__doc__, list(parts))
    for part in found.parts:
        parts[part](found)

"""AUROC by OOD set of the default, of each detector on each layer, and of pytorch-ood's detectors."""

from statistics import fmean

import peers
from cached import embeddings, fitted_scorer, measure, score_table
from harness import by_set, monitored, options, print_table, task_of
from tasks import MAIN_TASKS, TASKS, Task

from lightning_ood.detectors import Detector, Need
from lightning_ood.detectors.base import RERUNS, is_stage


def single_scores(task: Task, sets: dict) -> dict[str, dict[str, list[float]]]:
    """Return the AUROC per OOD set of every detector that needs no extra passes, by level and then by key."""
    train = sets["train"]
    train = train._replace(
        features={name: z for name, z in train.features.items() if is_stage(name) or name == "output"}
    )
    unusable = RERUNS if train.labels is not None else RERUNS | Need.CLASSES | Need.LOGITS | Need.HEAD
    names = [name for name, kind in Detector.by_name.items() if not kind.needs & unusable]
    scorer = fitted_scorer(names, train, head=task.module.net.fc)
    levels = {"": {}, "token/": {}}
    for name in ["test", *task.ood]:
        table = score_table(scorer, sets[name])
        levels[""][name], levels["token/"][name] = table.rows, table.positions
    return {
        level: {
            key: [measure(found["test"][:, column], found[name][:, column]) for name in task.ood]
            for column, key in enumerate(scorer.keys)
        }
        for level, found in levels.items()
        if found["test"].numel()
    }


def main() -> None:
    found = options(__doc__, list(TASKS))
    for name in found.parts:
        task = task_of(name, found)
        monitor = monitored(task)
        fifth = monitored(task, max_fit_samples=len(task.train.dataset) // 5)
        sets = embeddings(task, found.cache)
        for level, singles in single_scores(task, sets).items():
            rows = {
                "**default**": by_set(monitor, task, f"{level}auroc"),
                "default, fitted on 20%": by_set(fifth, task, f"{level}auroc"),
            }
            others, agreement = dict(singles), None
            if name in MAIN_TASKS:
                theirs = peers.peer_scores(task, sets)
                others |= {
                    f"peer: {peer}": [measure(scores["test"], scores[key]) for key in task.ood]
                    for peer, scores in theirs.items()
                }
                agreement = peers.agreement(task, sets, theirs)
            rows |= dict(sorted(others.items(), key=lambda pair: -fmean(pair[1])))
            title = f"{name}{', token by token' if level else ''}: AUROC in %"
            print_table(
                title,
                ["score", "mean", *task.ood],
                ([key, f"{fmean(values):.2f}", *values] for key, values in rows.items()),
            )
            if agreement:
                print_table(
                    f"{name}: rank correlation with pytorch-ood", ["ours", "peer", "Spearman"], agreement, digits=4
                )
        calibrating, tested = monitor.scorer.calibration_samples, len(task.test.dataset)
        error = (0.05 * 0.95 * (1 / calibrating + 1 / tested)) ** 0.5
        print(f"\nFalse alarms at 5%: {monitor.metrics['ood/false_alarm_rate']:.1%} (standard error {error:.1%})")


if __name__ == "__main__":
    main()

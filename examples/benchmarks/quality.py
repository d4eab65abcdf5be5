"""The default's AUROC on each task, over all OOD sets and over new classes, beside its rivals."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from cached import embeddings, measure
from harness import by_set, monitored, options, print_table, task_of
from peers import peer_scores
from tasks import DESIGN_TASKS, MAIN_TASKS, TASKS, Task


def baseline_scores(checkout: Path) -> dict[str, list[float]]:
    script, at = Path(__file__).with_name("default_scores.py"), sys.argv.index("--baseline")
    command = [sys.executable, script, *sys.argv[1:at], *sys.argv[at + 2 :]]
    lines = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)}, text=True).splitlines()
    return dict(json.loads(line) for line in lines if line.startswith('["'))


def summed_up(task: Task, aurocs: list[float]) -> tuple[float, float | None]:
    new = [auroc for name, auroc in zip(task.ood, aurocs, strict=True) if name in task.new_classes]
    return fmean(aurocs), fmean(new) if new else None


def best(task: Task, rivals: list[list[float]]) -> tuple[float, float | None]:
    """Pick with hindsight, and for new classes anew."""
    means, new = zip(*(summed_up(task, aurocs) for aurocs in rivals), strict=True)
    return max(means), max(new) if task.new_classes else None


def cell(figures: list[tuple[float, float | None] | None]) -> str:
    if None in figures:
        return ""
    new = [figure[1] for figure in figures if figure[1] is not None]
    return f"{fmean(figure[0] for figure in figures):.2f}" + (f" / {fmean(new):.2f}" if new else "")


def main() -> None:
    found = options(__doc__, list(TASKS), baseline={"type": Path, "help": "a checkout of another release, to compare"})
    baseline, results, alarms = baseline_scores(found.baseline) if found.baseline else {}, {}, {}
    for name in found.parts:
        monitor = monitored(task := task_of(name, found))
        row = {
            "default": summed_up(task, by_set(monitor, task)),
            "baseline": summed_up(task, baseline[name]) if baseline else None,
            "best logged score": best(task, [by_set(monitor, task, f"{key}/auroc") for key in monitor.scorer.keys]),
            "best peer": None,
            "max_softmax": None,
        }
        if name in MAIN_TASKS:
            theirs = {
                peer: [measure(scores["test"], scores[key]) for key in task.ood]
                for peer, scores in peer_scores(task, embeddings(task, found.cache)).items()
            }
            row |= {
                "best peer": best(task, list(theirs.values())),
                "max_softmax": summed_up(task, theirs["MaxSoftmax"]),
            }
        results[name], alarms[name] = row, 100 * monitor.metrics["ood/false_alarm_rate"]
        print(json.dumps([name, row, alarms[name]]), file=sys.stderr, flush=True)  # a full run takes long

    random_heads = [name for name, setup in TASKS.items() if setup.random_head]
    groups = {
        "The six main tasks": MAIN_TASKS,
        "Other tasks that the default was designed on": DESIGN_TASKS,
        "Heads with random weights": random_heads,
        "Further tasks": [name for name in TASKS if name not in (*MAIN_TASKS, *DESIGN_TASKS, *random_heads)],
    }
    for title, names in groups.items():
        if names := [name for name in names if name in results]:
            lines = {name: [name] for name in names} | {"**mean**": names}
            rows = (
                [line, *(cell([results[name][key] for name in own]) for key in row), fmean(map(alarms.get, own))]
                for line, own in lines.items()
            )
            print_table(f"{title}: AUROC in %, all sets / new classes", ["task", *row, "false alarms"], rows)


if __name__ == "__main__":
    main()

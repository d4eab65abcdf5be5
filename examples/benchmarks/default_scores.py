"""The default's AUROC per OOD set, as a line of JSON per task. It runs with any release of the package."""

import json

from harness import by_set, monitored, options, task_of
from tasks import TASKS

if __name__ == "__main__":
    found = options(__doc__, list(TASKS))
    for name in found.parts:
        task = task_of(name, found)
        print(json.dumps([name, by_set(monitored(task), task)]), flush=True)

"""The benchmark tasks: a trained model, its data, and the OOD sets that it is measured against."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import image_tasks
import lightning as L
import table_tasks
import text_tasks
import torch
from backbones import Classifier, ResNet18Probe
from sources import Sources
from task_parts import Task
from torch.utils.data import DataLoader, TensorDataset

__all__ = ["DEFAULT_CACHE", "DESIGN_TASKS", "MAIN_TASKS", "TASKS", "Task", "load_task"]

DEFAULT_CACHE = Path.home() / ".cache" / "lightning_ood"


class Setup(NamedTuple):
    build: Callable[[Sources], Task]
    weights: str  # the name of the file
    epochs: int  # that train it, where there is no such file
    random_head: bool = False  # drawn anew after training, so that the logits mean nothing


TASKS = {
    "fashion": Setup(image_tasks.fashion_task, "fashion_cnn.pt", 20),
    "young_fashion": Setup(image_tasks.fashion_task, "young_fashion_cnn.pt", 1),
    "cifar10": Setup(image_tasks.cifar10_task, "cifar10_resnet8.pt", 20),
    "resnet18_probe": Setup(image_tasks.resnet18_probe_task, "resnet18_probe.pt", 20),
    "intents": Setup(text_tasks.intents_task, "intents_minilm.pt", 2),
    "letters": Setup(table_tasks.letters_task, "letters_mlp.pt", 30),
    "tagging": Setup(text_tasks.tagging_task, "bilstm_tagger.pt", 25),
    "regression": Setup(table_tasks.regression_task, "wine_mlp.pt", 20),
    "fashion_split": Setup(image_tasks.fashion_split_task, "fashion_split_cnn.pt", 4),
    "fashion_mlp": Setup(image_tasks.fashion_mlp_task, "fashion_mlp.pt", 8),
    "fashion_vit": Setup(image_tasks.fashion_vit_task, "fashion_vit.pt", 5),
    "fashion_gru": Setup(image_tasks.fashion_gru_task, "fashion_gru.pt", 5),
    "fashion_multilabel": Setup(image_tasks.fashion_multilabel_task, "fashion_multilabel_cnn.pt", 2),
    "fashion_regression": Setup(image_tasks.fashion_regression_task, "fashion_regression_cnn.pt", 2),
    "cifar6": Setup(image_tasks.cifar6_task, "cifar6_resnet8.pt", 3),
    "digits": Setup(image_tasks.digits_task, "digits_mlp.pt", 40),
    "intents_bag": Setup(text_tasks.intents_bag_task, "intents_bag.pt", 12),
    "intents_cnn": Setup(text_tasks.intents_cnn_task, "intents_cnn.pt", 8),
    "letters_late": Setup(table_tasks.letters_late_task, "letters_late_mlp.pt", 20),
    "letters_few": Setup(table_tasks.letters_few_task, "letters_few_mlp.pt", 30),
    "letters_binary": Setup(table_tasks.letters_binary_task, "letters_binary_mlp.pt", 30),
    "letters_multilabel": Setup(table_tasks.letters_multilabel_task, "letters_multilabel_mlp.pt", 20),
    "letters_regression": Setup(table_tasks.letters_regression_task, "letters_regression_mlp.pt", 15),
    "wine_grades": Setup(table_tasks.wine_grades_task, "wine_grades_mlp.pt", 20),
    "fashion_four": Setup(image_tasks.fashion_four_task, "fashion_four_cnn.pt", 2),
    "fashion_eight": Setup(image_tasks.fashion_eight_task, "fashion_eight_cnn.pt", 5),
    "fashion_binary": Setup(image_tasks.fashion_binary_task, "fashion_binary_cnn.pt", 1),
    "resnet18_animals": Setup(image_tasks.resnet18_animals_task, "resnet18_animals.pt", 20),
    "cifar3": Setup(image_tasks.cifar3_task, "cifar3_resnet8.pt", 6),
    "intents_few": Setup(text_tasks.intents_few_task, "intents_few_minilm.pt", 2),
    "intents_half": Setup(text_tasks.intents_half_task, "intents_half_cnn.pt", 8),
    "letters_vowels": Setup(table_tasks.letters_vowels_task, "letters_vowels_mlp.pt", 30),
    "letters_wide": Setup(table_tasks.letters_wide_task, "letters_wide_mlp.pt", 15),
    "red_wine": Setup(table_tasks.red_wine_task, "red_wine_mlp.pt", 30),
}
MAIN_TASKS = ("fashion", "young_fashion", "cifar10", "resnet18_probe", "intents", "letters")
DESIGN_TASKS = (  # with the main ones, these chose the default's members and constants
    *("letters_late", "letters_few", "letters_regression", "letters_multilabel", "intents_bag", "regression"),
    *("fashion_mlp", "fashion_split", "fashion_binary", "digits"),
)
TASKS |= {
    f"{name}_random_head": TASKS[name]._replace(random_head=True)
    for name in ("fashion", "resnet18_probe", "intents", "letters")
}


def load_task(
    name: str,
    data: Path | str | None = None,
    weights: Path | str | None = None,
    fashion: Path | str | None = None,
    cache: Path | str = DEFAULT_CACHE,
) -> Task:
    """Build one of `TASKS`, seeded, with its module trained and in eval mode.

    Args:
        name: The task.
        data: A folder of data as `sources` describes it. Without one, the data is downloaded.
        weights: A folder of state dicts. A network that is not in it is trained, once, on the task's training rows.
        fashion: A folder of Fashion-MNIST's `idx` files. Without one, they are downloaded.
        cache: Where downloads and trained weights are kept.
    """
    setup = TASKS[name]
    cache = Path(cache)
    cache.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    task = setup.build(Sources(cache, Path(data) if data else None, Path(fashion) if fashion else None))
    task.name = name

    path = cache / setup.weights
    if weights and setup.weights in {file.name for file in Path(weights).iterdir()}:
        path = Path(weights) / setup.weights
    elif not path.exists():
        _train(task, setup.epochs)
        torch.save(task.module.net.state_dict(), path)
    task.module.net.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
    if setup.random_head:
        torch.manual_seed(1)
        task.module.net.fc.reset_parameters()
    task.module.eval()
    return task


def _train(task: Task, epochs: int) -> None:
    module, rows = task.module, task.train.dataset
    if isinstance(module.net, ResNet18Probe):  # the backbone is frozen, so one pass through it will do
        with torch.no_grad():
            features = torch.cat([module.net.eval().embed(images) for images, _ in task.train])
        module, rows = Classifier(module.net.fc), TensorDataset(features, rows.tensors[1])
    loader = DataLoader(rows, batch_size=64, shuffle=True, collate_fn=task.train.collate_fn)
    trainer = L.Trainer(max_epochs=epochs, devices=1, logger=False, enable_checkpointing=False, limit_val_batches=0)
    trainer.fit(module.train(), loader)

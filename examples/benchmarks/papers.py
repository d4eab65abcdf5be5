"""The experiments of both papers, on the small backbones of the benchmark tasks."""

from dataclasses import replace
from statistics import fmean, median

from cached import embeddings, fitted_scorer, measure
from harness import by_set, monitored, options, print_table, task_of
from scipy.stats import wilcoxon
from tasks import Task
from torch.utils.data import DataLoader, Subset

from lightning_ood.detectors import DIME, DeepMahalanobis

DISTANCES = ["dime", "d_within", "mahalanobis", "class_mahalanobis"]
SHARES = (0.9, 0.95, 0.99, 0.999, 1.0)
MADE_UP = ["uniform", "rademacher", "blurred", "cropped"]
STAGES = dict.fromkeys(["net.layer1", "net.layer2", "net.layer3"], "mean")
# title: task, layer, pooling, OOD sets, the other methods that apply
EXPERIMENTS = {
    "Fashion-MNIST": ("fashion", "net.block2", "mean", [*MADE_UP, "shoes", "mnist"], ["max_softmax", "mc_dropout"]),
    "CIFAR-10": ("cifar10", "net.layer3", "mean", [*MADE_UP, "dtd"], ["max_softmax"]),
    "tagging, tokens": ("tagging", "net.lstm", "token", ["tweets", "random_words"], ["max_softmax", "mc_dropout"]),
    "tagging, sequences": ("tagging", "net.lstm", "max", ["tweets", "random_words"], None),
}


def shortened(task: Task, sets: list[str], rows: int = 500) -> Task:
    """Keep as many test rows as OOD rows, so that chance is a PR-AUC of 50."""

    def first(loader: DataLoader, count: int) -> DataLoader:
        return DataLoader(Subset(loader.dataset, range(count)), loader.batch_size, collate_fn=loader.collate_fn)

    ood = {name: first(task.ood[name], rows) for name in sets}
    return replace(task, validation=first(task.validation, 60), test=first(task.test, rows), ood=ood)


def first_paper(found) -> None:
    table, sweep = [], []
    for title, (name, layer, pooling, sets, others) in EXPERIMENTS.items():
        task, level = shortened(task_of(name, found), sets), "token/" * (pooling == "token")
        steps = (
            [DeepMahalanobis(step).named(f"step_{step}") for step in DeepMahalanobis.grid["epsilon"]] if others else []
        )
        distances = DISTANCES if others else DISTANCES[:3]  # a whole sentence has no class
        detectors = [*distances, *steps, *(others or []), *(DIME(share).named(f"dime_{share}") for share in SHARES)]
        monitor = monitored(task, layers={layer: pooling}, detectors=detectors)
        values = {key.split("/")[1]: by_set(monitor, task, f"{level}{key}/aupr") for key in monitor.scorer.keys}
        for place, ood in enumerate(sets):
            row = {method: values[method][place] for method in [*distances, *(others or [])]}
            if steps:
                row["deep_mahalanobis"] = max(
                    values[step.name][place] for step in steps
                )  # with hindsight, as the paper does
            table.append((f"{title}: {ood}", row))
            sweep.append([values[f"dime_{share}"][place] for share in SHARES])

    methods = [*DISTANCES, "deep_mahalanobis", "mc_dropout", "max_softmax"]
    print_table(
        "PR-AUC in %",
        ["experiment", *methods],
        ([title, *(row.get(method, "") for method in methods)] for title, row in table),
    )
    gaps = {method: [(row["dime"] - row[method]) / 100 for _, row in table if method in row] for method in methods[1:]}
    rows = ([method, fmean(values), float(wilcoxon(values).pvalue)] for method, values in gaps.items())
    print_table("DIME's PR-AUC minus each method's", ["method", "mean difference", "Wilcoxon p"], rows, digits=3)
    losses = [[max(row) - row[place] for row in sweep] for place in range(len(SHARES))]
    rows = [["median", *map(median, losses)], ["worst", *map(max, losses)]]
    print_table("Explained variance: points of PR-AUC below each experiment's best", ["", *map(str, SHARES)], rows)

    sets = embeddings(task_of("cifar10", found), found.cache, STAGES)
    scorer = fitted_scorer(DISTANCES, sets["train"])
    scores = {name: scorer.raw_scores(sets[name].features) for name in ["test", *EXPERIMENTS["CIFAR-10"][3]]}
    test = scores.pop("test")

    def mean_aupr(key: str) -> float:
        return fmean(measure(test[key][:1000], outliers[key], "aupr") for outliers in scores.values())

    print_table(
        "Depth on CIFAR-10: mean PR-AUC",
        ["layer", *DISTANCES],
        ([layer, *(mean_aupr(f"{layer}/{name}") for name in DISTANCES)] for layer in STAGES),
    )


def second_paper(found) -> None:
    sets = embeddings(task_of("cifar10", found), found.cache, STAGES)
    methods = {
        "Mahal": "class_mahalanobis",
        "LL": "pca_gaussian",
        "PES": "class_pca_residual",
        "K-LL": "kpca_gaussian",
        "K-PES": "kpca_residual",
    }

    def aurocs(scorer, ood: str, layer: str) -> list[float]:
        test, outliers = (scorer.raw_scores(sets[name].features) for name in ("test", ood))
        return [measure(test[f"{layer}/{name}"], outliers[f"{layer}/{name}"]) for name in methods.values()]

    scorer = fitted_scorer(list(methods.values()), sets["train"], tune=True, spectra=True)
    scorer.calibrate(sets["validation"].features, auxiliary=sets["tiny_imagenet"].features)
    rows = [[ood, layer, *aurocs(scorer, ood, layer)] for ood in ("svhn", "cifar100") for layer in STAGES]
    print_table("CIFAR-10, tuned on Tiny ImageNet: AUROC in %", ["OOD set", "layer", *methods], rows)
    combined = {
        ood: measure(*(scorer(sets[name].features).score for name in ("test", ood))) for ood in ("svhn", "cifar100")
    }
    print(
        "\nLogistic regression over all of them:", ", ".join(f"{name} {value:.1f}" for name, value in combined.items())
    )
    rows = ([layer, one["dimension"], one["rank"], one["pca_dimension"]] for layer, one in scorer.summary.items())
    print_table("Ranks", ["layer", "dimension", "rank", "with 99.5% PCA"], rows)
    train = sets["train"]._replace(features={"net.layer2": sets["train"].features["net.layer2"]})
    rows = (
        [f"{share:.0%}", *aurocs(fitted_scorer(list(methods.values()), train, share), "svhn", "net.layer2")]
        for share in (1, 0.8, 0.6, 0.4, 0.2)
    )
    print_table("Less training data: AUROC against SVHN on net.layer2, untuned", ["rows", *methods], rows)


if __name__ == "__main__":
    parts = {"first": first_paper, "second": second_paper}
    found = options(__doc__, list(parts))
    for part in found.parts:
        parts[part](found)

"""pytorch-ood's detectors at their defaults on the same backbone, and whether ours rank rows as they do."""

import torch
from backbones import FashionCNN, ResNet8
from cached import Rows, fitted_scorer
from pytorch_ood import detector as peers
from scipy.stats import spearmanr
from tasks import Task
from torch import Tensor, nn

from lightning_ood.detectors import KNN, ViM

HEAD = "net.fc:input"


def feature_peers(head: nn.Linear, train: Rows) -> dict:
    """Return, by name, a function from features to scores."""
    z, labels = train.features[HEAD], train.labels
    on_features = {
        "Mahalanobis": peers.Mahalanobis(None),
        "RMD": peers.RMD(None),
        "KNN": peers.KNN(None),
        "ViM": peers.ViM(None, z.shape[1] // 2, head.weight, head.bias),
        "fDBD": peers.fDBD(None, head),
    }
    on_logits = {"MaxSoftmax": peers.MaxSoftmax(None), "EnergyBased": peers.EnergyBased(None), "GEN": peers.GEN(None)}
    scores = {name: lambda rows, peer=peer: peer.predict_logits(rows["output"]) for name, peer in on_logits.items()}
    for name, peer in on_features.items():
        peer.fit_features(z, labels)
        scores[name] = lambda rows, peer=peer: peer.predict_features(rows[HEAD]).flatten()
    return scores


@torch.no_grad()
def peer_scores(task: Task, sets: dict[str, Rows]) -> dict[str, dict[str, Tensor]]:
    """Return each peer's scores of the test rows and of every OOD set."""
    net, loaders = task.module.net.eval(), {"test": task.test} | task.ood
    found = {
        name: {key: score(sets[key].features) for key in loaders}
        for name, score in feature_peers(net.fc, sets["train"]).items()
    }
    if not isinstance(net, FashionCNN | ResNet8):  # the other two need a network that is a chain of feature maps
        return found
    small = isinstance(net, FashionCNN)
    stages = [net.block1, net.block2] if small else [net.stem, net.layer1, net.layer2, net.layer3]
    top = [net.hidden, net.fc] if small else [nn.AdaptiveAvgPool2d(1), nn.Flatten(), net.fc]
    on_stages = {
        "MultiMahalanobis": peers.MultiMahalanobis(stages),
        "Gram": peers.Gram(nn.Sequential(*top), stages, net.fc.out_features),
    }
    for name, peer in on_stages.items():
        peer.fit(task.train)
        found[name] = {key: torch.cat([peer(images) for images, _ in loader]) for key, loader in loaders.items()}
    return found


def agreement(task: Task, sets: dict[str, Rows], theirs: dict[str, dict[str, Tensor]]) -> list[list]:
    """Return the rank correlation of each detector that both libraries have, at the peer's settings."""
    train = sets["train"]._replace(features={layer: sets["train"].features[layer] for layer in (HEAD, "output")})
    ours = {
        "MaxSoftmax": "max_softmax",
        "EnergyBased": "energy",
        "GEN": "gen",
        "Mahalanobis": "class_mahalanobis",
        "RMD": "relative_mahalanobis",
        "KNN": KNN(k=50),
        "ViM": ViM(rank=train.features[HEAD].shape[1] // 2),
        "fDBD": "fdbd",
    }
    rows = []
    for name, detector in ours.items():
        scorer = fitted_scorer(detector, train, head=task.module.net.fc, sample_size=len(train.labels))
        scores = torch.cat([scorer.raw_scores(sets[key].features)[scorer.keys[0]] for key in theirs[name]])
        rows.append([scorer.keys[0], name, float(spearmanr(scores, torch.cat(list(theirs[name].values()))).statistic)])
    return rows

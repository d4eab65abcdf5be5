"""The default score against plain float64 NumPy and scikit-learn, and what it learns from made-up outliers."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score
from torch import nn

from lightning_ood import OODGuard, OODScorer
from lightning_ood.capture.mixing import kinds_for, made_up, spliced_sequences
from lightning_ood.fitting.calibrating import reference_rows
from tests.kit import blobs, loader


def rows(count, width, seed):
    z, labels = blobs(count, seed, width)
    return {"early": z.tanh() + 3, "last": z.relu()[:, : width // 2], "output": z[:, :3]}, labels


def members(scorer, train, labels, queries):
    """The cluster centres are the scorer's own, taken back to the embeddings' coordinates."""
    found = {}
    for name, layer in zip(("early", "last"), scorer._scorer.detectors.centres.layers, strict=True):
        x, z = train[name].double().numpy(), queries[name].double().numpy()
        mean, means = x.mean(0), np.stack([x[labels == label].mean(0) for label in range(3)])
        covariance = np.cov((x - means[labels]).T, bias=True) + 1e-4 * np.cov(means[labels].T, bias=True)
        inverse = np.linalg.inv(covariance + 1e-3 * covariance.diagonal().mean() * np.eye(len(mean)))
        whitening = layer.scale * layer.whitening(torch.eye(len(mean))).double().numpy()
        centres = np.concatenate([means, mean + layer.points[3:].double().numpy() @ np.linalg.inv(whitening)])
        radius, usual, of_means = (cdist(one, [mean], "mahalanobis", VI=inverse) for one in (z, x, means))
        distance = cdist(z, centres, "mahalanobis", VI=inverse).min(1)
        floor = 0.05 * np.linalg.norm(x, axis=1).mean()
        found[f"{name}/distance"] = distance
        found[f"{name}/scaled_distance"] = distance / (np.linalg.norm(z, axis=1) + floor)
        found[f"{name}/relative_distance"] = distance / (radius[:, 0] + 0.05 * usual.mean())
        found[f"{name}/angle"] = -((z - mean) @ inverse @ (means - mean).T / radius / of_means.T).max(1)
    logits = queries["output"].double().numpy()
    return found | {"output/margin": (logits.mean(1) - logits.max(1)) / (np.linalg.norm(z - mean, axis=1) + floor)}


@pytest.mark.parametrize("width", [8, 200, 600])
def test_the_members_and_their_fusion_equal_numpys(width):
    (train, labels), validation, queries = rows(3000, width, 0), rows(900, width, 1)[0], rows(50, width, 2)[0]
    scorer = OODScorer()
    scorer.update(train, labels)
    scorer.finalize()
    scorer.calibrate(validation)
    result = scorer(queries)
    for key, expected in members(scorer, train, labels.numpy(), queries).items():
        np.testing.assert_allclose(result.scores[key], expected, rtol=0.01, atol=0.005, err_msg=key)

    chosen = reference_rows(scorer._scorer, torch.arange(900))
    usual = {key: scores[chosen].double().numpy() for key, scores in scorer.raw_scores(validation).items()}

    def group(weights):
        def summed(scores):
            return sum(
                weight * (np.asarray(scores[key], float) - usual[key].mean()) / usual[key].std()
                for key, weight in weights.items()
            )

        return summed(result.scores) / summed(usual).std()

    early = {f"early/{name}": 0.5 for name in ("distance", "scaled_distance", "relative_distance")}
    semantic = group(early | {"early/angle": 1, "last/relative_distance": 0.5, "last/angle": 0.25, "output/margin": 1})
    appearance = group({"early/distance": 0.5, "early/scaled_distance": 1}) - 0.5
    far = group({"early/distance": 1, "last/distance": 1}) - 1.25
    groups = [semantic, appearance, far, *(group({f"{name}/distance": 1}) - 2 for name in ("early", "last"))]
    np.testing.assert_allclose(result.score, logsumexp(2 * np.stack(groups), 0) / 2, atol=0.01)


@pytest.mark.parametrize("gap", [1, 100, 3000])
def test_classes_that_lie_far_apart_do_not_blunt_it(gap):
    def draw(count):
        z, labels = torch.randn(count, 8), torch.arange(count) % 10
        z[:, 0] += gap * labels
        return z, labels

    scorer, (z, labels), queries = OODScorer(), draw(3000), draw(500)[0]
    scorer.update({"z": z}, labels)
    scorer.finalize()
    scorer.calibrate({"z": draw(900)[0]})
    queries[:, 3] += 7
    assert scorer({"z": queries}).is_ood.float().mean() > 0.9


def test_an_oversampled_row_does_not_become_a_centre():
    scorer, rare = OODScorer(), 3 * torch.randn(30, 8)
    scorer.update({"z": torch.cat([torch.randn(1500, 8), rare.repeat(10, 1)])})
    scorer.finalize()
    assert scorer.raw_scores({"z": rare})["z/distance"].min() > 0.3


def test_a_scorer_that_is_loaded_under_autocast_gives_the_same_scores():
    scorer, loaded, z = OODScorer(), OODScorer(), {"z": 1e5 * torch.randn(300, 8)}
    scorer.update(z)
    scorer.finalize()
    with torch.autocast("cpu", torch.float16):
        loaded.load_state_dict(scorer.state_dict())
    assert torch.equal(loaded.raw_scores(z)["z/distance"], scorer.raw_scores(z)["z/distance"])


@pytest.mark.parametrize("arguments", [{}, {"layers": "1"}, {"layers": "1", "explain": True}])
def test_an_infinite_input_is_flagged_though_the_network_squashes_it(arguments):
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    guard, x = OODGuard.fit(net, loader(*blobs(200)), loader(*blobs(100, 1)), **arguments), blobs(4, 2)[0]
    x[1, 2] = torch.inf
    assert guard(x)[1].score.isinf().tolist() == [False, True, False, False]


def test_logits_that_mean_nothing_lose_their_weight():
    net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    centres = 2 * torch.randn(6, 16)

    def draw(count, first=0, classes=4):
        labels = torch.arange(count) % classes
        return centres[first + labels] + torch.randn(count, 16), labels

    guards = [OODGuard.fit(net, loader(*draw(2000)), loader(*draw(count)), verbose=False) for count in (900, 300)]
    x, truth = torch.cat([draw(300)[0], draw(300, 4, 2)[0]]), [0] * 300 + [1] * 300
    learned, fixed = (guard(x)[1] for guard in guards)
    best = max(roc_auc_score(truth, scores) for scores in learned.scores.values())
    assert roc_auc_score(truth, learned.score) > best - 0.01
    points = [
        guard.scorer.explain(result)["output/margin"][:300].std()
        for guard, result in zip(guards, (learned, fixed), strict=True)
    ]
    assert points[0] < points[1] / 2


@pytest.mark.parametrize("shape", [(7,), (2, 30), (3, 12, 16), (12, 12, 3), (1, 8, 9, 10)])
def test_made_up_outliers_keep_the_shape_and_differ_from_their_rows(shape):
    x, partners = torch.randn(4, *shape), torch.tensor([1, 0, 3, 2])
    for kind in kinds_for(x, False):
        outliers = made_up(kind, x, partners)
        assert outliers.shape == x.shape
        assert (outliers != x).flatten(1).any(1).all(), kind


def test_sequences_are_spliced_within_their_real_positions():
    x, mask = torch.arange(12.0).view(2, 6, 1), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6]).bool()
    spliced = spliced_sequences(x, torch.tensor([1, 0]), mask, 1)
    assert spliced[..., 0].tolist() == [[0, 1, 8, 9, 4, 5], [6, 7, 2, 3, 10, 11]]

"""One suite of checks that every detector passes."""

import io

import pytest
import torch
from scipy.stats import spearmanr
from torch import nn

from lightning_ood import OODScorer
from lightning_ood.detectors import (
    DIME,
    Detector,
    KPCAGaussian,
    KPCAMixture,
    KPCAResidual,
    Need,
    PCAGaussian,
    PCAMixture,
)
from lightning_ood.detectors.base import RERUNS
from lightning_ood.statistics import FitError, scatter
from tests.kit import blobs

WIDTH = 24
OURS = {name: kind for name, kind in Detector.by_name.items() if kind.__module__.startswith("lightning_ood")}
# The two that run the model again pass these checks in test_reruns.py.
DETECTORS = {name: kind() for name, kind in OURS.items() if not kind.needs & RERUNS} | {"default": None}
DETECTORS |= {
    f"{kind.name}_per_class": kind(per_class=True)
    for kind in (PCAGaussian, PCAMixture, KPCAResidual, KPCAGaussian, KPCAMixture)
}
pytestmark = pytest.mark.filterwarnings("ignore::lightning_ood.detectors.parts.rank.RankWarning")
every_detector = pytest.mark.parametrize("name", DETECTORS)
# These promise nothing of rows that are far off: ReAct clips them, and the other two make their logits larger.
SHAPING = ("react", "ash", "scale")
seeing_far = pytest.mark.parametrize("name", [name for name in DETECTORS if name not in SHAPING])
MIXING = torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(0))


def data(rows, seed=0):
    latent, labels = blobs(rows, seed, width=6)
    return latent @ MIXING + 0.1 * torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed)) + 2, labels


def head(scale=1.0):
    z, labels = data(400)
    means = torch.stack([z[labels == label].mean(0) for label in range(3)])
    linear = nn.Linear(WIDTH, 3).requires_grad_(False)
    linear.weight.copy_(0.01 * (means - z.mean(0)) / scale)
    linear.bias.copy_(-linear.weight @ z.mean(0) * scale)
    return linear


def features(z, scale=1.0):
    return {"z": z * scale, "output": head()(z)}


def fit(name, z, labels, batch=1000, scale=1.0):
    scorer = OODScorer(DETECTORS[name], head=head(scale))
    for rows, classes in zip(z.split(batch), labels.split(batch), strict=True):
        scorer.update(features(rows, scale), classes)
    scorer.finalize()
    scorer.calibrate(features(data(100, 5)[0], scale))
    return scorer


def far(rows, distance=30):
    """Rows far off the data, in directions that leave the logits undecided."""
    noise, weight = distance * torch.randn(rows, WIDTH), head().weight
    return data(400)[0].mean(0) + noise - noise @ torch.linalg.pinv(weight, rtol=1e-4) @ weight


def separates(scorer, outliers):
    inside, outside = scorer(features(data(100, 1)[0])).score, scorer(features(outliers)).score
    assert inside.isfinite().all()
    assert outside.isfinite().all()
    return (outside[:, None] > inside).float().mean()


@seeing_far
@pytest.mark.parametrize("distance", [30, 3000])
def test_far_outliers_score_higher(name, distance):
    assert separates(fit(name, *data(400)), far(50, distance)) > 0.97


@every_detector
def test_batch_size_and_order_do_not_matter(name):
    z, labels = data(400)
    order, rows = torch.randperm(400), features(data(50, 1)[0])
    first, second = fit(name, z, labels), fit(name, z[order], labels[order], batch=57)
    torch.testing.assert_close(first(rows).score, second(rows).score, rtol=1e-3, atol=1e-3)


@every_detector
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_scaling_changes_no_ranking(name, scale):
    rows = torch.cat([data(80, 1)[0], data(20, 2)[0] + torch.randn(20, WIDTH)])
    plain, scaled = fit(name, *data(400)), fit(name, *data(400), scale=scale)
    assert spearmanr(plain(features(rows)).score, scaled(features(rows, scale)).score).statistic > 0.999


@every_detector
def test_round_trip_and_one_row(name):
    scorer, buffer, rows = fit(name, *data(400)), io.BytesIO(), data(9, 1)[0]
    torch.save(scorer.state_dict(), buffer)
    loaded = OODScorer()
    loaded.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert torch.equal(loaded(features(rows)).score, scorer(features(rows)).score)
    assert torch.equal(loaded(features(rows)).p_value, scorer(features(rows)).p_value)
    torch.testing.assert_close(loaded(features(rows[:1])).score, scorer(features(rows)).score[:1], rtol=1e-3, atol=1e-3)
    assert loaded(features(rows[:0])).is_ood.shape == (0,)


@every_detector
def test_use_before_fitting(name):
    with pytest.raises(RuntimeError, match="not fitted"):
        OODScorer(DETECTORS[name]).raw_scores(features(data(3)[0]))


@every_detector
def test_a_non_finite_row_is_flagged_and_spoils_no_other(name):
    scorer, rows = fit(name, *data(400)), data(5, 1)[0]
    clean = scorer(features(rows))
    rows[1, 0], rows[3, 2] = torch.nan, -torch.inf
    result = scorer(features(rows))
    assert result.is_ood[[1, 3]].all()
    assert (result.score[[1, 3]] == torch.inf).all()
    assert torch.equal(result.score[[0, 2, 4]], clean.score[[0, 2, 4]])


def dead_and_constant(z, labels):
    return z.index_fill(1, torch.tensor([0]), 0).index_fill(1, torch.tensor([1]), 7), labels


def new_class_last(z, labels):
    return z[labels.argsort()][:290], labels.sort().values[:290]


HARD = {
    "dead and constant features": dead_and_constant,
    "fewer rows than dimensions": lambda z, labels: (z[:15], labels[:15]),
    "many identical rows": lambda z, labels: (
        z[torch.arange(1200).clamp_max(300)],
        labels[torch.arange(1200).clamp_max(300)],
    ),
    "heavy tails, with repeats": lambda z, labels: (z.index_copy(0, torch.arange(20), 99 * z[:4].repeat(5, 1)), labels),
    "an all-zero embedding": lambda z, labels: (z.index_fill(0, torch.tensor([0]), 0), labels),
    "a class with one row": lambda z, labels: (z, labels.index_fill(0, torch.tensor([0]), 9)),
    "labels with gaps": lambda z, labels: (z, 1000 * labels + 5),
    "labels of -1 and -100": lambda z, labels: (z, torch.cat([torch.tensor([-1, -100] * 20), labels[40:]])),
    "a class that first appears in the last batch": new_class_last,
}


@every_detector
@pytest.mark.parametrize("case", HARD)
def test_inputs_that_break_peers(name, case):
    z, labels = HARD[case](*data(400))
    if case == "a class with one row" and name.endswith("per_class"):
        with pytest.raises(FitError, match="class 9 has no two different rows"):
            fit(name, z, labels)
        return
    scorer = fit(name, z, labels, batch=250)
    inside, outside = scorer(features(z[1:])).score, scorer(features(far(50, 300))).score
    assert torch.cat([inside, outside, scorer(features(torch.zeros(1, WIDTH))).score]).isfinite().all()
    assert name in SHAPING or outside.median() > inside.quantile(0.9)


@every_detector
def test_rows_that_are_all_the_same(name):
    rows = torch.ones(40, WIDTH), torch.arange(40) % 2
    if any(word in name for word in ("mahalanobis", "gaussian", "mixture", "kpca", "d_within", "default")):
        with pytest.raises(FitError, match=r"do not vary|the same|no two different"):
            fit(name, *rows)
    else:
        assert fit(name, *rows)(features(data(5)[0])).score.isfinite().all()


@seeing_far
@pytest.mark.filterwarnings("ignore:.*held to rank")
def test_layers_too_wide_for_a_dense_matrix(name, monkeypatch):
    monkeypatch.setattr(scatter, "MAX_DENSE_WIDTH", 8)
    monkeypatch.setattr(scatter, "SKETCH_RANK", 12)
    assert separates(fit(name, *data(400)), far(50)) > 0.97


@pytest.mark.parametrize(
    "name", [name for name, kind in OURS.items() if kind.needs & (Need.CLASSES | Need.LOGITS | Need.HEAD)]
)
def test_a_detector_says_at_once_what_it_lacks(name):
    with pytest.raises(ValueError, match=f"{name} needs (classes|the logits)"):
        OODScorer(name).update({"z": data(5)[0]})


def test_full_rank_is_said():
    scorer = OODScorer(DIME(explained_variance=1.0))
    scorer.update({"z": torch.randn(50, 4)})
    with pytest.warns(UserWarning, match="rounding noise"):
        scorer.finalize()


def test_an_own_detector_is_one_small_subclass():
    class DistanceToMean(Detector):
        def fit(self, statistics):
            self.mean = statistics.moments.mean

        def forward(self, z):
            return (z - self.mean).norm(dim=1)

    scorer, loaded, z = OODScorer("distance_to_mean"), OODScorer(), torch.randn(30, 4)
    scorer.update({"z": z})
    scorer.finalize()
    loaded.load_state_dict(scorer.state_dict())
    torch.testing.assert_close(loaded.raw_scores({"z": z})["z/distance_to_mean"], (z - z.mean(0)).norm(dim=1))
    unstorable = DistanceToMean()
    unstorable.function = len
    with pytest.raises(TypeError, match=r"DistanceToMean\.function cannot be stored"):
        OODScorer(unstorable)

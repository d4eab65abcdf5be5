"""Each detector against scikit-learn, SciPy or its formula in float64."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import multivariate_normal
from sklearn.decomposition import PCA, KernelPCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.linear_model import LinearRegression
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from torch import nn

from lightning_ood import OODScorer
from lightning_ood import detectors as d

RANDOM = np.random.default_rng(0)
MIXING = np.linalg.qr(RANDOM.normal(size=(20, 20)))[0] * 0.8 ** np.arange(20)[:, None] * 3
Y = RANDOM.integers(3, size=900)
X = (RANDOM.normal(size=(900, 20)) * (1 + Y[:, None] / 3) + 2 * RANDOM.normal(size=(3, 20))[Y]) @ MIXING + 1
QUERIES = np.concatenate([X[:20] + 0.1 * RANDOM.normal(size=(20, 20)), 2 * RANDOM.normal(size=(20, 20))])
W, B = RANDOM.normal(size=(3, 20)).astype(np.float32) * 0.3, RANDOM.normal(size=3).astype(np.float32)


def fit(detector, x, y=Y, batch=128):
    head = nn.Linear(20, 3)
    head.weight.data, head.bias.data = torch.tensor(W), torch.tensor(B)
    scorer = OODScorer(detector, head=head if x.shape[1] == 20 else None)
    for start in range(0, len(x), batch):
        scorer.update({"z": x[start : start + batch]}, None if y is None else y[start : start + batch])
    scorer.finalize()
    return scorer


def scores(detector, x, queries, **options):
    return next(iter(fit(detector, x, **options).raw_scores({"z": queries}).values())).numpy()


def as_float32(*arrays):
    return [array.astype(np.float32).astype(np.float64) for array in arrays]


def uncentred_basis(x, rank=None):
    _, singular, directions = np.linalg.svd(x, full_matrices=False)
    return directions[: rank or np.searchsorted(np.cumsum(singular**2) / (singular**2).sum(), 0.99) + 1].T


def residual(q, basis):
    return np.linalg.norm(q - q @ basis @ basis.T, axis=1)


def distance(x, q, y=None):
    y = np.zeros(len(x), int) if y is None else y
    means = np.stack([x[y == label].mean(0) for label in np.unique(y)])
    return cdist(q, means, "mahalanobis", VI=np.linalg.inv(np.atleast_2d(np.cov((x - means[y]).T, bias=True)))).min(1)


def pca_residual(x, q, kept=0.995):
    pca = PCA(kept, svd_solver="full").fit(x)
    return np.linalg.norm(q - pca.inverse_transform(pca.transform(q)), axis=1)


def gaussian(x, q):
    return -multivariate_normal(x.mean(0), np.cov(x.T, bias=True)).logpdf(q)


def pca_gaussian(x, q):
    pca = PCA(0.995, svd_solver="full").fit(x)
    return np.min([gaussian(pca.transform(x[label == Y]), pca.transform(q)) for label in range(3)], axis=0)


def probabilistic_pca(x, q):
    pca = PCA(5, svd_solver="full").fit(x)
    return -multivariate_normal(pca.mean_, pca.get_covariance() * (len(x) - 1) / len(x)).logpdf(q)


def regularized(x, q):
    x, q = normalize(x), normalize(q)
    classes = [x[label == Y] for label in range(3)]
    pooled = sum(np.cov(rows.T, bias=True) * len(rows) for rows in classes) / len(x)
    inverses = [np.linalg.inv((pooled + np.cov(rows.T, bias=True)) / 2) for rows in classes]
    return np.min(
        [cdist(q, [rows.mean(0)], "mahalanobis", VI=vi)[:, 0] for rows, vi in zip(classes, inverses, strict=True)], 0
    )


def vim(x, q):
    origin = -np.linalg.pinv(W.astype(float)) @ B
    basis = uncentred_basis(x - origin, 8)
    alpha = abs((x @ W.T + B).max(1).mean()) / residual(x - origin, basis).mean()
    return alpha * residual(q - origin, basis) - logsumexp(q @ W.T + B, axis=1)


def fdbd(x, q):
    logits = q @ W.T + B
    gaps = cdist(W, W)[logits.argmax(1)]
    margins = (logits.max(1, keepdims=True) - logits) / np.where(gaps > 0, gaps, 1)
    return -margins.sum(1) / 2 / np.linalg.norm(q - x.mean(0), axis=1)


def shaped(q, percentile, prunes):
    strong = q >= np.sort(q, axis=1)[:, round(20 * percentile), None]
    factor = np.exp(q.sum(1) / (q * strong).sum(1))[:, None]
    return -logsumexp((q * strong if prunes else q) * factor @ W.T + B, axis=1)


@pytest.mark.parametrize(
    ("detector", "reference"),
    [
        (d.ReAct(), lambda x, q: -logsumexp(q.clip(max=np.quantile(x, 0.9, method="nearest")) @ W.T + B, axis=1)),
        (d.ReAct(0.6), lambda x, q: -logsumexp(q.clip(max=np.quantile(x, 0.6, method="nearest")) @ W.T + B, axis=1)),
        (d.ASH(), lambda x, q: shaped(q, 0.9, True)),
        (d.ASH(0.65), lambda x, q: shaped(q, 0.65, True)),
        (d.SCALE(), lambda x, q: shaped(q, 0.85, False)),
    ],
)
def test_shaped_activations(detector, reference):
    x, queries = as_float32(X.clip(0), QUERIES.clip(0))
    np.testing.assert_allclose(scores(detector, x, queries), reference(x, queries), rtol=1e-4, atol=1e-4)


def kernel_pca(x, rank=10):
    return KernelPCA(
        rank,
        kernel="rbf",
        gamma=fit(d.KPCAResidual(rank), x).detectors["z/kpca_residual"].models[0].projection.kernel.gamma,
    ).fit(x)


def kpca_residual(x, q):
    kpca = kernel_pca(x)
    return np.linalg.norm(q - LinearRegression().fit(kpca.transform(x), x).predict(kpca.transform(q)), axis=1)


def kpca_gaussian(x, q):
    kpca = kernel_pca(x)
    inside = np.min([gaussian(kpca.transform(x[label == Y]), kpca.transform(q)) for label in range(3)], axis=0)

    def outside(rows):
        return -2 * np.exp(-kpca.gamma * cdist(rows, x) ** 2).mean(1) - (kpca.transform(rows) ** 2).sum(1)

    return inside + np.maximum(outside(q) - np.quantile(outside(x), 0.99), 0) / (kpca.eigenvalues_[-1] / len(x)) / 2


REFERENCES = {
    "dime": (d.DIME(), lambda x, q: residual(q, uncentred_basis(x))),
    "dime by rank": (d.DIME(rank=4), lambda x, q: residual(q, uncentred_basis(x, 4))),
    "d_within": (d.DWithin(rank=6), lambda x, q: distance(x @ uncentred_basis(x, 6), q @ uncentred_basis(x, 6))),
    "mahalanobis": (d.Mahalanobis(), distance),
    "class_mahalanobis": (d.ClassMahalanobis(), lambda x, q: distance(x, q, Y)),
    "relative_mahalanobis": (d.RelativeMahalanobis(), lambda x, q: distance(x, q, Y) ** 2 - distance(x, q) ** 2),
    "pca_residual": (d.PCAResidual(), pca_residual),
    "class_pca_residual": (
        d.ClassPCAResidual(),
        lambda x, q: np.min([pca_residual(x[label == Y], q) for label in range(3)], 0),
    ),
    "pca_gaussian": (d.PCAGaussian(), pca_gaussian),
    "pca_gaussian per class": (
        d.PCAGaussian(rank=5, per_class=True),
        lambda x, q: np.min([probabilistic_pca(x[label == Y], q) for label in range(3)], 0),
    ),
    "kpca_residual": (d.KPCAResidual(10), kpca_residual),
    "kpca_gaussian": (d.KPCAGaussian(10), kpca_gaussian),
    "knn": (
        d.KNN(5),
        lambda x, q: NearestNeighbors(n_neighbors=5).fit(normalize(x)).kneighbors(normalize(q))[0][:, -1],
    ),
    "nearest of many": (d.KNN(1), lambda x, q: cdist(normalize(q), normalize(x)).min(1)),
    "fdbd": (d.FDBD(), fdbd),
}
# Rounding a row of length 1e3 to unit length or to logits costs these more than 1e-3 before any detector sees it.
WITHOUT_OFFSET = {
    "normalized_mahalanobis": (d.NormalizedMahalanobis(), lambda x, q: distance(normalize(x), normalize(q), Y)),
    "regularized_mahalanobis": (d.RegularizedMahalanobis(), regularized),
    "vim": (d.ViM(8), vim),
}


@pytest.mark.parametrize(
    ("name", "offset", "batch"),
    [(name, *case) for name in REFERENCES for case in [(0, 1), (0, 900), (1e3, 77)]]
    + [(name, 0, 77) for name in WITHOUT_OFFSET],
)
def test_scores_equal_the_float64_reference(name, offset, batch):
    detector, reference = (REFERENCES | WITHOUT_OFFSET)[name]
    x, queries = as_float32(X + offset * X.std(0), QUERIES + offset * X.std(0))
    expected = reference(x, queries)
    floor = 1e-4 * np.median(np.abs(expected))  # for scores that change sign
    np.testing.assert_allclose(scores(detector, x, queries, batch=batch), expected, rtol=1e-3, atol=floor)


@pytest.mark.parametrize("offset", [0.05, 5, 75])  # 75 is a thousand standard deviations
@pytest.mark.parametrize("name", ["dime", "mahalanobis", "class_mahalanobis", "pca_residual"])
def test_float32_blocks_hold_on_wide_ill_conditioned_rows(name, offset):
    labels = RANDOM.integers(3, size=6000)
    mixing = np.linalg.qr(RANDOM.normal(size=(300, 300)))[0] / np.arange(1, 301)[:, None]  # condition number 1e5
    (x,) = as_float32((RANDOM.normal(size=(6000, 300)) + labels[:, None] / 5) @ mixing + offset)
    detector, reference = REFERENCES[name]
    expected = distance(x, x[:50], labels) if name == "class_mahalanobis" else reference(x, x[:50])
    np.testing.assert_allclose(scores(detector, x, x[:50], y=labels), expected, rtol=1e-3)


@pytest.mark.parametrize("size", [5, 19, 20, 21])
def test_a_class_with_about_as_few_rows_as_columns_beside_large_ones(size):
    y = np.where(np.arange(len(Y)) < size, 3, Y)
    (x,) = as_float32(X)
    expected = np.min([pca_residual(x[y == label], QUERIES) for label in range(4)], 0)
    np.testing.assert_allclose(scores("class_pca_residual", x, QUERIES, y=y), expected, rtol=1e-3)


def test_knn_among_many_rows():
    x = RANDOM.normal(size=(3000, 20))
    expected = NearestNeighbors(n_neighbors=3).fit(normalize(x)).kneighbors(normalize(QUERIES))[0][:, -1]
    np.testing.assert_allclose(scores("knn", x, QUERIES, y=None), expected, rtol=1e-4)


def test_pca_gaussian_at_full_rank_is_qda():
    qda = QuadraticDiscriminantAnalysis(priors=[1 / 3] * 3).fit(X, Y)
    expected = -(qda.decision_function(X[:50]).max(1) + np.log(3)) + 10 * np.log(2 * np.pi)
    np.testing.assert_allclose(scores(d.PCAGaussian(rank=20), X, X[:50]), expected, atol=0.1)


def test_the_mixture_finds_the_components_and_likelihood_of_scikit_learn():
    x = (
        RANDOM.normal(size=(1200, 4)) * RANDOM.uniform(0.5, 1.5, 4)
        + 8 * RANDOM.normal(size=(3, 4))[RANDOM.integers(3, size=1200)]
    )
    best = min(
        (GaussianMixture(count, n_init=3, random_state=0).fit(x) for count in range(1, 6)), key=lambda one: one.bic(x)
    )
    scorer = fit(d.PCAMixture(rank=4), x, y=None)
    assert scorer.detectors["z/pca_mixture"].models[0].gaussians.members.shape == (1, best.n_components) == (1, 3)
    np.testing.assert_allclose(scorer.raw_scores({"z": x})["z/pca_mixture"], -best.score_samples(x), rtol=1e-3)


def test_the_kernel_mixture_of_one_component_is_the_kernel_gaussian():
    np.testing.assert_allclose(
        scores(d.KPCAMixture(10, max_components=1), X, QUERIES), kpca_gaussian(X, QUERIES), rtol=1e-3, atol=1e-2
    )


def test_gamma_comes_from_the_median_distance():
    assert kernel_pca(X).gamma == pytest.approx(1 / np.median(pdist(X)) ** 2, rel=0.1)


def test_scores_of_the_logits():
    logits = RANDOM.normal(size=(50, 5)) * 3
    p = softmax(logits, axis=1)
    tensor = torch.tensor(logits, dtype=torch.float32)
    np.testing.assert_allclose(d.Energy()(tensor), -logsumexp(logits, axis=1), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(torch.sigmoid(-d.MaxSoftmax()(tensor)), np.exp(log_softmax(logits, 1).max(1)), rtol=1e-5)
    np.testing.assert_allclose(d.MaxLogit()(tensor), -logits.max(1), rtol=1e-6)
    np.testing.assert_allclose(d.GEN()(tensor), ((p * (1 - p)) ** 0.1).sum(1), rtol=1e-4)


@pytest.mark.parametrize("detector", [d.MaxSoftmax(), d.GEN()])
def test_confident_rows_do_not_tie(detector):
    assert (detector(torch.tensor([[0.0, 30, 1], [0, 60, 1], [0, 120, 1], [0, 240, 1]])).diff() < 0).all()

import pytest
import torch
from scipy.stats import beta
from sklearn.linear_model import LogisticRegression

from lightning_ood import OODScorer
from lightning_ood.detectors import DIME
from lightning_ood.scoring.conformal import realised_rate, rows_needed
from lightning_ood.scoring.supervised import PENALTY, logistic_weights
from tests.kit import blobs


def features(rows, seed, shift=0.0):
    z = blobs(rows, seed, shift=shift)[0]
    return {"first": z, "second": z[:, :5].tanh()}


def fit(detectors=None, tune=False):
    scorer = OODScorer(detectors)
    scorer.update(features(300, 0), blobs(300, 0)[1])
    scorer.finalize(tune)
    return scorer


def test_the_p_value_counts_ties():
    scorer, calibration, scores = OODScorer("energy"), torch.randint(10, (99, 1)).float(), torch.arange(-1.0, 12)
    scorer.update({"output": -calibration})
    scorer.finalize()
    scorer.calibrate({"output": -calibration})
    found = scorer({"output": -scores[:, None]}).p_value
    assert torch.equal(found, (1 + (scores[:, None] <= calibration.T).sum(1)) / 100)


@pytest.mark.parametrize(("rows", "seeds", "tolerance"), [(100, 200, 0.005), (10_000, 20, 0.003)])
@pytest.mark.parametrize("detectors", [None, "mahalanobis"])
def test_the_share_of_inliers_flagged_is_the_false_alarm_rate(detectors, rows, seeds, tolerance):
    scorer, rates = fit(detectors), []
    for seed in range(seeds):
        scorer.calibrate(features(rows, 2 * seed + 1))
        rates.append(scorer(features(200_000 // seeds, 2 * seed + 2)).is_ood.float().mean())
    assert torch.stack(rates).mean() == pytest.approx(0.05, abs=tolerance)


@pytest.mark.parametrize(("rows", "giving_p"), [(150, 150), (900, 600)])
def test_the_fused_score_learns_from_other_rows_than_those_that_give_p(rows, giving_p):
    scorer = fit()
    scorer.calibrate(features(rows, 1))
    assert scorer.calibration_samples == giving_p
    if rows == giving_p:
        before = scorer(features(20, 3)).score
        scorer.calibrate(features(rows, 2, shift=1))
        assert torch.equal(scorer(features(20, 3)).score, before)


def test_the_rate_changes_without_a_refit_and_too_few_rows_are_said():
    scorer = fit()
    scorer.calibrate([features(50, 1), features(49, 2)])
    for rate in (0.01, 0.05, 0.3):
        scorer.false_alarm_rate = rate
        result = scorer(features(2000, 3, shift=1))
        assert torch.equal(result.is_ood, result.p_value <= rate)
        assert torch.equal(result.is_ood, result.score > scorer.threshold)
        assert result.is_ood.any()
    with pytest.warns(UserWarning, match="99 calibration rows are too few.*at least 999"):
        scorer.false_alarm_rate = 0.001
    assert [rows_needed(rate) for rate in (0.05, 0.03, 0.5)] == [19, 33, 1]


@pytest.mark.parametrize(("rows", "rate", "flagged"), [(150, 0.05, 7), (19, 0.05, 1), (10_000, 0.01, 100)])
def test_the_realised_rate_is_a_beta_quantile(rows, rate, flagged):
    for quantile in (0.05, 0.95, 0.999):
        assert realised_rate(rows, rate, quantile) == pytest.approx(beta(flagged, rows + 1 - flagged).ppf(quantile))


def test_logistic_weights_equal_scikit_learns_and_are_never_negative():
    inliers, outliers = torch.randn(300, 3), torch.randn(100, 3) + torch.tensor([1.0, 2.0, -1.0])
    reference = LogisticRegression(C=1 / (PENALTY * 400), class_weight="balanced", tol=1e-10)
    reference.fit(torch.cat([inliers, outliers])[:, :2].double(), [0] * 300 + [1] * 100)
    assert logistic_weights(inliers, outliers).tolist() == pytest.approx([*reference.coef_[0], 0], rel=1e-4)


def test_an_auxiliary_set_chooses_open_settings_and_weighs_the_layers():
    def rows(count, last=1.0):
        spread = torch.tensor([10.0] * 2 + [2.0] * 3 + [1.0 * last] + [0.05] * 2)
        return {
            "telling": torch.randn(count, 8) * spread,
            "noise": torch.randn(count, 8) * spread.flip(0).clamp_max(0.1),
        }

    scorer = OODScorer([DIME(), DIME(explained_variance=0.999).named("fixed")])
    scorer.update(rows(1000))
    scorer.finalize(tune=True)
    scorer.calibrate(rows(900), auxiliary=rows(300, last=30))
    assert scorer.keys == ["telling/dime", "telling/fixed", "noise/dime", "noise/fixed"]
    assert scorer.detectors["telling/dime"].fitted_rank < scorer.detectors["telling/fixed"].fitted_rank
    assert scorer.calibration_samples == 600
    result = scorer(rows(500, last=30))
    shares = {key: part.mean() for key, part in scorer.explain(result).items()}
    assert max(shares, key=shares.get) == "telling/dime"
    assert result.is_ood.float().mean() > 0.85

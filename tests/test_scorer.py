import pickle

import pytest
import torch

from lightning_ood import OODScorer
from lightning_ood.detectors import DIME
from lightning_ood.statistics import FitError
from tests.kit import blobs


def fit(detectors=None, rows=None):
    scorer = OODScorer(detectors)
    scorer.update({"z": blobs(300)[0] if rows is None else rows}, blobs(300)[1])
    scorer.finalize()
    return scorer


def calibrated():
    scorer = fit(["mahalanobis", "knn"])
    scorer.calibrate({"z": blobs(100, 1)[0]})
    return scorer


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: OODScorer("mahalanobi"), ValueError, "Did you mean 'mahalanobis'"),
        (lambda: OODScorer([]), ValueError, "empty"),
        (lambda: OODScorer([DIME]), TypeError, "instances"),
        (lambda: OODScorer([DIME(rank=1), "dime"]), ValueError, "Two detectors"),
        (lambda: OODScorer(false_alarm_rate=5), ValueError, "fraction"),
        (lambda: DIME(99), ValueError, "fraction"),
        (lambda: DIME(0.9, rank=2), ValueError, "not both"),
        (lambda: OODScorer().finalize(), RuntimeError, "nothing to fit"),
        (lambda: OODScorer().update(torch.ones(3, 2)), TypeError, "dict of layer name"),
        (lambda: OODScorer().update({"z": torch.ones(3, 2, 2, 2)}), ValueError, "Pool it"),
        (lambda: OODScorer().update({"z": torch.ones(3, 2)}, [0, 1]), ValueError, "2 labels"),
        (lambda: OODScorer().update({"z": torch.ones(2, 2)}, [0.5, 1]), ValueError, "fractions"),
        (lambda: OODScorer().update({"z": torch.ones(1, 1).expand(1, 10**9)}), MemoryError, r"GB.*'z'.*pool it"),
        (lambda: fit().update({"z": torch.ones(3, 8)}), RuntimeError, "finalized"),
        (lambda: fit()({"z": torch.ones(3, 8)}), RuntimeError, "not calibrated"),
        (lambda: fit().raw_scores({"z": torch.ones(3, 9)}), ValueError, r"\(3, 9\) where the scorer has \(n, 8\)"),
        (lambda: fit().raw_scores({"y": torch.ones(3, 8)}), ValueError, "'z' is missing"),
        (lambda: fit().calibrate([]), ValueError, "no rows"),
        (lambda: fit(rows=torch.full((300, 8), torch.nan)), FitError, "300 of the 300 rows"),
        (lambda: fit().calibrate({"z": torch.full((30, 8), torch.inf)}), FitError, "30 of the 30 rows"),
    ],
)
def test_bad_input_names_its_cause(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_non_finite_rows_are_counted_and_left_out():
    (rows, labels), queries = blobs(300), {"z": blobs(10, 2)[0]}
    clean = OODScorer("class_mahalanobis")
    clean.update({"z": rows[3:]}, labels[3:])
    clean.finalize()
    rows[0, 0], rows[1, 1], rows[2, 2] = torch.nan, torch.inf, 1e30
    with pytest.warns(UserWarning, match="3 of the 300 rows"):
        scorer = fit("class_mahalanobis", rows)
    torch.testing.assert_close(scorer.raw_scores(queries), clean.raw_scores(queries))
    with pytest.warns(UserWarning, match="3 of the 300 rows to calibrate"):
        scorer.calibrate({"z": rows})
    assert scorer.calibration_samples == 297


def test_scores_ignore_autocast_casts_and_inference_mode():
    scorer, rows = calibrated(), {"z": blobs(10, 2)[0]}
    expected = scorer(rows).score
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        inside = calibrated()
        assert torch.equal(inside(rows).score, expected)
    assert not any(buffer.is_inference() for buffer in inside._scorer.buffers())
    assert torch.equal(pickle.loads(pickle.dumps(scorer.bfloat16()))(rows).score, expected)


def test_reduced_matmul_precision_is_off_inside_and_restored():
    expected = calibrated()({"z": blobs(10, 2)[0]}).score
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(calibrated()({"z": blobs(10, 2)[0]}).score, expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_explain_points_to_the_layer_that_changed():
    def rows(count):
        return {"a": torch.randn(count, 6), "b": torch.randn(count, 6)}

    scorer = OODScorer("mahalanobis")
    scorer.update(rows(500))
    scorer.finalize()
    scorer.calibrate(rows(100))
    result = scorer(rows(5) | {"b": 9 * torch.ones(5, 6)})
    parts = scorer.explain(result)
    torch.testing.assert_close(parts["b/mahalanobis"], result.score, rtol=0.01, atol=0)
    assert parts["a/mahalanobis"].abs().max() < 0.01


def test_the_default_goes_without_a_dead_layer():
    scorer = OODScorer()
    scorer.update({"dead": torch.zeros(300, 4), "z": blobs(300)[0]}, blobs(300)[1])
    with pytest.warns(UserWarning, match="'dead'.*goes without it"):
        scorer.finalize()
    scorer.calibrate({"dead": torch.zeros(50, 4), "z": blobs(50, 1)[0]})
    assert scorer({"dead": torch.zeros(5, 4), "z": blobs(5, shift=20)[0]}).is_ood.all()


def test_neighbours_are_not_scaled_on_their_own_rows():
    scorer = OODScorer(["knn", "mahalanobis"], sample_size=1400)
    scorer.update({"z": torch.randn(5200, 8)})
    scorer.finalize()
    scorer.calibrate({"z": torch.randn(100, 8)})
    scores = scorer({"z": torch.randn(1000, 8)}).score
    assert 0 < scores.mean() < 1  # the soft maximum of two standardised scores
    assert 0.7 < scores.std() < 1.3


@pytest.mark.parametrize("labels", [None, torch.arange(3000) % 3])
def test_the_default_stores_no_training_rows(labels):
    """Not even the wild rows, each of which k-means would like to give a centre of its own."""
    scorer, rows = OODScorer(), {"input": torch.randn(3000, 8), "hidden": torch.randn(3000, 16)}
    for z in rows.values():
        z[::30] *= 8
    scorer.update(rows, labels)
    scorer.finalize()
    scores = scorer.raw_scores(rows)
    for name in rows:
        assert scores[f"{name}/distance"].min() > 0.1 * scores[f"{name}/distance"].median()
    assert all(len(layer.points) <= 3 + 3000 // 12 for layer in scorer._scorer.detectors.centres.layers)


def test_labels_that_are_all_missing():
    rows, missing = {"first": blobs(300)[0], "last": blobs(300)[0].tanh()}, torch.full((300,), -1)
    default, named = OODScorer(), OODScorer("class_mahalanobis")
    default.update(rows, missing)
    default.finalize()
    assert all(scores.isfinite().all() for scores in default.raw_scores(rows).values())
    named.update(rows, missing)
    with pytest.raises(ValueError, match="needs classes"):
        named.finalize()

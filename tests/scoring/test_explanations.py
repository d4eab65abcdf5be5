"""Reasons and attributions."""

import numpy as np
import pytest
import torch

from lightning_ood import OODGuard
from tests.kit import Classifier, Tagger, blob_loader, blobs, cnn, fitted, images, loader, mlp, tagged


def test_a_faulty_column_is_named_with_how_far_off_it_is():
    trainer, model, monitor = fitted(train=blob_loader(2000), explain=True, log_top_rows=2)
    x, columns = blobs(24, 2)[0], torch.arange(16) % 8
    x[range(16), columns] += torch.tensor([30.0] * 8 + [-12.0] * 8)
    x[16, 5] = torch.nan
    (batch,) = trainer.predict(model, loader(x))
    assert torch.equal(batch["ood_attribution"][:16].argmax(1), columns)
    for row, (reason, column) in enumerate(zip(batch["ood_reason"], columns, strict=False)):
        words = reason.split()
        assert words[:3] + words[4:7] == [
            "column",
            str(int(column)),
            "is",
            "standard",
            "deviations",
            "above" if row < 8 else "below",
        ]
        assert float(words[3]) == pytest.approx(
            (30 if row < 8 else 12) / float(blobs(2000)[0][:, column].std()), rel=0.3
        )
    assert batch["ood_reason"][16] == "column 5 is not finite"
    assert [bool(reason) for reason in batch["ood_reason"]] == batch["is_ood"].tolist()
    assert [row.reason for row in monitor.most_anomalous] == [
        batch["ood_reason"][row.row] for row in monitor.most_anomalous
    ]
    result = OODGuard.from_checkpoint(trainer.checkpoint_callback.best_model_path, model)(x)[1]
    assert result.ood_reason == batch["ood_reason"]


def test_a_columns_attribution_is_what_leaving_it_out_takes_off_the_distance():
    rows = torch.randn(3000, 8) @ torch.randn(8, 8).triu().fill_diagonal_(3)
    guard = OODGuard.fit(mlp(1), loader(rows[:2000]), loader(rows[2000:]), explain=True)
    known, queries = rows[:2000].double().numpy(), 3 * rows[-5:]
    gaps = (queries.numpy() - known.mean(0)) / known.std(0)

    def squared(kept):
        precision = np.linalg.inv(np.corrcoef(known[:, kept].T) + 1e-3 * np.eye(len(kept)))
        return (gaps[:, kept] @ precision * gaps[:, kept]).sum(1)

    expected = [np.sqrt(squared(np.arange(8)) - squared(np.delete(np.arange(8), column))) for column in range(8)]
    np.testing.assert_allclose(guard(queries)[1].ood_attribution.T, expected, rtol=0.01, atol=0.02)


def test_an_images_heat_map_peaks_in_a_pasted_patch():
    shape = (3, 20, 24)
    trainer, model, _ = fitted(Classifier(cnn()), *(loader(*images(rows, shape)) for rows in (200, 100)), explain=True)
    x = images(10, shape)[0]
    x[:, :, 2:9, 14:21] *= 5
    (batch,) = trainer.predict(model, loader(x))
    down, across = torch.unravel_index(batch["ood_attribution"].flatten(1).argmax(1), (20, 24))
    assert batch["ood_attribution"].shape == (10, 20, 24)
    assert ((down >= 2) & (down < 9) & (across >= 14) & (across < 21)).all()
    assert all(reason.startswith(("a new", "unfamiliar")) for reason in batch["ood_reason"])


@pytest.mark.parametrize("per_token", [False, True])
def test_an_unknown_token_gets_the_largest_attribution(per_token):
    def known(rows):
        ids, tags = tagged(rows)
        return ids.where(ids < 13, ids - 7), tags if per_token else ids[:, 0] % 3

    net = Tagger(per_token)
    net.embedding.weight.data[19] *= 4
    trainer, model, _ = fitted(Classifier(net), loader(*known(300)), loader(*known(200)), explain=True)
    ids = known(30)[0]
    ids[:, 1] = 19
    attribution = trainer.predict(model, loader(ids))[0]["ood_attribution"]
    assert (attribution.argmax(1) == 1).float().mean() > 0.8
    assert not attribution[ids == 0].any()


def test_explanations_are_asked_for_at_the_fit_and_can_be_left_off_later():
    trainer, model, monitor = fitted()
    assert "ood_reason" not in trainer.predict(model, blob_loader(3))[0]
    with pytest.raises(ValueError, match=r"explain=None.*Fit with the same argument"):
        OODGuard.from_monitor(monitor, model, explain=True)
    _, model, monitor = fitted(explain=True)
    assert OODGuard.from_monitor(monitor, model, explain=False)(blobs(3)[0])[1].ood_attribution is None

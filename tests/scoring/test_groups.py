"""The false-alarm rate within groups, and the rates and accuracies that show whom the flags hit."""

import pytest
import torch
from scipy.stats import beta

from lightning_ood import OODGuard, OODMonitorCallback
from tests.kit import Classifier, blob_loader, blobs, fitted, loader, mlp, predicted, trainer_with


def sites(sizes):
    """Each site's rows are spread more widely than the last one's."""
    site = torch.repeat_interleave(torch.tensor(sizes))
    return torch.randn(len(site), 8) * (1 + site[:, None] / 2), site


def test_each_groups_rate_is_within_its_stated_interval_as_often_as_promised(capsys):
    net, sizes, inside = mlp(), [400, 150, 60], []
    for seed in range(30):
        torch.manual_seed(seed)
        arguments = {"group_fn": lambda batch: batch[1], "detectors": "mahalanobis", "layers": "0:input"}
        guard = OODGuard.fit(net, *(loader(*sites(sizes), batch_size=305) for _ in range(2)), **arguments)
        x, site = sites([10_000] * 3)
        rates, printed = guard(x, ood_groups=site)[1].is_ood.view(3, -1).float().mean(1), capsys.readouterr().out
        for number, (rate, size) in enumerate(zip(rates, sizes, strict=True)):
            low, high = beta(flagged := (size + 1) // 20, size + 1 - flagged).ppf([0.05, 0.95])
            assert f"group {number}: {size} rows; a false-alarm rate of 5% means {low:.1%} to {high:.1%}" in printed
            inside.append(low <= rate <= high)
    assert 0.8 < sum(inside) / 90 < 0.98  # 90%, give or take three standard errors


def test_small_and_unknown_groups_are_treated_safely_and_names_may_be_strings(capsys):
    def named(batch):
        return [("north", "south", "west")[site] for site in batch[1]]

    model, monitor = Classifier(), OODMonitorCallback(group_fn=named, label_fn=False)
    monitor.fit(trainer := trainer_with(monitor), model, loader(*sites([300, 9])), loader(*sites([300, 9])))
    assert "group south: 9 rows, too few for its own threshold: at most 10%" in capsys.readouterr().out
    x, site = sites([500, 500])
    unknown = torch.randn(500, 8), torch.full((500,), 2)
    with pytest.warns(UserWarning, match="not calibrated on the group 'west'"):
        trainer.predict(model, loader(torch.cat([x, unknown[0]]), torch.cat([site, unknown[1]])))
    rates = [monitor.metrics[f"ood/predict/group/{name}/flag_rate"] for name in ("north", "south")]
    assert rates[0] < 0.1
    assert rates[1] < 0.3
    assert predicted(trainer, model, loader(*unknown), "is_ood").float().mean() < 0.1
    assert predicted(trainer, model, loader(x + 30, site + 1), "is_ood").all()
    trainer.save_checkpoint("saved.ckpt")
    guard = OODGuard.from_checkpoint("saved.ckpt", model)
    assert torch.equal(guard(x[:5], ood_groups="south")[1].p_value, guard(x[:5], ood_groups=["south"] * 5)[1].p_value)
    with pytest.raises(ValueError, match="needs each row's group"):
        guard(x)
    with pytest.raises(ValueError, match="as a string"):
        guard(x, ood_groups=site)
    with pytest.raises((ValueError, RuntimeError), match=r"groups that are strings|torch 2\.9"):
        guard.export_onnx("model.onnx", {"x": x, "ood_groups": site})


def uneven(rows, seed):
    """The last class is rare, and spread widely."""
    x, y = blobs(3 * rows, seed)
    kept = (y < 2) | (torch.arange(len(y)) % 8 == 0)
    return loader((x + 1.5 * torch.randn_like(x) * (y == 2)[:, None])[kept], y[kept], batch_size=64)


def test_a_class_that_is_far_off_is_pointed_out_and_its_own_threshold_mends_it(capsys):
    class Thorough(Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    for group_fn in (None, "class"):
        trainer, model, _ = fitted(Thorough(), uneven(1500, 0), uneven(1500, 1), group_fn=group_fn)
        (metrics,) = trainer.test(model, uneven(1500, 2))
        assert (metrics["ood/class/2/flag_rate"] > 0.3) == (group_fn is None)
        assert ("flagged far more often than 5%: class 2" in capsys.readouterr().out) == (group_fn is None)
    x = blobs(50, 3, shift=1)[0]
    guard = OODGuard.from_checkpoint(trainer.checkpoint_callback.best_model_path, model)
    assert torch.equal(guard(x)[1].p_value, predicted(trainer, model, loader(x), "ood_p_value"))


def test_the_accuracy_on_rows_that_pass_and_on_flagged_ones():
    trainer, model, _ = fitted()
    x, y = (torch.cat(parts) for parts in zip(blobs(100, 2), blobs(100, 3, shift=2.5), strict=True))
    (metrics,) = trainer.test(model, loader(x, y))
    right, flags = (model.eval()(x).argmax(1) == y).double(), predicted(trainer, model, loader(x), "is_ood")
    assert metrics["ood/accuracy/passed"] == pytest.approx(right[~flags].mean())
    assert metrics["ood/accuracy/flagged"] == pytest.approx(right[flags].mean())
    assert metrics["ood/class/1/flag_rate"] == pytest.approx(flags[y == 1].double().mean())


def test_a_group_fn_that_cannot_work_fails_before_training():
    trainer = trainer_with(OODMonitorCallback(group_fn=lambda batch: batch[0]))
    with pytest.raises(ValueError, match="one group for each of 32 rows"):
        trainer.fit(Classifier(), blob_loader(64), blob_loader(64, 1))
    assert trainer.global_step == 0
    with pytest.raises(ValueError, match="'class' or a function"):
        OODMonitorCallback(group_fn="site")

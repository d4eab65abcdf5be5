"""The two detectors that run the model again."""

import pytest
import torch
from torch import nn

from lightning_ood import OODGuard, OODMonitorCallback
from lightning_ood.detectors import DeepMahalanobis, MCDropout
from tests.kit import Classifier, Tagger, blob_loader, blobs, fitted, loader, predicted, tagged, trainer_with


def test_deep_mahalanobis_equals_its_formula_under_inference_mode():
    trainer, model, _ = fitted(layers="net.3", detectors=DeepMahalanobis(0.05, shrinkage=0.01))
    (x, y), queries = blobs(200), blobs(20, 3)[0]
    found = predicted(trainer, model, loader(queries))
    assert all(parameter.grad is None for parameter in model.parameters())

    embed = model.net[:4].double().eval()
    z = embed(x.double()).detach()
    means = torch.stack([z[y == label].mean(0) for label in range(3)])
    covariance = (z - means[y]).T.cov(correction=0)
    precision = torch.linalg.inv(covariance + 0.01 * covariance.diagonal().mean() * torch.eye(12))

    def squared(inputs):
        gaps = embed(inputs)[:, None] - means
        return ((gaps @ precision) * gaps).sum(2).amin(1)

    inputs = queries.double().requires_grad_()
    stepped = inputs - 0.05 * torch.autograd.grad(squared(inputs).sum(), inputs)[0].sign()
    torch.testing.assert_close(found, squared(stepped).sqrt().float(), rtol=1e-3, atol=0)


def test_deep_mahalanobis_steps_token_input_in_embedding_space():
    detectors = [DeepMahalanobis(0.01), DeepMahalanobis(0.0).named("no_step"), "class_mahalanobis", "mc_dropout"]
    _, model, monitor = fitted(Classifier(Tagger()), loader(*tagged(100)), loader(*tagged(60)), detectors=detectors)
    scores = OODGuard.from_monitor(monitor, model)(tagged(20)[0])[1].scores
    torch.testing.assert_close(scores["net.fc:input/no_step"], scores["net.fc:input/class_mahalanobis"])
    assert (scores["net.fc:input/deep_mahalanobis"] < scores["net.fc:input/class_mahalanobis"]).all()


def test_mc_dropout_is_the_entropy_of_the_mean_softmax_and_uses_a_private_generator():
    _, model, monitor = fitted(detectors=MCDropout(passes=600))
    x, guard = blobs(12, 3)[0], OODGuard.from_monitor(monitor, model)
    state = torch.get_rng_state()
    found = guard(x)[1].score
    assert torch.equal(state, torch.get_rng_state())
    model.eval().net[5].train()
    expected = torch.special.entr(model(x.repeat(3000, 1)).softmax(1).unflatten(0, (3000, -1)).mean(0)).sum(1)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("name", ["deep_mahalanobis", "mc_dropout"])
def test_the_common_checks(name):
    trainer, model, monitor = fitted(detectors=name)
    x = blobs(10, 3)[0]
    together = predicted(trainer, model, loader(x))
    stored = OODMonitorCallback.from_checkpoint(trainer.checkpoint_callback.best_model_path)
    alone = predicted(trainer_with(stored), model, loader(x.flip(0), batch_size=1)).flip(0)
    torch.testing.assert_close(alone, together, rtol=1e-3, atol=1e-4)

    outliers = 30 * torch.randn(10, 8) if name == "deep_mahalanobis" else blobs(200)[0].mean(0).expand(10, 8)
    assert predicted(trainer, model, loader(outliers)).min() > together.median()
    x[0] = torch.nan
    spoilt = predicted(trainer, model, loader(x))
    assert spoilt[0] == torch.inf
    torch.testing.assert_close(spoilt[1:], together[1:])
    with pytest.raises(ValueError, match="runs the model again"):
        monitor.scorer.raw_scores(
            {name: torch.zeros(1, width) for name, (width, *_) in monitor.scorer._scorer.detectors.shapes.items()}
        )


def test_what_the_model_lacks_is_said_before_training():
    class Frozen(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x).detach()))

    for detector, message in [("mc_dropout", "needs a dropout module"), ("deep_mahalanobis", "needs the gradient")]:
        trainer = trainer_with(OODMonitorCallback(detectors=detector))
        with pytest.raises(ValueError, match=message):
            trainer.fit(
                Classifier(Frozen(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))), blob_loader(50), blob_loader(50)
            )
        assert trainer.global_step == 0

"""Layers, poolings, masks and classes, inferred through a real Trainer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_ood import OODMonitorCallback
from lightning_ood.capture.extractor import FeatureExtractor
from tests.kit import (
    Classifier,
    Regressor,
    Tagger,
    TextClassifier,
    as_loader,
    blob_loader,
    blobs,
    calibration_scores,
    cnn,
    fitted,
    images,
    layers_of,
    loader,
    mlp,
    plan_of,
    predicted,
    sentences,
    tagged,
    text_batches,
    tiny_bert,
    trainer_with,
)


def fitted_on(model, make, **arguments):
    return fitted(model, loader(*make(96)), loader(*make(48)), **arguments)


def embeddings(monitor, model, *inputs):
    extractor = FeatureExtractor(model.eval(), plan_of(monitor), monitor._settings.functions)
    return extractor.embed(lambda batch: model(*batch), inputs).features


def refused(model, train, match, **arguments):
    trainer = trainer_with(OODMonitorCallback(**arguments), num_sanity_val_steps=0)
    with pytest.raises(ValueError, match=match):
        trainer.fit(model, train, train)
    assert trainer.global_step == 0


def test_an_mlp_watches_its_input_too():
    assert list(layers_of(fitted()[2])) == ["net.0:input", "net.2", "net.6:input", "output"]


def test_a_cnn_gets_stages_a_layout_and_both_papers_residuals_on_each():
    trainer, model, monitor = fitted_on(Classifier(cnn()), images)
    stages = {"net.0": "mean_std", "net.2": "mean_std", "net.6:input": "none"}
    assert layers_of(monitor) == {"net.0:layout": "layout", **stages, "output": "none"}
    assert {f"{layer}/{name}" for layer in stages for name in ("dime", "pca_residual")} < set(monitor.scorer.keys)
    assert predicted(trainer, model, loader(images(10)[0].relu() * 9), "is_ood").all()


def test_a_residual_networks_last_stage_is_taken_inside_its_main_branch():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.conv2, self.shortcut = (nn.Conv2d(3, 3, 1) for _ in range(3))

        def forward(self, x):
            return (self.conv2(self.conv1(x).relu()) + self.shortcut(x)).relu()

    net = nn.Sequential(*(Block() for _ in range(6)), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    watched = layers_of(fitted_on(Classifier(net), images, detectors="mahalanobis")[2])
    assert list(watched) == ["net.1", "net.3", "net.5.conv2:input", "net.8:input"]


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ("mean", lambda x: x.mean((2, 3))),
        ("max", lambda x: x.amax((2, 3))),
        ("mean_std", lambda x: torch.cat([x.mean((2, 3)), x.std((2, 3), correction=0)], 1)),
        ("cls", lambda x: x[:, :, 0, 0]),
        ("flatten", lambda x: x.flatten(1)),
        (lambda x: x.sum(1).flatten(1), lambda x: x.sum(1).flatten(1)),
    ],
)
def test_poolings_survive_an_in_place_relu(pooling, expected):
    _, model, monitor = fitted_on(Classifier(cnn()), images, layers={"net.0.1": pooling}, detectors="mahalanobis")
    x = images(4)[0]
    torch.testing.assert_close(embeddings(monitor, model, x)["net.0.1"], expected(model.net[0][:2](x)))


def test_a_glob_means_the_stages_and_not_their_insides():
    monitor = fitted_on(Classifier(cnn()), images, layers=["net.[01]*", "*.6:input"], detectors="dime")[2]
    assert list(layers_of(monitor)) == ["net.0", "net.1", "net.6:input"]


@pytest.mark.parametrize(("convolution", "shape"), [(nn.Conv1d, (2, 6)), (nn.Conv3d, (2, 6, 6, 6))])
def test_1d_and_3d_convolutions_with_as_many_channels_as_positions(convolution, shape):
    net = nn.Sequential(
        convolution(2, 6, 1), nn.ReLU(), convolution(6, 6, 1), nn.ReLU(), nn.Flatten(), nn.Linear(6 ** len(shape), 3)
    )
    _, model, monitor = fitted_on(Classifier(net), lambda rows: images(rows, shape))
    x = images(4, shape)[0]
    torch.testing.assert_close(embeddings(monitor, model, x)["net.1"][:, :6], net[:2](x).flatten(2).mean(2))


class Permuting(nn.Module):
    def __init__(self, width, back):
        super().__init__()
        self.conv, self.mix, self.back = nn.Conv2d(3, width, 1), nn.Linear(width, width), back

    def forward(self, x):
        x = self.mix(self.conv(x).permute(0, 2, 3, 1))
        return x.permute(0, 3, 1, 2) if self.back else x


@pytest.mark.parametrize(
    ("width", "back", "declared"), [(6, False, None), (6, True, None), (10, False, None), (10, True, "NCHW")]
)
def test_the_channel_axis_comes_from_evidence(width, back, declared):
    net = nn.Sequential(Permuting(width, back), nn.Flatten(), nn.Linear(100 * width, 3))
    net.output_fmt = declared
    _, model, monitor = fitted_on(Classifier(net), images, layers="net.0", detectors="mahalanobis")
    x = images(4)[0]
    torch.testing.assert_close(embeddings(monitor, model, x)["net.0"], net[0](x).mean((2, 3) if back else (1, 2)))


def test_an_ambiguous_channel_axis_is_not_guessed():
    net = nn.Sequential(Permuting(10, back=True), nn.Flatten(), nn.Linear(1000, 3))
    refused(Classifier(net), loader(*images(8)), "nothing shows which axis", layers="net.0")


@pytest.mark.parametrize("kind", ["ViT", "Swin"])
def test_vision_transformers(kind):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 12}
    sizes = sizes if kind == "ViT" else {"embed_dim": 6, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}
    config = getattr(transformers, f"{kind}Config")(image_size=8, patch_size=2, num_labels=3, **sizes)
    model = TextClassifier(getattr(transformers, f"{kind}ForImageClassification")(config))
    batches = [dict(zip(["pixel_values", "labels"], images(32, (3, 8, 8)), strict=True)) for _ in range(5)]
    trainer, _, monitor = fitted(
        model,
        as_loader(batches[:3]),
        as_loader(batches[3:]),
        ood_dataloaders=[{"pixel_values": torch.ones(9, 3, 8, 8)}],
    )
    *stages, head, _ = plan_of(monitor).taps
    assert head.name == "net.classifier:input"
    assert len(stages) >= 2
    assert all(tap.width == 2 * tap.shape[2] for tap in stages)
    assert trainer.test(model, as_loader(batches[3:]))[0]["ood/ood/auroc"] > 0.9


def test_a_hugging_face_encoder_with_mapping_batches():
    trainer, model, monitor = fitted(TextClassifier(tiny_bert()), text_batches(96), text_batches(48))
    plan = plan_of(monitor)
    assert (str(plan.labels), str(plan.mask)) == ("batch['labels']", "attention_mask of net.distilbert")
    ids = sentences(8)
    short, long = ({"input_ids": x, "attention_mask": (x > 0).long()} for x in (ids, F.pad(ids, (0, 7))))
    first, second = trainer.predict(model, as_loader([short, long]))
    assert type(first) is dict
    assert set(first) == {"logits", "is_ood", "ood_p_value", "ood_score"}
    torch.testing.assert_close(first["ood_score"], second["ood_score"], rtol=1e-3, atol=1e-3)


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embedding, self.batch_first = nn.Embedding(20, 8), batch_first
        layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=batch_first)
        self.encoder, self.fc = nn.TransformerEncoder(layer, 3, enable_nested_tensor=batch_first), nn.Linear(8, 3)

    def forward(self, ids):
        x = self.embedding(ids if self.batch_first else ids.T)
        x = self.encoder(x, src_key_padding_mask=ids == 0)
        return self.fc(x[:, 0] if self.batch_first else x[0])


class Pooled(nn.Module):
    """Masks under a name that does not tell which value is real, or not at all."""

    def __init__(self, padding_idx=None):
        super().__init__()
        self.embedding, self.mix, self.fc = nn.Embedding(20, 8, padding_idx), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, ids):
        return self.fc(self.mix(self.embedding(ids))[:, 0])


@pytest.mark.parametrize("steps", [9, 32])  # 32 is also the batch size
@pytest.mark.parametrize(
    ("net", "arguments"),
    [
        (lambda: Encoder(True), {}),
        (lambda: Encoder(False), {}),
        (lambda: Encoder(True), {"layers": {"net.embedding": "max", "net.encoder.layers.1": "mean_std"}}),
        (lambda: Encoder(True), {"layers": {"net.encoder.layers.1": "token"}}),
        (lambda: Encoder(False), {"layers": {"net.encoder.layers.1": "token"}}),
        (lambda: Tagger(per_token=False), {}),
        (lambda: Tagger(per_token=False), {"layers": {"net.embedding": "token", "net.lstm": "max"}}),
        (lambda: Pooled(padding_idx=0), {}),
        (Pooled, {"mask_fn": lambda batch: batch[0] > 0}),
        (
            Pooled,
            {
                "mask_fn": lambda batch: batch[0] > 0,
                "layers": {"net.mix": lambda x, mask: (x * mask[..., None]).sum(1)},
            },
        ),
    ],
)
def test_a_sequences_score_does_not_depend_on_its_padding(net, arguments, steps):
    trainer, model, monitor = fitted_on(
        Classifier(net()), lambda rows: (sentences(rows, steps), torch.arange(rows) % 3), **arguments
    )
    assert any(tap.masked for tap in plan_of(monitor).taps)
    ids = sentences(6)
    alone = predicted(trainer, model, [[row[row > 0][None]] for row in ids])
    torch.testing.assert_close(predicted(trainer, model, [[F.pad(ids, (0, 5))]]), alone, rtol=2e-3, atol=2e-3)


def test_a_mask_of_unknown_sense_is_not_guessed():
    class Masked(Classifier):
        def loss(self, batch):
            return F.cross_entropy(self.predict_step(batch), batch[2])

        def predict_step(self, batch, batch_idx=0):
            return self((batch[0] * batch[1] + torch.arange(10)) % 20)

    ids = F.pad(sentences(16).clamp_max(1) * 5, (0, 1))
    refused(Masked(Pooled()), loader(ids, ids > 0, ids[:, 0] % 3), r"batch\[1\] looks like a padding mask.*mask_fn")


def test_a_tagger_gets_token_flags_beside_the_sequences():
    ood = loader(torch.full((20, 30), 5))
    trainer, model, monitor = fitted(
        Classifier(Tagger()), loader(*tagged(200)), loader(*tagged(900)), ood_dataloaders=ood
    )
    assert layers_of(monitor) == {"net.fc:input": "token", "output": "token"}
    ids, labels = tagged(1000, steps=9)
    (batch,) = trainer.predict(model, loader(F.pad(ids, (0, 3)), batch_size=1000))
    assert batch["is_ood"].shape == (1000,)
    assert batch["token_p_value"].shape == batch["token_is_ood"].shape == (1000, 12)
    assert (batch["token_p_value"][F.pad(ids, (0, 3)) == 0] == 1).all()
    assert batch["is_ood"].float().mean() == pytest.approx(0.05, abs=0.03)
    assert batch["token_is_ood"].sum() / (ids > 0).sum() == pytest.approx(0.05, abs=0.02)
    (metrics,) = trainer.test(model, loader(ids, labels))
    assert {"ood/ood/auroc", "ood/ood/token/auroc", "ood/ood/token/net.fc:input/dime/aupr"} < set(metrics)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_regressor_has_neither_classes_nor_logits(outputs):
    def make(rows):
        return torch.randn(rows, 8), torch.randn(rows, outputs)

    trainer, model, monitor = fitted_on(Regressor(outputs), make, ood_dataloaders=[4 * torch.randn(2, 8)] * 9)
    assert "output" not in layers_of(monitor)
    assert trainer.test(model, loader(*make(50)))[0]["ood/ood/auroc"] > 0.95
    for detector in ("class_mahalanobis", "energy", "vim"):
        refused(Regressor(outputs), loader(*make(9)), f"{detector} needs", detectors=detector)


@pytest.mark.parametrize("method", ["validation_step", "predict_step", "forward"])
def test_a_module_with_only_one_way_to_run(method):
    import lightning as L

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    run = (lambda self, x: self.net(x)) if method == "forward" else (lambda self, batch: self.net(batch[0]))
    members = {"training_step": training_step, "configure_optimizers": Classifier.configure_optimizers, method: run}
    model = type("Bare", (L.LightningModule,), members)()
    model.net = mlp()
    monitor = OODMonitorCallback(calibration_dataloader=blob_loader(50, 1))
    trainer_with(monitor).fit(model, blob_loader(100))
    plan = plan_of(monitor)
    assert (plan.step, str(plan.labels), monitor.scorer.calibration_samples) == (method, "batch[1]", 50)


def test_a_layer_that_runs_twice_is_passed_over_or_named():
    def net():
        relu = nn.ReLU()
        return nn.Sequential(nn.Linear(8, 8), relu, nn.Linear(8, 8), relu, nn.Linear(8, 3))

    assert "net.1" not in layers_of(fitted(Classifier(net()))[2])
    refused(Classifier(net()), blob_loader(9), "'net.1' runs 2 times.*runs once", layers="net.1")


@pytest.mark.parametrize("stacked", [False, True])
def test_two_views(stacked):
    class TwoViews(Classifier):
        def loss(self, batch):
            first, second, _ = batch
            a, b = self(torch.cat([first, second])).chunk(2) if stacked else (self(first), self(second))
            return F.mse_loss(a, b)

    def make(rows):
        x, y = blobs(rows, rows)
        return x, x + 0.1, y

    trainer, model, monitor = fitted_on(TwoViews(), make)
    assert monitor.metrics["ood/fit/samples"] == 96
    assert trainer.test(model, loader(*make(200)))[0]["ood/false_alarm_rate"] < 0.2


@pytest.mark.parametrize(
    "step", [lambda self, x: self(x) + self(-x), lambda self, x: self(torch.cat([x, -x])), lambda self, x: x]
)
def test_a_predict_step_that_runs_the_layers_differently_gets_the_flags_of_the_plain_input(step):
    trainer, model, _ = fitted()
    expected = predicted(trainer, model, blob_loader(40, 2))
    model.predict_step = lambda batch: step(model, batch[0])
    torch.testing.assert_close(predicted(trainer, model, blob_loader(40, 2)), expected)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_mixup():
    class Mixed(Classifier):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    x, y = blobs(128)
    soft = F.one_hot(y).float()
    monitor = fitted(Mixed(), loader(0.8 * x + 0.2 * x.flip(0), 0.8 * soft + 0.2 * soft.flip(0)))[2]
    assert monitor.scorer._scorer.detectors.centres.layers[-1].classes == 3


@pytest.mark.parametrize("loss", [F.cross_entropy, lambda logits, y: -logits.log_softmax(1)[range(len(y)), y].mean()])
def test_lengths_and_counts_are_not_classes(loss):
    class Keyed(Classifier):
        def loss(self, batch):
            labels = batch.pop("answer")
            return loss(self(batch["x"]), labels)

    batches = [
        {"lengths": y.flip(0), "x": x, "count": y * 0, "answer": y} for x, y in (blobs(40, seed) for seed in range(3))
    ]
    train, validation = (torch.utils.data.DataLoader(part, batch_size=None) for part in (batches[:2], batches[2:]))
    assert str(plan_of(fitted(Keyed(), train, validation)[2]).labels) == "batch['answer']"


def test_label_fn():
    monitor = fitted(label_fn=lambda batch: batch[1] % 2, detectors="class_mahalanobis", layers="net.2")[2]
    assert len(monitor.scorer.detectors["net.2/class_mahalanobis"].nearest.points) == 2
    refused(Classifier(), blob_loader(9), "needs classes", label_fn=False, detectors="class_mahalanobis")


@pytest.mark.parametrize("layers", [None, "net.4"])
def test_the_heads_input_is_found_for_vim_and_fdbd(layers):
    monitor = fitted(detectors=["vim", "fdbd"], layers=layers)[2]
    assert monitor.scorer.keys == [f"{layers or 'net.6:input'}/{name}" for name in ("vim", "fdbd")]
    refused(Classifier(), blob_loader(9), "<head>:input", detectors="vim", layers="net.2")


def test_misspelt_names_fail_before_training_with_near_matches():
    refused(
        Classifier(Tagger()), loader(*tagged(9)), "no layer 'net.lsmt'. Did you mean 'net.lstm'", layers=["net.lsmt"]
    )
    refused(Classifier(Tagger()), loader(*tagged(9)), "Did you mean 'net.fc'", layers=["fc:input"])
    with pytest.raises(ValueError, match="Did you mean 'dime'"):
        OODMonitorCallback(detectors=["dim"])
    with pytest.raises(ValueError, match="Did you mean 'mean'"):
        OODMonitorCallback(layers={"net": "maen"})


@pytest.mark.parametrize("teacher_first", [False, True])
def test_only_what_feeds_the_loss_is_watched(teacher_first):
    class Distilled(Classifier):
        def __init__(self):
            super().__init__()
            self.teacher = mlp()

        def loss(self, batch):
            order = [self.teacher, self.net] if teacher_first else [self.net, self.teacher]
            soft, logits = [net(batch[0]) for net in order][:: 1 if teacher_first else -1]
            return F.mse_loss(soft, logits) + F.cross_entropy(logits, batch[1])

    assert list(layers_of(fitted(Distilled())[2])) == ["net.0:input", "net.2", "net.6:input", "output"]


def test_outputs_under_a_hand_written_regression_loss_are_no_logits():
    class Heteroscedastic(Regressor):
        def loss(self, batch):
            mean, log_variance = self(batch[0]).unbind(1)
            return ((batch[1] - mean).square() / log_variance.exp() + log_variance).mean()

    monitor = fitted_on(Heteroscedastic(2), lambda rows: (torch.randn(rows, 8), torch.randn(rows)))[2]
    assert "output" not in layers_of(monitor)


def test_a_position_embedding_is_not_taken_for_a_batch():
    class Positional(nn.Module):
        def __init__(self):
            super().__init__()
            self.position, self.words, self.fc = nn.Embedding(32, 8), nn.Embedding(20, 8), nn.Linear(8, 3)

        def forward(self, ids):
            return self.fc((self.position(torch.arange(32)) + self.words(ids)).tanh().mean(1))

    trainer, model, _ = fitted_on(Classifier(Positional()), lambda rows: (sentences(rows, 32), torch.arange(rows) % 3))
    assert predicted(trainer, model, loader(sentences(1, 32).expand(32, -1))).std() < 1e-4


def test_a_squeezed_batch_of_one():
    class Squeezing(Classifier):
        def forward(self, x):
            return self.net[6](self.net[:5](x).squeeze())

    trainer, model, _ = fitted_on(Squeezing(cnn()), images)
    x = images(33)[0]
    torch.testing.assert_close(
        predicted(trainer, model, loader(x))[-1], predicted(trainer, model, loader(x[-2:]))[-1], rtol=1e-3, atol=1e-3
    )


def test_embedded_columns_are_watched_where_they_meet():
    class Tabular(nn.Module):
        def __init__(self):
            super().__init__()
            self.columns, self.mlp = nn.ModuleList(nn.Embedding(5, 2) for _ in range(2)), mlp()

        def forward(self, x):
            embedded = [column(x[:, place].long()) for place, column in enumerate(self.columns)]
            return self.mlp(torch.cat([*embedded, x[:, 2:]], 1))

    monitor = fitted_on(Classifier(Tabular()), lambda rows: (torch.rand(rows, 6) * 4, torch.arange(rows) % 3))[2]
    assert list(layers_of(monitor)) == ["net.mlp.0:input", "net.mlp.2", "net.mlp.6:input", "output"]


class Signal(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.fc = nn.Linear(2, 6), nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.fc(self.second(self.first(x).tanh())[:, 0])


def test_padded_signals_keep_their_deviation():
    def batches():
        return as_loader([[torch.randn(30, steps, 2), torch.arange(30) % 3] for steps in (7, 9)])

    monitor = fitted(Classifier(Signal()), batches(), batches(), mask_fn=lambda batch: batch[0][..., 0] != 0)[2]
    assert layers_of(monitor)["net.first"] == "mean_std"


def test_an_autoencoder_that_predicts_its_code():
    class Autoencoder(Classifier):
        def loss(self, batch):
            x, _ = batch
            return F.mse_loss(self.net(x), x)

        def predict_step(self, batch):
            return self.net[:4](batch[0])

    trainer, model, monitor = fitted(Autoencoder(mlp(8)))
    scores = predicted(trainer, model, loader(blobs(100, 1)[0]))
    torch.testing.assert_close(scores.sort().values, calibration_scores(monitor))

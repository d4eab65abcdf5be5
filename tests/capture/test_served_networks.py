"""Whatever else a step runs, the watched layers are those of the served network, and functions of the input."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_ood import OODGuard, OODMonitorCallback
from tests.kit import (
    Classifier,
    blob_loader,
    blobs,
    cnn,
    fitted,
    flagged,
    layers_of,
    loader,
    mlp,
    plan_of,
    predicted,
    trainer_with,
)


def assert_useful(model, rows=blob_loader):
    trainer, _, monitor = fitted(model, rows(400, 0), rows(300, 1))
    clean = rows(300, 2)
    assert flagged(trainer, model, clean) < 0.12
    assert torch.equal(predicted(trainer, model, clean), predicted(trainer, model, clean))
    assert flagged(trainer, model, rows(100, 3, 6.0)) > 0.9
    return layers_of(monitor)


class WithHelper(Classifier):
    def __init__(self, loss, outputs=3, helper=mlp):
        super().__init__(mlp(outputs))
        self.helper, self.of = helper().requires_grad_(False), loss

    def loss(self, batch):
        return self.of(self, *batch)


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        (lambda self, x, y: F.mse_loss(self(x), self.helper(x)), 3),
        (lambda self, x, y: F.cross_entropy(self.helper(x), y) + F.cross_entropy(self(x), y), 3),
        (lambda self, x, y: F.mse_loss(self.helper(self(x)), self.helper(x)), 8),
        (lambda self, x, y: F.softplus(-self.helper(self(x))).mean() + F.l1_loss(self(x), x), 8),
    ],
    ids=["teacher", "averaged copy", "loss network", "critic"],
)
def test_a_network_that_is_not_served_is_not_watched(loss, outputs):
    assert not any(name.startswith("helper") for name in assert_useful(WithHelper(loss, outputs)))


def test_a_network_that_only_predict_runs_is_watched():
    model = WithHelper(lambda self, x, y: F.cross_entropy(self(x), y))
    model.predict_step = lambda batch: model.helper(batch[0])
    assert all(name.startswith(("helper", "output")) for name in assert_useful(model))


def test_layers_after_sampling_are_not_watched():
    class Sampling(WithHelper):
        def forward(self, x):
            return self.helper(self.net(x) + torch.randn(len(x), 8))

    model = Sampling(lambda self, x, y: F.mse_loss(self(x), x), 8, lambda: mlp(8))
    assert not any(name.startswith("helper") for name in assert_useful(model))


def test_a_step_that_never_reads_its_input_is_refused_before_training():
    class Generating(Classifier):
        def forward(self, x):
            return self.net(torch.randn_like(x))

    trainer = trainer_with(OODMonitorCallback())
    with pytest.raises(ValueError, match=r"function of the input.*forward_fn"):
        trainer.fit(Generating(), blob_loader(50), blob_loader(50, 1))
    assert trainer.global_step == 0


@pytest.mark.parametrize("join", [torch.cat, lambda views: torch.stack(views, 1).flatten(0, 1), None])
def test_three_views_of_each_row(join):
    class Views(Classifier):
        def forward(self, x):
            views = [x, x.flip(1), -x]
            if join is None:
                return sum(map(self.net, views))
            logits = self.net(join(views))
            return logits.unflatten(0, (3, -1)).sum(0) if join is torch.cat else logits.unflatten(0, (-1, 3)).sum(1)

    assert_useful(Views())


def test_a_head_that_runs_once_per_step():
    class Unrolled(Classifier):
        def __init__(self):
            super().__init__(mlp(6))
            self.cell, self.fc = nn.GRUCell(3, 6), nn.Linear(6, 3)

        def forward(self, x):
            state, output = self.net(x), x.new_zeros(len(x), 3)
            for _ in range(3):
                output = self.fc(state := self.cell(output, state))
            return output

    assert_useful(Unrolled())


def test_a_sequence_to_sequence_model_that_generates_is_scored_on_its_prompt():
    from transformers import T5Config, T5ForConditionalGeneration

    class Translating(Classifier):
        def loss(self, batch):
            return self.net(**batch).loss

        def predict_step(self, batch):
            return self.net.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=2)

    def prompts(rows, seed, shift=0):
        torch.manual_seed(seed)
        ids = torch.randint(2, 10, (rows, 8)) + 5 * int(shift)
        mask = (torch.arange(8) < torch.randint(4, 9, (rows, 1))).long()
        fields = zip(ids * mask, mask, torch.randint(2, 10, (rows, 3)), strict=True)
        return DataLoader(
            [dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in fields], 100
        )

    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    assert_useful(Translating(T5ForConditionalGeneration(T5Config(vocab_size=50, **sizes))), prompts)


def test_lists_of_images_that_the_model_pads_into_a_batch():
    class Detecting(Classifier):
        def forward(self, pictures):
            batch = pictures[0].new_zeros(len(pictures), 2, 3, 4)
            for picture, place in zip(pictures, batch, strict=True):
                place[:, : picture.shape[1]].copy_(picture)
            return self.net(batch).flatten(2).amax(2)

        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), torch.stack([target["label"] for target in batch[1]]))

    def scenes(rows, seed, shift=0.0):
        x, y = blobs(rows, seed, shift=shift)
        pairs = [
            (row.view(2, 1, 4).repeat(1, 2 + label % 2, 1), {"label": label}) for row, label in zip(x, y, strict=True)
        ]
        return DataLoader(pairs, 32, collate_fn=lambda pairs: tuple(zip(*pairs, strict=True)))

    assert_useful(
        Detecting(nn.Sequential(nn.Conv2d(2, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 3, 1))), scenes
    )


def test_sets_that_are_pooled_from_their_members():
    class Pooling(Classifier):
        def __init__(self):
            super().__init__(mlp(12))
            self.fc = nn.Linear(12, 3)

        def predict_step(self, batch):
            members, owners, labels = batch
            return self.fc(torch.zeros(len(labels), 12).index_add(0, owners, self.net(members)) / 4)

        def loss(self, batch):
            return F.cross_entropy(self.predict_step(batch), batch[2])

    def join(rows):
        members, labels = zip(*rows, strict=True)
        return torch.cat(members), torch.repeat_interleave(torch.tensor(list(map(len, members)))), torch.stack(labels)

    def sets(rows, seed, shift=0.0):
        x, y = blobs(rows, seed, shift=shift)
        return DataLoader(
            [(row + torch.randn(3 + label, 8), label) for row, label in zip(x, y, strict=True)], 32, collate_fn=join
        )

    assert_useful(Pooling(), sets)


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 12))

    def forward(self, z):
        return 10 * F.normalize(z) @ F.normalize(self.centres).T


class LowRankAdapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(12, 3), nn.Linear(12, 2), nn.Linear(2, 3)

    def forward(self, z):
        return self.base(z) + self.up(self.down(z))


@pytest.mark.parametrize("head", [Cosine, LowRankAdapted])
def test_a_head_that_is_no_plain_linear_layer_gives_the_logits(head):
    trainer, model, _ = fitted(Classifier(nn.Sequential(*mlp()[:6], head())), detectors="energy")
    x = blobs(9, 2)[0]
    torch.testing.assert_close(predicted(trainer, model, loader(x)), -model.eval()(x).logsumexp(1))


@pytest.mark.parametrize("outputs", [1, 3])
def test_sigmoid_heads_get_a_score_of_their_logits(outputs):
    class Sigmoid(Classifier):
        def loss(self, batch):
            return F.binary_cross_entropy(self(batch[0]).sigmoid(), F.one_hot(batch[1], 3)[:, :outputs].float())

    assert "output" in assert_useful(Sigmoid(mlp(outputs)))


@pytest.mark.parametrize("time_first", [False, True])
def test_frames_that_are_folded_into_the_batch_are_watched(time_first):
    class Clips(nn.Module):
        def __init__(self):
            super().__init__()
            self.frames, self.fc = cnn()[:-1], nn.Linear(1, 3)

        def forward(self, clips):
            clips = clips.transpose(0, 1) if time_first else clips
            frames = self.frames(clips.flatten(0, 1)).unflatten(0, clips.shape[:2])
            return self.fc(frames.mean(1 - time_first)[:, :1].tanh())

    def clips(rows, steps=4):
        return torch.randn(rows, steps, 3, 10, 10), torch.arange(rows) % 3

    trainer, model, monitor = fitted(Classifier(Clips()), loader(*clips(200)), loader(*clips(100)))
    assert sum(tap.name.startswith("net.frames") for tap in plan_of(monitor).taps) >= 2
    x = clips(40)[0]
    x[::2] *= 3
    flags = predicted(trainer, model, loader(x), "is_ood")
    assert flags[::2].all()
    assert flags[1::2].float().mean() <= 0.2
    singly = OODGuard.fit(model.net, *(loader(*clips(60), batch_size=1) for _ in range(2)))
    guard = OODGuard.fit(model.net, loader(*clips(200)), loader(*clips(100)), explain=True)
    for one in (singly, guard):
        torch.testing.assert_close(one(x[:1])[1].score, one(x)[1].score[:1], rtol=1e-3, atol=1e-3)
    assert guard(x)[1].ood_attribution.shape == (40, 10, 10)
    assert guard(3 * clips(5, steps=7)[0])[1].is_ood.all()


@pytest.mark.parametrize("validation_rows", [300, 700])
def test_both_inputs_of_a_shared_encoder_are_watched_alike(validation_rows):
    class Pairs(Classifier):
        def predict_step(self, batch, batch_idx=0):
            return F.pairwise_distance(self.net(batch[0]), self.net(batch[1]))

        def loss(self, batch):
            return self.predict_step(batch).mean()

        def validation_step(self, batch, batch_idx):
            self.loss(batch)

    trainer, model, _ = fitted(Pairs(), *(loader(*torch.randn(2, rows, 8)) for rows in (600, validation_rows)))
    rates = []
    for side in (0, 1):
        pairs = torch.randn(2, 300, 8)
        pairs[side, :, 3] += 7
        rates.append(float(predicted(trainer, model, loader(*pairs), "is_ood").float().mean()))
    assert min(rates) > 0.85

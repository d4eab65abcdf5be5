"""The networks of the benchmark tasks, and the LightningModules that train them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

PADDING = 0
IGNORED_LABEL = -100
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class ResidualBlock(nn.Module):
    """A basic residual block of stride 2."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride=2, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet8(nn.Module):
    """Images (B, 3, 32, 32) to logits (B, classes)."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU())
        self.layer1 = ResidualBlock(32, 64)
        self.layer2 = ResidualBlock(64, 128)
        self.layer3 = ResidualBlock(128, 256)
        self.fc = nn.Linear(256, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.layer3(self.layer2(self.layer1(self.stem(images)))).mean((2, 3)))


def _convolution_block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.BatchNorm2d(inputs),
        nn.Conv2d(inputs, outputs, 3),
        nn.ReLU(),
        nn.BatchNorm2d(outputs),
        nn.Conv2d(outputs, outputs, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )


class FashionCNN(nn.Module):
    """Images (B, 1, 28, 28) to logits (B, classes)."""

    def __init__(self, classes: int = 7) -> None:
        super().__init__()
        self.block1 = _convolution_block(1, 32)
        self.block2 = _convolution_block(32, 64)
        self.hidden = nn.Sequential(
            nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 64), nn.ReLU()
        )
        self.drop = nn.Dropout(0.5)
        self.fc = nn.Linear(64, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.drop(self.hidden(self.block2(self.block1(images)))))


class BiLSTMTagger(nn.Module):
    """Sjögren & Trygg's tagger: token indices (B, T), padded on the right with 0, to logits (B, T, tags)."""

    def __init__(self, words: int, tags: int, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width, padding_idx=PADDING)
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.drop = nn.Dropout(0.2)
        self.fc = nn.Linear(2 * width, tags)

    def forward(self, tokens: Tensor) -> Tensor:
        lengths = (tokens != PADDING).sum(1).cpu()
        packed = pack_padded_sequence(self.embedding(tokens), lengths, batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=tokens.shape[1])
        return self.fc(self.drop(states))


class WineMLP(nn.Module):
    """Standardised measurements (B, features) to a standardised quality (B, 1)."""

    def __init__(self, features: int = 11, width: int = 64) -> None:
        super().__init__()
        self.hidden1 = nn.Sequential(nn.Linear(features, width), nn.ReLU())
        self.hidden2 = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.fc = nn.Linear(width, 1)

    def forward(self, measurements: Tensor) -> Tensor:
        return self.fc(self.hidden2(self.hidden1(measurements)))


class MLP(nn.Module):
    """Inputs (B, ...) of `features` values each to (B, outputs), through hidden layers of these widths."""

    def __init__(self, features: int, widths: Sequence[int], outputs: int, batch_norm: bool = False) -> None:
        super().__init__()
        self.hidden = nn.Sequential()
        for inputs, width in pairwise([features, *widths]):
            norm = [nn.BatchNorm1d(width)] if batch_norm else []
            self.hidden.append(nn.Sequential(nn.Linear(inputs, width), *norm, nn.ReLU()))
        self.fc = nn.Linear(widths[-1], outputs)

    def forward(self, rows: Tensor) -> Tensor:
        return self.fc(self.hidden(rows.flatten(1)))


class ResNet18Probe(nn.Module):
    """Images (B, 3, H, W), enlarged to 96 × 96, through timm's frozen ImageNet ResNet-18 to logits (B, classes)."""

    def __init__(self, classes: int) -> None:
        import timm

        super().__init__()
        self.backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).requires_grad_(False)
        self.fc = nn.Linear(512, classes)

    def embed(self, images: Tensor) -> Tensor:
        return self.backbone(F.interpolate(images, 96, mode="bilinear"))

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.embed(images))


class SmallViT(nn.Module):
    """Images (B, 1, 28, 28), as 16 patches, to logits (B, classes)."""

    def __init__(self, classes: int, width: int = 64) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, stride=7)
        self.positions = nn.Parameter(0.1 * torch.randn(16, width))
        settings = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 2 * width, **settings) for _ in range(3)))
        self.norm = nn.LayerNorm(width)
        self.fc = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.norm(self.blocks(self.patches(images).flatten(2).mT + self.positions)).mean(1))


class RowGRU(nn.Module):
    """Series (B, T, 28) to logits (B, classes)."""

    def __init__(self, classes: int, width: int = 64) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(28, width), nn.ReLU())
        self.gru = nn.GRU(width, width, batch_first=True)
        self.hidden = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.fc = nn.Linear(width, classes)

    def forward(self, series: Tensor) -> Tensor:
        return self.fc(self.hidden(self.gru(self.project(series))[0].mean(1)))


def _mean_of_tokens(states: Tensor, tokens: Tensor) -> Tensor:
    real = (tokens != PADDING)[..., None]
    return (states * real).sum(1) / real.sum(1)


class MiniLM(nn.Module):
    """Word pieces (B, T) through the pretrained all-MiniLM-L6-v2 to logits (B, classes)."""

    def __init__(self, classes: int) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
        self.fc = nn.Linear(384, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.encoder(input_ids=tokens, attention_mask=(tokens != PADDING).long()).last_hidden_state
        return self.fc(_mean_of_tokens(states, tokens))


class BagOfWords(nn.Module):
    """Token indices (B, T) to logits (B, classes), by way of their mean embedding."""

    def __init__(self, words: int, classes: int, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width, padding_idx=PADDING)
        self.hidden = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.2))
        self.fc = nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc(self.hidden(_mean_of_tokens(self.embedding(tokens), tokens)))


class TextCNN(nn.Module):
    """Token indices (B, T) to logits (B, classes), by way of the strongest response to any three words."""

    def __init__(self, words: int, classes: int, width: int = 96) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width, padding_idx=PADDING)
        self.convolution = nn.Sequential(nn.Conv1d(width, 2 * width, 3, padding=1), nn.ReLU())
        self.hidden = nn.Sequential(nn.Dropout(0.3), nn.Linear(2 * width, width), nn.ReLU())
        self.fc = nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        responses = self.convolution(self.embedding(tokens).mT) * (tokens != PADDING)[:, None]
        return self.fc(self.hidden(responses.amax(2)))


class Supervised(L.LightningModule, ABC):
    """Trains `net` with Adam on batches of (inputs, targets)."""

    def __init__(self, net: nn.Module, learning_rate: float = 1e-3) -> None:
        super().__init__()
        self.net, self.learning_rate = net, learning_rate

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def log_quality(self, stage: str, outputs: Tensor, targets: Tensor) -> None: ...

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.loss(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log_quality("validation", self(batch[0]), batch[1])

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log_quality("test", self(batch[0]), batch[1])

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self(batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)


class Classifier(Supervised):
    """One label per sample, or per token."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs.flatten(0, -2), targets.flatten(), ignore_index=IGNORED_LABEL)

    def log_quality(self, stage: str, outputs: Tensor, targets: Tensor) -> None:
        correct = (outputs.argmax(-1) == targets)[targets != IGNORED_LABEL]
        self.log(f"{stage}/accuracy", correct.float().mean(), batch_size=len(correct))


class MultiLabel(Supervised):
    """One or more independent yes-or-no labels per sample, each with its own logit."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets)

    def log_quality(self, stage: str, outputs: Tensor, targets: Tensor) -> None:
        self.log(f"{stage}/accuracy", ((outputs > 0) == targets).float().mean(), batch_size=len(targets))


class Regressor(Supervised):
    """One or more real numbers per sample."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs, targets)

    def log_quality(self, stage: str, outputs: Tensor, targets: Tensor) -> None:
        self.log(f"{stage}/mse", self.loss(outputs, targets), batch_size=len(targets))

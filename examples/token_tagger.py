"""Flags per token and per sentence for a part-of-speech tagger, on sentences from a toy grammar."""

import random

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

from lightning_ood import OODMonitorCallback

WORDS_BY_TAG = [
    words.split() for words in ("the a every", "old red shy tall", "cat dog bird fox child", "sees likes follows")
]
VOCABULARY = ["<padding>", *(word for words in WORDS_BY_TAG for word in words)]


def sentence():
    tags = [0, *[1] * random.randrange(3), 2, 3, 0, *[1] * random.randrange(3), 2]
    return [random.choice(WORDS_BY_TAG[tag]) for tag in tags], tags


def collate(rows):
    ids = [torch.tensor([VOCABULARY.index(word) for word in words]) for words, _ in rows]
    return pad_sequence(ids, True), pad_sequence([torch.tensor(tags) for _, tags in rows], True, -100)


class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(VOCABULARY), 16, padding_idx=0)
        self.lstm = nn.LSTM(16, 32, batch_first=True, bidirectional=True)
        self.fc = nn.Linear(64, len(WORDS_BY_TAG))

    def forward(self, ids):
        packed = pack_padded_sequence(self.embedding(ids), (ids > 0).sum(1).cpu(), True, enforce_sorted=False)
        return self.fc(pad_packed_sequence(self.lstm(packed)[0], True)[0])

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), batch_size=len(batch[0]))

    def predict_step(self, batch):
        return self(batch[0]).argmax(2)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


L.seed_everything(0)
train, validation = (DataLoader([sentence() for _ in range(rows)], 32, collate_fn=collate) for rows in (2000, 900))
# There is a label per token, so the monitor scores tokens. For other models: layers={"lstm": "token"}.
model, trainer = Tagger(), L.Trainer(max_epochs=3, devices=1, callbacks=[OODMonitorCallback()], logger=False)
trainer.fit(model, train, validation)

sentences = [text.split() for text in ("the old cat sees a bird", "the old cat sees sees sees a bird", "fox the a red")]
(batch,) = trainer.predict(model, DataLoader([(words, [0] * len(words)) for words in sentences], 3, collate_fn=collate))
for words, is_ood, flags in zip(sentences, batch["is_ood"], batch["token_is_ood"], strict=True):
    print(
        "OOD:" if is_ood else "ok: ", *(f"[{word}]" if flag else word for word, flag in zip(words, flags, strict=False))
    )

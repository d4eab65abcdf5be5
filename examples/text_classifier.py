"""Guard a pretrained sentiment model, with no training. The reviews are made up from templates."""

import itertools
import random

import lightning as L
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_ood import OODGuard, OODMonitorCallback

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(NAME)


class Sentiment(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.bert = AutoModelForSequenceClassification.from_pretrained(NAME)

    def validation_step(self, batch):
        self.log("loss", self.bert(**batch).loss)


def collate(rows):
    texts, labels = zip(*rows, strict=True)
    batch = tokenizer(list(texts), padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].new_tensor(labels)
    return batch


openings = ["", "I thought ", "Honestly, ", "Despite the hype, ", "From start to finish ", "For a debut, "]
subjects = ["the film", "the acting", "the plot", "this sequel", "the ending", "the script", "the soundtrack"]
verdicts = {
    0: ["dull", "awful", "tedious", "clumsy", "forgettable", "lifeless", "bland"],
    1: ["superb", "moving", "gripping", "charming", "brilliant", "fresh", "witty"],
}
reviews = [
    (f"{opening}{subject} was {word}.", label)
    for label, words in verdicts.items()
    for opening, subject, word in itertools.product(openings, subjects, words)
]
random.Random(0).shuffle(reviews)

model, monitor = Sentiment(), OODMonitorCallback()
loaders = (DataLoader(rows, 32, collate_fn=collate) for rows in (reviews[:400], reviews[400:]))
monitor.fit(L.Trainer(devices=1, logger=False), model, *loaders)

guard = OODGuard.from_monitor(monitor, model, submodule="bert")
texts = [reviews[-1][0], "Der Zug nach Hamburg fällt heute aus.", "SELECT name FROM users WHERE id = 7;"]
output, result = guard(**tokenizer(texts, padding=True, return_tensors="pt"))
for text, softmax, p_value, is_ood in zip(texts, output.logits.softmax(1), result.p_value, result.is_ood, strict=True):
    print(f"{softmax.max():4.0%} confident, p = {p_value:.3f}{', flagged' if is_ood else ''}: {text}")

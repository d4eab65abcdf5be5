"""Guard a pretrained sentiment model, with no Trainer and no training. It downloads the model and runs on a CPU."""

import itertools
import random

from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_ood import OODGuard

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSequenceClassification.from_pretrained(NAME)


def encode(texts):
    return tokenizer(texts, padding=True, return_tensors="pt")


# These stand in for a sample of the text that the model will meet. It needs no labels.
openings = ["", "Honestly, ", "I thought ", "To be fair, ", "In the end "]
subjects = ["the film", "the plot", "the acting", "the ending", "the script", "the music", "this sequel", "the cast"]
degrees = ["was", "was really", "felt", "is rather", "seemed so"]
verdicts = ["wonderful", "dull", "moving", "a mess", "great fun", "too slow", "brilliant", "awful"]
reviews = [
    f"{one}{two} {three} {four}." for one, two, three, four in itertools.product(openings, subjects, degrees, verdicts)
]
random.Random(0).shuffle(reviews)
train, validation = (DataLoader(texts, 50, collate_fn=encode) for texts in (reviews[:700], reviews[700:1000]))

guard = OODGuard.fit(model, train, validation)

texts = [*reviews[-2:], "SELECT name FROM users WHERE id = 7;", "Das Paket wurde am Montag zugestellt."]
output, result = guard(**encode(texts))
for text, softmax, p_value, is_ood in zip(texts, output.logits.softmax(1), result.p_value, result.is_ood, strict=True):
    answer = model.config.id2label[int(softmax.argmax())]
    print(f"{answer} {softmax.max():4.0%}  p = {p_value:.3f}  {'OOD' if is_ood else '   '}  {text}")

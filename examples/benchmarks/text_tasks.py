"""The benchmark tasks on text. Inputs are token indices, padded on the right with 0."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from backbones import IGNORED_LABEL, MINILM, PADDING, BagOfWords, BiLSTMTagger, Classifier, MiniLM, TextCNN
from sources import OOD_ROWS, Sentence, Sources
from task_parts import Task, random_split
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

UNKNOWN_WORD = 1
MAX_TOKENS = 32
VOCABULARY = 3000  # of the networks that are trained from scratch on the intents

Encode = Callable[[str], list[int]]


def tagging_task(sources: Sources) -> Task:
    sentences = sources.treebank()
    train, validation, test = ([sentences[row] for row in rows] for rows in random_split(len(sentences)))
    vocabulary = sorted({token for sentence in train for token, _ in sentence})
    words = {word: index for index, word in enumerate(vocabulary, start=UNKNOWN_WORD + 1)}
    tags = {tag: index for index, tag in enumerate(sorted({tag for sentence in sentences for _, tag in sentence}))}

    def loader(sentences: list[Sentence], tagged: bool = True) -> DataLoader:
        rows = [
            torch.tensor([(words.get(token, UNKNOWN_WORD), tags[tag] if tagged else 0) for token, tag in sentence]).T
            for sentence in sentences
        ]
        return DataLoader(rows, batch_size=64, collate_fn=_pad)

    # As long as real sentences, so that length alone does not give them away.
    random_words = [
        [(vocabulary[index], "") for index in torch.randint(len(vocabulary), (len(sentence),))]
        for sentence in sentences[:OOD_ROWS]
    ]
    ood = {"tweets": sources.tweets()[:OOD_ROWS], "random_words": random_words}
    return Task(
        "tagging",
        Classifier(BiLSTMTagger(len(words) + 2, len(tags))),
        *(loader(split) for split in (train, validation, test)),
        ood={name: loader(rows, tagged=False) for name, rows in ood.items()},
    )


def intents_task(sources: Sources) -> Task:
    return _intents(sources, MiniLM, lambda place: place % 4 != 3, _word_pieces, learning_rate=1e-4)


def intents_few_task(sources: Sources) -> Task:
    return _intents(sources, MiniLM, lambda place: place % 10 == 2, _word_pieces, learning_rate=1e-4)


def intents_half_task(sources: Sources) -> Task:
    return _intents(sources, lambda classes: TextCNN(VOCABULARY, classes, 128), lambda place: place % 2 == 0, _words)


def intents_bag_task(sources: Sources) -> Task:
    return _intents(sources, lambda classes: BagOfWords(VOCABULARY, classes), lambda place: place % 3 != 0, _words)


def intents_cnn_task(sources: Sources) -> Task:
    return _intents(sources, lambda classes: TextCNN(VOCABULARY, classes), lambda place: place % 5 == 1, _words)


def _intents(
    sources: Sources,
    network: Callable[[int], nn.Module],
    is_known: Callable[[int], bool],
    encoder: Callable[[Sequence[str]], Encode],
    learning_rate: float = 3e-3,
) -> Task:
    """`is_known` takes an intent's place in alphabetical order. `encoder` takes the training texts."""
    rows = sources.intents()
    rows = [rows[row] for row in torch.randperm(len(rows))]
    intents = sorted({intent for _, intent, _ in rows} - {"oos"})
    known = {intent: label for label, intent in enumerate(one for at, one in enumerate(intents) if is_known(at))}
    splits = [
        [(text, known[intent]) for split, intent, text in rows if split == name and intent in known][:size]
        for name, size in (("train", 5000), ("val", 2000), ("test", 2000))
    ]
    encode = encoder([text for text, _ in splits[0]])

    def loader(examples: list[tuple[str, int]]) -> DataLoader:
        encoded = [(torch.tensor(encode(text)), label) for text, label in examples]
        return DataLoader(encoded, batch_size=64, collate_fn=_pad_texts)

    ood = {
        "new_intents": [text for split, one, text in rows if split == "test" and one not in known and one != "oos"],
        "oos": [text for _, intent, text in rows if intent == "oos"],
        "tweets": [" ".join(token for token, _ in sentence) for sentence in sources.tweets()],
    }
    return Task(
        "intents",
        Classifier(network(len(known)), learning_rate),
        *map(loader, splits),
        ood={name: loader([(text, 0) for text in texts[:OOD_ROWS]]) for name, texts in ood.items()},
        new_classes=("new_intents", "oos"),
    )


def _word_pieces(_: Sequence[str]) -> Encode:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    return lambda text: tokenizer.encode(text, truncation=True, max_length=MAX_TOKENS)


def _words(texts: Sequence[str]) -> Encode:
    split = re.compile(r"\w+|\S").findall
    counts = Counter(word for text in texts for word in split(text.lower()))
    # Words that were seen once stand for the unknown ones, so that the network has met those.
    common = [word for word, count in counts.most_common(VOCABULARY - 2) if count > 1]
    words = {word: index for index, word in enumerate(common, start=UNKNOWN_WORD + 1)}
    return lambda text: [words.get(word, UNKNOWN_WORD) for word in split(text.lower())[:MAX_TOKENS]]


def _pad_texts(rows: list[tuple[Tensor, int]]) -> list[Tensor]:
    tokens, labels = zip(*rows, strict=True)
    return [pad_sequence(tokens, batch_first=True, padding_value=PADDING), torch.tensor(labels)]


def _pad(rows: list[Tensor]) -> list[Tensor]:
    tokens, labels = zip(*rows, strict=True)
    return [
        pad_sequence(tokens, batch_first=True, padding_value=PADDING),
        pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL),
    ]

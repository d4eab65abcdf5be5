"""The benchmarks' raw data: read from a folder where one is given, else downloaded into the cache.

A data folder holds:

- `{name}.npz` for each image set, with uint8 `images` (N, H, W[, 3]) and int64 `labels`;
- `ptb_sample.tsv` and `ark_tweets.tsv`, with `token<TAB>tag` lines and a blank line after each sentence;
- `clinc150.tsv`, with `split<TAB>intent<TAB>text` lines;
- `letters.csv`, with a letter and its 16 measurements on each line;
- `winequality-white.csv` and `winequality-red.csv`, as published.

Several of the sets are licensed for non-commercial research only.
"""

import gzip
import io
import json
import re
import urllib.request
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CLINC_URL = "https://raw.githubusercontent.com/clinc/oos-eval/master/data/data_full.json"
FASHION_URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/"
LETTERS_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/letter-recognition/letter-recognition.data"
TINY_IMAGENET_URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
TREEBANK_URL = "https://raw.githubusercontent.com/nltk/nltk_data/gh-pages/packages/corpora/treebank.zip"
TWEETS_URL = "https://raw.githubusercontent.com/brendano/ark-tweet-nlp/master/data/twpos-data-v0.3/"
WINE_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/wine-quality/"

OOD_ROWS = 1000

Images = tuple[np.ndarray, np.ndarray]  # uint8 pixels (N, H, W[, 3]) and int64 labels (N,)
Sentence = list[tuple[str, str]]  # (token, tag)


@dataclass(frozen=True)
class Sources:
    """Where the data is. `fashion` is a folder of Fashion-MNIST's four `idx` `.gz` files."""

    cache: Path
    data: Path | None = None
    fashion: Path | None = None

    def images(self, name: str) -> Images:
        """One of `cifar10_{train,val,test}`, `cifar100`, `tiny_imagenet`, `svhn`, `dtd`, `mnist`."""
        path = (self.data or self.cache) / f"{name}.npz"
        if self.data is None and not path.exists():
            images, labels = self._download_images(name)
            np.savez(path, images=images, labels=labels)
        with np.load(path) as arrays:
            return arrays["images"], arrays["labels"]

    def fashion_mnist(self, train: bool) -> Images:
        prefix = "train" if train else "t10k"
        images, labels = (
            gzip.decompress(self._file(self.fashion, FASHION_URL + name).read_bytes())
            for name in (f"{prefix}-images-idx3-ubyte.gz", f"{prefix}-labels-idx1-ubyte.gz")
        )
        return (
            np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28).copy(),
            np.frombuffer(labels, np.uint8, offset=8).astype(np.int64),
        )

    def treebank(self) -> list[Sentence]:
        """NLTK's sample of the Penn Treebank, without traces."""
        if self.data:
            return _read_sentences(self.data / "ptb_sample.tsv")
        with zipfile.ZipFile(self._download(TREEBANK_URL)) as archive:
            names = sorted(name for name in archive.namelist() if name.endswith(".mrg"))
            text = "\n".join(archive.read(name).decode() for name in names)
        leaf = re.compile(r"\(([^\s()]+) ([^\s()]+)\)")
        trees = re.split(r"^\(", text, flags=re.MULTILINE)[1:]
        return [[(token, tag) for tag, token in leaf.findall(tree) if tag != "-NONE-"] for tree in trees]

    def tweets(self) -> list[Sentence]:
        """Ark-Tweet-NLP v0.3."""
        if self.data:
            return _read_sentences(self.data / "ark_tweets.tsv")
        paths = [self._download(TWEETS_URL + name) for name in ("oct27.conll", "daily547.conll")]
        return [sentence for path in paths for sentence in _read_sentences(path)]

    def intents(self) -> list[tuple[str, str, str]]:
        """CLINC150 as (split, intent, text). The splits are `train`, `val` and `test`; `oos` is no intent of theirs."""
        if self.data:
            lines = (self.data / "clinc150.tsv").read_text(encoding="utf-8").splitlines()
            rows = [line.split("\t", 2) for line in lines if not line.startswith("split\t")]
        else:
            splits = json.loads(self._download(CLINC_URL).read_text(encoding="utf-8"))
            rows = [(split, intent, text) for split, pairs in splits.items() for text, intent in pairs]
        return [(split.removeprefix("oos_"), intent, text) for split, intent, text in rows]

    def letters(self) -> np.ndarray:
        """Frey & Slate's letters, (N, 17): the place in the alphabet from 0, and 16 measurements."""
        path = self.data / "letters.csv" if self.data else self._download(LETTERS_URL)
        rows = [line.replace('"', "").split(",") for line in path.read_text().split()]
        return np.array([[ord(row[0]) - ord("A"), *map(int, row[1:])] for row in rows if row[1].isdigit()])

    def wine(self, colour: str) -> np.ndarray:
        """Eleven measurements and the quality of each `white` or `red` wine, (N, 12)."""
        path = self._file(self.data, f"{WINE_URL}winequality-{colour}.csv")
        return np.loadtxt(path, delimiter=";", skiprows=1, dtype=np.float32)

    def _file(self, folder: Path | None, url: str) -> Path:
        return folder / Path(url).name if folder else self._download(url)

    def _download(self, url: str) -> Path:
        path = self.cache / Path(url).name
        if not path.exists():
            partial = path.with_suffix(".partial")
            urllib.request.urlretrieve(url, partial)
            partial.replace(path)
        return path

    def _download_images(self, name: str) -> Images:
        from torchvision import datasets

        open_dataset, start, stop = {
            "cifar10_train": (lambda: datasets.CIFAR10(self.cache, train=True, download=True), 0, 10_000),
            "cifar10_val": (lambda: datasets.CIFAR10(self.cache, train=False, download=True), 0, 2000),
            "cifar10_test": (lambda: datasets.CIFAR10(self.cache, train=False, download=True), 2000, 5000),
            "cifar100": (lambda: datasets.CIFAR100(self.cache, train=False, download=True), 0, OOD_ROWS),
            "svhn": (lambda: datasets.SVHN(self.cache, split="test", download=True), 0, OOD_ROWS),
            "dtd": (lambda: datasets.DTD(self.cache, split="test", download=True), 0, OOD_ROWS),
            "mnist": (lambda: datasets.MNIST(self.cache, train=False, download=True), 0, OOD_ROWS),
            "tiny_imagenet": (self._tiny_imagenet, 0, OOD_ROWS),
        }[name]
        dataset = open_dataset()
        order = np.random.default_rng(0).permutation(len(dataset))  # some sets are sorted by class
        images, labels = zip(*(dataset[int(row)] for row in order[start:stop]), strict=True)
        if name != "mnist":
            images = [image.convert("RGB").resize((32, 32)) for image in images]
        return np.stack([np.asarray(image) for image in images]), np.array(labels, dtype=np.int64)

    def _tiny_imagenet(self) -> list:
        """The validation images. Nothing reads their labels, which are all 0 here."""
        from PIL import Image

        with zipfile.ZipFile(self._download(TINY_IMAGENET_URL)) as archive:
            names = sorted(name for name in archive.namelist() if "/val/" in name and name.endswith(".JPEG"))
            return [(Image.open(io.BytesIO(archive.read(name))), 0) for name in names]


def _read_sentences(path: Path) -> list[Sentence]:
    blocks = path.read_text(encoding="utf-8").strip("\n").split("\n\n")
    return [[tuple(line.rsplit("\t", 1)) for line in block.split("\n")] for block in blocks]

"""The n-grams of a whole corpus, counted at once as integer arrays."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

ORDERS = 4


@dataclass(frozen=True, eq=False)
class Counts:
    """A row for each distinct n-gram of each sentence, sorted by n-gram and then by sentence."""

    gram: np.ndarray
    sentence: np.ndarray
    count: np.ndarray


def count_ngrams(sentences: Sequence[Sequence[str]]) -> Iterator[Counts]:
    """The counts for n = 1 to ORDERS. An n-gram's number comes from its prefix's and its last word's."""
    flat = list(itertools.chain.from_iterable(sentences))
    numbers = {word: number for number, word in enumerate(dict.fromkeys(flat))}
    words = np.fromiter(map(numbers.__getitem__, flat), np.int64, len(flat))
    lengths = np.fromiter(map(len, sentences), np.int64, len(sentences))
    sentence = np.repeat(np.arange(len(sentences)), lengths)
    ends = np.cumsum(lengths)
    start, gram = np.arange(len(words)), words
    for extra in range(ORDERS):
        if extra:
            fits = start + extra < ends[sentence]
            start, sentence = start[fits], sentence[fits]
            gram = np.unique(gram[fits] * len(numbers) + words[start + extra], return_inverse=True)[1]
        keys, count = np.unique(gram * len(sentences) + sentence, return_counts=True)
        yield Counts(keys // len(sentences), keys % len(sentences), count)

"""CIDEr-D as a reward for self-critical training (Rennie et al., 2017).

A sentence is held as a string with one character a word. An n-gram is then a substring, which is small to
store and quick to find, and a reference's counts need not be stored at all.
"""

import math
import sys
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from caption.errors import CaptionError, warn
from caption.scoring.metrics import CIDER_SIGMA
from caption.scoring.ngrams import ORDERS

Sentence = Sequence[Hashable]


class CiderReward:
    """Scores candidates for one training image, with document frequencies from all the training images."""

    def __init__(self, references: Sequence[Sequence[Sentence]]) -> None:
        self._codes: dict[Hashable, str] = {}
        self._references = [[self._encode(words, self._codes) for words in group] for group in references]
        if not self._references or not all(self._references):
            raise CaptionError("The CIDEr reward needs training images, each with at least one caption.")
        if len(self._references) == 1:
            warn("The CIDEr reward is 0 with one training image, as no word is then rare. Train on more.")
        self._rarest = math.log(len(self._references)) ** 2
        self._weights = self._squared_idf()
        self._first = np.cumsum([0, *map(len, self._references)])
        self._norms = np.full((self._first[-1], ORDERS), np.nan)  # filled in at an image's first call

    def __call__(self, image_index: int, candidates: Sequence[Sentence]) -> list[float]:
        """Each candidate's CIDEr-D in natural units, a hundredth of what `score_captions` reports."""
        if not 0 <= image_index < len(self._references):
            raise CaptionError(
                f"The reward has no image {image_index}. Give an index from 0 to {len(self._references) - 1}."
            )
        references = self._references[image_index]
        norms = self._norms[self._first[image_index] : self._first[image_index + 1]]
        if np.isnan(norms[0, 0]):
            norms[:] = [[self._norm(_counts(text, n)) for n in range(1, ORDERS + 1)] for text in references]
        by_order = norms.T.tolist()
        return [self._score(self._encode(words, {}), references, by_order) for words in candidates]

    def _encode(self, words: Sentence, new: dict[Hashable, str]) -> str:
        """Words without a code get one in `new`."""
        try:
            return "".join([self._codes[word] for word in words])
        except KeyError:
            for word in words:
                if word not in self._codes and word not in new:
                    number = len(self._codes) + (0 if new is self._codes else len(new))
                    if number > sys.maxunicode:
                        raise CaptionError(
                            f"The captions have over {sys.maxunicode:,} different words. Check the tokeniser."
                        ) from None
                    new[word] = chr(number)
            return "".join([self._codes.get(word) or new[word] for word in words])

    def _squared_idf(self) -> dict[str, float]:
        """Leaves out the n-grams of a single image, which are most of them: they weigh as unseen ones do."""
        images = len(self._references)
        by_frequency = [math.log(images / max(count, 1)) ** 2 for count in range(images + 1)]
        weights: dict[str, float] = {}
        for n in range(1, ORDERS + 1):
            frequency: Counter[str] = Counter()
            for group in self._references:
                frequency.update({text[i : i + n] for text in group for i in range(len(text) - n + 1)})
            weights.update((gram, by_frequency[count]) for gram, count in frequency.items() if count > 1)
        return weights

    def _norm(self, counts: dict[str, int]) -> float:
        weight, rarest = self._weights.get, self._rarest
        return math.sqrt(sum([count * count * weight(gram, rarest) for gram, count in counts.items()]))

    def _score(self, candidate: str, references: list[str], norms: list[list[float]]) -> float:
        penalties = [math.exp(-((len(candidate) - len(r)) ** 2) / (2 * CIDER_SIGMA**2)) for r in references]
        total = 0.0
        for n, reference_norms in enumerate(norms, 1):
            counts = _counts(candidate, n)
            shared = 0.0
            for reference, penalty, norm in zip(references, penalties, reference_norms, strict=True):
                product = 0.0
                for gram in filter(reference.__contains__, counts):
                    found = reference.count(gram) if n == 1 else _occurrences(reference, gram)
                    product += min(counts[gram], found) * found * self._weights.get(gram, self._rarest)
                if product:
                    shared += product * penalty / norm
            if shared:
                total += shared / self._norm(counts)
        return 10 * total / (ORDERS * len(references))


def _counts(text: str, n: int) -> dict[str, int]:
    counts: dict[str, int] = {}
    for start in range(len(text) - n + 1):
        gram = text[start : start + n]
        counts[gram] = counts.get(gram, 0) + 1
    return counts


def _occurrences(text: str, gram: str) -> int:
    """Unlike `str.count`, this counts those that overlap."""
    found, place = 0, -1
    while (place := text.find(gram, place + 1)) >= 0:
        found += 1
    return found

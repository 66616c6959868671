"""CIDEr-D as a reward for self-critical training (Rennie et al., 2017), for a whole batch at once.

An n-gram is held as a 64-bit hash of its words, so that counting and matching are sorts. Among the few million of
COCO, the chance that any two share a hash is about one in a million.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain

import numpy as np

from caption.errors import CaptionError, warn
from caption.scoring.metrics import CIDER_SIGMA
from caption.scoring.ngrams import ORDERS

Sentence = Sequence[Hashable]


class CiderReward:
    """Scores candidates for training images, with document frequencies from all the training images."""

    def __init__(self, references: Sequence[Sequence[Sentence]]) -> None:
        if not references or not all(references):
            raise CaptionError("The CIDEr reward needs training images, each with at least one caption.")
        if len(references) == 1:
            warn("The CIDEr reward is 0 with one training image, as no word is then rare. Train on more.")
        self._references, sentences = references, list(chain.from_iterable(references))
        self._codes = {word: code for code, word in enumerate(dict.fromkeys(chain.from_iterable(sentences)))}
        self._rarest = math.log(len(references)) ** 2
        image_of, tables = _owners(references), []
        for grams, sentence in self._grams(sentences):
            _, once = np.unique(_paired(grams, image_of[sentence]), return_index=True)
            grams, images = np.unique(grams[once], return_counts=True)
            # The n-grams of a single image, which are most of them, weigh as unseen ones do.
            tables.append((grams[images > 1], np.log(len(references) / images[images > 1]) ** 2))
        self._tables = [
            (np.append(grams, np.uint64(2**64 - 1)), np.append(idf, self._rarest)) for grams, idf in tables
        ]

    def __call__(self, image_index: int, candidates: Sequence[Sentence]) -> list[float]:
        """Each candidate's CIDEr-D in natural units, a hundredth of what `score_captions` reports."""
        return self.of_batch([image_index], [candidates]).tolist()

    def of_batch(self, images: Sequence[int], candidates: Sequence[Sequence[Sentence]]) -> np.ndarray:
        """The same for each image's candidates, one after another."""
        if strange := [image for image in images if not 0 <= image < len(self._references)]:
            raise CaptionError(
                f"The reward has no image {strange[0]}. Give an index from 0 to {len(self._references) - 1}."
            )
        references = [self._references[image] for image in images]
        sentences = list(chain(*candidates, *references))
        image_of = np.concatenate([_owners(candidates), _owners(references)])
        lengths, scored = np.array([len(one) for one in sentences]), sum(map(len, candidates))
        totals = np.zeros(scored)
        for (grams, sentence), (known, idf) in zip(self._grams(sentences), self._tables, strict=True):
            _, once, count = np.unique(_paired(grams, sentence), return_index=True, return_counts=True)
            grams, sentence = grams[once], sentence[once]
            place = np.searchsorted(known, grams)
            weight = np.where(known[place] == grams, idf[place], self._rarest)
            norm = np.sqrt(np.bincount(sentence, count**2 * weight, len(sentences)))
            said, meant = _matches(_paired(grams, image_of[sentence]), sentence < scored)
            candidate, reference = sentence[said], sentence[meant]
            shared = np.minimum(count[said], count[meant]) * count[meant] * weight[said]
            penalty = np.exp(-((lengths[candidate] - lengths[reference]) ** 2) / (2 * CIDER_SIGMA**2))
            scale = np.maximum(norm[candidate] * norm[reference], 1e-300)
            totals += np.bincount(candidate, shared * penalty / scale, scored)
        return 10 * totals / (ORDERS * np.array([len(own) for own in references])[image_of[:scored]])

    def _grams(self, sentences: Sequence[Sentence]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each order, every n-gram's hash and its sentence."""
        words, codes = list(chain.from_iterable(sentences)), self._codes
        new = {word: code for code, word in enumerate(set(words).difference(codes), len(codes))}
        flat = np.array([codes[word] if word in codes else new[word] for word in words], np.int64)
        grams, sentence = np.zeros(len(flat), np.uint64), _owners(sentences)
        for n in range(ORDERS):
            grams = _paired(grams[: len(flat[n:])], flat[n:])
            within = np.flatnonzero(sentence[: len(grams)] == sentence[n:])
            yield grams[within], sentence[within]


def _owners(groups: Sequence[Sequence]) -> np.ndarray:
    return np.repeat(np.arange(len(groups)), [len(group) for group in groups])


def _paired(hashes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """A hash of each pair, by SplitMix64's steps."""
    mixed = hashes + (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def _matches(keys: np.ndarray, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of rows with equal keys, one where the mask `left` holds and one where it does not."""
    rows, others = np.flatnonzero(left), np.flatnonzero(~left)
    others = others[np.argsort(keys[others])]
    first, last = (np.searchsorted(keys[others], keys[rows], side) for side in ("left", "right"))  # type: ignore[call-overload]
    sizes = last - first
    return np.repeat(rows, sizes), others[np.arange(sizes.sum()) + np.repeat(last - np.cumsum(sizes), sizes)]

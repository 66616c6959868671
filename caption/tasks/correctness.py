"""Whether attention looks at what it names: reference captions are fed in, and their maps judged."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch

from caption.data.dataset import Example
from caption.data.regions import Regions
from caption.data.regions.coco import CocoRegions
from caption.features.extraction import Features
from caption.inference.captioner import Captioner
from caption.model.annotations import Annotations
from caption.scoring.attention import Target
from caption.scoring.grounding import KINDS, Grounding
from caption.scoring.tallies import Tallies
from caption.text.tokenisers import tokenise

IMAGES_AT_ONCE = 32
DELETED = 0.1  # the share of an image's locations that the deletion test blanks
DELETION_WORDS = 1000  # about the most that it tries, since each takes a pass of its own for every map


@dataclass(frozen=True)
class Naming:
    """A word of a reference caption that names a region."""

    image: int
    words: list[str]  # the caption, up to and with that word
    category: str
    log_prob: float
    maps: dict[str, np.ndarray]  # [L], by the prefix of their kind
    measures: dict[str, float]

    @property
    def scopes(self) -> tuple[str, str]:
        return "", "people_" if self.category == "person" else "things_"


def measure_grounding(
    model: Captioner,
    examples: Sequence[Example],
    features: Features,
    regions: Regions,
    mode: str,
    seed: int = 0,
    texts: Sequence[str] = (),
    deletion: bool = True,
) -> Grounding:
    """`texts` are the model's own captions, in which objects that are not there are counted."""
    tallies, by_category = Tallies(len(examples)), defaultdict(lambda: Tallies(1))  # type: ignore[var-annotated]
    namings = list(_namings(model, examples, features, regions, mode, seed))
    for one in namings:
        by_category[one.category].add(0, one.measures)
        for scope in one.scopes:
            tallies.add(one.image, one.measures, scope)
    tried = namings[:: 1 + len(namings) // DELETION_WORDS] if deletion else []
    for one, falls in _deletions(model, tried, features, mode, seed):
        for scope in one.scopes:
            tallies.add(one.image, falls, scope)
    for image, text in enumerate(texts):
        if isinstance(regions, CocoRegions) and (absent := regions.absent(examples[image], text)) is not None:
            tallies.add(image, {"chair_s": any(absent)})
            for one_absent in absent:
                tallies.add(image, {"chair_i": one_absent})
    categories = {
        name: {"words": own.count("peak"), **own.means()} for name, own in sorted(by_category.items())
    }
    return Grounding(tallies, categories)


def attention_correctness(
    model: Captioner,
    examples: Sequence[Example],
    features: Features,
    regions: Regions,
    mode: str,
    seed: int = 0,
) -> dict[str, float]:
    """The figures alone, for programs written against 0.1.0."""
    return measure_grounding(model, examples, features, regions, mode, seed, deletion=False).figures()


def _namings(
    model: Captioner, examples: Sequence[Example], features: Features, regions: Regions, mode: str, seed: int
) -> Iterator[Naming]:
    named = ((index, found) for index, example in enumerate(examples) if (found := regions.mentions(example)))
    while batch := list(islice(named, IMAGES_AT_ONCE)):
        captions = [[tokenise(text, "word") for text, _ in found] for _, found in batch]
        followed = iter(
            model.follow(features.annotations([index for index, _ in batch]), captions, mode, seed)
        )
        for (image, found), own in zip(batch, captions, strict=True):
            targets: dict[int, Target] = {}  # the captions of an image share their masks
            for (_, mentions), words, one in zip(found, own, followed, strict=False):
                assert one.word_log_probs is not None
                maps = {KINDS["prior"]: one.weights}
                maps |= {} if one.posterior is None else {KINDS["posterior"]: one.posterior}
                for mention in mentions:
                    word, mask = mention
                    if id(mask) not in targets:
                        view = model.encoder.transform.view(mask.shape[1], mask.shape[0])
                        targets[id(mask)] = Target(mask, view, one.layout.boxes)
                    target = targets[id(mask)]
                    measures = target.baselines() | {"used_mass": target.judge(one.used[word])["mass"]}
                    for kind, every in maps.items():
                        measures |= target.judge(every[word], kind) | target.judge(
                            every.mean(0), f"{kind}blind_"
                        )
                    at_word = {kind: every[word].copy() for kind, every in maps.items()}
                    log_prob = float(one.word_log_probs[word])
                    yield Naming(image, words[: word + 1], mention.category, log_prob, at_word, measures)


def _deletions(
    model: Captioner, namings: list[Naming], features: Features, mode: str, seed: int
) -> Iterator[tuple[Naming, dict[str, float]]]:
    """The fall in each word's log-probability when its heaviest locations are blanked, or random ones."""
    chance = np.random.default_rng(abs(seed))
    for start in range(0, len(namings), IMAGES_AT_ONCE):
        batch = namings[start : start + IMAGES_AT_ONCE]
        annotations = Annotations.of(features.annotations([one.image for one in batch]))
        falls: list[dict[str, float]] = [{} for _ in batch]
        for kind in ("random_", *batch[0].maps):
            blanked = torch.zeros(annotations.values.shape[:2], dtype=torch.bool)
            for row, one in enumerate(batch):
                weights = one.maps.get(kind, np.zeros_like(one.maps[""]))
                order = np.lexsort((chance.random(len(weights)), -weights))  # ties fall at random
                blanked[row, order[: max(1, round(DELETED * len(order)))]] = True
            values = annotations.values.masked_fill(blanked.to(annotations.values.device)[..., None], 0)
            again = model.follow(
                replace(annotations, values=values), [[one.words] for one in batch], mode, seed
            )
            for fall, one, after in zip(falls, batch, again, strict=True):
                assert after.word_log_probs is not None
                fall[f"{kind}deletion"] = one.log_prob - float(after.word_log_probs[-1])
        yield from zip(batch, falls, strict=True)

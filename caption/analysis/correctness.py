"""Whether attention looks at what it names: reference captions are fed in, and their maps judged."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch

from caption.data.dataset import Example
from caption.data.regions import Regions
from caption.data.regions.masks import Mentions
from caption.features.extraction import Features
from caption.inference.captioner import Captioner
from caption.model.annotations import Annotations
from caption.model.hypothesis import Hypothesis
from caption.scoring.attention import Target
from caption.scoring.grounding import KINDS, Grounding
from caption.scoring.tallies import Tallies
from caption.text.tokenisers import tokenise

IMAGES_AT_ONCE = 32
DELETED = 0.1  # the share of an image's locations that the deletion test blanks
DELETION_WORDS = 1000  # about the most that it tries, since each takes a pass of its own for every map


@dataclass(frozen=True)
class Naming:
    """A word of a caption that names a region."""

    image: int
    caption: list[str]
    position: int
    category: str
    log_prob: float
    maps: dict[str, np.ndarray]  # [L], by the prefix of their kind
    measures: dict[str, float]

    @property
    def scopes(self) -> tuple[str, str]:
        return "", "people_" if self.category == "person" else "things_"


@dataclass(frozen=True)
class Judging:
    model: Captioner
    examples: Sequence[Example]
    features: Features
    mode: str
    seed: int = 0

    def grounding(self, regions: Regions, texts: Sequence[str] = (), deletion: bool = True) -> Grounding:
        """`texts` are the model's own captions, in which objects that are not there are counted."""
        tallies, by_category = Tallies(len(self.examples)), defaultdict(lambda: Tallies(1))  # type: ignore[var-annotated]
        namings = list(self.namings(map(regions.mentions, self.examples)))
        for one in namings:
            by_category[one.category].add(0, one.measures)
            for scope in one.scopes:
                tallies.add(one.image, one.measures, scope)
        tried = namings[:: 1 + len(namings) // DELETION_WORDS] if deletion else []
        for one, falls in zip(tried, self.deletions(tried), strict=True):
            for scope in one.scopes:
                tallies.add(one.image, falls, scope)
        for image, text in enumerate(texts):
            if (objects := regions.objects(self.examples[image], text)) is not None:
                tallies.add(image, {"chair_s": any(absent for _, absent in objects)})
                for _, absent in objects:
                    tallies.add(image, {"chair_i": absent})
        categories = {
            name: {"words": own.count("peak"), **own.means()} for name, own in sorted(by_category.items())
        }
        return Grounding(tallies, categories)

    def namings(self, mentions: Iterable[Mentions]) -> Iterator[Naming]:
        """From each image's captions that name a region."""
        model, named = self.model, ((index, found) for index, found in enumerate(mentions) if found)
        while batch := list(islice(named, IMAGES_AT_ONCE)):
            captions = [[tokenise(text, "word") for text, _ in found] for _, found in batch]
            annotations = self.features.annotations([index for index, _ in batch])
            forced = iter(model.forced_decode(annotations, captions, self.mode, self.seed))
            for (image, found), own in zip(batch, captions, strict=True):
                targets: dict[int, Target] = {}  # the captions of an image share their masks
                for (_, in_caption), words, one in zip(found, own, forced, strict=False):
                    for mention in in_caption:
                        word, mask = mention
                        if id(mask) not in targets:
                            view = model.encoder.transform.view(mask.shape[1], mask.shape[0])
                            targets[id(mask)] = Target(mask, view, one.layout.boxes)
                        yield Naming(
                            image, words, word, mention.category, *_judged(one, word, targets[id(mask)])
                        )

    def deletions(self, namings: Sequence[Naming]) -> Iterator[dict[str, float]]:
        """The fall in each word's log-probability when its heaviest locations are blanked, or random ones."""
        chance = np.random.default_rng(abs(self.seed))
        for start in range(0, len(namings), IMAGES_AT_ONCE):
            batch = namings[start : start + IMAGES_AT_ONCE]
            annotations = Annotations.of(self.features.annotations([one.image for one in batch]))
            captions = [[one.caption[: one.position + 1]] for one in batch]
            falls: list[dict[str, float]] = [{} for _ in batch]
            for kind in ("random_", *batch[0].maps):
                blanked = torch.zeros(annotations.values.shape[:2], dtype=torch.bool)
                for row, one in enumerate(batch):
                    weights = one.maps.get(kind, np.zeros_like(one.maps[""]))
                    order = np.lexsort((chance.random(len(weights)), -weights))  # ties fall at random
                    blanked[row, order[: max(1, round(DELETED * len(order)))]] = True
                values = annotations.values.masked_fill(blanked.to(annotations.values.device)[..., None], 0)
                again = self.model.forced_decode(
                    replace(annotations, values=values), captions, self.mode, self.seed
                )
                for fall, one, after in zip(falls, batch, again, strict=True):
                    assert after.word_log_probs is not None
                    fall[f"{kind}deletion"] = one.log_prob - float(after.word_log_probs[-1])
            yield from falls


def _judged(
    forced: Hypothesis, word: int, target: Target
) -> tuple[float, dict[str, np.ndarray], dict[str, float]]:
    """A word's log-probability, its maps, and their measures."""
    assert forced.word_log_probs is not None
    maps = {KINDS["prior"]: forced.weights}
    maps |= {} if forced.posterior is None else {KINDS["posterior"]: forced.posterior}
    measures = target.baselines() | {"used_mass": target.judge(forced.used[word])["mass"]}
    for kind, every in maps.items():
        measures |= target.judge(every[word], kind) | target.judge(every.mean(0), f"{kind}blind_")
    return (
        float(forced.word_log_probs[word]),
        {kind: every[word].copy() for kind, every in maps.items()},
        measures,
    )

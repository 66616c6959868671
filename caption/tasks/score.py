"""`caption score`. It needs neither images nor torch."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Unpack

from caption.config.keywords import Reading
from caption.data import names
from caption.data.dataset import SPLITS, Example
from caption.data.inputs import Data, open_data
from caption.errors import CaptionError, warn
from caption.scoring.meteor import meteor_wanted
from caption.scoring.metrics import score_captions, segmented_differently
from caption.scoring.results import read_results
from caption.text.tokenisers import choose_tokeniser, tokenise


def score(
    results: str | Path,
    data: Data,
    *,
    images: str | Path | None = None,
    split: str | None = None,
    tokeniser: str = "auto",
    meteor: bool | None = None,
    nltk_bleu: bool | None = None,
    **reading: Unpack[Reading],
) -> dict[str, Any]:
    """Score the images that a results file names, in whichever splits hold them, unless one is given."""
    captions = read_results(results)
    dataset = open_data(data, images, need_images=False, splits_matter=False, **reading)
    by_split = {one: dataset.splits[one] for one in SPLITS if dataset.splits[one]}
    if dataset.split_by == "hash":  # no split is stated, and a made-up one has no bearing here
        if split:
            warn(f"No effect from --split: {dataset.source} states no splits.")
        by_split = {"all": tuple(example for examples in by_split.values() for example in examples)}
    elif split:
        by_split = {split: dataset.split(split)}
    keys = [str(key).replace("\\", "/") for key in captions]
    known = {one: _by_key(examples) for one, examples in by_split.items()}
    holding = [one for one in known if all(key in known[one] for key in keys)][-1:]
    lookup = known[holding[0]] if holding else _by_key([one for own in by_split.values() for one in own])
    if strangers := [key for key in keys if key not in lookup]:
        where = f"the split {split!r} of " if split in by_split else ""
        sample = next(iter(by_split.values()))[0]
        raise CaptionError(
            f"{len(strangers)} ids of {results}, such as {strangers[0]}, match no image: they are not in {where}"
            f"{dataset.source}, whose images have ids like {sample.image_id}. Check --data."
        )
    examples = [lookup[key] for key in keys]
    scored = {example.name for example in examples}
    if len(scored) < len(captions):
        raise CaptionError(f"{results} names one image in two ways. Keep one caption for each image.")
    holding = holding or [
        one for one, own in by_split.items() if any(example.name in scored for example in own)
    ]
    split, whole = "+".join(holding), sum(len(by_split[one]) for one in holding)
    if len(examples) < whole:
        warn(f"{results} covers {len(examples)} of the {whole} images of {split!r}; only those are scored.")
    texts, references = list(captions.values()), [example.captions for example in examples]
    if tokeniser == "auto":  # the one that training would choose
        tokeniser = choose_tokeniser(
            text for example in next(iter(by_split.values())) for text in example.captions
        )
        sides = texts, [text for own in references for text in own]
        if segmented_differently(*([tokenise(text, tokeniser) for text in side] for side in sides)):
            warn(
                f"Only one of {results} and the references is segmented into words, so both are scored by character."
            )
            tokeniser = "character"
    scores = score_captions(
        texts, references, tokeniser, meteor_wanted(meteor, tokeniser, references), nltk_bleu
    )
    return {
        **scores,
        "images": len(examples),
        "data": str(dataset.source),
        "split": split,
        "tokeniser": tokeniser,
    }


def _number(example: Example) -> str | None:
    """That which ends a file's name, as in COCO_val2014_000000000042.jpg."""
    match = re.search(r"(?:^|[_-])0*(\d+)$", names.without_suffix(names.base(example.name)))
    return match[1] if match else None


# The ways to name an image, the least binding first.
_KEYS: tuple[Callable[[Example], object], ...] = (
    _number,
    lambda example: example.other_id,
    lambda example: names.without_suffix(names.base(example.name)),
    lambda example: names.base(example.name),
    lambda example: example.name,
    lambda example: example.image_id,
)


def _by_key(examples: Iterable[Example]) -> dict[str, Example]:
    """Each image by every key that no other image shares."""
    found: dict[str, Example] = {}
    for way in _KEYS:
        keys = [(str(key), example) for example in examples if (key := way(example)) is not None]
        counts = Counter(key for key, _ in keys)
        found |= {key: example for key, example in keys if counts[key] == 1}
    return found

"""`caption eval`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Unpack

import torch

from caption.base import ranks
from caption.base.cache import cache_root
from caption.config.effect import name_inert
from caption.config.keywords import ReadingAndSearch
from caption.data.dataset import Example
from caption.data.regions import find_regions
from caption.errors import CaptionError
from caption.features.cache import digests
from caption.features.extraction import CachedFeatures, Features, LiveFeatures
from caption.inference.captioner import Captioner
from caption.inference.decoding import decode_split
from caption.inference.saved import load
from caption.model.devices import enough_memory, pick_device
from caption.model.hypothesis import Hypothesis
from caption.scoring.attention import map_statistics
from caption.scoring.grounding import Grounding, control_tests
from caption.scoring.meteor import meteor_wanted
from caption.scoring.metrics import score_captions
from caption.scoring.results import write_results
from caption.scoring.tallies import Resampled
from caption.tasks.correctness import measure_grounding
from caption.tasks.inputs import (
    Data,
    check_seed,
    choose_split,
    dataset_files,
    open_data,
    take_reading,
    unreadable,
)
from caption.tasks.outputs import guard


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]  # times 100
    attention: dict[str, float]  # entropy and movement; correctness too, where regions are known
    conditions: dict[str, Any]  # all that a score must be quoted with
    examples: Sequence[Example]
    texts: list[str]
    found: list[Hypothesis]
    grounding: Grounding | None = None  # where regions are known, as are the next two
    intervals: dict[str, tuple[float, float, float]] = field(default_factory=dict)  # value, low, high
    controls: dict[str, tuple[float, float, float, float]] = field(default_factory=dict)  # gain, low, high, p

    def summary(self) -> dict[str, Any]:
        summary = {
            **self.scores,
            "images": len(self.examples),
            **self.conditions,
            "attention": self.attention,
        }
        if self.grounding is None:
            return summary
        return summary | {
            "intervals": self.intervals,
            "controls": self.controls,
            "categories": self.grounding.categories,
        }


@enough_memory("--beam or --max-length")
def evaluate(
    model: str | Path | Captioner,
    data: Data,
    *,
    images: str | Path | None = None,
    split: str | None = None,
    limit: int | None = None,
    output: str | Path | None = None,
    meteor: bool | None = None,
    nltk_bleu: bool | None = None,
    regions: str = "box",
    deletion: bool | None = None,
    skip_bad_images: bool = False,
    search_seed: int = 0,
    device: str | torch.device = "auto",
    cache: str | Path | None = None,
    **options: Unpack[ReadingAndSearch],
) -> Evaluation:
    """Caption a split and score it. `options` takes search settings, such as beam=3, and how to read the data.

    METEOR is scored where its extra is installed, unless `meteor` says otherwise. Under torchrun the
    images are shared out, and only the first process scores them.
    """
    whole = open_data(data, images, **take_reading(options))
    dataset = whole.limited(limit)
    split = choose_split(dataset, split)
    examples: Sequence[Example] = dataset.split(split)
    if output is not None:
        guard([(output, "results")], dataset_files(whole))
    with ranks.joined(pick_device(device)) as device:
        captioner = model if isinstance(model, Captioner) else load(model, device)
        settings, encoder = captioner.search_settings(**options), captioner.encoder
        check_seed(search_seed, settings)
        paths = [example.path for example in examples]
        # An encoder that the run trained serves that model alone, so its features are not worth keeping.
        shared = not captioner.settings.finetune
        unchecked = CachedFeatures(encoder, paths, cache).uncached() if shared else range(len(paths))
        bad = unreadable([examples[index] for index in unchecked], skip_bad_images)
        examples = [example for example in examples if example.path not in bad]
        if not examples:
            raise CaptionError(f"No image of the split {split!r} can be read.")
        paths = [example.path for example in examples]
        others = (example for name, own in whole.splits.items() if name != split for example in own)
        seen = captioner.origin.warn_of_overlap(split, examples, digests(paths, cache_root(cache)), others)
        features: Features = (
            CachedFeatures(encoder, paths, cache).fill() if shared else LiveFeatures(encoder, paths)
        )
        found = decode_split(captioner, features, range(len(examples)), settings, search_seed)
        first = ranks.rank() == 0

    texts = [captioner.text(one) for one in found]
    tokeniser = captioner.vocabulary.tokeniser
    conditions = {
        "model": None if isinstance(model, Captioner) else str(model),
        "data": str(dataset.source),
        "split": split,
        **asdict(settings),
        **({"search_seed": search_seed} if settings.temperature or settings.mode == "sample" else {}),
        "encoder": captioner.settings.encoder,
        "seed": captioner.settings.seed,
        "tokeniser": tokeniser,
        "cut_off": sum(one.cut_off for one in found),
        **({"seen_in_training": seen} if seen else {}),
    }
    if not first:
        return Evaluation({}, {}, conditions, examples, texts, found)
    if output is not None:  # before scoring, so that nothing that goes wrong there can lose them
        write_results(output, [example.image_id for example in examples], texts)
    references = [example.captions for example in examples]
    scores = score_captions(
        texts, references, tokeniser, meteor_wanted(meteor, tokeniser, references), nltk_bleu
    )
    attention = map_statistics(one.weights[:, None] for one in found)
    known = find_regions(dataset, split, regions) if tokeniser in ("word", "nltk") else None
    given = ["regions"] * (regions != "box") + ["deletion"] * bool(deletion and known is None)
    if known is None or not known.source.startswith("COCO"):
        name_inert(given, dict.fromkeys(given, "it needs COCO's instances beside the captions, and words"))
    if known is None:
        return Evaluation(scores, attention, conditions, examples, texts, found)
    conditions["regions"] = known.source
    grounding = measure_grounding(
        captioner, examples, features, known, settings.mode, search_seed, texts, deletion is not False
    )
    resampled = Resampled([grounding.tallies])
    measured = grounding, resampled.intervals(), control_tests(resampled)
    return Evaluation(scores, attention | grounding.figures(), conditions, examples, texts, found, *measured)

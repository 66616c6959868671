"""`caption eval`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from caption.base import ranks
from caption.data.dataset import Example
from caption.data.regions import find_regions
from caption.errors import CaptionError
from caption.features.extraction import CachedFeatures, Features, LiveFeatures
from caption.inference.captioner import Captioner
from caption.inference.decoding import decode_split
from caption.inference.saved import load
from caption.model.devices import pick_device
from caption.model.hypothesis import Hypothesis
from caption.scoring.attention import map_statistics
from caption.scoring.meteor import meteor_installed
from caption.scoring.metrics import score_captions
from caption.scoring.results import write_results
from caption.tasks.correctness import attention_correctness
from caption.tasks.inputs import Data, check_output, choose_split, open_data, unreadable


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]  # times 100
    attention: dict[str, float]  # entropy and movement; correctness too, where regions are known
    conditions: dict[str, Any]  # all that a score must be quoted with
    examples: Sequence[Example]
    texts: list[str]
    found: list[Hypothesis]

    def summary(self) -> dict[str, Any]:
        return {**self.scores, "images": len(self.examples), **self.conditions, "attention": self.attention}


def evaluate(
    model: str | Path | Captioner,
    data: Data,
    *,
    images: str | Path | None = None,
    split: str | None = None,
    limit: int | None = None,
    output: str | Path | None = None,
    meteor: bool | None = None,
    regions: str = "box",
    skip_bad_images: bool = False,
    search_seed: int = 0,
    device: str | torch.device = "auto",
    cache: str | Path | None = None,
    **search: Any,
) -> Evaluation:
    """Caption a split and score it. `search` takes search settings, such as beam=3.

    METEOR is scored where its extra is installed, unless `meteor` says otherwise. Under torchrun the
    images are shared out, and only the first process scores them.
    """
    dataset = open_data(data, images).limited(limit)
    split = choose_split(dataset, split)
    examples: Sequence[Example] = dataset.split(split)
    if output is not None:
        check_output(Path(output), dataset)
    with ranks.joined(pick_device(device)) as device:
        captioner = model if isinstance(model, Captioner) else load(model, device)
        settings, encoder = captioner.search_settings(**search), captioner.encoder
        paths = [example.path for example in examples]
        # An encoder that the run trained serves that model alone, so its features are not worth keeping.
        shared = not captioner.settings.finetune
        unchecked = CachedFeatures(encoder, paths, cache).uncached() if shared else range(len(paths))
        bad = unreadable([examples[index] for index in unchecked], skip_bad_images)
        examples = [example for example in examples if example.path not in bad]
        if not examples:
            raise CaptionError(f"No image of the split {split!r} can be read.")
        paths = [example.path for example in examples]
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
    }
    if not first:
        return Evaluation({}, {}, conditions, examples, texts, found)
    if output is not None:  # before scoring, so that nothing that goes wrong there can lose them
        write_results(output, [example.image_id for example in examples], texts)
    meteor = meteor_installed() and tokeniser == "word" if meteor is None else meteor
    scores = score_captions(texts, [example.captions for example in examples], tokeniser, meteor)
    attention = map_statistics(one.weights.reshape(-1, *encoder.shape[:2]) for one in found)
    known = find_regions(dataset, split, regions) if tokeniser == "word" else None
    if known is not None:
        attention |= attention_correctness(captioner, examples, features, known, settings.mode, search_seed)
        conditions["regions"] = known.source
    return Evaluation(scores, attention, conditions, examples, texts, found)

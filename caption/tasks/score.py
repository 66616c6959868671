"""`caption score`. It needs neither images nor torch."""

from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any

from caption.data.dataset import SPLITS, Dataset, Example
from caption.errors import CaptionError, warn
from caption.scoring.meteor import meteor_installed
from caption.scoring.metrics import score_captions
from caption.scoring.results import read_results
from caption.tasks.inputs import Data, open_data
from caption.text.tokenisers import choose_tokeniser


def score(
    results: str | Path,
    data: Data,
    *,
    images: str | Path | None = None,
    split: str | None = None,
    tokeniser: str = "auto",
    meteor: bool | None = None,
) -> dict[str, Any]:
    """Score the images that a results file names. The split is the one that holds them, unless given."""
    captions = read_results(results)
    dataset = open_data(data, images, need_images=False)
    names = {one: _names(dataset.splits[one]) for one in SPLITS}
    wanted = {str(key).replace("\\", "/"): text for key, text in captions.items()}
    split = split or max(reversed(SPLITS), key=lambda one: sum(key in names[one] for key in wanted))
    whole = dataset.split(split)
    if strangers := [key for key in wanted if key not in names[split]]:
        raise CaptionError(
            f"{results} names {len(strangers)} images that are not in the split {split!r} of {dataset.source}, "
            f"such as {strangers[0]}. Check --data and --split."
        )
    examples = [names[split][key] for key in wanted]
    if len({example.name for example in examples}) < len(captions):
        raise CaptionError(f"{results} names one image in two ways. Keep one caption for each image.")
    if len(examples) < len(whole):
        warn(
            f"{results} covers {len(examples)} of the {len(whole)} images of {split!r}; only those are scored."
        )
    if tokeniser == "auto":
        tokeniser = _tokeniser(dataset)
    meteor = meteor_installed() and tokeniser == "word" if meteor is None else meteor
    scores = score_captions(
        list(wanted.values()), [example.captions for example in examples], tokeniser, meteor
    )
    return {
        **scores,
        "images": len(examples),
        "data": str(dataset.source),
        "split": split,
        "tokeniser": tokeniser,
    }


def _names(examples: tuple[Example, ...]) -> dict[str, Example]:
    """Each image by its id and its name, and by its bare file name where no other shares it."""
    bare = [PurePosixPath(example.name).name for example in examples]
    counts = Counter(bare)
    names = {name: example for name, example in zip(bare, examples, strict=True) if counts[name] == 1}
    return names | {key: example for example in examples for key in (example.name, str(example.image_id))}


def _tokeniser(dataset: Dataset) -> str:
    """The one that training would choose."""
    examples = next(dataset.splits[split] for split in SPLITS if dataset.splits[split])
    return choose_tokeniser(text for example in examples for text in example.captions)

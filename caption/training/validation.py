"""The images that are captioned after each epoch, and their scores."""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean

from caption.data.dataset import Example
from caption.scoring.metrics import score_captions


def validation_scores(
    texts: Sequence[str], examples: Sequence[Example], sets: dict[str, int], tokeniser: str
) -> dict[str, float]:
    """`sets` gives the number of images of each of several data sets, in order.

    Each is then scored on its own, as `cider/NAME`, and `cider` is the mean of those.
    """
    pairs, each = zip(texts, (example.captions for example in examples), strict=True), {}
    for name, size in (sets or {"": len(texts)}).items():
        own, references = zip(*islice(pairs, size), strict=True)
        each[name] = score_captions(own, references, tokeniser)
    means = {
        metric: fmean(scores[metric] for scores in each.values()) for metric in next(iter(each.values()))
    }
    return means | {f"{metric}/{name}": each[name][metric] for name in sets for metric in ("bleu4", "cider")}

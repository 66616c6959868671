"""Whether attention looks at what it names: reference captions are fed in, and their maps judged."""

from collections.abc import Sequence
from itertools import islice

from caption.data.dataset import Example
from caption.data.regions import Regions
from caption.features.extraction import Features
from caption.inference.captioner import Captioner
from caption.scoring.attention import Correctness
from caption.text.tokenisers import tokenise

IMAGES_AT_ONCE = 32


def attention_correctness(
    model: Captioner,
    examples: Sequence[Example],
    features: Features,
    regions: Regions,
    mode: str,
    seed: int = 0,
) -> dict[str, float]:
    """`mass` and `peak` judge the weights. `used_mass` judges what was read: for hard attention, one cell."""
    weights, used, grid = Correctness(), Correctness(), model.encoder.shape[:2]
    named = ((index, found) for index, example in enumerate(examples) if (found := regions.mentions(example)))
    while batch := list(islice(named, IMAGES_AT_ONCE)):
        captions = [[tokenise(text, "word") for text, _ in found] for _, found in batch]
        followed = model.follow(features.annotations([index for index, _ in batch]), captions, mode, seed)
        for one, (_, mentions) in zip(followed, (pair for _, found in batch for pair in found), strict=True):
            for word, mask in mentions:
                view = model.encoder.transform.view(mask.shape[1], mask.shape[0])
                weights.add(one.weights[word].reshape(grid), mask, view)
                used.add(one.used[word].reshape(grid), mask, view)
    result = weights.result()
    return result | {"used_mass": used.result()["mass"]} if result.get("words") else {}

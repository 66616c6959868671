"""Captioning a whole split, shared out among processes. Validation and evaluation both do it here."""

from collections.abc import Sequence

from caption.base import ranks
from caption.config.settings import SearchSettings
from caption.features.extraction import Features
from caption.inference.captioner import ROWS_AT_ONCE, Captioner
from caption.model.hypothesis import Hypothesis


def decode_split(
    model: Captioner, features: Features, indices: Sequence[int], settings: SearchSettings, seed: int = 0
) -> list[Hypothesis]:
    """The best caption of each image, in order, on every process."""
    size = max(1, min(64, ROWS_AT_ONCE // settings.beam))
    found = {}
    for start in range(ranks.rank() * size, len(indices), ranks.world() * size):
        annotations = features.annotations(indices[start : start + size])
        for place, beams in enumerate(model.search(annotations, settings, seed + start, 1), start):
            found[place] = beams[0]
    for part in ranks.gather(found):
        found |= part
    return [found[place] for place in range(len(indices))]

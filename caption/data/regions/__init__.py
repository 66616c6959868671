"""The image regions that reference captions name, for measuring whether attention looks at them."""

from pathlib import Path
from typing import Protocol

from caption.data.dataset import Dataset, Example
from caption.data.regions.coco import find_coco
from caption.data.regions.entities import find_entities
from caption.data.regions.masks import Mentions
from caption.data.regions.scenes import find_scenes
from caption.errors import unknown

SHAPES = ("box", "mask")


class Regions(Protocol):
    source: str  # "generated scenes", "COCO boxes", "COCO masks" or "Flickr30k Entities"

    def mentions(self, example: Example) -> Mentions:
        """Each caption that names a known region, with a (word index, mask) for each region's first naming.

        The index is into `tokenise(text, "word")`; the mask [H, W] is boolean, over the whole upright image.
        """
        ...

    def objects(self, example: Example, text: str) -> list[tuple[str, bool]] | None:
        """Each object that `text` names, and whether it is absent (CHAIR); None where that cannot be known."""
        ...


def find_regions(dataset: Dataset, split: str, shape: str = "box") -> Regions | None:
    """The regions that lie with the data, if any. Only COCO has masks; the others always give boxes."""
    if shape not in SHAPES:
        raise unknown("region shape", shape, SHAPES)
    examples = dataset.split(split)
    folder = dataset.source if dataset.source.is_dir() else dataset.source.parent
    return (
        find_scenes(folder, examples) or find_coco(folder, examples, shape) or find_entities(folder, examples)
    )


def region_files(dataset: Dataset) -> list[Path]:
    """Those that `find_regions` may read."""
    folder = dataset.source if dataset.source.is_dir() else dataset.source.parent
    patterns = ("regions.json", "instances_*.json", "annotations/instances_*.json")
    entities = find_entities(folder, dataset.examples)
    own = (file for example in dataset.examples if entities for file in entities.files(example) or ())
    return [*sorted(file for pattern in patterns for file in folder.glob(pattern)), *own]

"""A data set as every reader returns it."""

from dataclasses import dataclass, replace
from pathlib import Path

from caption.errors import CaptionError

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, slots=True)
class Example:
    """One image with all its captions, as they were written."""

    name: str  # as the caption file names it, with forward slashes; unique in the data set
    path: Path  # need not exist when the data was read without images
    captions: tuple[str, ...]
    image_id: int | str  # the COCO id, else `name`


@dataclass(frozen=True)
class Dataset:
    format: str
    source: Path  # the caption file (the first, of several), or the folder of a format that has none
    splits: dict[str, tuple[Example, ...]]  # a key for each of SPLITS
    problems: tuple[str, ...] = ()  # what was left out or repaired, with file and line

    @property
    def name(self) -> str:
        """Its caption file with the folder that holds it, wherever that lies."""
        return "/".join(self.source.resolve().parts[-2:])

    def split(self, name: str) -> tuple[Example, ...]:
        """The examples of a split that must not be empty."""
        if not self.splits.get(name):
            present = ", ".join(split for split in SPLITS if self.splits[split])
            raise CaptionError(f"{self.source} has no images in the split {name!r}. It has: {present}.")
        return self.splits[name]

    def limited(self, limit: int | None) -> "Dataset":
        """The first `limit` images of each split."""
        if limit is not None and limit < 1:
            raise CaptionError(f"--limit must be at least 1, not {limit}.")
        return replace(self, splits={name: examples[:limit] for name, examples in self.splits.items()})

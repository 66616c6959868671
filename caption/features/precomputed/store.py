"""The features at a path, and which image each belongs to."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from caption.data import folders, names
from caption.data.dataset import Example
from caption.errors import CaptionError, warn
from caption.features.precomputed.files import SUFFIXES, Item, file_item, tsv_items

_TSV = re.compile(r"\.tsv(\.\d+)?$", re.IGNORECASE)  # the published ones come in parts, as train.tsv.0
# The ways in which a file or row may name an image, of which one must serve the whole data set.
_NAMINGS: tuple[Callable[[Example], object], ...] = (
    lambda one: one.image_id,
    lambda one: one.name,
    lambda one: names.base(one.name),
    lambda one: one.other_id,
)


def _key(name: object) -> str:
    """Equal for 42, 000000000042 and COCO_val2014_000000000042.jpg."""
    stem = names.without_suffix(names.fold(names.clean(str(name))))
    number = re.fullmatch(r"(?:coco_\w+_)?0*(\d+)", stem)
    return number[1] if number else stem


class Store:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._openers: dict[str, Callable[[], Item]] = {}
        found = list(_entries(self.path))
        for name, opener in found:
            earlier = self._openers.setdefault(_key(name), opener)
            if earlier is not opener and earlier().digest != opener().digest:
                raise CaptionError(
                    f"{earlier().where} and {opener().where} are both features of {name}. Keep one."
                )
        short = {key: _key(names.base(key)) for key in self._openers if "/" in key}
        uses = Counter(short.values())
        self._openers = {
            base: self._openers[key] for key, base in short.items() if uses[base] == 1
        } | self._openers
        if not found:
            raise CaptionError(
                f"There are no features at {path}. Give a bottom-up TSV, or a folder of those or of a "
                ".npy, .npz or .safetensors file for each image."
            )

    def match(self, examples: Sequence[Example], skip: bool = False) -> dict[Path, Item]:
        """By each image's path. Images without features are an error, unless they may be skipped."""
        keys = max(
            ([_key(naming(one)) for one in examples] for naming in _NAMINGS),
            key=lambda keys: len(self._openers.keys() & set(keys)),
        )
        if missing := [one.name for one, key in zip(examples, keys, strict=True) if key not in self._openers]:
            message = (
                f"{self.path} has no features for {len(missing):,} of {len(examples):,} images, such as "
                f"{', '.join(missing[:3])}. Its ids are like {', '.join(list(self._openers)[:3])}."
            )
            if not skip or len(missing) == len(examples):
                raise CaptionError(
                    message + " Give --skip-bad-images to leave those out." * (len(missing) < len(examples))
                )
            warn(f"{message} Those images are skipped.")
        owners: dict[str, Example] = {}
        for one, key in zip(examples, keys, strict=True):
            if key in self._openers and owners.setdefault(key, one).path != one.path:
                raise CaptionError(
                    f"The features named {key} in {self.path} fit both {owners[key].name} and {one.name}. "
                    "Put them in folders like those of the images."
                )
        return {one.path: self._openers[key]() for key, one in owners.items()}


def _entries(path: Path) -> Iterator[tuple[str, Callable[[], Item]]]:
    if path.is_file():
        if path.suffix.lower() in SUFFIXES:
            raise CaptionError(
                f"{path} is one file of arrays. Give the folder that holds such a file for each image."
            )
        yield from tsv_items(path)
        return
    # ImageCaptioning.pytorch keeps NAME_att and NAME_box side by side.
    attention = sorted(path.glob("*_att")) or [one for one in [Path(f"{path}_att")] if one.is_dir()]
    if len(attention) > 1:
        raise CaptionError(f"{path} holds {' and '.join(one.name for one in attention)}. Give one of them.")
    folder = (attention or [path])[0].resolve()
    if not folder.is_dir():
        raise CaptionError(f"--features {path} does not exist.")
    beside = folder.with_name(folder.name.removesuffix("_att") + "_box")
    boxed = set(folders.walk(beside)) if beside.is_dir() else set()
    for name in folders.walk(folder):
        stem, dot, suffix = name.rpartition(".")
        if _TSV.search(name):
            yield from tsv_items(folder / name)
        elif dot + suffix.lower() in SUFFIXES:
            yield (
                stem,
                partial(file_item, folder / name, beside / f"{stem}.npy" if f"{stem}.npy" in boxed else None),
            )

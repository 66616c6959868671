"""Which columns of a table, or keys of a record, hold the image, the captions and the split."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from caption.errors import CaptionError, unknown, warn

# In order of preference, and compared without case, spaces, punctuation, a number or a plural s.
_IMAGE = (
    *("filename", "imagefilename", "imagepath", "imagefile", "imagename", "image", "imgpath", "imgname"),
    *("imgfile", "img", "filepath", "file", "path", "photo", "picture", "imageid", "imgid", "photoid"),
)
_CAPTION = (
    *("caption", "captiontext", "imagecaption", "text", "sentence", "description", "comment", "raw"),
    *("reference", "alttext", "alt", "prompt"),
)
_SPLIT = ("split", "subset", "partition", "set")


@dataclass(frozen=True)
class Columns:
    """Positions among the names that were searched."""

    image: int
    captions: tuple[int, ...]
    split: int | None


@dataclass(frozen=True)
class ColumnNames:
    """The names that the user gave. Where there is none, the usual ones are tried."""

    image: str | None = None
    caption: str | None = None
    split: str | None = None

    def name_unused(self, source: object) -> None:
        """For a format that has no columns."""
        if given := [f"--{kind}-column" for kind, name in vars(self).items() if name]:
            warn(f"No effect from {', '.join(given)}: {source} has no columns.")

    def images_in(self, header: Sequence[str]) -> list[int]:
        return _find(header, self.image, _IMAGE)

    def captions_in(self, header: Sequence[str]) -> list[int]:
        return _find(header, self.caption, _CAPTION)

    def rivals_in(self, header: Sequence[str]) -> list[str]:
        """Columns that are named like captions, and were passed over without the user's say."""
        chosen = self.captions_in(header)
        named = [name for i, name in enumerate(header) if i not in chosen and _stem(name) in _CAPTION]
        return [] if self.caption else [name.strip() for name in named]

    def resolve(self, header: Sequence[str], where: str, image: int | None = None) -> Columns:
        """The columns of `header`. `image` is the one to use where none is named like an image's."""
        images = self.images_in(header) or ([] if image is None or self.image else [image])
        captions = [i for i in self.captions_in(header) if i not in images]
        split = _find(header, self.split, _SPLIT)
        present = [name.strip()[:40] for name in header[:30]]
        for kind, given, found in (
            ("image", self.image, images),
            ("caption", self.caption, captions),
            ("split", self.split, split),
        ):
            if given and not found:
                raise CaptionError(f"{where}: {unknown(f'--{kind}-column', given, present)}")
            if (not found and kind != "split") or (len(found) > 1 and kind != "caption"):
                raise CaptionError(
                    f"{where}: cannot tell which column holds the {kind}s, of: {', '.join(present)}. "
                    f"Name it with --{kind}-column."
                )
        return Columns(images[0], tuple(captions), split[0] if split else None)


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def _stem(name: str) -> str:
    return _key(name).rstrip("0123456789").removesuffix("s")


def _find(header: Sequence[str], given: str | None, usual: Sequence[str]) -> list[int]:
    if given:
        exact = [i for i, name in enumerate(header) if name.strip() == given]
        return exact or [i for i, name in enumerate(header) if _key(name) == _key(given) != ""]
    stems = [_stem(name) for name in header]
    best = next((name for name in usual if name in stems), None)
    return [i for i, stem in enumerate(stems) if stem == best]

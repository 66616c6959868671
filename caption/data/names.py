"""File names as data sets write them."""

import re
import unicodedata

# What counts as an image when a folder is searched. A file that is named outright may be of any format.
IMAGE_SUFFIXES = frozenset(
    {
        *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "gif", "webp", "avif", "heic", "heif", "hif"),
        *("tif", "tiff", "bmp", "dib", "jp2", "j2k", "jpx", "ppm", "pgm", "pbm", "pnm", "tga", "pcx", "qoi"),
        *("ico", "psd", "sgi", "dds"),
    }
)
_CAPTION_NUMBER = re.compile(r"(?:#\w+)?#\d+$")  # a.jpg#0, a.jpg#zhc#0


def is_image(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in IMAGE_SUFFIXES


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def clean(name: str) -> str:
    """The name with forward slashes, and without a leading `./` or a token file's caption number."""
    name = name.strip().replace("\\", "/").removeprefix("./")
    return _CAPTION_NUMBER.sub("", name) if "#" in name else name


def fold(name: str) -> str:
    """Equal for names that Windows or macOS would take for the same file."""
    return unicodedata.normalize("NFC", name).casefold()


def base(name: str) -> str:
    return name.rpartition("/")[2]


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name

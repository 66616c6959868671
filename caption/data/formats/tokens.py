"""Token files: a line per caption, `a.jpg#0`, white space, then the caption exactly as it stands."""

import re
from pathlib import Path

from caption.data import names
from caption.data.formats.listing import Listing, excerpt

_NUMBERED = re.compile(r"([^\t#]+(?:#\w+)?#\d+)(?:\s+(.*))?")
_PLAIN = re.compile(rf"([^\t]+?\.(?:{'|'.join(sorted(names.IMAGE_SUFFIXES))}))(?:\s+(.*))?", re.IGNORECASE)
_BARE = re.compile(r"((?=\S*\d)[\w/-]+)\s+([^\W\d_][^\t]*)")
_QUOTED = re.compile(r'"[^",]*(?:,|"")[^"]*(?:""[^"]*)*"')
_FORMATS = {"flickr8k.token.txt": "flickr8k", "results_20130124.token": "flickr30k"}


def first_lines(text: str) -> list[str]:
    return [line.strip() for line in text[: 1 << 16].split("\n") if line.strip()][:100]


def is_numbered(text: str) -> bool:
    """Whether the file's lines start with a name and a caption number."""
    lines = first_lines(text)
    matches = [match[1] for match in map(_NUMBERED.fullmatch, lines) if match]
    # In `a.jpg,player #7 runs` the number belongs to the caption.
    return 2 * sum(not re.search(r"\s#|\.\w+\s*[,;|]", name) for name in matches) >= len(lines) > 0


def is_plain(text: str) -> bool:
    """Whether the file's lines start with an image's name and a space."""
    lines = first_lines(text)
    return 2 * sum(bool(_PLAIN.fullmatch(line)) for line in lines) >= len(lines) > 0


def is_bare(text: str) -> bool:
    """Whether all its lines start with a name that has a digit and no suffix, and then white space and words."""
    lines = first_lines(text)
    return bool(lines) and all(map(_BARE.fullmatch, lines))


def read(text: str, path: Path, numbered: bool) -> Listing:
    listing = Listing(_FORMATS.get(path.name.lower(), "tokens"), path)
    rows, plain = [], _PLAIN if numbered or is_plain(text) else _BARE
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if match := (numbered and _NUMBERED.fullmatch(line)) or plain.fullmatch(line):
            rows.append((number, match[1], match[2] or ""))
        elif line:
            listing.note(number, f"{excerpt(line)} is not an image's name and a caption; left out.")
    # A spreadsheet that saves the file encloses every caption that holds a quote or a comma.
    quoted = [(number, caption) for number, _, caption in rows if '"' in caption]
    resaved = bool(quoted) and all(_QUOTED.fullmatch(caption) for _, caption in quoted)
    if resaved:
        listing.note(quoted[0][0], "removed a spreadsheet's quotes from this caption and any others.")
    if tabbed := next((number for number, _, caption in rows if "\t" in caption), None):
        listing.note(
            tabbed, "text after a second tab is read as part of the caption. A table needs a header."
        )
    for number, image, caption in rows:
        listing.add(
            number, image, [caption[1:-1].replace('""', '"') if resaved and '"' in caption else caption]
        )
    return listing

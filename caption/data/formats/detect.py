"""Reading a caption file whose format is told by its contents."""

import re
from pathlib import Path

from caption.base.textfile import parse_json, read_text
from caption.data import names
from caption.data.formats import coco, records, table, tokens
from caption.data.formats.columns import ColumnNames
from caption.data.formats.listing import Listing
from caption.errors import CaptionError

_JSON = re.compile(r'\s*(?:\{\s*["}]|\[\s*[\[{"\]])')
_JSON_LINES = re.compile(r"\s*\{[^\n]*\}[^\S\n]*\n\s*\S")
_UNUSED = ("tokens", "sentids", "segmentation", "coco_url", "flickr_url")  # most of a large file's memory
_JUDGEMENT = re.compile(r"\S+#\d+(?:[\s,;]+[\d.]+)+")


def read_file(path: Path, wanted: ColumnNames, encoding: str | None) -> Listing:
    """The file's captions, of which there is at least one."""
    text = read_text(path, encoding)
    if not text or text.isspace():
        raise CaptionError(f"{path} is empty. Give a file that holds captions.")
    if _JSON_LINES.match(text):
        listing = records.read_lines(text, path, wanted)
    elif _JSON.match(text) or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        drop = tuple(key for key in _UNUSED if key not in (wanted.image, wanted.caption))
        document = parse_json(text, path, drop=drop)
        del text
        listing = (
            coco.read(document, path) if coco.is_coco(document) else records.read(document, path, wanted)
        )
    else:
        listing = _read_lines(text, path, wanted)
    if not listing.entries:
        raise CaptionError(f"{path} holds no captions. {(listing.problems or ['Add some rows.'])[0]}")
    return listing


def _read_lines(text: str, path: Path, wanted: ColumnNames) -> Listing:
    _refuse_other_kinds(tokens.first_lines(text), path)
    layout = table.by_header(text, path, wanted)
    if layout is None and tokens.is_numbered(text):
        return tokens.read(text, path, numbered=True)
    if layout := layout or table.by_content(text, path, wanted):
        return table.read(text, path, layout, wanted)
    if tokens.is_plain(text):
        return tokens.read(text, path, numbered=False)
    raise CaptionError(
        f"{path} does not look like a caption file: it has no column of image names with captions beside "
        "it. If it is a table, name the columns with --image-column and --caption-column."
    )


def _refuse_other_kinds(lines: list[str], path: Path) -> None:
    """Name the files that lie beside captions and are taken for them."""
    words = [line.split(maxsplit=1) for line in lines]
    if not words:
        return
    if all(len(w) == 1 and names.is_image(w[0]) and not re.search("[,;|]", w[0]) for w in words):
        kind = "a list of image names"
    elif all(len(w) == 2 and _JUDGEMENT.fullmatch(w[1]) for w in words):
        kind = "crowd or expert judgements of captions"
    elif lines[0].lower().startswith(("<!doctype", "<html", "<?xml")):
        kind = "a web page or XML"
    else:
        return
    raise CaptionError(
        f"{path} seems to be {kind}, not captions. Give the caption file or the data's folder."
    )

"""The one guard on what commands write. It runs before their work starts.

A command never replaces one of its inputs, and replaces another file only if that is empty, or is what the
same option wrote before. A file is known by its contents, so this holds on any machine and needs no record.
"""

import csv
import io
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from caption.errors import CaptionError

Kind = Callable[[bytes], object]  # whether a file that begins with these bytes is an output of this kind
_HEAD = 1 << 16


def _starts(pattern: bytes) -> Kind:
    return re.compile(pattern, re.DOTALL).match


def _captions_table(head: bytes) -> bool:
    """People's own tables have the same header, but not one lower-case caption for each of an image's paths."""
    whole_rows = head.rpartition(b"\r\n")[0].decode(errors="replace")
    rows = {tuple(row) for row in list(csv.reader(io.StringIO(whole_rows, newline="")))[1:]}
    plain = all(len(row) == 2 and (row[1] == row[1].lower() or "&" in row[1]) for row in rows)  # AT&T
    return head.startswith(b"image,caption\r\n") and plain and len({row[0] for row in rows}) == len(rows)


KINDS: dict[str, Kind] = {
    "results": _starts(rb'\[\n\{"image_id": [^\n]*, "caption": "[^\n]*"\},?\n'),
    "captions": _captions_table,
    "page": _starts(rb'<!doctype html>\n.{0,400}<link rel="icon" href="data:,">\n<title>.*--ink: #1b1f24'),
    ".md": _starts(rb"\| Model \| Encoder \| Decoding \| Runs \||<!-- caption compare: "),
    ".tex": _starts(
        rb"\\begin\{tabular\}\{[lr]+\}\n\\hline\nModel & Encoder & Decoding & Runs &|% caption compare: "
    ),
    ".differences.md": _starts(rb"<!-- caption compare: "),
    ".differences.tex": _starts(rb"% caption compare: "),
    ".differences.csv": _starts(rb"a,b,measure,difference,"),
    ".csv": _starts(rb"model,encoder,mode,runs,"),
    "image details": _starts(rb"image,image_id,caption,length,log_prob,"),
    "word details": _starts(rb"image,source,caption,position,word,"),
    ".png": _starts(rb"\x89PNG.{0,100}Matplotlib"),
    ".svg": _starts(rb"<\?xml.{0,1000}Matplotlib"),
    ".pdf": _starts(rb"%PDF-1\.\d\n%\xac\xdc \xab\xba"),  # Matplotlib's mark
    ".gif": _starts(rb"GIF89a.{0,800}NETSCAPE2\.0"),
    "text": lambda _: True,  # `describe` leaves any other text as it is, and goes on
}


def guard(outputs: Iterable[tuple[str | Path, str]], inputs: Iterable[str | Path] = ()) -> None:
    """`outputs` pairs each path with its kind."""
    planned: set[str] = set()
    folders: set[Path] = set()
    existing: dict[tuple[int, int], Path] = {}
    for name, kind in outputs:
        path = Path(name)
        if (place := os.path.realpath(path)) in planned:
            raise CaptionError(f"{path} would be written twice. Give each output a name of its own.")
        planned.add(place)
        if path.parent not in folders:
            folders.add(path.parent)
            _check_folder(path)
        if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an over-long name)
            existing[_identity(path)] = path
            if not path.is_file():
                raise CaptionError(f"{path} is a folder or a device. Give the name of a file to write.")
            with path.open("rb") as file:
                if (head := file.read(_HEAD)) and not KINDS[kind](head):
                    raise CaptionError(
                        f"{path} exists, and is not an earlier output of this kind, so it is left as it is. "
                        "Delete it, or choose another name."
                    )
    for source in map(Path, inputs) if existing else ():
        if source.exists() and _identity(source) in existing:
            raise CaptionError(f"{source} is one of this command's inputs. Write the output somewhere else.")


def _identity(path: Path) -> tuple[int, int]:
    """The same through links and in any letter case."""
    info = path.stat()
    return info.st_dev, info.st_ino


def _check_folder(path: Path) -> None:
    nearest = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
    if not nearest.is_dir():
        raise CaptionError(f"Cannot write {path}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise CaptionError(f"Cannot write {path}: there is no permission to write in {nearest}.")

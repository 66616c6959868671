"""The patterns by which 0.2.0 knew its outputs."""

import csv
import io
import re
from collections.abc import Callable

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

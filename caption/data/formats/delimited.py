"""Splitting delimited text into cells.

Unlike the `csv` module, this treats a quote that does not enclose a whole cell as text, so that a caption
such as `"Stop" says the sign` keeps its quotes and cannot swallow the rows after it. That is why it is
written here: `csv` and pandas lose such captions.
"""

import re
from collections.abc import Iterator

from caption.data import names


def rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, without its trailing empty cells, and the line on which it starts."""
    mark = re.escape(separator)
    space = rf"[^\S\n{mark}]*"
    cell = re.compile(rf'{space}"([^"]*(?:""[^"]*)*)"{space}(?={mark}|\n|\Z)|[^{mark}\n]*')
    suffix = "|".join(sorted(names.IMAGE_SUFFIXES))
    another_row = re.compile(rf"\n[^\n]*\.(?:{suffix}){space}{mark}", re.IGNORECASE)
    position, line = 0, 1
    while position < len(text):
        end = _end_of_line(text, position)
        if text.find('"', position, end) < 0:
            cells = text[position:end].split(separator)
        else:
            cells = []
            start = position
            while match := cell.match(text, start):
                if match[1] and "\n" in match[1] and another_row.search(match[1]):
                    # Two stray quotes, rows apart: the cell ends on its own line.
                    match = cell.match(text, start, _end_of_line(text, start)) or match
                cells.append(match[0] if match[1] is None else match[1].replace('""', '"'))
                end = match.end()
                if not text.startswith(separator, end):
                    break
                start = end + 1
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield line, cells
        line += text.count("\n", position, end) + 1
        position = end + 1


def _end_of_line(text: str, position: int) -> int:
    end = text.find("\n", position)
    return len(text) if end < 0 else end

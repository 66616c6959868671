"""Listing the files below a folder."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from caption.data import names
from caption.errors import CaptionError, warn


def walk(root: Path, depth: int | None = None) -> Iterator[str]:
    """Paths of the visible files, relative to `root`: shallowest first, at most `depth` folders down.

    Links to folders are followed, except back into a folder that holds them.
    """
    queue: deque[tuple[str, tuple[str, ...]]] = deque([("", ())])
    while queue:
        prefix, above = queue.popleft()
        real = os.path.realpath(root / prefix)
        if real in above:
            continue
        try:
            with os.scandir(real) as found:
                entries = sorted((e.name, _is_folder(e)) for e in found if not names.is_hidden(e.name))
        except OSError as error:
            message = f"Cannot list {root / prefix}: {error.strerror}. Check the path and its permissions."
            if not prefix:
                raise CaptionError(message) from error
            warn(message)
            continue
        for name, is_folder in entries:
            if not is_folder:
                yield prefix + name
            elif depth is None or len(above) < depth:
                queue.append((f"{prefix}{name}/", (*above, real)))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a loop of links
        return False

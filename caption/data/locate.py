"""Finding the file that a caption file means by an image's name."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from caption.data import folders, names

_DEPTH = 3
_MOST = 0.95


class Locator:
    """Looks where the name points, then by file name among the folders below the roots."""

    def __init__(self, roots: Sequence[Path], wanted: Iterable[str]) -> None:
        self._roots = roots
        self._wanted = wanted
        self._found: dict[str, dict[str, Path]] = {}  # by the folder that their names give
        self._uses: Counter[str] = Counter()
        self._indexes: dict[Path, dict[str, list[str]]] = {}

    def find(self, name: str, folder: str) -> list[Path]:
        """The best matches: none for a missing image, several for an ambiguous name."""
        relative = f"{folder}/{name}" if folder and not name.startswith("/") else name
        found = self._find(relative)
        if len(found) == 1:
            self._found.setdefault(relative.rpartition("/")[0], {})[name] = found[0]
        return found

    def strays(self) -> list[str]:
        """Images that were found away from the one folder that holds most of those named like them."""
        strays = []
        for written, paths in self._found.items():
            homes = Counter(path.parent for path in paths.values())
            direct = [root / written for root in self._roots if root / written in homes]
            home, count = homes.most_common(1)[0]
            if direct or count >= _MOST * len(paths):
                usual = direct[0] if direct else home
                strays += [f"{name} ({path})" for name, path in paths.items() if path.parent != usual]
        return strays

    def _find(self, relative: str) -> list[Path]:
        for root in self._roots:
            path = root / relative
            if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an over-long name)
                return [path]
            if matches := self._search(root, names.fold(relative)):
                return [root / match for match in matches]
        return []

    def _search(self, root: Path, name: str) -> list[str]:
        if not self._uses:
            self._uses.update(names.fold(names.base(wanted)) for wanted in self._wanted)
        parts = name.split("/")[::-1]
        ranks = {}
        for file in self._index(root).get(parts[0], ()):
            have = names.fold(file).split("/")[::-1]
            agree = [a == b for a, b in zip(parts[1:], have[1:], strict=False)]
            shared = [*agree, False].index(False)
            # Where several images share a file name, dogs/1.jpg must never be taken for cats/1.jpg.
            if self._uses[parts[0]] == 1 or len(parts) == 1 or shared:
                ranks[file] = (shared, -len(have))
        best = max(ranks.values(), default=None)
        return [file for file, rank in ranks.items() if rank == best]

    def _index(self, root: Path) -> dict[str, list[str]]:
        """The images below `root`, by file name with and without its suffix."""
        if root not in self._indexes:
            index = self._indexes[root] = {}
            for file in filter(names.is_image, folders.walk(root, _DEPTH)):
                key = names.fold(names.base(file))
                index.setdefault(key, []).append(file)
                index.setdefault(names.without_suffix(key), []).append(file)
        return self._indexes[root]

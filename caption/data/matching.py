"""Which image an id means, in a file of features or of results.

An id may be the data's own, a file's name, Karpathy's imgid, or the number that ends a name. On a few images several
of these namings can fit by chance. So one is chosen for the whole of a command's data, and two that fit equally well
and disagree are refused.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from caption.data import names, splits
from caption.data.dataset import Example
from caption.errors import CaptionError

FILE_NAME, ID, IMGID, NUMBER = NAMINGS = ("file name", "image id", "imgid", "closing number")


def name_key(name: object) -> str:
    """Equal for 42, 000000000042 and COCO_val2014_000000000042.jpg, with any folder kept."""
    folder, slash, stem = names.without_suffix(names.fold(names.clean(str(name)))).rpartition("/")
    number = re.fullmatch(r"(?:coco_\w+_)?0*(\d+)", stem)
    return folder + slash + (number[1] if number else stem)


def _plain(value: object) -> str:
    return re.sub(r"^0+(?=\d+$)", "", str(value))


def _number(example: Example, naming: str) -> str | None:
    """What an image is called under a naming other than its file's name, if it has such a number."""
    if naming == NUMBER:
        match = re.search(r"[_-](\d+)$", names.without_suffix(example.name))
        return match[1] if match else None
    value = example.other_id if naming == IMGID else example.image_id
    return None if value in (None, example.name) else str(value)


def can_name(naming: str, examples: Iterable[Example]) -> bool:
    return naming == FILE_NAME or any(_number(one, naming) for one in examples)


def joint_naming(namings: Iterable[str]) -> str:
    """Of several sets of features: one that a file's name cannot stand in for, if there is such."""
    return max(namings, key=lambda naming: (naming not in ("", FILE_NAME), naming))


class Ids:
    """The ids of one file or folder, as they are written."""

    def __init__(self, ids: Iterable[str], where: object) -> None:
        self.where = where
        self._plain: dict[str, str] = {}
        self._by_base: dict[str, list[tuple[list[str], str]]] = {}
        for one in ids:
            self._plain.setdefault(_plain(one), one)
            *folders, base = name_key(one).split("/")
            self._by_base.setdefault(base, []).append((folders, one))

    def find(self, example: Example, naming: str) -> str | None:
        """The id that means this image under a naming."""
        if naming == FILE_NAME:
            return self._by_name(example.name)
        value = _number(example, naming)
        return None if value is None else self._plain.get(_plain(value))

    def _by_name(self, name: str) -> str | None:
        """Of namesakes, the one whose folders agree best. One in the folder of another split is another image."""
        *folders, base = name_key(name).split("/")
        ranked = []
        for others, one in self._by_base.get(base, ()):
            agree = [a == b for a, b in zip(reversed(folders), reversed(others), strict=False)]
            if len({splits.in_path("/".join(own)) for own in (folders, others)} - {None}) < 2:
                spelt = names.fold(names.base(one)) == names.fold(names.base(name))
                ranked.append(([*agree, False].index(False), all(agree), spelt, one))
        ranked.sort(reverse=True)
        return ranked[0][3] if ranked and (len(ranked) == 1 or ranked[0][:3] > ranked[1][:3]) else None

    def naming(self, examples: Sequence[Example], usual: str = "") -> str:
        """The naming that explains most of the ids. `usual` wins a tie, where it is known to be the file's."""
        found = {naming: [self.find(one, naming) for one in examples] for naming in NAMINGS}
        counts = Counter({naming: len(set(own) - {None}) for naming, own in found.items()})
        first, *others = best = [naming for naming in NAMINGS if counts[naming] == max(counts.values())]
        if usual in best:
            return usual
        for other in others:
            for example, *both in zip(examples, found[first], found[other], strict=True):
                if both[0] != both[1]:
                    a, b = (f"is {one}" if one else "has none" for one in both)
                    raise CaptionError(
                        f"The ids in {self.where} fit the images equally well by {first} and by {other}: "
                        f"{example.name} {a} by the first, and {b} by the second. "
                        f"Name them by file name with its suffix, as in {names.base(example.name)}."
                    )
        return first

"""Finding the caption files in a data set's folder."""

import re
from collections.abc import Callable
from pathlib import Path

from caption.data import names, splits
from caption.data.formats.listing import NoCaptions
from caption.errors import CaptionError

_TEXT = r"\.(?:(?:csv|tsv|tab|txt|token|json|jsonl|ndjson)(?:\.gz)?|parquet|xlsx|xlsm|xls|ods)"
_UNREAD = r"\.(?:arrow|feather|pkl|pickle|xml|ya?ml|numbers|(?:csv|tsv|jsonl?)\.(?:zip|bz2|xz|zst))"
_SHARD = r"-\d+-of-\d+(?:-[0-9a-f]+)?(?=\.)|(?<=/)\d+(?=\.parquet)"
_DEPTH = 2
# The usual names of caption files. The first kind that is present is read.
_USUAL = (
    r"dataset_(?:coco|flickr8k|flickr30k)\.json",
    r"captions_(?:train|val|test)2017\.json",
    r"captions_(?:train|val|test)2014\.json",
    r"flickr8k\.token\.txt|results_\d+\.token",
    rf"captions{_TEXT}",
    r"metadata\.(?:jsonl|csv|parquet)",
    r"results\.csv",
)
_NOT_CAPTIONS = re.compile(r"regions\.json|(?:~\$|readme|licen[cs]e|instances_|person_keypoints_).*")


def candidates(files: list[str]) -> list[str]:
    """Those of a folder's files that could hold the captions of many images."""
    stems = {names.without_suffix(names.fold(file)) for file in files if names.is_image(file)}
    return [
        file
        for file in files
        if file.count("/") <= _DEPTH
        and re.search(f"{_TEXT}$", file, re.IGNORECASE)
        and not _beside(file, stems)
        and not _NOT_CAPTIONS.fullmatch(names.base(file).lower())
    ]


def _beside(file: str, stems: set[str]) -> bool:
    """Whether it bears an image's name, and so is likely to speak of that image alone. A split's file is not."""
    if splits.in_path(names.base(file)) and not re.search(r"[_ -]\d+\.|\d{5}", names.base(file)):
        return False
    bare = names.fold(file).removesuffix(".txt")
    return bare in stems or bare.rpartition(".")[0] in stems


def missing_shards(files: list[str]) -> list[str]:
    """The parts that names such as train-00000-of-00003.parquet promise, and that are not among these."""
    series: dict[tuple[str, str, int], set[int]] = {}
    for file in files:
        if match := re.search(r"(.*-)(\d+)-of-(\d{1,6})\b", file):
            series.setdefault((match[1], match[3], len(match[2])), set()).add(int(match[2]))
    missing = []
    for (start, total, digits), present in series.items():
        first = int(int(total) in present)  # some count from one
        absent = sorted(set(range(first, first + int(total))) - present)
        missing += [f"{start}{number:0{digits}}-of-{total}" for number in absent]
    return missing


def by_usual_name(folder: Path, files: list[str]) -> tuple[list[str], list[str]]:
    """The files to read, and others with a usual name that they outrank."""
    kinds = [
        [f for f in files if re.fullmatch(rf"(?:{usual})(?:\.gz)?", names.base(f), re.IGNORECASE)]
        for usual in _USUAL
    ]
    present = [kind for kind in kinds if kind]
    if not present:
        return [], []
    return _one_data_set(folder, present[0]), [file for kind in present[1:] for file in kind]


def by_content(
    folder: Path, files: list[str], check: Callable[[Path], object]
) -> tuple[list[str], dict[str, str]]:
    """The files that `check` accepts, and why any that withhold their captions are not among them.

    Where it refuses them all, the likeliest one's error is raised.
    """
    readable, withheld = [], {}
    errors: list[CaptionError] = []
    for file in sorted(files, key=lambda file: "caption" not in file.lower()):
        try:
            check(folder / file)
            readable.append(file)
        except NoCaptions as error:
            withheld[file] = ": it lists images without captions."
            errors.append(error)
        except CaptionError as error:
            # A split's captions must not vanish because their file is damaged and the others are sound.
            if splits.in_path(file) and any(_same_series(file, other) for other in files):
                raise
            errors.append(error)
    if errors and not readable:
        raise CaptionError(f"Found no usable caption file in {folder}. {errors[0]}")
    return _one_data_set(folder, readable), withheld


def passed_over(files: list[str], chosen: list[str]) -> list[str]:
    """The files that are named like captions or for a split, and are not read."""
    unread = [
        file for file in files if file.count("/") <= _DEPTH and re.search(f"{_UNREAD}$", file, re.IGNORECASE)
    ]
    return [
        file
        for file in (*candidates(files), *unread)
        if file not in chosen
        and (splits.in_path(names.base(file)) or "caption" in names.base(file).lower())
        and not splits.list_split(names.base(file))
    ]


def _same_series(file: str, other: str) -> bool:
    """Whether two files, which are not lists of names, are named alike but for their split."""

    def pattern(path: str) -> str:
        return re.sub("[A-Za-z]+", lambda word: "" if splits.named(word[0]) else word[0], path)

    return file != other and pattern(file) == pattern(other) and not splits.list_split(names.base(file))


def _one_data_set(folder: Path, files: list[str]) -> list[str]:
    """Several files are one data set when each is named for a different split."""
    level = min((file.count("/") for file in files), default=0)
    files = [file for file in files if file.count("/") == level]
    wholes = {re.sub(_SHARD, "", file) for file in files}  # train-00000-of-00002.parquet is part of one
    labels = {splits.word_in_path(file) for file in wholes}  # train and restval are two files of one split
    if len(wholes) > 1 and (None in labels or len(labels) < len(wholes)):
        raise CaptionError(
            f"{folder} holds several caption files: {', '.join(files[:10])}. Give the path of one of them."
        )
    return files

"""Reading a data set from its folder or its caption file."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from caption.data import discover, folders, names, splits
from caption.data.dataset import SPLITS, Dataset, Example
from caption.data.formats import sidecars
from caption.data.formats.columns import ColumnNames
from caption.data.formats.detect import read_file
from caption.data.formats.listing import Entry, Listing, counted
from caption.data.locate import Locator
from caption.errors import CaptionError

# A caption file in a folder of such a name has its images in a folder beside that one.
_TEXT_FOLDER = re.compile(r"annotations?|captions?|labels?|(?:.*[_-])?text", re.IGNORECASE)
_ARROW_NOTES = (
    "dataset_dict.json",
    "dataset_info.json",
    "state.json",
)  # what `save_to_disk` puts beside its tables


def read_dataset(
    path: str | Path,
    images: str | Path | None = None,
    *,
    need_images: bool = True,
    image_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    """Read the data set at `path`, whose images are in or below `images`, by default beside the captions.

    With `need_images`, images whose files are missing are left out; none is decoded. An image's split
    does not depend on `need_images`.
    """
    path = Path(path)
    images = None if images is None else Path(images)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an over-long name)
        raise CaptionError(f"{path} does not exist. Give a data set's folder or its caption file.")
    if images is not None and not os.path.isdir(images):  # noqa: PTH112
        raise CaptionError(f"--images {images} is not a folder. Give the folder that holds the images.")
    wanted = ColumnNames(image_column, caption_column, split_column)
    if path.is_dir():
        listing, home = _read_folder(path, images, wanted, encoding, need_images), path
    else:
        listing, home = read_file(path, wanted, encoding, need_images), path.parent
        if discover.missing_shards([path.name]):
            listing.problems.append(f"{path} is one shard of several. Give its folder to read them all.")
    roots = [images] if images else [home]
    if not images and _TEXT_FOLDER.fullmatch(home.absolute().name):
        roots.append(home.absolute().parent)

    _assign_splits(listing, _list_places(listing.path, home, images))
    paths = _locate(listing, roots) if need_images else None
    examples: dict[str, list[Example]] = {split: [] for split in SPLITS}
    for name, entry in sorted(listing.entries.items()):
        if entry.splits and (paths is None or name in paths):
            file = roots[0].joinpath(entry.folder, name) if paths is None else paths[name]
            image_id = name if entry.image_id is None else entry.image_id
            examples[entry.splits[0]].append(
                Example(name, file, tuple(entry.captions), image_id, entry.other_id)
            )
    found = {split: tuple(members) for split, members in examples.items()}
    return Dataset(listing.format, listing.path, found, tuple(listing.problems), listing.split_by, path)


def summarise(dataset: Dataset) -> dict[str, Any]:
    """The format, each split's numbers of images and captions, and the problems."""
    sizes = {
        split: {"images": len(examples), "captions": sum(len(example.captions) for example in examples)}
        for split, examples in dataset.splits.items()
    }
    return {
        "format": dataset.format,
        "splits": sizes,
        "split_by": dataset.split_by,
        "problems": list(dataset.problems),
    }


def dump(dataset: Dataset) -> Iterator[dict[str, Any]]:
    """A record for each image, sorted by name, with the captions as they were written."""
    examples = [(example, split) for split, members in dataset.splits.items() for example in members]
    for example, split in sorted(examples, key=lambda pair: pair[0].name):
        yield {"image": example.name, "split": split, "captions": list(example.captions)}


def _read_folder(
    folder: Path, images: Path | None, wanted: ColumnNames, encoding: str | None, need_images: bool
) -> Listing:
    files = list(folders.walk(folder, 3))
    candidates = discover.candidates(files)
    if arrow := [file for file in files if file.endswith(".arrow")]:
        candidates = [file for file in candidates if names.base(file) not in _ARROW_NOTES]
        if not candidates:
            read_file(folder / arrow[0], wanted, encoding)  # which names the format
    chosen, outranked = discover.by_usual_name(folder, candidates)
    refused: dict[str, str] = {}
    if not chosen:
        files = list(folders.walk(folder)) if any(file.count("/") == 3 for file in files) else files
        pairs = sidecars.pair(files, list(folders.walk(images)) if images else files)
        paired = sum(text is not None for text in pairs.values())
        if paired and (2 * paired >= len(pairs) or not candidates):
            listing = sidecars.read(folder, files, pairs, encoding)
            if listing.entries:
                wanted.name_unused(folder)
                return listing
        chosen, refused = discover.by_content(
            folder, candidates, lambda file: read_file(file, wanted, encoding)
        )
    if not chosen:
        raise CaptionError(
            f"Found no captions in {folder}. Give the caption file (CSV, TSV, JSON, Parquet, a spreadsheet "
            "or a token file) as the data and this folder as --images, or put a .txt file beside each image."
        )
    listing = _merge({file: read_file(folder / file, wanted, encoding, need_images) for file in chosen})
    for file in dict.fromkeys([*outranked, *refused, *discover.passed_over(files, chosen)]):
        listing.problems.append(
            f"{folder / file} is not read{refused.get(file, '; give its path to read it instead.')}"
        )
    if absent := discover.missing_shards(chosen):
        listing.problems.insert(0, f"{folder} lacks {len(absent):,} of its shards: {', '.join(absent[:10])}.")
    return listing


def _merge(parts: dict[str, Listing]) -> Listing:
    """One listing from the files of a folder, each of which may stand for a split."""
    first = next(iter(parts.values()))
    merged = Listing("huggingface" if first.path.stem.lower() == "metadata" else first.format, first.path)
    homes = {file: file.rpartition("/")[0] for file in parts}
    # Where names repeat across folders, train/1.jpg and test/1.jpg are different images.
    uses = Counter(name for part in parts.values() for name in part.entries)
    clash = len(set(homes.values())) > 1 and any(count > 1 for count in uses.values())
    files = {name: entry.file for part in parts.values() for name, entry in part.entries.items()}

    def placed(home: str, name: str, entry: Entry) -> str:
        if entry.file is not None:  # it came inside its file, and its name may be another picture's too
            return name if files[name] == entry.file else f"{entry.file.name}/{name}"
        if clash and home:
            return f"{home}/{name}"
        if not entry.folder and not _TEXT_FOLDER.fullmatch(home):
            entry.folder = home
        return name

    for file, part in parts.items():
        merged.absorb(part, splits.in_path(file) if len(parts) > 1 else None, partial(placed, homes[file]))
    return merged


def _list_places(source: Path, home: Path, images: Path | None) -> list[Path]:
    """The folders in which split lists are looked for: beside the captions, then beside the images."""
    places = [home if source == home else source.parent, home]
    if images:
        places += [images, Path(os.path.normpath(images.absolute())).parent]
    return places + [place / "Flickr8k_text" for place in places]


def _assign_splits(listing: Listing, places: list[Path]) -> None:
    """Leave each entry with one split, or with none if it is to be left out."""
    entries = listing.entries

    def note(what: str, items: list[str], file: Path = listing.path) -> None:
        if items:
            listing.problems.append(f"{file}: {counted(what, sorted(items))}")

    if not any(entry.splits for entry in entries.values()):
        lists = splits.from_lists(places, entries)
        for file, split, members, unknown in lists:
            note("listed without captions", unknown, file)
            for name in members:
                entries[name].assign(split)
        if not lists:
            named = splits.in_path(listing.path.name) if listing.path.is_file() else None
            listing.split_by = "file name" if named else "hash"
            if named:
                listing.problems.append(
                    f"{listing.path}: by the file's name, all its images are in {named!r}."
                )
            for name, entry in entries.items():
                entry.assign(named or splits.by_hash(name))
    note("left out (in no split)", [name for name, entry in entries.items() if not entry.splits])

    # Names that differ only in case can be one file, which must not be both trained on and scored.
    same: dict[str, list[Entry]] = {}
    for name, entry in entries.items():
        same.setdefault(names.fold(name), []).append(entry)
    torn = []
    for name, entry in entries.items():
        claimed = {split for twin in same[names.fold(name)] for split in twin.splits}
        if len(claimed) > 1:
            entry.splits = (max(claimed, key=SPLITS.index),)
            torn.append(name)
    note("in several splits (kept in the later of train, val and test)", torn)


def _locate(listing: Listing, roots: list[Path]) -> dict[str, Path]:
    locator = Locator(roots, listing.entries)
    matches = {
        name: [entry.file] if entry.file else locator.find(name, entry.folder)
        for name, entry in sorted(listing.entries.items())
        if entry.splits
    }
    paths = {name: found[0] for name, found in matches.items() if len(found) == 1}
    missing = [name for name, found in matches.items() if not found]
    doubles = [f"{name} ({found[0]} or {found[1]})" for name, found in matches.items() if len(found) > 1]
    if not paths:
        cause = f"match several files, such as {doubles[0]}" if doubles else f"are not in {roots[0]}"
        example = "" if doubles else f" (the first is {missing[0]})"
        raise CaptionError(
            f"The images that {listing.path} names {cause}{example}. Give their folder with --images."
        )
    if missing:
        listing.problems.append(f"{listing.path}: {counted(f'left out (not found in {roots[0]})', missing)}")
    if doubles:
        listing.problems.append(f"{listing.path}: {counted('left out (several files match)', doubles)}")
    if strays := locator.strays():
        listing.problems.append(
            f"{listing.path}: {counted('not with the others, so a namesake is used', strays)}"
        )
    uses = Counter(map(str, paths.values()))
    if shared := [name for name, path in paths.items() if uses[str(path)] > 1]:
        what = "whose file is listed under another name too, perhaps in another split"
        listing.problems.append(f"{listing.path}: {counted(what, shared)}")
    return paths

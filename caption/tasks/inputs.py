"""What the tasks share: opening a data set, and making sure that its images can be read."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from caption.config.effect import name_inert
from caption.data.dataset import Dataset, Example
from caption.data.images import bad_images
from caption.data.read import read_dataset
from caption.errors import CaptionError, warn

Data = str | Path | Dataset


def open_data(
    data: Data, images: str | Path | None = None, need_images: bool = True, **reading: str | None
) -> Dataset:
    """`reading` holds `read_dataset`'s other keywords."""
    if isinstance(data, Dataset):
        given = [name for name, value in ({"images": images} | reading).items() if value is not None]
        name_inert(given, dict.fromkeys(given, "the data set has already been read"))
    dataset = (
        data if isinstance(data, Dataset) else read_dataset(data, images, need_images=need_images, **reading)
    )
    if problems := dataset.problems:
        more = f" And {len(problems) - 3} more: `caption data` lists them." if len(problems) > 3 else ""
        warn(" ".join(problems[:3]) + more)
    return replace(dataset, problems=())  # told once


def unreadable(examples: Sequence[Example], skip: bool) -> set[Path]:
    """Name every bad image at once: in an error, or in a warning if they may be skipped."""
    bad = bad_images([example.path for example in examples])
    listing = "".join(f"\n  {message}" for message in bad.values())
    if bad and not skip:
        raise CaptionError(
            f"{len(bad)} images cannot be read. Mend them, or give --skip-bad-images:{listing}"
        )
    if bad:
        warn(f"Skipping {len(bad)} images that cannot be read:{listing}")
    return set(bad)


def choose_split(dataset: Dataset, split: str | None) -> str:
    """The test split unless another is asked for; the validation split where there is no test split."""
    return split or ("test" if dataset.splits["test"] or not dataset.splits["val"] else "val")


def check_output(path: Path, dataset: Dataset) -> None:
    if path.is_dir():
        raise CaptionError(f"{path} is a folder. Give the name of a file to write.")
    if path.exists() and path.samefile(dataset.source):
        raise CaptionError(f"{path} is the data's own caption file. Write the output somewhere else.")

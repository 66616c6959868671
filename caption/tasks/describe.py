"""`caption describe`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from caption.base.atomic import write_text
from caption.data.images import find_images
from caption.errors import CaptionError, warn
from caption.inference.captioner import Captioner
from caption.inference.description import Description
from caption.inference.saved import DEFAULT_MODEL, load


def describe(
    paths: Sequence[str | Path],
    model: str | Path | Captioner = DEFAULT_MODEL,
    *,
    attend: str | None = None,
    overlay: str | Path | None = None,
    formats: Sequence[str] = ("png",),
    page: str | Path | None = None,
    csv: str | Path | None = None,
    text: str | Path | None = None,
    device: str | torch.device = "auto",
    search_seed: int = 0,
    n_best: int = 1,
    **search: Any,
) -> Iterator[Description]:
    """Caption files and folders, writing what is asked for as it goes, in constant memory.

    Images that cannot be read are reported and passed over; once the rest are done, that is an error.
    """
    files = find_images([Path(path) for path in paths])
    if not files:
        raise CaptionError(f"There are no images in {', '.join(map(str, paths))}.")
    captioner = model if isinstance(model, Captioner) else load(model, device)
    stems, failed = _stems(files), []

    def report(error: CaptionError) -> None:
        if len(files) == 1:
            raise error
        failed.append(str(error))
        warn(str(error))

    if attend is None:
        results = captioner.describe_each(files, n_best=n_best, seed=search_seed, on_error=report, **search)
    else:
        results = _attend_each(captioner, files, attend, search.get("mode"), search_seed, report)
    with contextlib.ExitStack() as stack:
        gallery = table = None
        if page:
            from caption.render.page import PageWriter

            gallery = stack.enter_context(PageWriter(Path(page), expected=len(files)))
        if csv:
            from caption.render.tables import CsvWriter

            table = stack.enter_context(CsvWriter(Path(csv), ["image", "caption"]))
        for result in results:
            stem = stems[Path(str(result.image))]
            for suffix in formats if overlay else ():
                result.save(Path(overlay or "", f"{stem}.attention.{suffix}"))
            if text:
                _write_caption(Path(text, f"{stem}.txt"), result.text)
            if gallery:
                gallery.add(result)
            if table:
                table.add([str(result.image), result.text])
            yield result
    if failed:
        raise CaptionError(
            f"{len(failed)} of {len(files)} images could not be read; the others were captioned."
        )


def _write_caption(path: Path, caption: str) -> None:
    """A text file beside an image may be somebody's own caption, so another text is never replaced."""
    if path.exists() and path.read_bytes().strip() != caption.encode():
        warn(f"{path} exists and is left as it is. Delete it, or give --text another folder.")
    else:
        write_text(path, caption + "\n")


def _attend_each(
    model: Captioner, files: Iterable[Path], text: str, mode: str | None, seed: int, report: Callable
) -> Iterator[Description]:
    for file in files:
        try:
            model.encoder.transform(file)
        except CaptionError as error:
            report(error)
        else:
            yield model.attend(file, text, mode, seed)


def _stems(files: Sequence[Path]) -> dict[Path, str]:
    """A distinct name for each file's outputs, even on a disk that ignores case."""
    stems: dict[Path, str] = {}
    counts: dict[str, int] = {}
    for file in dict.fromkeys(files):
        base = stem = file.stem.encode(errors="replace")[:200].decode(errors="ignore")
        while stem.casefold() in counts:
            counts[base.casefold()] += 1
            stem = f"{base}-{counts[base.casefold()]}"
        stems[file], counts[stem.casefold()] = stem, 1
    return stems

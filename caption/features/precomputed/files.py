"""One image's features in each kind of file. Opening one reads no more than its header and first values."""

import base64
import contextlib
import hashlib
import mmap
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import safetensors

from caption.errors import CaptionError

Arrays = dict[str, np.ndarray]
SUFFIXES = (".npy", ".npz", ".safetensors")
VALUES = ("feat", "z", "features", "x")
BOXES = ("boxes", "bbox", "box")
_HEAD = 4096  # bytes of the values that stand for them all in a digest
_FIELDS = re.compile(rb'(?:\xef\xbb\xbf)?"?([^\t\n"]+)"?\t' + rb'"?(\d+)(?:\.0*)?"?\t' * 3)
_OPENING = re.compile(rb"\"?(?:b')?")  # Python 3's csv module wraps bytes in b'...'
_LAYOUT = "image_id, image_w, image_h, num_boxes, boxes and features, with tabs between"


@dataclass(frozen=True)
class Item:
    where: str
    shape: tuple[int, ...]  # as stored
    digest: bytes
    load: Callable[
        [], Arrays
    ]  # `values`; perhaps `boxes` [L, 4] and `size`, the width and height that those are in

    def read(self) -> Arrays:
        with _reading(self.where):
            return self.load()


@contextlib.contextmanager
def _reading(where: object) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        ValueError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
        safetensors.SafetensorError,
    ) as error:
        raise CaptionError(f"Cannot read the features in {where}: {str(error)[:200]}") from error


def _digest(head: bytes) -> bytes:
    return hashlib.sha256(head).digest()[:16]


def tsv_items(path: Path) -> Iterator[tuple[str, Callable[[], Item]]]:
    """The rows of a bottom-up TSV, by their ids. Their lengths follow from their headers, so little is read."""
    with _reading(path), path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = line = width = 0
    while start < len(data):
        line += 1
        fields = _FIELDS.match(data[start : start + 1000])
        if fields is None:
            end = _line_end(data, start)
            if data[start:end].strip() and not (line == 1 and b"image_id" in data[start:end]):
                raise CaptionError(f"{path}, line {line}, is not a row of features: {_LAYOUT}.")
            start = end + 1
            continue
        count, boxes = int(fields[4]), _opened(data, start + fields.end())
        between = data.find(b"\t", boxes)
        values = _opened(data, between + 1)
        end = values + 4 * -(-4 * count * width // 3)
        if not (width and re.fullmatch(rb"[^\t\r\n]+[\r\n]", data[max(values, end - 1000) : end + 1])):
            end = _line_end(data, values)
        tail = data[max(values, end - 8) : end]
        size = (end - values - len(tail) + len(tail.rstrip(b"\r\t'\"= "))) * 3 // 4
        if not count or between < 0 or size <= 0 or size % (4 * count):
            raise CaptionError(
                f"{path}, line {line}, is cut short, or does not hold {count} vectors of float32."
            )
        width = size // (4 * count)
        spans = (slice(boxes, between), slice(values, end))
        load = partial(_tsv_row, data, spans, count, (int(fields[2]), int(fields[3])))
        head = _digest(data[values : min(end, values + _HEAD)])
        yield (
            fields[1].decode(errors="replace").strip(),
            partial(Item, f"{path}, line {line}", (count, width), head, load),
        )
        start = _line_end(data, end) + 1


def _opened(data: mmap.mmap, start: int) -> int:
    """Where the base64 of the field at `start` begins."""
    opening = _OPENING.match(data[start : start + 3])
    return start + (opening.end() if opening else 0)


def _line_end(data: mmap.mmap, start: int) -> int:
    end = data.find(b"\n", start)
    return len(data) if end < 0 else end


def _tsv_row(data: mmap.mmap, spans: tuple[slice, slice], count: int, size: tuple[int, int]) -> Arrays:
    boxes, values = (np.frombuffer(base64.b64decode(data[span]), "<f4") for span in spans)
    return {"values": values.reshape(count, -1), "boxes": boxes.reshape(count, 4), "size": np.array(size)}


def file_item(path: Path, boxes: Path | None = None) -> Item:
    """`boxes` is a .npy file that holds them apart, as in ImageCaptioning.pytorch."""
    with _reading(path):
        shape, head, load = {".npy": _npy, ".npz": _npz, ".safetensors": _safetensors}[path.suffix.lower()](
            path
        )
    return Item(
        str(path), shape, _digest(head), load if boxes is None else lambda: load() | {"boxes": np.load(boxes)}
    )


Opened = tuple[tuple[int, ...], bytes, Callable[[], Arrays]]


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bytes]:
    first = np.lib.format.read_magic(file) == (1, 0)
    shape, _, kind = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(
        file
    )
    if kind.kind not in "fiu":
        raise ValueError(f"it holds {kind}, not numbers. Pickled objects are never loaded.")
    return shape, file.read(_HEAD)


def _npy(path: Path) -> Opened:
    with path.open("rb") as file:
        return *_header(file), lambda: {"values": np.load(path, mmap_mode="r")}


def _npz(path: Path) -> Opened:
    def load() -> Arrays:
        with np.load(path) as file:
            return _named(file.files, file.__getitem__)

    with zipfile.ZipFile(path) as archive:
        name = _values_among([name.removesuffix(".npy") for name in archive.namelist()])
        with archive.open(f"{name}.npy") as file:
            return *_header(file), load


def _safetensors(path: Path) -> Opened:
    def load() -> Arrays:
        with safetensors.safe_open(path, "pt") as file:
            return _named(file.keys(), lambda name: file.get_tensor(name).float().numpy())

    with safetensors.safe_open(path, "pt") as file:
        values = file.get_slice(_values_among(file.keys()))
        shape = tuple(values.get_shape())
        return shape, values[:1].float().numpy().tobytes()[:_HEAD] if shape else b"", load


def _values_among(names: Collection[str]) -> str:
    others = [name for name in names if name not in (*BOXES, "size", "image_w", "image_h")]
    found = [name for name in VALUES if name in names] or (others if len(others) == 1 else [])
    if not found:
        raise ValueError(f"it holds {', '.join(names)}. Name the vectors one of: {', '.join(VALUES)}.")
    return found[0]


def _named(names: Collection[str], get: Callable[[str], np.ndarray]) -> Arrays:
    arrays = {"values": get(_values_among(names))}
    if boxes := [name for name in BOXES if name in names]:
        arrays["boxes"] = get(boxes[0])
    if "size" in names:
        arrays["size"] = get("size")
    elif "image_w" in names and "image_h" in names:
        arrays["size"] = np.array([get("image_w"), get("image_h")])
    return arrays

"""Files that appear whole or not at all."""

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from caption.errors import CaptionError


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path beside `path`; when the block succeeds, it replaces `path`.

    A durable file is flushed to the disk first, so that it also survives a power cut.
    """
    temporary = path.with_name(f".{path.name[:100]}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        if durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise CaptionError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another place; "
            "any earlier file there is unchanged."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def remove_leftovers(path: Path) -> None:
    """Delete what killed writers of `path` left behind. Only its sole writer may call this."""
    for leftover in path.parent.glob(f".{glob.escape(path.name[:100])}.*.tmp"):
        leftover.unlink(missing_ok=True)

"""The entry point: results go to standard output; progress, warnings and errors to standard error."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from caption.cli.commands import COMMANDS
from caption.cli.parser import build_parser
from caption.errors import CaptionError, CaptionWarning, Interrupted


@contextlib.contextmanager
def _messages() -> Iterator[None]:
    """Under torchrun, only the first process speaks."""
    speaks = os.environ.get("RANK", "0") == "0"
    logger, handler, usual = logging.getLogger("caption"), logging.StreamHandler(), warnings.showwarning
    told = set()

    def show(message: Any, category: type[Warning], *rest: Any, **more: Any) -> None:
        if not issubclass(category, CaptionWarning):
            usual(message, category, *rest, **more)
        elif speaks and str(message) not in told:
            told.add(str(message))
            print(f"warning: {message}", file=sys.stderr)

    logger.addHandler(handler)
    logger.setLevel(logging.INFO if speaks else logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", CaptionWarning)
            warnings.showwarning = show  # type: ignore[assignment]
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = vars(build_parser().parse_args(argv))
    except SystemExit as stop:
        return int(stop.code or 0)
    options.pop("completion", None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # any caption can be printed in any locale
    try:
        with _messages():
            COMMANDS[options.pop("command")](options)
    except (Interrupted, KeyboardInterrupt) as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CaptionError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0

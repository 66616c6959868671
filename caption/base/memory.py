"""Refusing work that cannot fit, before its memory is taken."""

import psutil

from caption.errors import CaptionError


def check_memory(needed: float, what: str, remedy: str) -> None:
    """`needed` is in bytes."""
    present = psutil.virtual_memory().total
    if needed > present:
        raise CaptionError(
            f"{what} needs {needed / 1e9:,.0f} GB of memory, and this machine has {present / 1e9:,.0f} GB. {remedy}"
        )

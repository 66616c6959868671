"""Results on the terminal, where a user's text stays text."""

import json
import re
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(value: object, keep: str = "") -> str:
    """With control characters written as escapes, but for those in `keep`."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], str(value))


def print_line(*cells: object) -> None:
    print("\t".join(map(printable, cells)), flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def print_summary(summary: dict[str, Any], prefix: str = "", digits: int = 2) -> None:
    for name, value in summary.items():
        print_line(f"{prefix + name:23} {f'{value:.{digits}f}' if isinstance(value, float) else value}")

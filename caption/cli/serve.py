"""Serve a page on which to try the models with your own photographs."""

from typing import Any

import caption
from caption.cli import flags
from caption.cli.printing import print_line

USAGE = "[--model A --model B]"


def add_flags(parser: flags.Options) -> None:
    doc = flags.MODEL + "; may be repeated (default: those three)"
    flags.path(parser, "--model", "MODEL", doc, action="append", dest="models")
    parser.add_argument("--port", type=int, metavar="N", help="default: 8000")
    parser.add_argument(
        "--host", metavar="ADDRESS", help="to listen on (default: 127.0.0.1, this computer only)"
    )
    flags.device_options(parser, cache=False)


def run(options: dict[str, Any]) -> None:
    caption.serve(
        **options, ready=lambda address: print_line(f"Open {address} and press Ctrl-C here to stop.")
    )

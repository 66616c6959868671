"""Write a model and its card as a folder to upload to the model hub."""

import shlex
from typing import Any

import caption
from caption.cli import flags
from caption.cli.printing import print_line

USAGE = "MODEL --out DIR [--data PATH]"


def add_flags(parser: flags.Options) -> None:
    flags.path(parser, "model", "MODEL", flags.MODEL)
    flags.path(parser, "--out", "DIR", "the folder to write", required=True)
    flags.path(parser, "--data", "PATH", "score the model on this data set, for the card")
    parser.add_argument(
        "--split", choices=("train", "val", "test"), help="default: test, or val if there is none"
    )
    flags.overwrite_option(parser)
    flags.device_options(parser)


def run(options: dict[str, Any]) -> None:
    print_line(f"Upload with: hf upload OWNER/NAME {shlex.quote(str(caption.share(**options)))}")

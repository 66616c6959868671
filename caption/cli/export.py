"""Write a model as ONNX files, with a script that runs them without torch."""

import shlex
from typing import Any

import caption
from caption.cli import flags
from caption.cli.printing import print_line

USAGE = "MODEL --out DIR"


def add_flags(parser: flags.Options) -> None:
    flags.path(parser, "model", "MODEL", flags.MODEL)
    flags.path(parser, "--out", "DIR", "the folder to write", required=True)
    flags.overwrite_option(parser)
    flags.search_options(parser, seed=False)


def run(options: dict[str, Any]) -> None:
    print_line(
        f"Caption with: {shlex.join(['python', str(caption.export(**options) / 'describe.py')])} IMAGE"
    )

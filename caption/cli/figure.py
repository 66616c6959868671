"""Draw chosen words of several models in one figure for a paper."""

from typing import Any

import caption
from caption.cli import flags
from caption.cli.printing import print_line

USAGE = "IMAGE... --model A --model B --out FILE.pdf"


def add_flags(parser: flags.Options) -> None:
    flags.path(parser, "paths", "IMAGE", "the photographs", nargs="+")
    flags.path(
        parser, "--model", "MODEL", flags.MODEL + "; give it for each row", action="append", dest="models"
    )
    flags.path(parser, "--out", "FILE", "a .pdf, .svg or .png", required=True)
    parser.add_argument(
        "--words",
        nargs="+",
        metavar="WORD",
        help="those to draw, or all (default: up to three of the things named)",
    )
    parser.add_argument("--attend", nargs="+", metavar="TEXT", help="a caption of your own for each image")
    parser.add_argument("--width", type=float, metavar="INCHES", help="default: 3.25, a paper's column")
    flags.naming_options(parser)
    flags.steering_options(parser)
    flags.look_options(parser, several=True)
    flags.features_option(parser)
    flags.overwrite_option(parser)
    flags.map_options(parser)
    flags.device_options(parser, cache=False)
    flags.search_options(parser)


def run(options: dict[str, Any]) -> None:
    caption.figure(**options)
    print_line(options["out"])

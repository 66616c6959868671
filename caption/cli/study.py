"""Train presets with several seeds, evaluate them, and write the report."""

from typing import Any

import caption
from caption.cli import flags
from caption.cli.compare import print_report
from caption.cli.printing import print_line

USAGE = "--data PATH --presets NAME... --seeds N... --out DIR"
BRIEF = ("data", "split", "out", "presets", "seeds", "vary", "jobs", "device", "epochs")
EXAMPLE = "caption study --data flickr8k --presets soft hard --seeds 0 1 2 --out runs/study"


def add_flags(parser: flags.Options) -> None:
    flags.split_options(parser)
    flags.features_option(parser)
    flags.path(parser, "--out", "DIR", "for the runs and the report", required=True)
    parser.add_argument(
        "--presets", nargs="+", metavar="NAME", help="recipes from the list below (default: soft)"
    )
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", help="default: 0 1 2")
    doc = "train with each of these values of a setting; may be repeated"
    parser.add_argument("--vary", action="append", metavar="NAME=A,B", help=doc)
    doc = "runs at once (default: one for each GPU, or for each core as far as memory allows)"
    parser.add_argument("--jobs", type=int, metavar="N", help=doc)
    doc = "do only the Kth of N shares of the runs, counting from 1; whichever ends last writes the report"
    parser.add_argument("--share", metavar="K/N", help=doc)
    flags.path(parser, "--config", "FILE", "settings in JSON or TOML for all runs")
    flags.path(parser, "--init", "MODEL", "start every run from this model")
    parser.add_argument("--labels", nargs="+", metavar="NAME", help="what to call each recipe")
    flags.overwrite_option(parser, ", and runs of other settings or data")
    flags.table_options(parser)
    flags.look_options(parser)
    flags.device_options(parser)
    flags.training_settings(parser, without=["seed"])


def run(options: dict[str, Any]) -> None:
    done = caption.study(**options)
    if done.report:
        print_report(done.report)
    if done.page:
        print_line(done.page)

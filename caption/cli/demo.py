"""Train soft and hard attention on generated scenes."""

from typing import Any

import caption
from caption.cli import flags
from caption.cli.printing import print_line

USAGE = "[--out DIR]"


def add_flags(parser: flags.Options) -> None:
    flags.path(parser, "--out", "DIR", "for the scenes, runs and overlays (default: demo)")
    parser.add_argument("--presets", nargs="+", metavar="NAME", help="default: soft hard")
    parser.add_argument("--scenes", type=int, metavar="N", help="how many to train on")
    for name in ("--epochs", "--seed"):
        parser.add_argument(name, type=int, metavar="N", help="as in `caption train`")
    flags.device_options(parser, cache=False)


def run(options: dict[str, Any]) -> None:
    results = caption.demo(**options)
    first = next(iter(results.values()))
    print_line(
        "{} scenes held out; beam {beam}, {encoder}, seed {seed}".format(
            len(first.examples), **first.conditions
        )
    )
    print_line(f"{'':15}{'mode':13}{'BLEU-4':>7}{'CIDEr':>8}   peak on the named object")
    for name, result in results.items():
        scores, peak, chance = result.scores, result.attention["peak"], result.attention["uniform_peak"]
        figures = f"{scores['bleu4']:7.1f}{scores['cider']:8.1f}   {peak:.1%} (uniform {chance:.1%})"
        print_line(f"{name:15}{result.conditions['mode']:13}{figures}")
    print_line(f"Overlays are in {options.get('out', 'demo')}/overlays")

"""Train a captioner."""

import os
from typing import Any

import caption
from caption.cli import flags
from caption.cli.printing import print_line

USAGE = "--data PATH --out RUN"
BRIEF = (
    "data",
    "out",
    "preset",
    "resume",
    "init",
    "device",
    "epochs",
    "batch_size",
    "learning_rate",
    "encoder",
    "seed",
)
EXAMPLE = "caption train --data flickr8k --preset hard --out runs/hard"


def add_flags(parser: flags.Options) -> None:
    flags.data_options(parser, several=True)
    flags.features_option(parser, action="append")
    flags.path(parser, "--out", "RUN", "the run's folder", required=True)
    parser.add_argument("--preset", metavar="NAME", help="a recipe from the list below")
    flags.path(parser, "--config", "FILE", "settings in JSON or TOML; flags win over it")
    flags.switch(parser, "--resume", "go on from the run's last checkpoint")
    flags.path(parser, "--init", "MODEL", "fine-tune this model, keeping its words and adding new ones")
    flags.switch(parser, "--overwrite", "discard the run that is in --out")
    flags.device_options(parser)
    flags.training_settings(parser)


def run(options: dict[str, Any]) -> None:
    done = caption.train(**options)
    if os.environ.get("RANK", "0") != "0" or not (history := done.history()):
        return
    best, last = next((epoch for epoch in reversed(history) if epoch["best"]), None), history[-1]
    if best is None:
        print_line(
            f"{done.best}: the starting model, which no epoch beat; validation {_scores(last, 'start')}"
        )
        return
    line = f"{done.best}: epoch {best['epoch']}, validation {_scores(best, 'val')} ({best['mode']})"
    print_line(line + (f"; the starting model had {_scores(last, 'start')}" if "start_cider" in last else ""))


def _scores(epoch: dict[str, Any], kind: str) -> str:
    return f"BLEU-4 {epoch[f'{kind}_bleu4']:.1f}, CIDEr {epoch[f'{kind}_cider']:.1f}"

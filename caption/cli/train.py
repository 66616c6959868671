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
    flags.path(
        parser, "--init", "MODEL", "start from this model's weights, keeping its words and adding new ones"
    )
    flags.switch(parser, "--overwrite", "discard the run that is in --out")
    flags.device_options(parser)
    flags.training_settings(parser)


def run(options: dict[str, Any]) -> None:
    done = caption.train(**options)
    if os.environ.get("RANK", "0") == "0" and (best := [epoch for epoch in done.history() if epoch["best"]]):
        scores = f"validation BLEU-4 {best[-1]['val_bleu4']:.1f}, CIDEr {best[-1]['val_cider']:.1f}"
        print_line(f"{done.best}: epoch {best[-1]['epoch']}, {scores} ({best[-1]['mode']})")

"""Train a captioner."""

import os
from dataclasses import fields
from typing import Any

import caption
from caption.cli import flags
from caption.cli.printing import print_line
from caption.config.options import Group
from caption.config.presets import PRESETS
from caption.config.registry import added_parts
from caption.config.settings import GROUPS

USAGE = "--data PATH --out RUN"


def add_flags(parser: flags.Options) -> None:
    flags.data_options(parser)
    flags.path(parser, "--out", "RUN", "the run's folder", required=True)
    parser.add_argument("--preset", metavar="NAME", help=f"{', '.join(PRESETS)} (default: soft)")
    flags.path(parser, "--config", "FILE", "settings in JSON or TOML; flags win over it")
    flags.switch(parser, "--resume", "go on from the run's last checkpoint")
    flags.path(
        parser, "--init", "MODEL", "start from this model's weights, keeping its words and adding new ones"
    )
    flags.switch(parser, "--overwrite", "discard the run that is in --out")
    flags.device_options(parser)
    groups: dict[str, type[Group]] = {str(group.__doc__): group for group in GROUPS}
    groups |= {f"{kind} {name}": part.Options for (kind, name), part in added_parts().items()}
    listed: set[str] = set()
    for title, group in groups.items():
        flags.settings(parser, title, [spec for spec in fields(group) if spec.name not in listed])
        listed.update(group.names())


def run(options: dict[str, Any]) -> None:
    done = caption.train(**options)
    if os.environ.get("RANK", "0") == "0" and (best := [epoch for epoch in done.history() if epoch["best"]]):
        scores = f"validation BLEU-4 {best[-1]['val_bleu4']:.1f}, CIDEr {best[-1]['val_cider']:.1f}"
        print_line(f"{done.best}: epoch {best[-1]['epoch']}, {scores} ({best[-1]['mode']})")

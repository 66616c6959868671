"""What 0.1.0 had in cli/commands.py and cli/parser.py."""

from dataclasses import fields
from typing import Any

from caption.cli import flags
from caption.cli.parser import COMMANDS
from caption.config.keywords import Reading
from caption.config.options import Group

Options = flags.Options  # an annotation, which each of the two modules had
READING = ("images", *Reading.__annotations__)
train, evaluate, score, describe, compare, demo = (
    COMMANDS[name] for name in ("train", "eval", "score", "describe", "compare", "demo")
)


def data(options: dict[str, Any]) -> None:
    COMMANDS["data"]({"path" if name == "data" else name: value for name, value in options.items()})


def settings(parser: flags.Options, group: type[Group], defaults: bool = True) -> None:
    flags.settings(parser, str(group.__doc__), fields(group), defaults)

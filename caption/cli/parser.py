"""The table of commands, and the parser made from it."""

import argparse
import difflib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import shtab

from caption import __version__
from caption.cli import (
    compare,
    data,
    demo,
    describe,
    evaluate,
    export,
    figure,
    score,
    serve,
    share,
    study,
    train,
)
from caption.cli.flags import PRESET_LINES, path
from caption.errors import warn

# Each module has a docstring, a USAGE, `add_flags` and `run`. One that trains also has a BRIEF and an EXAMPLE.
MODULES: dict[str, Any] = {
    "data": data,
    "train": train,
    "eval": evaluate,
    "score": score,
    "describe": describe,
    "compare": compare,
    "study": study,
    "figure": figure,
    "serve": serve,
    "export": export,
    "share": share,
    "demo": demo,
}
COMMANDS: dict[str, Callable[[dict[str, Any]], None]] = {name: one.run for name, one in MODULES.items()}


class _Once(argparse.Action):
    """A flag that is given again adds to a list. A second path is refused, and any other value replaces the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        before = getattr(namespace, self.dest, values)
        if before is not values and isinstance(values, list):
            values = before + values
        elif before != values and hasattr(self, "complete"):
            parser.error(
                f"{option_string} is given twice, as {before} and {values}, and this command takes one."
            )
        elif before != values:
            warn(f"{option_string} is given twice, so {values} takes the place of {before}.")
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """Short errors. An option that is not given is absent, so that the library's default holds."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self.register("action", None, _Once)
        self.brief: set[str] = set()  # if there are any, the only options that --help shows

    def format_help(self) -> str:
        if not self.brief:
            return super().format_help()
        formatter = self._get_formatter()
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(self.description)
        formatter.start_section("options")
        formatter.add_arguments([action for action in self._actions if action.dest in self.brief])
        formatter.end_section()
        formatter.add_text(self.epilog)
        return formatter.format_help()

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\nSee `{self.prog} --help`.\n")

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        parsed, rest = super().parse_known_args(args, namespace)
        if rest:
            near = difflib.get_close_matches(rest[0].split("=")[0], self._option_string_actions, n=1)
            self.error(
                f"unknown option or argument {rest[0]}." + (f" Did you mean {near[0]}?" if near else "")
            )
        return parsed, rest


class _HelpAll(argparse.Action):
    def __call__(self, parser: Any, *_: Any) -> None:  # type: ignore[override]
        print(argparse.ArgumentParser.format_help(parser), end="")
        parser.exit()


def _plugin_flag(parser: argparse.ArgumentParser) -> None:
    doc = "a Python file or module that registers parts of your own; may be repeated"
    path(parser, "--plugin", "FILE_OR_MODULE", doc, action="append")


def named_plugins(arguments: Sequence[str]) -> list[str]:
    """They are imported before the rest is parsed, since they may add flags."""
    parser = Parser(prog="caption", add_help=False)
    _plugin_flag(parser)
    return getattr(argparse.ArgumentParser.parse_known_args(parser, arguments)[0], "plugin", [])


def build_parser() -> Parser:
    parser = Parser(prog="caption", description="Image captioning with attention.")
    parser.add_argument("--version", action="version", version=f"caption {__version__}")
    shtab.add_argument_to(parser, "--completion", help="print a completion script for this shell")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in MODULES.items():
        doc, usage = module.__doc__, f"%(prog)s {module.USAGE} [options]"
        command = commands.add_parser(name, help=doc, description=doc, prog=f"caption {name}", usage=usage)
        if hasattr(module, "BRIEF"):
            command.add_argument("--help-all", action=_HelpAll, nargs=0, help="show every option")
            command.brief.update(module.BRIEF, ["help_all"])
            command.epilog = f"{PRESET_LINES}\n\nexample:\n  {module.EXAMPLE}"
            command.formatter_class = argparse.RawDescriptionHelpFormatter
        module.add_flags(command)
        _plugin_flag(command)
    return parser

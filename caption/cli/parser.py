"""The commands and their options."""

import argparse
import difflib
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

import shtab

from caption import __version__
from caption.config.presets import PRESETS
from caption.config.settings import GROUPS, Group, SearchSettings, flag

Options = argparse.ArgumentParser
MODEL = "a run's folder, a saved model, or a bundled one (flickr8k-soft, flickr8k-hard)"


class Parser(argparse.ArgumentParser):
    """Short errors. An option that is not given is absent, so that the library's default holds."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False, argument_default=argparse.SUPPRESS)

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


def path(parser: Options, name: str, metavar: str, doc: str, **more: Any) -> None:
    parser.add_argument(name, metavar=metavar, help=doc, **more).complete = shtab.FILE  # type: ignore[attr-defined]


def switch(parser: Any, name: str, doc: str) -> None:
    parser.add_argument(name, action="store_true", help=doc)


def settings(parser: Options, group: type[Group], defaults: bool = True) -> None:
    section = parser.add_argument_group(f"{group.__doc__} settings")
    for spec in fields(group):
        doc, choices = spec.metadata["doc"], spec.metadata["choices"]
        doc += f" (default: {spec.default})" if defaults and spec.default != "" else ""
        if isinstance(spec.default, bool):
            section.add_argument(flag(spec.name), action=argparse.BooleanOptionalAction, help=doc)
        else:
            metavar = None if choices else {int: "N", float: "X", str: "NAME"}[type(spec.default)]  # type: ignore[index]
            section.add_argument(
                flag(spec.name), type=type(spec.default), choices=choices or None, metavar=metavar, help=doc
            )


def data_options(parser: Options, name: str = "--data") -> None:
    path(
        parser,
        name,
        "PATH",
        "a data set's folder or caption file",
        **({"required": True} if name[0] == "-" else {}),
    )
    path(parser, "--images", "DIR", "where the images are, if not with the captions")
    for column in ("image", "caption", "split"):
        parser.add_argument(f"--{column}-column", metavar="NAME", help=f"the column that holds the {column}")
    parser.add_argument("--encoding", metavar="NAME", help="of the caption file, if it cannot be told")


def device_options(parser: Options, cache: bool = True) -> None:
    parser.add_argument("--device", metavar="D", help="auto (the default), cpu, cuda, cuda:1 or mps")
    if cache:
        path(parser, "--cache", "DIR", "for features (default: $CAPTION_CACHE, else the user's cache folder)")


def search_options(parser: Options) -> None:
    settings(parser, SearchSettings, defaults=False)
    parser.add_argument("--search-seed", type=int, metavar="N", help="for sampled words and locations")


def split_options(parser: Options) -> None:
    data_options(parser)
    parser.add_argument(
        "--split", choices=("train", "val", "test"), help="default: test, or val if there is none"
    )


def evaluation_options(parser: Options) -> None:
    split_options(parser)
    parser.add_argument("--limit", type=int, metavar="N", help="take the first N images")
    parser.add_argument("--regions", choices=("box", "mask"), help="COCO's regions for attention correctness")
    switch(parser, "--skip-bad-images", "leave out images that cannot be read")
    device_options(parser)
    search_options(parser)


def score_options(parser: Options) -> None:
    parser.add_argument(
        "--meteor", action=argparse.BooleanOptionalAction, help="default: where it is installed"
    )
    switch(parser, "--json", "print JSON")


def build_parser() -> Parser:
    parser = Parser(prog="caption", description="Image captioning with attention.")
    parser.add_argument("--version", action="version", version=f"caption {__version__}")
    shtab.add_argument_to(parser, "--completion", help="print a completion script for this shell")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, doc: str, usage: str) -> Options:
        return commands.add_parser(
            name, help=doc, description=doc, prog=f"caption {name}", usage=f"%(prog)s {usage} [options]"
        )

    data = command("data", "show what is read from a data set", "PATH")
    data_options(data, "data")
    form = data.add_mutually_exclusive_group()
    switch(form, "--json", "print the counts and problems as JSON")
    switch(form, "--dump", "print a line of JSON for each image")

    train = command("train", "train a captioner", "--data PATH --out RUN")
    data_options(train)
    path(train, "--out", "RUN", "the run's folder", required=True)
    train.add_argument("--preset", metavar="NAME", help=f"{', '.join(PRESETS)} (default: soft)")
    path(train, "--config", "FILE", "settings in JSON or TOML; flags win over it")
    switch(train, "--resume", "go on from the run's last checkpoint")
    path(train, "--init", "MODEL", "start from this model's weights, keeping its words and adding new ones")
    switch(train, "--overwrite", "discard the run that is in --out")
    device_options(train)
    for group in GROUPS:
        settings(train, group)

    evaluate = command("eval", "caption a split and score it", "MODEL --data PATH")
    path(evaluate, "model", "MODEL", MODEL)
    evaluation_options(evaluate)
    path(evaluate, "--output", "FILE", "write the captions in COCO's results format")
    score_options(evaluate)

    score = command("score", "score a results file", "FILE --data PATH")
    path(score, "results", "FILE", "captions in COCO's results format")
    split_options(score)
    score.add_argument("--tokeniser", choices=("auto", "word", "character", "space"), help="default: auto")
    score_options(score)

    describe = command("describe", "caption images and draw their attention", "IMAGE_OR_FOLDER...")
    path(describe, "paths", "IMAGE_OR_FOLDER", "what to caption", nargs="+")
    path(describe, "--model", "MODEL", MODEL + "; default: flickr8k-soft")
    describe.add_argument("--attend", metavar="TEXT", help="show the attention for this caption of your own")
    describe.add_argument("--n-best", type=int, metavar="N", help="give this many captions of each image")
    path(describe, "--overlay", "DIR", "write each image's attention overlay here")
    describe.add_argument(
        "--format", dest="formats", action="append", choices=("png", "pdf", "svg", "gif"),
        help="of the overlays; may be repeated (default: png)",
    )  # fmt: skip
    path(describe, "--page", "FILE.html", "write an interactive page")
    path(describe, "--csv", "FILE", "write a table of the captions")
    path(describe, "--text", "DIR", "write a text file for each image here")
    switch(describe, "--json", "print a line of JSON for each image")
    switch(describe, "--maps", "print JSON with the attention, words x rows x columns")
    device_options(describe, cache=False)
    search_options(describe)

    compare = command("compare", "compare models in one HTML report", "MODEL... --data PATH --out FILE.html")
    path(compare, "models", "MODEL", MODEL, nargs="+")
    path(compare, "--out", "FILE.html", "the report; .md, .tex and .csv tables go beside it", required=True)
    evaluation_options(compare)

    demo = command("demo", "train soft and hard attention on generated scenes", "[--out DIR]")
    path(demo, "--out", "DIR", "for the scenes, runs and overlays (default: demo)")
    demo.add_argument("--presets", nargs="+", metavar="NAME", help="default: soft hard")
    demo.add_argument("--scenes", type=int, metavar="N", help="how many to train on")
    for name in ("epochs", "seed"):
        demo.add_argument(flag(name), type=int, metavar="N", help="as in `caption train`")
    device_options(demo, cache=False)
    return parser

"""Show what is read from a data set."""

from typing import Any

import caption
from caption.cli import flags
from caption.cli.printing import print_json, print_line
from caption.errors import CaptionError, warn

USAGE = "PATH"


def add_flags(parser: flags.Options) -> None:
    flags.data_options(parser, "path")
    form = parser.add_mutually_exclusive_group()
    flags.switch(form, "--json", "print the counts and problems as JSON")
    flags.switch(form, "--dump", "print a line of JSON for each image")


def run(options: dict[str, Any]) -> None:
    from caption.data.read import dump, summarise

    as_json, as_lines = options.pop("json", False), options.pop("dump", False)
    try:
        dataset = caption.read_dataset(**options)
    except CaptionError as error:  # captions without their images can still be shown
        if "images" in options:
            raise
        dataset = caption.read_dataset(**options, need_images=False)
        warn(str(error))
    dataset.announce_splits()
    if as_lines:
        for problem in dataset.problems:
            warn(problem)
        for line in dump(dataset):
            print_json(line)
        return
    summary = summarise(dataset)
    if as_json:
        print_json(summary)
        return
    print_line(f"format  {summary['format']}")
    for split, counts in summary["splits"].items():
        print_line(f"{split:6}{counts['images']:>9,} images{counts['captions']:>10,} captions")
    for problem in summary["problems"]:
        print_line(f"problem: {problem}")

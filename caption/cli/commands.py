"""What each command calls and prints."""

import json
import os
from collections.abc import Callable
from typing import Any

import caption
from caption.errors import CaptionError

Options = dict[str, Any]
READING = ("images", "image_column", "caption_column", "split_column", "encoding")


def _read(options: Options, need_images: bool = True) -> Any:
    reading = {name: options.pop(name) for name in READING if name in options}
    return caption.read_dataset(options.pop("data"), **reading, need_images=need_images)


def _print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def _print_summary(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        _print_json(summary)
        return
    for name, value in summary.items():
        if isinstance(value, dict):
            _print_summary({f"{name} {key}": one for key, one in value.items()}, False)
        else:
            digits = 3 if name.startswith("attention") else 2
            print(f"{name:24}{f'{value:.{digits}f}' if isinstance(value, float) else value}")


def data(options: Options) -> None:
    from caption.data.read import dump, summarise
    from caption.errors import warn

    try:
        dataset = _read(dict(options))
    except CaptionError as error:  # captions without their images can still be shown
        if "images" in options:
            raise
        dataset = _read(dict(options), need_images=False)
        warn(str(error))
    if options.get("dump"):
        for problem in dataset.problems:
            warn(problem)
        for line in dump(dataset):
            print(json.dumps(line))
        return
    summary = summarise(dataset)
    if options.get("json"):
        _print_json(summary)
        return
    print(f"format  {summary['format']}")
    for split, counts in summary["splits"].items():
        print(f"{split:6}{counts['images']:>9,} images{counts['captions']:>10,} captions")
    for problem in summary["problems"]:
        print(f"problem: {problem}")


def train(options: Options) -> None:
    run = caption.train(_read(options), **options)
    if os.environ.get("RANK", "0") == "0" and (best := [epoch for epoch in run.history() if epoch["best"]]):
        scores = f"validation BLEU-4 {best[-1]['val_bleu4']:.1f}, CIDEr {best[-1]['val_cider']:.1f}"
        print(f"{run.best}: epoch {best[-1]['epoch']}, {scores} ({best[-1]['mode']})")


def evaluate(options: Options) -> None:
    as_json, dataset = options.pop("json", False), _read(options)
    result = caption.evaluate(data=dataset, **options)
    if result.scores:
        _print_summary(result.summary(), as_json)


def score(options: Options) -> None:
    as_json, dataset = options.pop("json", False), _read(options, need_images=False)
    _print_summary(caption.score(data=dataset, **options), as_json)


def describe(options: Options) -> None:
    maps = options.pop("maps", False)
    as_json = options.pop("json", False) or maps
    if "formats" in options and "overlay" not in options:
        raise CaptionError("--format is the format of the overlays. Say where they go with --overlay DIR.")

    def record(result: Any) -> dict[str, Any]:
        line = {
            "caption": result.text,
            "words": result.words,
            "log_prob": result.log_prob,
            "cut_off": result.cut_off,
        }
        if maps:
            line["attention"] = result.attention.astype(float).round(6).tolist()
            if result.hard:
                line["cells"] = [divmod(int(used.argmax()), used.shape[1]) for used in result.used]
            if result.boxes is not None:
                line["boxes"] = result.boxes.astype(float).round(4).tolist()
        return line

    for result in caption.describe(**options):
        if as_json:
            others = {"alternatives": list(map(record, result.alternatives))} if result.alternatives else {}
            _print_json({"image": str(result.image), **record(result), "mode": result.mode, **others})
            continue
        for one in (result, *result.alternatives):
            notes = [one.mode] * (one.mode != "expectation") + ["cut off"] * one.cut_off
            print(f"{one.image}\t{one.text}" + "".join(f"\t[{note}]" for note in notes), flush=True)


def compare(options: Options) -> None:
    dataset = _read(options)
    report = caption.compare(data=dataset, **options)
    print(report.conditions)
    for group in report.groups:
        bleu, cider = ("{:.1f} [{:.1f}, {:.1f}]".format(*group.metrics[name]) for name in ("bleu4", "cider"))
        print(
            f"{group.name}: BLEU-4 {bleu}, CIDEr {cider} ({group.mode}, {group.encoder}, seeds {group.seeds})"
        )
    for pair in report.differences:
        change, _, _, p = pair.metrics["cider"]
        print(f"{pair.a} minus {pair.b}: CIDEr {change:+.1f}, p = {p:.3f}")
    print(options["out"])


def demo(options: Options) -> None:
    results = caption.demo(**options)
    first = next(iter(results.values()))
    print(
        "{} scenes held out; beam {beam}, {encoder}, seed {seed}".format(
            len(first.examples), **first.conditions
        )
    )
    print(f"{'':15}{'mode':13}{'BLEU-4':>7}{'CIDEr':>8}   peak on the named object")
    for name, result in results.items():
        scores, peak, chance = result.scores, result.attention["peak"], result.attention["uniform_peak"]
        figures = f"{scores['bleu4']:7.1f}{scores['cider']:8.1f}   {peak:.1%} (uniform {chance:.1%})"
        print(f"{name:15}{result.conditions['mode']:13}{figures}")
    print(f"Overlays are in {options.get('out', 'demo')}/overlays")


COMMANDS: dict[str, Callable[[Options], None]] = {
    "data": data,
    "train": train,
    "eval": evaluate,
    "score": score,
    "describe": describe,
    "compare": compare,
    "demo": demo,
}

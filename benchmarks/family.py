"""Train every kind of attention at one budget, and print the table of docs/results.md.

    python benchmarks/family.py --data FLICKR8K --out runs/family [--epochs 2]

Scores are on the test split of --data. With --regions, attention is judged on that data's validation split.
Runs that are finished are not trained again, and broken ones resume.
"""

import argparse
from pathlib import Path

import caption
from caption.config.presets import LARGE
from caption.render.tables import markdown_table

PRESETS = (
    "none",
    "soft",
    "hard",
    "luong-dot",
    "luong-general",
    "luong-concat",
    "local-m",
    "local-p",
    "glimpse",
)
HEADER = ("preset", "mode", "BLEU-4", "CIDEr", "entropy", "movement", "seconds")
JUDGED = ("mass", "blind_mass", "peak", "blind_peak")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("--data", "--out"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--regions", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    options = parser.parse_args()
    rows = []
    for preset in options.presets:
        budget = LARGE | {"epochs": options.epochs, "monitor": False}
        budget |= {"dropout": 0.25} if preset == "hard" else {}
        run = caption.train(options.data, options.out / preset, preset=preset, resume=True, **budget)
        model = caption.load(run.folder)
        test = caption.evaluate(model, options.data, split="test", meteor=False)
        scores = [f"{test.scores[name]:.1f}" for name in ("bleu4", "cider")]
        maps = [f"{test.attention[name]:.2f}" for name in ("entropy", "movement")]
        rows.append([preset, test.conditions["mode"], *scores, *maps, round(run.history()[-1]["seconds"])])
        if options.regions:
            where = caption.evaluate(model, options.regions, split="val", meteor=False, deletion=False)
            rows[-1] += [f"{where.attention[name]:.2f}" for name in JUDGED]
    print(markdown_table(HEADER + JUDGED * bool(options.regions), rows))


if __name__ == "__main__":
    main()

"""How long a user waits for captions, beside another checkout: see docs/performance.md.

    python benchmarks/waiting.py PHOTOGRAPHS --other CHECKOUT --export DIR [--images 48] [--rounds 3]

DIR is from `caption export general`. Whole commands are timed in turn, after a round that fills the disk's cache.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def seconds(folder: Path, *arguments: object) -> float:
    with tempfile.TemporaryDirectory() as out:
        command, start = (
            [sys.executable, *(str(one).replace("{OUT}", out) for one in arguments)],
            time.perf_counter(),
        )
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("photographs", "--other", "--export"):
        parser.add_argument(
            name, type=lambda text: Path(text).resolve(), **{"required": True} if "-" in name else {}
        )
    parser.add_argument("--images", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = [
            shutil.copy(one, folder) for one in sorted(options.photographs.glob("*.jpg"))[: options.images]
        ]
        describe, one = ("-m", "caption", "describe"), (files[0], "--overlay", "{OUT}")
        cases = {
            "one photograph": {
                "other": (options.other, *describe, *one),
                "this": (ROOT, *describe, *one),
                "export": (options.export, "describe.py", *one),
            },
            f"{len(files)} photographs": {
                "other": (options.other, *describe, folder),
                "this": (ROOT, *describe, folder),
                "int8": (ROOT, *describe, folder, "--encoder-precision", "int8"),
            },
        }
        for command in cases["one photograph"].values():
            seconds(*command)
        for case, commands in cases.items():
            rounds = [{name: seconds(*one) for name, one in commands.items()} for _ in range(options.rounds)]
            for name in commands:
                times, shares = [own[name] for own in rounds], [own[name] / own["other"] for own in rounds]
                print(
                    f"{case}, {name}: {statistics.median(times):.2f} s, {statistics.median(shares):.2f} of the other's "
                    f"({min(shares):.2f} to {max(shares):.2f})",
                    flush=True,
                )


if __name__ == "__main__":
    main()

"""`caption study`."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from caption import __version__
from caption.base.atomic import write_text
from caption.base.outputs import guard
from caption.config.keywords import Reading
from caption.config.plan import Planned, Vary, plan, share_of
from caption.config.request import Request
from caption.data.dataset import Dataset
from caption.data.inputs import Data, choose_split, dataset_files, open_data
from caption.errors import CaptionError
from caption.inference.checkpoint import read_checkpoint
from caption.inference.saved import find_model, stored_origin, stored_settings
from caption.render.contents import Report
from caption.render.export import chosen_columns, table_files
from caption.render.looks import Look
from caption.tasks.compare import compare
from caption.tasks.train import run_settings
from caption.tasks.workers import devices, train_all
from caption.training.phases import more_to_do
from caption.training.run import Run, stored_training

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Study:
    runs: dict[str, list[Path]]  # the finished runs' folders, by recipe
    page: Path | None  # the report, with its tables beside it; None while other shares are unfinished
    report: Report | None  # None also where the page was up to date


def study(
    data: Data,
    out: str | Path,
    *,
    presets: Sequence[str] = ("soft",),
    seeds: Sequence[int] = (0, 1, 2),
    vary: Vary = None,
    jobs: int | None = None,
    share: str | None = None,
    split: str | None = None,
    labels: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    meteor: bool | None = None,
    authors_search: bool = False,
    style: str | None = None,
    show: str | None = None,
    images: str | Path | None = None,
    features: str | Path | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
    encoding: str | None = None,
    config: str | Path | None = None,
    init: str | Path | None = None,
    device: str | torch.device = "auto",
    cache: str | Path | None = None,
    **changes: Any,
) -> Study:
    """Train every preset with every seed and every varied setting, and compare them. Only what is missing is done.

    `vary` is like {"dropout": [0.1, 0.3]}; other settings apply to all runs. If some runs fail, the rest are
    trained and reported before the error is raised.
    """
    folder = Path(out).expanduser()
    start = stored_settings(read_checkpoint(find_model(init))) if init else None
    runs = plan(
        folder, [presets] if isinstance(presets, str) else presets, seeds, vary, config, changes, start
    )
    page = folder / "report.html"
    mine, recipes = share_of(runs, share), list(dict.fromkeys(run.recipe for run in runs))
    if labels and len(labels) != len(recipes):
        raise CaptionError(f"Give --labels for each of the {len(recipes)} recipes: {', '.join(recipes)}.")
    Look.of(style, show), chosen_columns(columns)
    reading = Reading(
        image_column=image_column, caption_column=caption_column, split_column=split_column, encoding=encoding
    )
    dataset = open_data(data, images, photographs_optional=features is not None, **reading)
    dataset.split(choose_split(dataset, split))
    guard([(page, "page"), *table_files(page, True)], dataset_files(dataset))

    shared = {
        "data": dataset,
        "features": features,
        "config": config,
        "init": init,
        "cache": cache,
        "resume": True,
    }
    left = {
        f"{run.recipe}, seed {run.changes['seed']}": shared
        | run.changes
        | {"out": run.folder, "preset": run.preset}
        for run in mine
        if not _done(run, config, dataset)
    }
    log.info(f"{len(runs)} runs of {len(recipes)} recipes; {len(left)} to train here.")
    failed = train_all(left, devices(str(device), jobs, len(mine)))

    done = [run for run in runs if _done(run, config, dataset)]
    result = Study({name: [run.folder for run in done if run.recipe == name] for name in recipes}, None, None)
    if done and (len(done) == len(runs) or share is None):
        names = dict(zip(recipes, labels or recipes, strict=True))
        options = {
            "split": split,
            "columns": columns,
            "meteor": meteor,
            "authors_search": authors_search,
            "style": style,
            "show": show,
            "features": features,
        }
        options |= {name: changes[name] or None for name in ("limit",) if name in changes}
        options |= {
            "labels": [names[run.recipe] for run in done],
            "skip_bad_images": changes.get("skip_bad_images", False),
        }
        result = Study(result.runs, page, _report(done, dataset, page, options, device=device, cache=cache))
    elif not failed:
        log.info(f"{len(runs) - len(done)} runs of other shares are unfinished, so there is no report yet.")
    if failed:
        listing = "".join(f"\n  {name}: {cause}" for name, cause in failed.items())
        rest = f" The others are in {page}." if result.page else ""
        raise CaptionError(
            f"{len(failed)} of {len(mine)} runs failed.{rest} The same command tries them again.{listing}"
        )
    return result


def _done(planned: Planned, config: str | Path | None, dataset: Dataset) -> bool:
    """A folder that holds some other run is not done, and training then names the difference."""
    run = Run(planned.folder)
    if not (run.last.exists() and run.best.exists()):
        return False
    try:
        last = read_checkpoint(run.last)
        settings = run_settings(Request.of(planned.preset, config, planned.changes), last, None)
        over = not more_to_do(last, settings, run)
    except CaptionError:
        return False
    history = stored_training(last)[0].history
    if over and len(run.history()) < len(history):  # it was killed between two writes
        run.write_records(settings, history)
    if over and stored_origin(last).data != dataset.name:
        raise CaptionError(
            f"{run.folder} was trained on {stored_origin(last).data}, not {dataset.name}. Choose another --out."
        )
    return over


def _report(
    runs: list[Planned], dataset: Dataset, page: Path, options: dict[str, Any], **where: Any
) -> Report | None:
    """None if the page and its tables already show these very models on these captions."""
    models = [read_checkpoint(Run(run.folder).best).checksum for run in runs]
    scored = [(one.name, one.captions) for one in dataset.split(choose_split(dataset, options["split"]))]
    digest = hashlib.sha256(ascii((__version__, models, options, scored)).encode()).hexdigest()
    stamp, tables = page.with_name(".reported"), table_files(page, len({run.recipe for run in runs}) > 1)
    if all(file.exists() for file in (stamp, page, *dict(tables))) and stamp.read_bytes() == digest.encode():
        log.info("The report is up to date.")
        return None
    report = compare([run.folder for run in runs], dataset, page, **options, **where)
    write_text(stamp, digest)
    return report

"""`caption compare`."""

import logging
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, combinations
from os.path import commonprefix
from pathlib import Path
from typing import Any, Unpack

import torch

from caption.config.effect import inert
from caption.config.keywords import ReadingAndSearch
from caption.config.settings import SearchSettings
from caption.errors import CaptionError
from caption.inference.captioner import Captioner
from caption.inference.saved import BEST, find_model, load, model_name
from caption.render.document import html_path
from caption.render.looks import Look
from caption.render.records import METRICS, Difference, Entry, GalleryItem, Group, Report
from caption.render.report import TABLES, save_report
from caption.scoring.bootstrap import intervals, paired_test
from caption.scoring.grounding import control_tests, group_tests
from caption.scoring.metrics import ImageStatistics, image_statistics
from caption.scoring.tallies import Resampled
from caption.tasks.evaluate import Evaluation, evaluate
from caption.tasks.inputs import Data, dataset_files, open_data, take_reading
from caption.tasks.outputs import guard
from caption.training.run import History, Run

log = logging.getLogger(__name__)
GALLERY = 1000  # images at most; the scores cover the whole split
NO_EFFECT = ("monitor", "checkpoint_minutes")  # settings that leave a model as it is


@dataclass(frozen=True)
class Member:
    """One model's results, without the model."""

    name: str
    settings: dict[str, Any]
    recipe: object  # its vocabulary, data, start and release
    evaluation: Evaluation
    statistics: ImageStatistics
    history: History
    entries: list[Entry]


def compare(
    models: Sequence[str | Path],
    data: Data,
    out: str | Path,
    *,
    images: str | Path | None = None,
    split: str | None = None,
    limit: int | None = None,
    regions: str = "box",
    deletion: bool | None = None,
    skip_bad_images: bool = False,
    search_seed: int = 0,
    style: str | None = None,
    show: str | None = None,
    output: str | Path | None = None,
    device: str | torch.device = "auto",
    cache: str | Path | None = None,
    **options: Unpack[ReadingAndSearch],
) -> Report:
    """Evaluate the models on one split, as `evaluate` does, and write the report with its tables."""
    look, page = Look.of(style, show), html_path(out)
    if not models:
        raise CaptionError("Give at least one model to compare.")
    files = [find_model(model) for model in models]
    dataset = open_data(data, images, **take_reading(options))
    tables = [(page.with_suffix(suffix), suffix) for suffix in TABLES]
    guard([(page, "page"), *tables], chain(files, dataset_files(dataset)))
    measure = partial(
        evaluate, data=dataset, split=split, limit=limit, regions=regions, deletion=deletion, output=output,
        skip_bad_images=skip_bad_images, search_seed=search_seed, device=device, cache=cache, meteor=False, **options,
    )  # fmt: skip
    members = [_member(file, device, measure) for file in files]
    if len({member.evaluation.conditions["tokeniser"] for member in members}) > 1:
        raise CaptionError("These models use different tokenisers, so their scores cannot be compared.")
    groups = _grouped(members)
    samples = {name: [member.statistics for member in own] for name, own in groups.items()}
    judged = {
        name: Resampled(
            [member.evaluation.grounding.tallies for member in own if member.evaluation.grounding]
        )
        for name, own in groups.items()
    }
    firsts = [own[0] for own in groups.values()]
    first = firsts[0].evaluation
    beams = sorted({member.evaluation.conditions["beam"] for member in members})
    report = Report(
        title=" / ".join(groups) if len(groups) < 4 else f"{len(groups)} captioners compared",
        conditions=f"{dataset.source.name}, {first.conditions['split']} split, {len(first.examples):,} images, "
        f"beam {' and '.join(map(str, beams))}",
        groups=[_group(name, own, judged[name]) for name, own in groups.items()],
        differences=[
            Difference(a, b, paired_test(samples[a], samples[b]), group_tests(judged[a], judged[b]))
            for a, b in combinations(groups, 2)
        ],
        settings={
            name: [member.settings.get(name) for member in firsts]
            for name in dict.fromkeys(name for member in firsts for name in member.settings)
            if len({member.settings[name] for member in firsts if name in member.settings}) > 1
        },
        gallery=[
            GalleryItem(example.name, example.captions, [member.entries[index] for member in firsts])
            for index, example in enumerate(first.examples[:GALLERY])
        ],
    )
    save_report(report, out, look)
    return report


def _member(file: Path, device: str | torch.device, measure: Callable[[Captioner], Evaluation]) -> Member:
    log.info(f"Evaluating {model_name(file)}")
    model = load(file, device)
    result = measure(model)
    references = [example.captions for example in result.examples]
    per_image = image_statistics(result.texts, references, model.vocabulary.tokeniser)
    entries = []
    for example, found, cider in zip(result.examples[:GALLERY], result.found, per_image.cider, strict=False):
        view = model.encoder.transform.view_of(example.path)
        entries.append(
            Entry(model.description(example.path, view, found, result.conditions["mode"]), float(cider))
        )
    settings = model.settings.updated({key: result.conditions[key] for key in SearchSettings.names()})
    idle = {"seed", *NO_EFFECT, *inert(settings)}
    origin, in_run = model.origin, file.name == BEST
    return Member(
        model.name,
        {key: value for key, value in asdict(settings).items() if key not in idle}
        | {
            "data": origin.data or "not recorded",
            "init": origin.init or "none",
            "version": origin.version or "not recorded",
        },
        (model.vocabulary.words, origin.recipe()),
        result,
        per_image,
        Run(file.parent).history() if in_run else [],
        entries,
    )


def _grouped(members: list[Member]) -> dict[str, list[Member]]:
    """Runs that are true repeats, with different seeds, make a group."""
    groups: list[list[Member]] = []
    for member in members:
        for own in groups:
            seeds = [other.evaluation.conditions["seed"] for other in own]
            alike = own[0].recipe == member.recipe and all(
                own[0].settings.get(key) == member.settings.get(key)
                for key in own[0].settings.keys() | member.settings.keys()
                if key not in ("data", "init")  # names
            )
            if alike and member.evaluation.conditions["seed"] not in seeds:
                own.append(member)
                break
        else:
            groups.append([member])
    named: dict[str, list[Member]] = {}
    for own in groups:
        name = own[0].name if len(own) == 1 else _common_name([member.name for member in own])
        named[f"{name} ({len(named) + 1})" if name in named else name] = own
    return named


def _common_name(names: list[str]) -> str:
    return re.sub(r"[-_. ]+((s|seed)[-_]?)?$", "", commonprefix(names)) or names[0]


def _group(name: str, members: list[Member], judged: Resampled) -> Group:
    results = [member.evaluation for member in members]
    grounded = [result.grounding for result in results if result.grounding]
    seconds = [member.history[-1]["seconds"] for member in members if member.history]
    return Group(
        name=name,
        runs=[member.name for member in members],
        seeds=[result.conditions["seed"] for result in results],
        encoder=results[0].conditions["encoder"],
        mode=results[0].conditions["mode"],
        metrics=intervals([member.statistics for member in members]),
        spread={
            key: statistics.stdev(one.scores[key] for one in results) for key in METRICS if len(results) > 1
        },
        attention={
            key: statistics.mean(one.attention[key] for one in results) for key in results[0].attention
        },
        seconds=statistics.mean(seconds) if seconds else None,
        histories=[member.history for member in members],
        intervals=judged.intervals(),
        controls=control_tests(judged),
        categories={
            category: {key: statistics.mean(one.categories[category][key] for one in grounded) for key in own}
            for category, own in (grounded[0].categories if grounded else {}).items()
        },
        seen=max(result.conditions.get("seen_in_training", 0) for result in results),
    )

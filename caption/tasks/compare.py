"""`caption compare`."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch

from caption.config.settings import SearchSettings
from caption.data.dataset import Dataset
from caption.errors import CaptionError
from caption.inference.saved import BEST, find_model, load
from caption.render.document import html_path
from caption.render.records import METRICS, Difference, Entry, GalleryItem, Group, Report
from caption.render.report import save_report
from caption.scoring.bootstrap import intervals, paired_test
from caption.scoring.metrics import ImageStatistics, image_statistics
from caption.tasks.evaluate import Evaluation, evaluate
from caption.tasks.inputs import Data, open_data
from caption.training.run import History, Run

log = logging.getLogger(__name__)
GALLERY = 1000  # images at most; the scores cover the whole split
NO_EFFECT = ("monitor", "checkpoint_minutes")  # settings that leave a model as it is


@dataclass(frozen=True)
class Member:
    """One model's results, without the model."""

    name: str
    settings: dict[str, Any]
    words: tuple[str, ...]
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
    device: str | torch.device = "auto",
    **options: Any,
) -> Report:
    """Evaluate the models on one split, and write the report with its tables. `options` are `evaluate`'s."""
    html_path(out)
    if not models:
        raise CaptionError("Give at least one model to compare.")
    for model in models:
        find_model(model)
    dataset = open_data(data, images)
    members = [_member(model, dataset, device, options) for model in models]
    if len({member.evaluation.conditions["tokeniser"] for member in members}) > 1:
        raise CaptionError("These models use different tokenisers, so their scores cannot be compared.")
    groups = _grouped(members)
    samples = {name: [member.statistics for member in own] for name, own in groups.items()}
    firsts = [own[0] for own in groups.values()]
    first = firsts[0].evaluation
    beams = sorted({member.evaluation.conditions["beam"] for member in members})
    report = Report(
        title=" / ".join(groups) if len(groups) < 4 else f"{len(groups)} captioners compared",
        conditions=f"{dataset.source.name}, {first.conditions['split']} split, {len(first.examples):,} images, "
        f"beam {' and '.join(map(str, beams))}",
        groups=[_group(name, own) for name, own in groups.items()],
        differences=[
            Difference(a, b, paired_test(samples[a], samples[b])) for a, b in combinations(groups, 2)
        ],
        settings={
            name: [member.settings[name] for member in firsts]
            for name, value in firsts[0].settings.items()
            if any(member.settings[name] != value for member in firsts)
        },
        gallery=[
            GalleryItem(example.name, example.captions, [member.entries[index] for member in firsts])
            for index, example in enumerate(first.examples[:GALLERY])
        ],
    )
    save_report(report, out)
    return report


def _member(
    name: str | Path, dataset: Dataset, device: str | torch.device, options: dict[str, Any]
) -> Member:
    log.info(f"Evaluating {name}")
    model, file = load(name, device), find_model(name)
    result = evaluate(model, dataset, device=device, meteor=False, **options)
    references = [example.captions for example in result.examples]
    per_image = image_statistics(result.texts, references, model.vocabulary.tokeniser)
    entries = []
    for example, found, cider in zip(result.examples[:GALLERY], result.found, per_image.cider, strict=False):
        view = model.encoder.transform.view_of(example.path)
        entries.append(
            Entry(model.description(example.path, view, found, result.conditions["mode"]), float(cider))
        )
    settings = asdict(model.settings) | {key: result.conditions[key] for key in SearchSettings.names()}
    in_run = file.name == BEST
    return Member(
        file.resolve().parent.name if in_run else file.stem,
        {key: value for key, value in settings.items() if key not in ("seed", *NO_EFFECT)},
        model.vocabulary.words,
        result,
        per_image,
        Run(file.parent).history() if in_run else [],
        entries,
    )


def _grouped(members: list[Member]) -> dict[str, list[Member]]:
    """Runs with the same settings and vocabulary, and different seeds, make a group."""
    groups: list[list[Member]] = []
    for member in members:
        for own in groups:
            seeds = [other.evaluation.conditions["seed"] for other in own]
            alike = (own[0].settings, own[0].words) == (member.settings, member.words)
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
    return commonprefix(names).rstrip("-_. ") or names[0]


def _group(name: str, members: list[Member]) -> Group:
    results = [member.evaluation for member in members]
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
    )

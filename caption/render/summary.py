"""A report's numbers, put into words and into the rows of its tables."""

import math
from collections.abc import Mapping, Sequence

from caption.render.contents import METRICS, SIGNIFICANCE, UNTESTED, Difference, Report, SeedGroup

Table = tuple[list[str], list[list[object]]]

_ATTENTION = {
    "words": "Words judged",
    "mass": "Mass in region",
    "blind_mass": "Word-blind mass",
    "uniform_mass": "Uniform mass",
    "centre_mass": "Centre mass",
    "peak": "Peak in region",
    "blind_peak": "Word-blind peak",
    "uniform_peak": "Uniform peak",
    "centre_peak": "Centre peak",
    "entropy": "Entropy",
    "movement": "Movement",
}


_NAMED_THINGS = {
    "things_peak": "Things: prior's peak",
    "things_blind_peak": "Things: word-blind prior",
    "things_posterior_peak": "Things: posterior's peak",
    "things_posterior_blind_peak": "Things: word-blind posterior",
    "chair_s": "CHAIR-s",
}


# What a verdict speaks of, and whether more is better.
_HEADLINE = {
    "things_peak": ("the prior's pointing", 1),
    "things_posterior_peak": ("the posterior's pointing", 1),
    "chair_s": ("CHAIR-s", -1),
}
LEADING = ("bleu4", "cider")  # on the page, where a phone shows only the first columns


def page_labels(groups: Sequence[SeedGroup]) -> dict[str, str]:
    labels = metric_labels(groups)
    return {key: labels[key] for key in LEADING if key in labels} | labels


def metric_labels(groups: Sequence[SeedGroup]) -> dict[str, str]:
    """The metrics that any group has, the usual ones first."""
    present = {key: key for group in groups for key in group.metrics}
    labels = {key: label for key, label in METRICS.items() if key in present}
    return labels | {key: UNTESTED.get(key, key) for key in present if key not in labels}


def number(value: float | None, pattern: str = ".1f") -> str:
    return "–" if value is None or not math.isfinite(value) else format(value, "z" + pattern)


def signed(value: float) -> str:
    """A difference with its sign, with a second decimal where one would show it as zero."""
    return f"{value:+z.{2 if 0 < abs(value) < 0.05 else 1}f}" if math.isfinite(value) else "–"


def p_value(p: float) -> str:
    if p < 0.001:
        return "p < 0.001"
    return f"p < {SIGNIFICANCE}" if p < SIGNIFICANCE <= round(p, 3) else f"p = {number(p, '.3f')}"


def duration(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return "–"
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def winner(difference: Difference, metric: str) -> str | None:
    """The group that is significantly ahead on `metric`, if either is."""
    value, _, _, p = difference.metrics[metric]
    if not (p < SIGNIFICANCE and abs(value) > 0):
        return None
    return difference.a if value > 0 else difference.b


def verdict(difference: Difference) -> str:
    """Which of a pair's differences are significant, and what the tests leave out."""
    ahead: dict[str | None, list[str]] = {difference.a: [], difference.b: [], None: []}
    for metric in difference.metrics:
        ahead[winner(difference, metric)].append(METRICS.get(metric, metric))
    level = ahead.pop(None)
    sentences = [
        f"{name} is significantly ahead of {other} on {_listed(ahead[name], 'and')}."
        for name, other in ((difference.a, difference.b), (difference.b, difference.a))
        if ahead[name]
    ]
    if not sentences:
        sentences = [f"No significant difference between {difference.a} and {difference.b} on any metric."]
    elif level:
        sentences.append(f"No significant difference on {_listed(level, 'or')}.")
    broken = [collapse(name, text) for name, text in difference.collapsed.items()]
    return " ".join([*broken, *sentences, *_attention_verdict(difference), *_caveat(difference)])


def collapse(name: str, text: str) -> str:
    return f"{name} has collapsed: it gives nearly every image the caption {text!r}."


def _attention_verdict(difference: Difference) -> list[str]:
    sentences, level = [], []
    for name, (label, better) in _HEADLINE.items():
        if name in difference.attention:
            value, _, _, p = difference.attention[name]
            if p < SIGNIFICANCE:
                leader = difference.a if value * better > 0 else difference.b
                sentences.append(
                    f"{leader} is significantly better in {label}, by {100 * abs(value):.1f} points."
                )
            else:
                level.append(label)
    return sentences + [f"No significant difference in {_listed(level, 'or')}."] * bool(level)


def _caveat(difference: Difference) -> list[str]:
    alone = [
        name
        for name, runs in zip((difference.a, difference.b), difference.runs or (), strict=False)
        if runs == 1
    ]
    if len(alone) == 2:
        return [
            "With one seed each, this covers the choice of images but not luck in training: other seeds may differ."
        ]
    return [f"{name} has one seed, and is taken to vary by seed as much as the other." for name in alone]


def attention_columns(groups: Sequence[SeedGroup]) -> dict[str, str]:
    measured = {key for group in groups for key in _ATTENTION if attention_cell(group.attention, key) != "–"}
    if "mass" not in measured:
        measured.discard("words")
    return {key: label for key, label in _ATTENTION.items() if key in measured}


def attention_cell(attention: Mapping[str, float] | None, key: str) -> str:
    pattern = {"words": ",.0f", "entropy": ".2f", "movement": ".2f"}.get(key, ".1%")
    return number((attention or {}).get(key), pattern)


def reading_table(report: Report) -> Table:
    """The table for a paper: each score with its interval, and its spread where there are several seeds."""
    labels = metric_labels(report.groups)
    attention = {k: v for k, v in attention_columns(report.groups).items() if k.endswith(("mass", "peak"))}
    attention |= {
        k: v for k, v in _NAMED_THINGS.items() if any(k in group.intervals for group in report.groups)
    }
    header = [
        "Model",
        "Encoder",
        "Decoding",
        "Runs",
        *(label + " (95% CI)" * (key not in UNTESTED) for key, label in labels.items()),
    ]
    rows: list[list[object]] = []
    for group in report.groups:
        scores = [_score(group, metric) for metric in labels]
        measures = [attention_cell(group.attention, key) for key in attention]
        cells = [*scores, *measures, duration(group.seconds)]
        rows.append([*_identity(group), *(None if cell == "–" else cell for cell in cells)])
    return [*header, *attention.values(), "Training"], rows


def data_table(report: Report) -> Table:
    """The table for a program: a number a cell, unrounded."""
    metrics, attention = (
        metric_labels(report.groups),
        [key for key in attention_columns(report.groups) if "blind" not in key],
    )
    more = list(
        dict.fromkeys(key for group in report.groups for key in group.intervals if key not in attention)
    )
    header = ["model", "encoder", "mode", "runs"]
    header += [metric + part for metric in metrics for part in ("", "_low", "_high", "_spread")]
    rows = []
    for group in report.groups:
        row = _identity(group)
        for metric in metrics:
            row += [*group.metrics.get(metric, (None,) * 3), spread(group, metric)]
        row += [*((group.attention or {}).get(key) for key in attention), group.seconds]
        rows.append([*row, *((group.attention or {}).get(key) for key in more)])
    return [
        *header,
        *(f"attention_{key}" for key in attention),
        "training_seconds",
        *(f"attention_{key}" for key in more),
    ], rows


def spread(group: SeedGroup, metric: str) -> float | None:
    return group.spread.get(metric) if len(group.runs) > 1 else None


def _identity(group: SeedGroup) -> list[object]:
    return [group.name, group.encoder, group.mode, len(group.runs)]


def _score(group: SeedGroup, metric: str) -> str:
    if metric not in group.metrics:
        return "–"
    value, low, high = (number(part) for part in group.metrics[metric])
    across = spread(group, metric)
    return f"{value}{'' if across is None else f' ± {number(across)}'}" + f" ({low} to {high})" * (low != "–")


def _listed(names: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))

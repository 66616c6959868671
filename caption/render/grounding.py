"""The measures of attention beside their controls, for the report and the terminal.

Priors and posteriors get separate tables: a posterior has seen its word, so the two do not compete.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from caption.render.contents import Report, SeedGroup
from caption.render.summary import p_value
from caption.scoring.grounding import CONTROLS, HALLUCINATION, KINDS

Cell = Sequence[str]  # a figure, and the small print under it
SCOPES = {"things_": "things", "people_": "people"}
MEASURES = {"peak": "pointing", "mass": "mass", "deletion": "deletion"}
CHAIR = dict(zip(HALLUCINATION, ("CHAIR-s", "CHAIR-i"), strict=True))
HINTS = {
    "prior": "What a model weighed before it chose the word. Pointing is how often the heaviest cell lies on what "
    "the word names, and mass is the share of the map there; their control is the word-blind map. Deletion is the "
    "fall in the word's log-probability when the heaviest tenth of the image is blanked; its control blanks a random "
    "tenth. Things are all that is named but people. Intervals are 95%, over images.",
    "posterior": "Where the word came from, given the word. These do not compare with the priors above.",
}


@dataclass(frozen=True)
class MeasureTable:
    title: str
    header: list[str]
    rows: list[tuple[str, list[Cell]]]
    hint: str = ""
    folded: bool = False


def _figure(name: str, value: float, sign: str = "") -> str:
    return format(value, f"{sign}z.2f" if name.endswith("deletion") else f"{sign}z.1%")


def _cell(name: str, figures: Sequence[float] | None) -> Cell:
    """From (value, low, high), or (difference, low, high, p)."""
    if figures is None:
        return ["–"]
    value, low, high = (_figure(name, one, "+" * (len(figures) > 3)) for one in figures[:3])
    return [value, f"{low} to {high}", *map(p_value, figures[3:])]


def text_lines(
    figures: Mapping[str, float],
    intervals: Mapping[str, Sequence[float]],
    controls: Mapping[str, Sequence[float]],
) -> Iterator[str]:
    for kind, prefix in KINDS.items():
        for number, ((scope, words), (measure, label)) in enumerate(
            pair
            for pair in product(SCOPES.items(), MEASURES.items())
            if pair[0][0] + prefix + pair[1][0] in controls
        ):
            name = scope + prefix + measure
            if not number:
                yield ""
                yield f"{kind:18}{'':>7}{'95% interval':>18}{'control':>9}   gain over it"
            (value, span), (gain, gain_span, p) = _cell(name, intervals[name]), _cell(name, controls[name])
            control = _figure(name, figures[CONTROLS[name]])
            yield f"{f'{words}: {label}':18}{value:>7}{span:>18}{control:>9}   {gain} ({gain_span}, {p})"
    chair = [
        "{:18}{:>7}{:>18}".format(CHAIR[name], *_cell(name, intervals[name]))
        for name in CHAIR
        if name in intervals
    ]
    yield from [""] * bool(chair) + chair


def report_tables(report: Report) -> Iterator[MeasureTable]:
    for kind, prefix in KINDS.items():
        groups = [group for group in report.groups if f"{prefix}peak" in group.controls]
        if groups:
            yield _against_controls(kind, prefix, groups)
            yield _by_category(kind, prefix, groups)
    if rows := [
        (group.name, [_cell(name, group.intervals.get(name)) for name in CHAIR])
        for group in report.groups
        if "chair_s" in group.intervals
    ]:
        hint = (
            "The share of a model's own captions (s), and of the objects in them (i), that name what is in "
        )
        hint += "neither the boxes nor the references. Lower is better."
        yield MeasureTable("Objects that are not there", ["Model", *CHAIR.values()], rows, hint)
    labels = {
        f"things_{prefix}{key}": f"{kind.capitalize()}: {label}"
        for (kind, prefix), (key, label) in product(KINDS.items(), MEASURES.items())
    } | CHAIR
    if names := [name for name in labels if any(name in pair.attention for pair in report.differences)]:
        rows = [
            (f"{pair.a} minus {pair.b}", [_cell(name, pair.attention.get(name)) for name in names])
            for pair in report.differences
        ]
        yield MeasureTable(
            "Differences in attention",
            ["Pair", *map(labels.__getitem__, names)],
            rows,
            "On things. These are tested as the scores are, and corrected for all the tests of attention.",
        )


def _against_controls(kind: str, prefix: str, groups: list[SeedGroup]) -> MeasureTable:
    measures = [key for key in MEASURES if any(prefix + key in group.controls for group in groups)]
    rows = []
    for (scope, words), group in product(SCOPES.items(), groups):
        if f"{scope}{prefix}peak" in group.controls:
            cells: list[Cell] = []
            for name in (scope + prefix + measure for measure in measures):
                cells += [_cell(name, group.intervals.get(one)) for one in (name, CONTROLS[name])]
                cells.append(_cell(name, group.controls.get(name)))
            rows.append((f"{group.name}, on {words}", cells))
    header = [label for key in measures for label in (MEASURES[key].capitalize(), "Control", "Gain")]
    return MeasureTable(f"Does the {kind} follow the word?", ["Model", *header], rows, HINTS[kind])


def _by_category(kind: str, prefix: str, groups: list[SeedGroup]) -> MeasureTable:
    rows: list[tuple[str, list[Cell]]] = []
    for category, first in sorted(groups[0].categories.items(), key=lambda pair: -pair[1]["words"]):
        own = [group.categories[category] for group in groups]
        cells = [
            [f"{one[f'{prefix}peak']:.0%}", f"word-blind {one[f'{prefix}blind_peak']:.0%}"] for one in own
        ]
        rows.append((category, [[f"{first['words']:,.0f}"], *cells]))
    header = ["Category", "Words", *(group.name for group in groups)]
    return MeasureTable(f"The {kind}'s pointing, by category", header, rows, folded=True)

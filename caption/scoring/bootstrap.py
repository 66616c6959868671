"""95% intervals and paired tests, by drawing the scored images again with replacement, and across seeds.

A group is one or more runs on the same images, in the same order, that differ only in their seed. Its score
is the mean of theirs.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from caption.errors import CaptionError
from caption.scoring.metrics import ImageStatistics

METRICS = ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "cider")
SAMPLES = 2_000
_BLOCK = 1 << 21  # draws held at once
_TIE = 1e-9  # points; a smaller difference is rounding

Group = Sequence[ImageStatistics]
Tests = dict[str, tuple[float, float, float, float]]  # by measure: difference, low, high, p


def intervals(group: Group, samples: int = SAMPLES, seed: int = 0) -> dict[str, tuple[float, float, float]]:
    """Each metric's (value, low, high)."""
    (scores,) = _resampled([group], samples, seed)
    return {name: interval(row) for name, row in zip(METRICS, scores.mean(0), strict=True)}


def paired_test(
    group_a: Group, group_b: Group, samples: int = SAMPLES, seed: int = 0
) -> dict[str, tuple[float, float, float, float]]:
    """Each metric's (difference, low, high, p) for A minus B, with a two-sided p. Both get the same draws."""
    a, b = _resampled([group_a, group_b], samples, seed)
    tests = {name: contrast(a[:, row], b[:, row], len(group_a[0])) for row, name in enumerate(METRICS)}
    return tests if len(group_a[0]) > 1 else {name: (*test[:3], 1.0) for name, test in tests.items()}


def contrast(
    a: np.ndarray, b: np.ndarray | None = None, images: int = 0
) -> tuple[float, float, float, float]:
    """(difference, low, high, p) of the mean of the runs `a` less that of `b`, or less zero.

    Each is [runs, 1 + samples]. With one run a side, the samples of images are all there is to go by. With more,
    this is Welch's t-test over seeds, with the variance that images add to all runs alike put on top. A side of
    one run is taken to vary by seed as the other does.
    """
    sides = [a] if b is None else [a, b]
    defined = ~np.isnan(np.concatenate(sides)).any(0)  # a sample may hold no word of some kind
    sides = [side[:, defined] for side in sides]
    row = sides[0].mean(0) - (0 if b is None else sides[1].mean(0))
    row = np.where(np.abs(row) < _TIE, 0.0, row)
    several = [side for side in sides if len(side) > 1]
    if not several or not row.any():
        return *interval(row), p_value(row, images)
    like = [(side if len(side) > 1 else several[0], len(side)) for side in sides]
    seeds = [side[:, 0].var(ddof=1) / runs for side, runs in like]
    # Runs differ image by image, and that part of the images' variance is in the seeds' already.
    shared = sum((side - side.mean(0))[:, 1:].var(1).sum() / (len(side) - 1) / runs for side, runs in like)
    common = row[1:].var()
    variance = max(common, sum(seeds) + max(0.0, common - shared), _TIE**2)
    uncertain = sum(part**2 / (len(side) - 1) for part, (side, _) in zip(seeds, like, strict=True))
    freedom = min(variance**2 / max(uncertain, 1e-300), sum(len(side) - 1 for side in sides))
    value, reach = float(row[0]), float(special.stdtrit(freedom, 0.975) * variance**0.5)
    p = _tails(abs(value), variance, freedom)
    # Few seeds give heavy tails to their own part only. To reach a difference by chance, the seeds must reach some
    # share of it or the images the rest, which bounds p far more tightly where the difference is plain.
    shares = abs(value) * np.linspace(0, 1, 21)
    least = min(len(side) - 1 for side in several)
    bound = _tails(shares, sum(seeds), least) + _tails(abs(value) - shares, common, max(1, images - 1))
    return value, value - reach, value + reach, float(min(p, bound.min()))


def _tails(distance: np.ndarray | float, variance: float, freedom: float) -> np.ndarray:
    """The chance that Student's t, with this variance as its scale, lies further from zero."""
    return 2 * special.stdtr(freedom, -distance / max(variance, _TIE**2) ** 0.5)


def corrected(tests: Sequence[Tests], primary: str) -> list[Tests]:
    """The tests of several pairs, with Holm's correction over them all. `primary` gets half of the level."""
    others = max(1, sum(name != primary for own in tests for name in own))
    weights = {
        (pair, name): others / len(tests) if name == primary else 1.0
        for pair, own in enumerate(tests)
        for name in own
    }
    result, left, worst = [dict(own) for own in tests], sum(weights.values()), 0.0
    for pair, name in sorted(weights, key=lambda key: tests[key[0]][key[1]][3] / weights[key]):
        *figures, p = tests[pair][name]
        worst = max(worst, min(1.0, p * max(1.0, left / weights[pair, name])))
        result[pair][name], left = (*figures, worst), left - weights[pair, name]  # type: ignore[assignment]
    return result


def p_value(row: np.ndarray, images: int = 0) -> float:
    """Two-sided, from a difference as it is and then on each sample of so many `images`.

    Counting cannot go below one sample. Where no sample reaches zero, a t distribution with their spread goes on.
    """
    tail = min(int((row[1:] <= 0).sum()), int((row[1:] >= 0).sum()))
    counted = min(1.0, 2 * (tail + 1) / len(row))
    return (
        counted if tail or images < 2 else min(counted, float(_tails(abs(row[0]), row[1:].var(), images - 1)))
    )


def draws(images: int, samples: int, seed: int) -> Iterator[np.ndarray]:
    """Blocks [rows, images] of how often each image is drawn: once each, and then in each sample."""
    generator = np.random.default_rng(seed)
    yield np.ones((1, images))
    step = max(1, _BLOCK // images)
    for start in range(0, samples, step):
        rows = min(step, samples - start)
        drawn = generator.integers(images, size=(rows, images)) + images * np.arange(rows)[:, None]
        yield np.bincount(drawn.ravel(), minlength=rows * images).reshape(rows, images).astype(float)


def interval(row: np.ndarray) -> tuple[float, float, float]:
    low, high = np.percentile(row[1:], [2.5, 97.5])
    return float(row[0]), float(low), float(high)


def _resampled(groups: list[Group], samples: int, seed: int) -> list[np.ndarray]:
    """For each group [runs, metrics, 1 + samples]: the score on the images as they are, then on each sample."""
    if not all(groups):
        raise CaptionError("A group has no runs. Give each group the statistics of at least one.")
    if samples < 1:
        raise CaptionError(f"The bootstrap needs at least 1 sample, not {samples}.")
    sizes = sorted({len(run) for group in groups for run in group})
    if len(sizes) > 1:
        raise CaptionError(
            f"The runs were scored on {' and '.join(map(str, sizes))} images. Score all on the same images."
        )
    blocks = [[_scores(group, counts) for group in groups] for counts in draws(sizes[0], samples, seed)]
    return [np.concatenate(own, axis=2) for own in zip(*blocks, strict=True)]


def _scores(group: Group, counts: np.ndarray) -> np.ndarray:
    runs = [run.weighted(counts) for run in group]
    return np.array([[run[name] for name in METRICS] for run in runs])

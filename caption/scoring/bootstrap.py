"""95% intervals and paired tests, by drawing the scored images again with replacement.

A group is one or more runs on the same images, in the same order, that differ only in their seed. Its score
is the mean of theirs.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from caption.errors import CaptionError
from caption.scoring.metrics import ImageStatistics

METRICS = ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "cider")
SAMPLES = 2_000
_BLOCK = 1 << 21  # draws held at once
_TIE = 1e-9  # points; a smaller difference is rounding

Group = Sequence[ImageStatistics]


def intervals(group: Group, samples: int = SAMPLES, seed: int = 0) -> dict[str, tuple[float, float, float]]:
    """Each metric's (value, low, high)."""
    (scores,) = _resampled([group], samples, seed)
    return {name: interval(row) for name, row in zip(METRICS, scores, strict=True)}


def paired_test(
    group_a: Group, group_b: Group, samples: int = SAMPLES, seed: int = 0
) -> dict[str, tuple[float, float, float, float]]:
    """Each metric's (difference, low, high, p) for A minus B, with a two-sided p. Both get the same draws."""
    a, b = _resampled([group_a, group_b], samples, seed)
    differences = np.where(np.abs(a - b) < _TIE, 0.0, a - b)
    result = {}
    for name, row in zip(METRICS, differences, strict=True):
        result[name] = (*interval(row), p_value(row) if len(group_a[0]) > 1 else 1.0)
    return result


def p_value(row: np.ndarray) -> float:
    """Two-sided, from a difference as it is and then on each sample."""
    tail = min(int((row[1:] <= 0).sum()), int((row[1:] >= 0).sum()))
    return min(1.0, 2 * (tail + 1) / len(row))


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


def _resampled(groups: list[Group], samples: int, seed: int) -> np.ndarray:
    """[groups, metrics, 1 + samples]: the score on the images as they are, then on each sample."""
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
    return np.concatenate(blocks, axis=2)


def _scores(group: Group, counts: np.ndarray) -> np.ndarray:
    runs = [run.weighted(counts) for run in group]
    return np.mean([[run[name] for name in METRICS] for run in runs], axis=0)

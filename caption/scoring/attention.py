"""Whether attention looks at what it names (Liu et al., 2017), and how much it spreads and moves.

T words, on a grid of R rows and C columns, over an image of H by W pixels.
"""

import math
from collections.abc import Iterable

import numpy as np

from caption.base.maps import WHOLE, Box
from caption.errors import CaptionError

CENTRE_SIGMA = 0.25  # of the centre baseline's Gaussian, as a fraction of the view's width and height
_MEASURES = ("mass", "peak", "uniform_mass", "uniform_peak", "centre_mass", "centre_peak")


class Correctness:
    """Means over words of the attention inside the named region, beside two maps that ignore the word."""

    def __init__(self) -> None:
        self._words = 0
        self._totals = np.zeros(len(_MEASURES))

    def add(self, weights: np.ndarray, mask: np.ndarray, view: Box = WHOLE) -> None:
        """One word: its `weights` [R, C] over `view`, and its region `mask` [H, W] over the whole image."""
        weights, mask = _normalised(weights, 2), np.asarray(mask, bool)
        left, top, right, bottom = view
        if mask.ndim != 2 or mask.size == 0:
            raise CaptionError(f"A region's mask has the shape {mask.shape}. Give [height, width].")
        if not (left < right and top < bottom):
            raise CaptionError(f"The view {view} is empty. Give left, top, right and bottom, as fractions.")
        row_shares, row_centres = _cells(top, bottom, weights.shape[0], mask.shape[0])
        column_shares, column_centres = _cells(left, right, weights.shape[1], mask.shape[1])
        region = mask.astype(float)
        covered = row_shares @ region @ column_shares.T
        centre_inside = row_centres @ region @ column_centres.T
        centred = np.outer(_gaussian(weights.shape[0]), _gaussian(weights.shape[1]))
        measures = []
        for grid in (weights, np.full(weights.shape, 1 / weights.size), centred):
            measures += [(grid * covered).sum(), centre_inside[grid >= grid.max() * (1 - 1e-9)].mean()]
        self._totals += measures
        self._words += 1

    def result(self) -> dict[str, float]:
        """The number of words, and each measure from 0 to 1 (NaN when there are no words)."""
        means = (self._totals / self._words).tolist() if self._words else [math.nan] * len(_MEASURES)
        return {"words": self._words, **dict(zip(_MEASURES, means, strict=True))}


def map_statistics(maps: Iterable[np.ndarray]) -> dict[str, float]:
    """From captions' [T, R, C] maps: the mean entropy of a word's map, in nats, and the mean total variation
    between successive words' maps. Either is 0 when there is nothing to average."""
    entropy = movement = 0.0
    words = steps = 0
    for caption in maps:
        if len(caption):
            weights = _normalised(caption, 3)
            entropy -= float((weights * np.log(np.where(weights > 0, weights, 1))).sum())
            movement += float(np.abs(np.diff(weights, axis=0)).sum()) / 2
            words += len(weights)
            steps += len(weights) - 1
    return {"entropy": entropy / max(words, 1), "movement": movement / max(steps, 1)}


def _normalised(weights: np.ndarray, dimensions: int) -> np.ndarray:
    """Each map scaled to sum to one. A map of zeros prefers no cell, and so counts as uniform."""
    weights = np.asarray(weights, float)
    if weights.ndim != dimensions or weights.size == 0:
        expected = "[rows, columns]" if dimensions == 2 else "[words, rows, columns]"
        raise CaptionError(f"Attention weights have the shape {weights.shape}. Give {expected}.")
    if not np.isfinite(weights).all() or weights.min() < 0:
        raise CaptionError(
            "Attention weights are negative or not finite. Check that training did not diverge."
        )
    weights = np.where(weights.any(axis=(-2, -1), keepdims=True), weights, 1.0)
    return weights / weights.sum(axis=(-2, -1), keepdims=True)


def _cells(start: float, stop: float, cells: int, pixels: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis, [cells, pixels] twice: a cell's share in each pixel, and the pixel at its centre."""
    edges = np.linspace(start * pixels, stop * pixels, cells + 1)[:, None]
    low, high, pixel = edges[:-1], edges[1:], np.arange(pixels)
    overlap = np.maximum(np.minimum(high, pixel + 1) - np.maximum(low, pixel), 0)
    return overlap / (high - low), np.floor((low + high) / 2 + 1e-9) == pixel


def _gaussian(cells: int) -> np.ndarray:
    weights = np.exp(-0.5 * (((np.arange(cells) + 0.5) / cells - 0.5) / CENTRE_SIGMA) ** 2)
    return weights / weights.sum()

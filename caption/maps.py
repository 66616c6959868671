"""A caption with its attention, as plain arrays. T words, on a grid of R rows and C columns."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

Box = tuple[float, float, float, float]  # left, top, right, bottom, as fractions of a width and a height
WHOLE: Box = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True, eq=False)
class Maps:
    image: Path | Image.Image
    text: str
    words: list[str]  # without the end token
    attention: np.ndarray  # [T, R, C] the weights; local-p's sum to less than one
    used: np.ndarray  # [T, R, C] what was read: the weights, or one cell when attention is hard
    view: Box = WHOLE  # the part of the upright photograph that the grid covers
    mode: str = "expectation"  # how attention was decoded: "expectation", "argmax" or "sample"
    boxes: np.ndarray | None = None  # [T, scales, 4] a glimpse's patches, smallest first, in the view
    cut_off: bool = False  # the length limit came before the end token

    @property
    def hard(self) -> bool:
        """Whether each word read a single cell."""
        return self.mode != "expectation" and self.boxes is None

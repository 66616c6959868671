"""A caption that was found or followed, with where its T words looked among L locations."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from caption.base.maps import Layout
from caption.model.annotations import Annotations
from caption.model.records import Glimpse


@dataclass(frozen=True)
class Hypothesis:
    ids: list[int]  # without the end token
    log_prob: float  # with the end token's, unless cut off
    score: float  # what it is ranked by
    cut_off: bool
    weights: np.ndarray  # [T, L]
    used: np.ndarray  # [T, L]
    boxes: np.ndarray  # [T, scales, 4]; no scales unless a glimpse sensor read it
    layout: Layout
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # each [T, ...]
    posterior: np.ndarray | None = None  # [T, L]
    word_log_probs: np.ndarray | None = None  # [T], where the caption was followed


class Trail:
    """The glimpses of many steps, on the host, from which captions pick their own."""

    def __init__(self, seen: Glimpse, annotations: Annotations, posterior: Tensor | None = None) -> None:
        self.weights = _array(seen.weights)
        self.used = self.weights if seen.chosen is None else _array(seen.chosen)
        self.boxes = (
            np.zeros((len(self.used), 0, 4), np.float32) if seen.boxes is None else _array(seen.boxes)
        )
        self.extras = {name: _array(values) for name, values in seen.extras.items()}
        self.posterior = None if posterior is None else _array(posterior)
        boxes = _array(annotations.boxes)
        real = np.ones(boxes.shape[:2], bool) if annotations.mask is None else annotations.mask.cpu().numpy()
        self.real, self.layouts = (
            real,
            [
                Layout(own[kept], annotations.grid if kept.all() else None)
                for own, kept in zip(boxes, real, strict=True)
            ],
        )

    def of(self, image: int, path: np.ndarray) -> dict[str, Any]:
        """The fields of a Hypothesis whose words took these rows, without the padding."""
        real = slice(None) if self.layouts[image].grid else self.real[image]
        return {
            "weights": self.weights[path][:, real],
            "used": self.used[path][:, real],
            "boxes": self.boxes[path],
            "layout": self.layouts[image],
            "extras": {name: values[path] for name, values in self.extras.items()},
            "posterior": None if self.posterior is None else self.posterior[path][:, real],
        }


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()

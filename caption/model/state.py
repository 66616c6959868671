"""What passes between the steps of a decoder. B images, L locations, D channels, N rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, dataclass_transform

import torch
from torch import Tensor

from caption.errors import CaptionError
from caption.model.annotations import Annotations, Rows

Measures = dict[str, tuple[Tensor, Tensor]]  # each a sum and a count


@dataclass(frozen=True)
class Memory:
    """What is worked out once for each image. All its rows share it."""

    annotations: Annotations
    values: Tensor  # [B, L, D], as the decoder reads them
    keys: Tensor  # [B, ...], as the score wants them
    extras: dict[str, Any] = field(default_factory=dict)  # whatever else the decoder keeps
    mode: str = "argmax"  # how attention that chooses does so
    sampled: Tensor | None = None  # [B]; where false, the image is read by expectation whatever the mode

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns, for the parts that cannot do without."""
        if self.annotations.grid is None:
            raise CaptionError(
                "This attention moves over a grid, and these annotations are regions. "
                "Use --window global, with --readout soft or hard."
            )
        return self.annotations.grid


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True, kw_only=True)
class State:
    """A subclass lists its tensors, each with a row first, as a dataclass lists its fields."""

    rows: Rows
    time: int = 0  # steps taken

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    def take(self, parents: Tensor | slice, rows: Rows) -> Self:
        """The state of `rows`, each continuing from its parent. Search asks nothing else of a state."""
        taken: Any = {name: one[parents] for name, one in vars(self).items() if isinstance(one, Tensor)}
        return replace(self, rows=rows, **taken)

    def next(self, **changes: Any) -> Self:
        """The state one step later."""
        return replace(self, time=self.time + 1, **changes)


@dataclass(frozen=True)
class Words:
    """Input words, with the part of the LSTM's gates that does not depend on the state."""

    ids: Tensor  # [N]
    embedding: Tensor  # [N, E]
    gates: Tensor  # [N, 4H]
    mean: Tensor  # [N, E], the mean annotation's share of the output; [N, 0] where it has none


@dataclass(frozen=True)
class Glimpse:
    """Where one step looked."""

    weights: Tensor  # [N, L]
    chosen: Tensor | None = None  # [N, L], what was read, if that is not the weights
    log_prob: Tensor | None = None  # [N], of a choice that was drawn
    entropy: Tensor | None = None  # [N], of the distribution that a choice comes from
    query: Tensor | None = None  # [N, H], the state that decided a choice
    boxes: Tensor | None = None  # [N, scales, 4], a glimpse sensor's patches
    extras: dict[str, Tensor] = field(default_factory=dict)  # each [N, ...]; they reach the Description

    @property
    def used(self) -> Tensor:
        return self.weights if self.chosen is None else self.chosen

    def __getitem__(self, rows: Tensor | slice) -> "Glimpse":
        return _merged([self], lambda parts: parts[0][rows])

    @staticmethod
    def join(glimpses: Sequence["Glimpse"]) -> "Glimpse":
        return _merged(glimpses, torch.cat)


def _merged(glimpses: Sequence[Glimpse], merge: Callable[[list[Tensor]], Tensor]) -> Glimpse:
    first = glimpses[0]
    names = [name for name, value in vars(first).items() if isinstance(value, Tensor)]
    tensors = {name: merge([getattr(one, name) for one in glimpses]) for name in names}
    return Glimpse(
        **tensors, extras={key: merge([one.extras[key] for one in glimpses]) for key in first.extras}
    )

"""Windows: which locations compete? N rows, L locations on a grid of R rows and C columns."""

import torch
from torch import Tensor, nn

from caption.config.options import Group
from caption.config.parts import MonotonicOptions, PredictiveOptions
from caption.config.registry import WINDOWS, Part
from caption.errors import CaptionError
from caption.model.kernels import Linear
from caption.model.records import Memory

STEADY = 0.1  # scales a layer that predicts a position; unscaled, one update throws it across the image


class Window(Part, nn.Module):
    kind = "window"
    normalised = False  # whether its weights are sure to sum to one

    def __init__(self, settings: Group) -> None:
        super().__init__()

    def forward(self, scores: Tensor, query: Tensor, time: int, memory: Memory) -> Tensor:
        """Scores [N, L] to weights [N, L]. `time` counts words from zero. Padding scores minus infinity."""
        raise NotImplementedError


class Global(Window):
    """alpha = softmax(e)"""

    Options = Group
    normalised = timeless = True

    def normalise(self, scores: Tensor) -> Tensor:
        """Over the last axis of any scores, which need not be those of a grid's cells."""
        return scores.softmax(-1)

    def forward(self, scores: Tensor, query: Tensor, time: int, memory: Memory) -> Tensor:
        return self.normalise(scores)


def need_global(settings: Group, who: str) -> None:
    if not issubclass(WINDOWS.chosen(settings), Global):
        raise CaptionError(f"{who} needs --window global, sparsemax or entmax.")


def offsets(row: Tensor | int, column: Tensor | int, memory: Memory) -> tuple[Tensor, Tensor]:
    """How far each cell lies below, and to the right of, a centre."""
    rows, columns = memory.grid
    cells = torch.arange(rows * columns, device=memory.values.device)
    return cells // columns - row, cells % columns - column


def softmax_within(scores: Tensor, down: Tensor, across: Tensor, radius: int) -> Tensor:
    outside = (down.abs() > radius) | (across.abs() > radius)
    return scores.masked_fill(outside, -torch.inf).softmax(-1)


class Monotonic(Window):
    """Luong's local-m: a square window that snakes down the grid in `scan_words` words, then stays."""

    Options = MonotonicOptions

    def __init__(self, settings: MonotonicOptions) -> None:
        super().__init__(settings)
        self.radius, self.words = settings.radius, settings.scan_words

    def forward(self, scores: Tensor, query: Tensor, time: int, memory: Memory) -> Tensor:
        rows, columns = memory.grid
        along = min(time, self.words - 1) * (rows * columns - 1) // (self.words - 1)
        row, column = divmod(along, columns)
        column = columns - 1 - column if row % 2 else column
        return softmax_within(scores, *offsets(row, column, memory), self.radius)


class Predictive(Window):
    """Luong's local-p: p = (R, C) sigmoid(V tanh(W h)), and a Gaussian round p with sigma = radius / 2.

    The product of the window's softmax and the Gaussian is not renormalised.
    """

    Options = PredictiveOptions
    timeless = True

    def __init__(self, settings: PredictiveOptions) -> None:
        super().__init__(settings)
        self.radius = settings.radius
        self.hidden = Linear(settings.hidden_size, settings.attention_size)
        self.position = Linear(settings.attention_size, 2)

    def forward(self, scores: Tensor, query: Tensor, time: int, memory: Memory) -> Tensor:
        rows, columns = memory.grid
        share = (STEADY * self.position(self.hidden(query).tanh())).sigmoid()
        down, across = offsets(rows * share[:, :1] - 0.5, columns * share[:, 1:] - 0.5, memory)
        gaussian = torch.exp(-(down**2 + across**2) / (2 * (self.radius / 2) ** 2))
        return softmax_within(scores, down, across, self.radius) * gaussian

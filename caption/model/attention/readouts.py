"""Readouts: how the annotations become one context. N rows, L locations, D channels, H the query's width."""

from typing import ClassVar

from torch import Tensor, nn

from caption.config.options import Group
from caption.config.registry import SCORES, WINDOWS, Part
from caption.model.annotations import Annotations
from caption.model.attention.windows import Window
from caption.model.kernels import current
from caption.model.records import Glimpse, Memory, State


class Readout(Part, nn.Module):
    kind = "readout"
    modes: tuple[str, ...] = ("expectation",)  # in which it can be decoded; the first is its own
    summed = False  # whether each word comes from one location, which is summed out: see marginal.py

    def __init__(self, settings: Group, width: int) -> None:
        """`width` is D."""
        super().__init__()

    @property
    def stochastic(self) -> bool:
        return len(self.modes) > 1

    @property
    def all_at_once(self) -> bool:
        """Whether one call can serve every word of the captions."""
        return all(part.declares("timeless") for part in self.modules() if isinstance(part, Readout | Window))

    def keys(self, values: Tensor, annotations: Annotations) -> Tensor:
        """What can be worked out once for each image, from [B, L, D]. It comes back as `memory.keys`."""
        return values

    def forward(self, query: Tensor, state: State, memory: Memory) -> tuple[Tensor, Glimpse]:
        """The context [N, D] for the query [N, H], and where it came from."""
        raise NotImplementedError


class Mean(Readout):
    """No attention: z = mean_i a_i."""

    Options = Group
    ignores = ("coverage",)
    timeless = True

    def keys(self, values: Tensor, annotations: Annotations) -> Tensor:
        return annotations.mean(values)

    def forward(self, query: Tensor, state: State, memory: Memory) -> tuple[Tensor, Glimpse]:
        level = memory.values.new_zeros(len(query), memory.values.shape[1])
        weights = memory.annotations.masked(level, state.rows).softmax(-1)
        return memory.keys.index_select(0, state.rows.image), Glimpse(weights)


class Soft(Readout):
    """The paper's deterministic attention: z = sum_i alpha_i a_i, with alpha = window(score(h, a))."""

    Options = Group
    parts: ClassVar[tuple[str, ...]] = ("score", "window")
    timeless = True

    def __init__(self, settings: Group, width: int) -> None:
        super().__init__(settings, width)
        self.score = SCORES.build(settings, width)
        self.window = WINDOWS.build(settings)

    def keys(self, values: Tensor, annotations: Annotations) -> Tensor:
        return self.score.keys(values, current())

    def scores(self, query: Tensor, state: State, memory: Memory) -> Tensor:
        """e [N, L]"""
        scores = self.score(query, memory, state.rows).to(memory.values.dtype)
        return memory.annotations.masked(scores, state.rows)

    def weigh(self, query: Tensor, state: State, memory: Memory) -> Tensor:
        """alpha [N, L]"""
        return self.window(self.scores(query, state, memory), query, state.time, memory)

    def choose(self, weights: Tensor, query: Tensor, state: State, memory: Memory) -> tuple[Tensor, Glimpse]:
        """The share of each location in the context, and the record of it."""
        return weights, Glimpse(weights)

    def forward(self, query: Tensor, state: State, memory: Memory) -> tuple[Tensor, Glimpse]:
        shares, glimpse = self.choose(self.weigh(query, state, memory), query, state, memory)
        return memory.ops.product(shares, memory.values, state.rows), glimpse

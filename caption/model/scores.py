"""Scores: how well does a location match the query?

N rows, B images, L locations, D the annotations' width, H the query's.
"""

import torch
from torch import Tensor, nn

from caption.config import Settings
from caption.model.ops import Ops
from caption.model.records import Memory
from caption.model.rows import Rows


class Score(nn.Module):
    same_width = False  # whether annotations must first be projected to the query's width

    def __init__(self, settings: Settings, width: int) -> None:
        """`width` is D."""
        super().__init__()

    def keys(self, values: Tensor, ops: Ops) -> Tensor:
        """What can be worked out once for each image, from [B, L, D]. It comes back as `memory.keys`."""
        return values

    def forward(self, query: Tensor, memory: Memory, rows: Rows) -> Tensor:
        """[N, H] to [N, L]."""
        raise NotImplementedError


class Concat(Score):
    """e_i = v . tanh(W_a a_i + W_h h): Bahdanau's additive score, and Luong's concat."""

    def __init__(self, settings: Settings, width: int) -> None:
        super().__init__(settings, width)
        size = settings.attention_size
        self.key = nn.Linear(width, size)
        self.query = nn.Linear(settings.hidden_size, size, bias=False)
        self.vector = nn.Parameter(torch.randn(size) / size**0.5)
        # Where tanh is linear, the query adds the same to every score and so cannot move attention.
        # Torch's usual small weights start there, and take epochs to leave.
        for layer in (self.key, self.query):
            nn.init.normal_(layer.weight, std=2 / layer.in_features**0.5)

    def keys(self, values: Tensor, ops: Ops) -> Tensor:
        return ops.linear(self.key, values)

    def forward(self, query: Tensor, memory: Memory, rows: Rows) -> Tensor:
        return memory.ops.additive(memory.ops.linear(self.query, query), memory.keys, self.vector, rows)


class Dot(Score):
    """e_i = h . a_i"""

    same_width = True

    def keys(self, values: Tensor, ops: Ops) -> Tensor:
        return values.mT

    def forward(self, query: Tensor, memory: Memory, rows: Rows) -> Tensor:
        return memory.ops.product(query, memory.keys, rows)


class General(Dot):
    """e_i = h . W a_i, with W held as key.weight / sqrt(H).

    Unscaled, a few updates saturate the softmax, and attention stays on whichever cells it had reached.
    """

    same_width = False

    def __init__(self, settings: Settings, width: int) -> None:
        super().__init__(settings, width)
        self.key = nn.Linear(width, settings.hidden_size, bias=False)

    def keys(self, values: Tensor, ops: Ops) -> Tensor:
        return (ops.linear(self.key, values) * self.key.out_features**-0.5).mT


SCORES: dict[str, type[Score]] = {"concat": Concat, "dot": Dot, "general": General}

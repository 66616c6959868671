"""Scores: how well does a location match the query?

N rows, B images, L locations, D the annotations' width, H the query's.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from caption.config.options import Group
from caption.config.parts import ConcatOptions, QueryOptions
from caption.config.registry import Part
from caption.model.kernels import Linear, Ops
from caption.model.records import Memory
from caption.model.rows import Rows


class Score(Part, nn.Module):
    kind = "score"
    same_width = False  # whether annotations must first be projected to the query's width

    def __init__(self, settings: Group, width: int) -> None:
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

    Options = ConcatOptions

    def __init__(self, settings: ConcatOptions, width: int) -> None:
        super().__init__(settings, width)
        size = settings.attention_size
        self.key = Linear(width, size)
        self.query = Linear(settings.hidden_size, size, bias=False)
        self.vector = nn.Parameter(torch.randn(size) / size**0.5)
        # Where tanh is linear, the query adds the same to every score and so cannot move attention.
        # Torch's usual small weights start there, and take epochs to leave.
        for layer in (self.key, self.query):
            nn.init.normal_(layer.weight, std=2 / layer.in_features**0.5)

    def keys(self, values: Tensor, ops: Ops) -> Tensor:
        return self.key(values)

    def forward(self, query: Tensor, memory: Memory, rows: Rows) -> Tensor:
        return memory.ops.additive(self.query(query), memory.keys, self.vector, rows)


class Dot(Score):
    """e_i = h . a_i"""

    Options: ClassVar[type[Group]] = Group
    same_width = True

    def keys(self, values: Tensor, ops: Ops) -> Tensor:
        return values.mT

    def forward(self, query: Tensor, memory: Memory, rows: Rows) -> Tensor:
        return memory.ops.product(query, memory.keys, rows)


class General(Dot):
    """e_i = h . W a_i, with W held as key.weight / sqrt(H).

    Unscaled, a few updates saturate the softmax, and attention stays on whichever cells it had reached.
    """

    Options = QueryOptions
    same_width = False

    def __init__(self, settings: QueryOptions, width: int) -> None:
        super().__init__(settings, width)
        self.key = Linear(width, settings.hidden_size, bias=False)

    def keys(self, values: Tensor, ops: Ops) -> Tensor:
        return (self.key(values) * self.key.out_features**-0.5).mT

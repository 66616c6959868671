"""What passes between the steps of a decoder.

B images, L locations, D channels, N rows, H the LSTM's width, E the embedding's.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from caption.model.ops import Ops
from caption.model.rows import Rows


@dataclass(frozen=True)
class Memory:
    """What is worked out once for each image. All its rows share it."""

    values: Tensor  # [B, L, D]
    keys: Tensor  # [B, ...], as the score wants them
    grid: tuple[int, int]  # rows, columns
    ops: Ops  # the plain or the tuned way to multiply
    mode: str = "argmax"  # how a stochastic readout chooses
    sampled: Tensor | None = None  # [B]; where false, the image is read by expectation whatever the mode


@dataclass(frozen=True)
class State:
    hidden: Tensor  # [N, H]
    cell: Tensor  # [N, H]
    feed: Tensor  # [N, H], Luong's last attentional vector; [N, 0] without input feeding
    rows: Rows
    time: int = 0  # steps taken

    def take(self, parents: Tensor | slice, rows: Rows) -> "State":
        """The state of `rows`, each continuing from its parent."""
        return State(self.hidden[parents], self.cell[parents], self.feed[parents], rows, self.time)


@dataclass(frozen=True)
class Words:
    """Input words, with the part of the LSTM's gates that does not depend on the state."""

    embedding: Tensor  # [N, E]
    gates: Tensor  # [N, 4H]

    def split(self, sizes: list[int]) -> list["Words"]:
        return [
            Words(*parts) for parts in zip(self.embedding.split(sizes), self.gates.split(sizes), strict=True)
        ]


@dataclass(frozen=True)
class Glimpse:
    """Where one step looked."""

    weights: Tensor  # [N, L]
    used: Tensor  # [N, L], what was read: the weights, or the chosen cell
    log_prob: Tensor  # [N], of the choice; zero where nothing was drawn
    entropy: Tensor  # [N], of the distribution that a choice is drawn from; zero without one
    query: Tensor  # [N, H], the state that decided it
    boxes: Tensor  # [N, scales, 4], a glimpse sensor's patches; no scales for other readouts

    @staticmethod
    def join(glimpses: list["Glimpse"], keep: Tensor | None = None) -> "Glimpse":
        joined = (torch.cat([getattr(one, spec.name) for one in glimpses]) for spec in fields(Glimpse))
        return Glimpse(*(tensor if keep is None else tensor[keep] for tensor in joined))

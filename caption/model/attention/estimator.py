"""What it takes to train attention that chooses. N rows, L locations, P real tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from caption.config.options import Group
from caption.config.parts import EntropyOptions
from caption.config.registry import Part
from caption.model.batches import Batch
from caption.model.records import Glimpse, Measures

TINY = 1e-20


@dataclass(frozen=True)
class Lesson:
    """One pass along the true captions."""

    batch: Batch
    seen: Glimpse  # of the P tokens
    log_probs: Tensor  # [P] of the true words, without a gradient
    gains: Callable[[], Tensor]  # [P] how much likelier each word is than under a pass with the expectation
    done: float | Tensor  # the share of the training that is behind us
    total: Callable[[Tensor], Tensor]  # sums a tensor over the processes that train together


class Estimator(Part, nn.Module):
    """The loss of the words reaches the weights by autograd. An estimator adds what the choice needs."""

    kind = "estimator"
    Options: ClassVar[type[Group]] = EntropyOptions
    modes: ClassVar[tuple[str, ...]] = ("argmax", "sample", "expectation")  # of decoding; the first is usual
    training_mode: ClassVar[str] = "sample"
    summed: ClassVar[bool] = False  # whether the location is summed out, and so kept from the recurrence

    def __init__(self, settings: EntropyOptions) -> None:
        super().__init__()
        self.entropy_weight, self.anneal = settings.entropy_weight, settings.anneal

    @staticmethod
    def sample(alpha: Tensor, log_alpha: Tensor) -> tuple[Tensor, Tensor]:
        """From weights [N, L]: the location drawn, as ones and zeros [N, L], and its log-probability [N]."""
        cell = draw(alpha.detach())
        return one_hot(cell, alpha), log_alpha.gather(1, cell)[:, 0]

    def forward(self, lesson: Lesson) -> tuple[Tensor, Measures]:
        """A term of the loss, summed over captions, and figures to log. Here: -lambda_e H[s]."""
        if lesson.seen.entropy is None or not self.entropy_weight:
            return lesson.log_probs.new_zeros(()), {}
        return -self.entropy_weight * (1 - lesson.done * self.anneal) * lesson.seen.entropy.sum(), {}


def draw(probabilities: Tensor) -> Tensor:
    """One location [N, 1] for each row, by inverting the cumulative distribution."""
    cumulative = probabilities.cumsum(-1)
    point = (1 - torch.rand_like(cumulative[:, :1])) * cumulative[:, -1:]
    return (cumulative < point).sum(-1, keepdim=True)


def one_hot(cell: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like).scatter_(1, cell, 1.0)

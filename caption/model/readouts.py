"""Readouts: how the annotations become one context. N rows, L locations, D channels, H the query's width."""

import torch
from torch import Tensor, nn

from caption.config import Settings
from caption.model.ops import Ops
from caption.model.records import Glimpse, Memory, State
from caption.model.registry import look_up
from caption.model.scores import SCORES
from caption.model.windows import WINDOWS

TINY = 1e-20


class Readout(nn.Module):
    stochastic = False  # whether it chooses, and so has decoding modes and a REINFORCE term

    def __init__(self, settings: Settings, width: int) -> None:
        super().__init__()

    def keys(self, values: Tensor, ops: Ops) -> Tensor:
        return values[:, :0]

    def forward(self, query: Tensor, state: State, memory: Memory) -> tuple[Tensor, Glimpse]:
        """The context [N, D] for the query [N, H], and where it came from."""
        raise NotImplementedError


def certain(weights: Tensor, query: Tensor) -> Glimpse:
    """The glimpse of a readout that drew nothing."""
    zeros = weights.new_zeros(len(weights))
    return Glimpse(weights, weights, zeros, zeros, query, weights.new_zeros(len(weights), 0, 4))


class Mean(Readout):
    """No attention: z = mean_i a_i."""

    def keys(self, values: Tensor, ops: Ops) -> Tensor:
        return values.mean(1)

    def forward(self, query: Tensor, state: State, memory: Memory) -> tuple[Tensor, Glimpse]:
        locations = memory.values.shape[1]
        weights = memory.values.new_full((len(query), locations), 1 / locations)
        return memory.keys.index_select(0, state.rows.image), certain(weights, query)


class Soft(Readout):
    """z = sum_i alpha_i a_i, with alpha = window(score(h, a))."""

    def __init__(self, settings: Settings, width: int) -> None:
        super().__init__(settings, width)
        self.score = look_up("--score", settings.score, SCORES)(settings, width)
        self.window = look_up("--window", settings.window, WINDOWS)(settings)

    def keys(self, values: Tensor, ops: Ops) -> Tensor:
        return self.score.keys(values, ops)

    def choose(self, weights: Tensor, query: Tensor, state: State, memory: Memory) -> Glimpse:
        return certain(weights, query)

    def forward(self, query: Tensor, state: State, memory: Memory) -> tuple[Tensor, Glimpse]:
        scores = self.score(query, memory, state.rows).to(memory.values.dtype)
        glimpse = self.choose(self.window(scores, query, state.time, memory), query, state, memory)
        return memory.ops.product(glimpse.used, memory.values, state.rows), glimpse


def draw(probabilities: Tensor) -> Tensor:
    """One location [N, 1] for each row, by inverting the cumulative distribution."""
    cumulative = probabilities.cumsum(-1)
    point = (1 - torch.rand_like(cumulative[:, :1])) * cumulative[:, -1:]
    return (cumulative < point).sum(-1, keepdim=True)


class Hard(Soft):
    """s ~ Categorical(alpha), z = a_s. Weights that do not sum to one (local-p's) are normalised first."""

    stochastic = True

    def __init__(self, settings: Settings, width: int) -> None:
        super().__init__(settings, width)
        self.gumbel = settings.estimator == "gumbel"

    def choose(self, weights: Tensor, query: Tensor, state: State, memory: Memory) -> Glimpse:
        alpha = weights / weights.sum(-1, keepdim=True)
        log_alpha = alpha.clamp_min(TINY).log()
        log_prob = alpha.new_zeros(len(alpha))
        if memory.mode == "expectation":
            used = alpha
        elif memory.mode == "argmax":
            used = one_hot(alpha.argmax(-1, keepdim=True), alpha)
        elif self.gumbel:  # straight through: one cell forwards, the softmax's gradient backwards
            noise = -torch.empty_like(alpha).exponential_().clamp_min(TINY).log()
            relaxed = (log_alpha + noise).masked_fill(alpha == 0, -torch.inf).softmax(-1)
            used = one_hot(relaxed.argmax(-1, keepdim=True), alpha) + (relaxed - relaxed.detach())
        else:
            cell = draw(alpha.detach())
            used, log_prob = one_hot(cell, alpha), log_alpha.gather(1, cell)[:, 0]
        if memory.sampled is not None:
            sampled = memory.sampled[state.rows.image]
            used, log_prob = torch.where(sampled[:, None], used, alpha), log_prob * sampled
        entropy = -(alpha * log_alpha).sum(-1)
        return Glimpse(weights, used, log_prob, entropy, query, weights.new_zeros(len(weights), 0, 4))


def one_hot(cell: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like).scatter_(1, cell, 1.0)

"""The REINFORCE term of a readout that chooses. T steps, N captions, P real tokens.

    ascend  sum_t (R_t - b_t) d log p(s_t)

R_t sums the words' log-likelihoods r_u: over the whole caption (the paper's), over u >= t, or u = t alone.
The last is biased, since a choice also bears on later words.
"""

import torch
from torch import Tensor, nn

from caption import ranks
from caption.config import Settings
from caption.model.forcing import Captions
from caption.model.records import Glimpse

MEMORY = 0.9  # b <- 0.9 b + 0.1 * (the batch's mean reward)


class Reinforce(nn.Module):
    average: Tensor  # of a caption's reward under "caption", otherwise of a word's

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("average", torch.zeros(()))
        self.critic = nn.Linear(settings.hidden_size, 1) if settings.baseline == "learned" else None

    def credit(self, values: Tensor) -> Tensor:
        """For each step of [T, N], the sum of the values that its choice answers for."""
        if self.settings.reward == "caption":
            return values.sum(0, keepdim=True).expand_as(values)
        return values.flip(0).cumsum(0).flip(0) if self.settings.reward == "to-go" else values

    def forward(
        self, rewards: Tensor, sampled: Tensor, seen: Glimpse, captions: Captions, counted: bool = True
    ) -> tuple[Tensor, dict[str, tuple[Tensor, Tensor]]]:
        """The loss summed over captions, from rewards [P] and which captions [N] were sampled."""
        settings = self.settings
        real = captions.padded(torch.ones_like(rewards))
        drawn, rewards = real * sampled, captions.padded(rewards)
        if settings.control == "leave-one-out":
            paths = rewards.unflatten(1, (-1, settings.samples))
            rewards = (paths - (paths.sum(2, keepdim=True) - paths) / (settings.samples - 1)).flatten(1)
        returns, words = self.credit(rewards), self.credit(real)

        # The paper averages over every caption. A controlled reward exists only for the sampled ones.
        tracked = real if settings.control == "none" else drawn
        count = tracked[0].sum() if settings.reward == "caption" else tracked.sum()
        sums = torch.stack([(rewards * tracked).sum(), count]) * counted
        if self.critic is None:
            baseline, fit = (
                self.average * (real if settings.reward == "caption" else words),
                returns.new_zeros(()),
            )
        else:
            baseline = words * captions.padded(self.critic(seen.query.detach())[:, 0].to(returns.dtype))
            fit = (drawn * ((returns - baseline) / words.clamp_min(1)) ** 2).sum()
        advantage = (returns - baseline).detach() * drawn
        loss = fit - settings.reward_weight * (advantage * captions.padded(seen.log_prob)).sum()

        total, number = ranks.total(sums)
        mean = torch.where(number > 0, total / number.clamp_min(1), self.average)
        self.average.copy_(MEMORY * self.average + (1 - MEMORY) * mean)
        steps = drawn.sum()
        return loss, {
            "reward": ((returns * drawn).sum(), steps),
            "baseline": ((baseline.detach() * drawn).sum(), steps),
            "advantage_variance": ((advantage**2).sum(), steps),
        }

"""The cross-entropy of P tokens over V words."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def plain(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Each token's loss with label smoothing, and its log-probability without a gradient."""
    log_probs = logits.log_softmax(-1)
    right = log_probs.gather(1, targets[:, None])[:, 0]
    loss = -(1 - smoothing) * right - smoothing * log_probs.mean(-1) if smoothing else -right
    return loss, right.detach()


class _Fused(torch.autograd.Function):
    """The gradient is the softmax less the smoothed target: one [P, V] tensor, where autograd takes five."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        probabilities = logits.softmax(-1)
        log_sum = logits.amax(-1) - probabilities.amax(-1).log()  # the largest never underflows
        right = logits.gather(1, targets[:, None])[:, 0] - log_sum
        loss = -(1 - smoothing) * right - smoothing * (logits.mean(-1) - log_sum) if smoothing else -right
        ctx.save_for_backward(probabilities, targets)
        ctx.smoothing = smoothing
        ctx.mark_non_differentiable(right)
        return loss, right

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        probabilities, targets = ctx.saved_tensors
        gradient = gradient[:, None]
        result = probabilities.sub_(ctx.smoothing / probabilities.shape[1]).mul_(gradient)
        return result.scatter_add_(1, targets[:, None], (ctx.smoothing - 1) * gradient), None, None


def tuned(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    return _Fused.apply(logits, targets, smoothing)

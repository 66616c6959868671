"""The loss of P tokens, from their log-probabilities over V words."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def plain(log_probs: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Each token's loss with label smoothing, and its log-probability without a gradient."""
    right = log_probs.gather(1, targets[:, None])[:, 0]
    loss = -(1 - smoothing) * right - smoothing * log_probs.mean(-1) if smoothing else -right
    return loss, right.detach()


class _Fused(torch.autograd.Function):
    """The gradient is the softmax less the smoothed target: one [P, V] tensor, where autograd takes five."""

    @staticmethod
    def forward(
        ctx: Any, _: Tensor, log_probs: Tensor, targets: Tensor, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        loss, right = plain(log_probs, targets, smoothing)
        ctx.save_for_backward(log_probs, targets)
        ctx.smoothing = smoothing
        ctx.mark_non_differentiable(right)
        return loss, right

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        (log_probs, targets), gradient = ctx.saved_tensors, gradient[:, None]
        result = log_probs.exp_().sub_(ctx.smoothing / log_probs.shape[1]).mul_(gradient)
        return result.scatter_add_(1, targets[:, None], (ctx.smoothing - 1) * gradient), None, None, None


def tuned(logits: Tensor, log_probs: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The same, where `log_probs` is the log-softmax of `logits`. The backward pass uses `log_probs` up."""
    return _Fused.apply(logits, log_probs.detach(), targets, smoothing)

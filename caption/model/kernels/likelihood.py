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
    """The gradient is minus the smoothed target: one [P, V] tensor, where autograd takes three."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        loss, right = plain(log_probs, targets, smoothing)
        ctx.save_for_backward(targets)
        ctx.smoothing, ctx.words = smoothing, log_probs.shape[1]
        ctx.mark_non_differentiable(right)
        return loss, right

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        (targets,), gradient = ctx.saved_tensors, gradient[:, None]
        result = (gradient * (-ctx.smoothing / ctx.words)).repeat(1, ctx.words)
        return result.scatter_add_(1, targets[:, None], (ctx.smoothing - 1) * gradient), None, None


def tuned(log_probs: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    return _Fused.apply(log_probs, targets, smoothing)

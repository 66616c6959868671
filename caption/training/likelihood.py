"""The cross-entropy of P tokens over V words."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def plain(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Each token's loss with label smoothing, and its log-probability without a gradient."""
    return _losses(logits.log_softmax(-1), targets, smoothing)


def _losses(log_probs: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    right = log_probs.gather(1, targets[:, None])[:, 0]
    loss = -(1 - smoothing) * right - smoothing * log_probs.mean(-1) if smoothing else -right
    return loss, right.detach()


class _Fused(torch.autograd.Function):
    """The gradient, softmax less the smoothed target, in one [P, V] tensor where autograd takes four."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        log_probs = logits.log_softmax(-1)
        loss, right = _losses(log_probs, targets, smoothing)
        ctx.save_for_backward(log_probs, targets)
        ctx.smoothing = smoothing
        ctx.mark_non_differentiable(right)
        return loss, right

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        log_probs, targets = ctx.saved_tensors
        gradient = gradient[:, None]
        result = log_probs.exp().sub_(ctx.smoothing / log_probs.shape[1]).mul_(gradient)
        return result.scatter_add_(1, targets[:, None], (ctx.smoothing - 1) * gradient), None, None


def tuned(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    return _Fused.apply(logits, targets, smoothing)

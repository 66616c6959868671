"""What 0.2.0 had in model/kernels/likelihood.py."""

from inspect import unwrap

from torch import Tensor

from caption.fast.tuned import FusedCrossEntropy
from caption.model.loss import cross_entropy

plain = unwrap(cross_entropy)


def tuned(logits: Tensor, log_probs: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    return FusedCrossEntropy.apply(logits, log_probs.detach(), targets, smoothing)

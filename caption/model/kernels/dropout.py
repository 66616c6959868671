"""Dropout, with fewer random draws on a CPU."""

import torch
from torch import Tensor
from torch.nn import functional


def dropout(values: Tensor, rate: float) -> Tensor:
    if not rate:
        return values
    if not values.is_cpu:
        return functional.dropout(values, rate)
    # A CPU draws random numbers slowly, so each draw of 64 bits decides four units.
    bits = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    kept = bits.view(torch.int16)[: values.numel()].view(values.shape) >= round((rate - 0.5) * 2**16)
    return values * kept.view(torch.uint8).to(values.dtype).div_(1 - rate)  # bytes convert faster

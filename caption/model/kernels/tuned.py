"""The products of plain.py, with the same results and gradients in less time and memory."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from caption.model.kernels import likelihood
from caption.model.kernels.additive import AdditiveLedger
from caption.model.kernels.deferred import Deferred
from caption.model.kernels.matrices import LinearLedger, TableLedger
from caption.model.kernels.plain import Ops, lstm
from caption.model.kernels.private import fused_cell, has_fused_cell
from caption.model.rows import Rows

# Multiplications in a product. Below this, a GPU takes longer to launch the casts than to multiply in float32.
WORTH_CASTING = 2**28


@cache
def _compiled(function: Callable) -> Callable:
    return torch.compile(function, dynamic=True)  # one graph serves every number of rows


class TunedOps(Ops):
    """Holds copies of the weights that it has met: make a new one whenever they change."""

    packed = True

    def __init__(self, compile: bool = False) -> None:
        self.fuse: Callable[[Callable], Callable] = _compiled if compile else lambda function: function
        self._softmax: tuple[Tensor, Tensor] | None = None
        self._memory: dict[object, Deferred] = {}  # by id(); each holds its tensors, so no id is reused

    def affine(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A parametrisation or a pruning hook makes its tensor anew at each call: there is nothing to share.
        if not (isinstance(weight, nn.Parameter) and isinstance(bias, nn.Parameter | None)):
            return super().affine(inputs, weight, bias)
        key = ("affine", id(weight), id(bias))
        if key not in self._memory:
            kind = inputs.device.type
            low = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
            low = low and (kind == "cpu" or inputs.numel() * len(weight) >= WORTH_CASTING)
            working = torch.get_autocast_dtype(kind) if low else weight.dtype
            self._memory[key] = Deferred(LinearLedger(weight, bias, working), weight, bias)
        if inputs.dim() == 2:
            return self._memory[key](inputs)
        rows = inputs.reshape(-1, inputs.shape[-1])
        return self._memory[key](rows).view(*inputs.shape[:-1], len(weight))

    def log_softmax(self, logits: Tensor) -> Tensor:
        log_probs = super().log_softmax(logits)
        if log_probs.requires_grad:  # if it goes straight to the loss, one backward pass serves both
            self._softmax = logits, log_probs
        return log_probs

    def cross_entropy(self, log_probs: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        if self._softmax is None or self._softmax[1] is not log_probs:
            return super().cross_entropy(log_probs, targets, smoothing)
        (logits, _), self._softmax = self._softmax, None
        return likelihood.tuned(logits, log_probs, targets, smoothing)

    def product(self, inputs: Tensor, tables: Tensor, rows: Rows) -> Tensor:
        if id(tables) not in self._memory:
            self._memory[id(tables)] = Deferred(TableLedger(tables), tables)
        return self._memory[id(tables)](inputs, rows)

    def additive(self, queries: Tensor, keys: Tensor, vector: Tensor, rows: Rows) -> Tensor:
        key = ("additive", id(keys), id(vector))
        if key not in self._memory:
            self._memory[key] = Deferred(AdditiveLedger(keys, vector, self.fuse), keys, vector)
        return self._memory[key](queries.to(keys.dtype), rows)

    def lstm(self, gates: Tensor, cell: Tensor, more: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if has_fused_cell(gates.device):
            return fused_cell(gates, torch.zeros_like(gates) if more is None else more, cell)
        return self.fuse(lstm)(gates if more is None else gates + more, cell)

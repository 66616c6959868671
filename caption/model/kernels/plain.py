"""What each product means. The tuned path is tested against these lines."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from caption.model.kernels import likelihood
from caption.model.rows import Rows


class Ops:
    packed = False  # whether loops drop the rows that have finished

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Within the block, every Linear and every new Memory multiplies in this way."""
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def affine(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """inputs @ weight.T + bias, in the weight's own precision even under autocast."""
        return functional.linear(inputs, weight, bias).to(weight.dtype)

    def linear(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        """layer(inputs), in the layer's own precision even under autocast."""
        return layer(inputs).to(layer.weight.dtype)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def cross_entropy(self, log_probs: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        return likelihood.plain(log_probs, targets, smoothing)

    def product(self, inputs: Tensor, tables: Tensor, rows: Rows) -> Tensor:
        """Each row [N, ..., I] times its own image's table [B, I, O]: [N, ..., O]."""
        slots = rows.spread(inputs)
        result = torch.bmm(slots.flatten(1, -2), tables).to(tables.dtype)
        return rows.collect(result.unflatten(1, slots.shape[1:-1]))

    def additive(self, queries: Tensor, keys: Tensor, vector: Tensor, rows: Rows) -> Tensor:
        """vector . tanh(key + query), for queries [N, A] and keys [B, L, A]: [N, L]."""
        hidden = torch.tanh(keys[:, None] + rows.spread(queries)[:, :, None])
        return rows.collect(hidden @ vector).to(keys.dtype)

    def lstm(self, gates: Tensor, cell: Tensor, more: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The gates may come in two parts, which are added."""
        return lstm(gates if more is None else gates + more, cell)


def lstm(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The new hidden state and cell, from the gates before their nonlinearities (torch's order)."""
    write, forget, candidate, read = gates.chunk(4, -1)
    cell = torch.addcmul(forget.sigmoid() * cell, write.sigmoid(), candidate.tanh())
    return read.sigmoid() * cell.tanh(), cell


def unlowered(device: torch.device) -> contextlib.AbstractContextManager:
    """Without autocast, on any device."""
    lowered = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if lowered else contextlib.nullcontext()


PLAIN = Ops()
_ACTIVE = ContextVar("ops", default=PLAIN)
current = _ACTIVE.get


class Linear(nn.Linear):
    """torch's layer, whose product takes the tuned path where that is active."""

    def forward(self, input: Tensor) -> Tensor:
        return current().affine(input, self.weight, self.bias)

"""What each product means. The tuned path is tested against these lines."""

import torch
from torch import Tensor, nn

from caption.model.rows import Rows


class Ops:
    packed = False  # whether loops drop the rows that have finished

    def linear(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        """layer(inputs), in the layer's own precision even under autocast."""
        return layer(inputs).to(layer.weight.dtype)

    def product(self, inputs: Tensor, tables: Tensor, rows: Rows) -> Tensor:
        """Each row [N, ..., I] times its own image's table [B, I, O]: [N, ..., O]."""
        slots = rows.spread(inputs)
        result = torch.bmm(slots.flatten(1, -2), tables).to(tables.dtype)
        return rows.collect(result.unflatten(1, slots.shape[1:-1]))

    def additive(self, queries: Tensor, keys: Tensor, vector: Tensor, rows: Rows) -> Tensor:
        """vector . tanh(key + query), for queries [N, A] and keys [B, L, A]: [N, L]."""
        hidden = torch.tanh(keys[:, None] + rows.spread(queries)[:, :, None])
        return rows.collect(hidden @ vector).to(keys.dtype)

    def lstm(self, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        return lstm(gates, cell)


def lstm(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The new hidden state and cell, from the gates before their nonlinearities (torch's order)."""
    write, forget, candidate, read = gates.chunk(4, -1)
    cell = torch.addcmul(forget.sigmoid() * cell, write.sigmoid(), candidate.tanh())
    return read.sigmoid() * cell.tanh(), cell


PLAIN = Ops()

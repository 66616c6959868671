"""The products of plain.py, with the same results and gradients in less time and memory."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from caption.model.ops.additive import AdditiveLedger
from caption.model.ops.deferred import Deferred
from caption.model.ops.matrices import LinearLedger, TableLedger
from caption.model.ops.plain import Ops, lstm
from caption.model.rows import Rows


@cache
def _compiled(function: Callable) -> Callable:
    return torch.compile(function, dynamic=True)  # one graph serves every number of rows


class TunedOps(Ops):
    """Holds copies of the weights that it has met: make a new one whenever they change."""

    packed = True

    def __init__(self, compile: bool = False) -> None:
        self.fuse: Callable[[Callable], Callable] = _compiled if compile else lambda function: function
        self._layers: dict[nn.Linear, Deferred] = {}
        self._memory: dict[int, Deferred] = {}  # by id(); each holds its tensor, so no id is reused

    def linear(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        if layer not in self._layers:
            kind = inputs.device.type
            low = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
            working = torch.get_autocast_dtype(kind) if low else layer.weight.dtype
            self._layers[layer] = Deferred(
                LinearLedger(layer.weight, layer.bias, working), layer.weight, layer.bias
            )
        if inputs.dim() == 2:
            return self._layers[layer](inputs)
        return self._layers[layer](inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])

    def product(self, inputs: Tensor, tables: Tensor, rows: Rows) -> Tensor:
        if id(tables) not in self._memory:
            self._memory[id(tables)] = Deferred(TableLedger(tables), tables)
        return self._memory[id(tables)](inputs, rows)

    def additive(self, queries: Tensor, keys: Tensor, vector: Tensor, rows: Rows) -> Tensor:
        key = hash((id(keys), id(vector)))
        if key not in self._memory:
            self._memory[key] = Deferred(AdditiveLedger(keys, vector, self.fuse), keys, vector)
        return self._memory[key](queries.to(keys.dtype), rows)

    def lstm(self, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        return self.fuse(lstm)(gates, cell)

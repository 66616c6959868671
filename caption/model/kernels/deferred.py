"""Gradients of tensors that every step shares, worked out once after the time loop.

Autograd would build a full-size gradient of each weight, and of the memory, at every step. Here a
step's backward pass gives only the gradient of its own input and leaves a note in a ledger. All
steps depend on one token, whose backward pass therefore runs last and settles the notes in one product.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from caption.model.rows import Rows


class Ledger:
    """One product of a step's input with some shared tensors."""

    def forward(self, inputs: Tensor, rows: Rows | None) -> Tensor:
        raise NotImplementedError

    def backward(self, inputs: Tensor, rows: Rows | None, gradient: Tensor, wanted: bool) -> Tensor | None:
        """Note what `settle` needs, and return the gradient of `inputs` if it is wanted."""
        raise NotImplementedError

    def settle(self) -> tuple[Tensor | None, ...]:
        """The gradients of the shared tensors, over all the steps noted."""
        raise NotImplementedError


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ledger: Ledger, *shared: Tensor) -> Tensor:
        ctx.ledger = ledger
        ctx.set_materialize_grads(False)  # the token has no value, and needs no gradient
        return shared[0].new_empty(())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.ledger.settle()


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, token: Tensor, ledger: Ledger, rows: Rows | None) -> Tensor:
        ctx.ledger, ctx.rows = ledger, rows
        ctx.save_for_backward(inputs)
        return ledger.forward(inputs, rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        return ctx.ledger.backward(inputs, ctx.rows, gradient, ctx.needs_input_grad[0]), None, None, None


class Deferred:
    """A ledger, joined to autograd."""

    def __init__(self, ledger: Ledger, *shared: Tensor | None) -> None:
        self.ledger, self.shared = ledger, shared
        self.token: Tensor | None = None

    def __call__(self, inputs: Tensor, rows: Rows | None = None) -> Tensor:
        if not torch.is_grad_enabled():
            return self.ledger.forward(inputs, rows)
        if self.token is None:
            self.token = _Share.apply(self.ledger, *self.shared)
        return _Use.apply(inputs, self.token, self.ledger, rows)

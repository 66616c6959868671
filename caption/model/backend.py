"""The one way in which speed reaches the equations.

A function marked `@accelerated` is written plainly, where it belongs. While a backend is active, as
fast/tuned.py's is in training and search, the backend's method of the same name runs in its place.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

Function = TypeVar("Function", bound=Callable)


class Backend:
    """This one replaces nothing."""

    packed = False  # whether a search drops the rows that have finished

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def affine(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """inputs @ weight.T + bias, in the weight's own precision even under autocast."""
        return functional.linear(inputs, weight, bias).to(weight.dtype)


PLAIN = Backend()
_ACTIVE = ContextVar("backend", default=PLAIN)
backend = _ACTIVE.get


def accelerated(plain: Function) -> Function:
    @functools.wraps(plain)
    def call(*arguments: Any, **named: Any) -> Any:
        active = backend()
        return (plain if active is PLAIN else getattr(active, plain.__name__, plain))(*arguments, **named)

    return call  # type: ignore[return-value]


class Linear(nn.Linear):
    """torch's layer, multiplied by the active backend."""

    def forward(self, input: Tensor) -> Tensor:
        return backend().affine(input, self.weight, self.bias)


def dropout(values: Tensor, rate: float) -> Tensor:
    if not rate:
        return values
    if not values.is_cpu:
        return functional.dropout(values, rate)
    # A CPU draws random numbers slowly, so each draw of 64 bits decides four units.
    bits = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    kept = bits.view(torch.int16)[: values.numel()].view(values.shape) >= round((rate - 0.5) * 2**16)
    return values * kept.view(torch.uint8).to(values.dtype).div_(1 - rate)  # bytes convert faster


def autocast_off(device: torch.device) -> contextlib.AbstractContextManager:
    lowered = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if lowered else contextlib.nullcontext()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that does not wait for a GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        with torch.cuda.device(device):  # a new thread would pin through cuda:0, and take memory there
            return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

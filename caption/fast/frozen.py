"""The backend of a frozen encoder on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from caption.fast.private import has_onednn, onednn_linear, onednn_pack, version
from caption.model.backend import Backend

_ROWS = 1024  # about those of a batch of images


class FrozenBackend(Backend):
    """It multiplies through oneDNN. Under autocast it keeps a bfloat16 copy of each weight until that changes."""

    def __init__(self) -> None:
        self._lowered = WeakTensorKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenBackend, ()

    def affine(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.dtype != torch.float32 or not has_onednn():
            return super().affine(inputs, weight, bias)
        if not torch.is_autocast_enabled("cpu"):
            return onednn_linear(inputs, weight, bias)
        if self._lowered.get(weight, [None])[0] != version(weight):
            self._lowered[weight] = version(weight), onednn_pack(weight.bfloat16(), _ROWS)
        return onednn_linear(
            inputs.bfloat16(), self._lowered[weight][1], None if bias is None else bias.bfloat16()
        )
